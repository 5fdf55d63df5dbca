"""Collects the equations and pairs of one KKT system."""

from collections.abc import Callable, Mapping

import cvxpy as cp
import numpy as np

from bilevel.arrays import Array, Point
from bilevel.expressions.affine import AffineMap
from bilevel.expressions.printing.formula import Formula
from bilevel.expressions.regions import attribute_box
from bilevel.expressions.values import value_at
from bilevel.followers.kkt import Equation, KKTSystem, Pair
from bilevel.followers.learners.conditions.notation import formula
from bilevel.followers.learners.solution import Solution
from bilevel.followers.learners.table_model import TableModel

#: Gives an auxiliary variable's value from a fresh solution and the values so far.
Completion = Callable[[Solution, Point], Array]


class Writer:
    """Collects one system, for `scores` that are printed as `definition`."""

    def __init__(self, model: TableModel, scores: cp.Expression, definition: str) -> None:
        self.model, self.scores, self.has_intercept = model, scores, model.fit_intercept
        #: The subscript for the class, if a row has several scores.
        self.k = "ₖ" * (model.coef.ndim - 1)
        self.definitions = [definition, *model.row_loss.definitions]
        self._equalities: list[Equation] = []
        self._pairs: list[Pair] = []
        self._stationarity: list[Equation] = []
        self._auxiliary: dict[cp.Variable, Completion] = {}

    @property
    def labels(self) -> cp.Expression:
        """y as the loss takes it; a parameter may hold a classifier's labels in other values."""
        y, classes = self.model.y, self.model.classes
        if classes is None or y.variables or y.constant is not None:
            return y.expression
        if len(classes) > 2:
            return cp.Constant(self.model.encode(y.value({})))
        negative, positive = np.asarray(classes, dtype=float)
        return (2 * y.expression - negative - positive) / (positive - negative)

    def say(self, text: str) -> Formula:
        return formula(text, weighted=self.model.is_weighted, intercept=self.has_intercept)

    def weighted(self, rows: cp.Expression) -> cp.Expression:
        if not self.model.is_weighted:
            return rows
        weights = self.model.sample_weight.expression
        return cp.multiply(weights if rows.ndim == 1 else cp.outer(weights, np.ones(rows.shape[1])), rows)

    def total(self, gradients: cp.Expression) -> cp.Expression:
        """Return Σ gradients_i x_i, in the shape of `coef`."""
        X = self.model.X.expression
        return X.T @ gradients if gradients.ndim == 1 else gradients.T @ X

    def stationary(self, text: str, expression: cp.Expression) -> None:
        self._stationarity.append(Equation(self.say(f"{text} = 0"), expression))

    def equal(self, text: str, difference: cp.Expression) -> None:
        self._equalities.append(Equation(formula(text), difference))

    def variable(self, name: str, shape: tuple[int, ...], value: Completion) -> cp.Variable:
        """Add an auxiliary variable."""
        variable = cp.Variable(shape, f"{self.model.name}.{name}")
        self._auxiliary[variable] = value
        return variable

    def positive_part(self, name: str, of: cp.Expression) -> cp.Variable:
        return self.variable(name, of.shape, lambda _, values: np.maximum(value_at(of, values), 0))

    def pair(
        self,
        name: str,
        slack: tuple[cp.Expression, str],
        multiplier: tuple[cp.Expression, str],
        slack_bound: Array | float | None,
        multiplier_bound: Array | float | None,
    ) -> None:
        """Add complementary sides, each with its text."""
        left, right = self.say(slack[1]), self.say(multiplier[1])
        self._pairs.append(Pair(name, slack[0], multiplier[0], left, right, slack_bound, multiplier_bound))

    def finish(self, problem: str) -> KKTSystem:
        """Return the system of the stated problem."""
        model, auxiliary = self.model, self._auxiliary

        def complete(point: Mapping[cp.Variable, Array]) -> Point:
            fresh = model.respond(point)
            values = {**fresh.values, **point}
            for variable, value in auxiliary.items():
                if variable not in values:
                    values[variable] = value(fresh.solution, values)
            return values

        title = f"{model.name}: w = {model.coef.name()}, b = {model.intercept.name()}"
        preamble = {"problem": [self.say(problem)], "where": [self.say(",  ".join(self.definitions))]}
        return KKTSystem(
            title, preamble, self._stationarity, complete, self._equalities, self._pairs, list(auxiliary)
        )


def largest(expression: cp.Expression) -> Array | None:
    """Return upper bounds on an expression that follow from the attributes of its variable."""
    if expression.parameters() or not expression.is_affine():
        return None
    if not expression.variables():
        return value_at(expression, {})
    if (entries := AffineMap(expression).entrywise) is None:
        return None
    box, variable = attribute_box(entries.variable), entries.variable
    if not (np.isfinite(box.lower).all() and np.isfinite(box.upper).all()):
        return None
    return np.maximum(
        *(value_at(expression, {variable: np.broadcast_to(end, variable.shape)}) for end in box)
    )
