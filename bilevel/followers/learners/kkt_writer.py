"""The parts from which a linear model's KKT system is put together, with the terms of its loss."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, cast

import cvxpy as cp
import numpy as np

from bilevel.arrays import Array, Point
from bilevel.errors import ModelError
from bilevel.expressions.affine import AffineMap
from bilevel.expressions.printing.formula import Formula
from bilevel.expressions.regions import attribute_box
from bilevel.expressions.values import value_at
from bilevel.followers.kkt import Equation, KKTSystem, Pair
from bilevel.followers.learners.losses.piecewise import PiecewiseLinear
from bilevel.followers.learners.notation import formula
from bilevel.followers.learners.solution import Solution
from bilevel.followers.learners.table_model import TableModel

#: Gives an auxiliary variable's value from a fresh solution and the values so far.
Completion = Callable[[Solution, Point], Array]


class RowTerms(NamedTuple):
    """The loss's part of a system: Σᵢ sᵢ `loss` has the derivatives `gradients` in the scores.

    Those are printed as `prefix` Σᵢ `gradient`, where `prefix` is a sign and perhaps a factor.
    """

    loss: str
    prefix: str
    gradient: str
    gradients: cp.Expression


class Writer:
    """Collects one system, for `scores` that are printed as `definition`."""

    def __init__(self, model: TableModel, scores: cp.Expression, definition: str) -> None:
        self.model, self.scores, self.has_intercept = model, scores, model.fit_intercept
        self.definitions = [definition, *model.row_loss.definitions]
        self.equalities: list[Equation] = []
        self.pairs: list[Pair] = []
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
        self.equalities.append(Equation(formula(text), difference))

    def variable(self, name: str, shape: tuple[int, ...], value: Completion) -> cp.Variable:
        """Add an auxiliary variable."""
        variable = cp.Variable(shape, f"{self.model.name}.{name}")
        self._auxiliary[variable] = value
        return variable

    def positive_part(self, name: str, of: cp.Expression) -> cp.Variable:
        return self.variable(name, of.shape, lambda _, values: np.maximum(value_at(of, values), 0))

    def smooth_terms(self, C: Any = None) -> RowTerms:
        """Return the terms of a smooth loss, times `C` if there is one."""
        loss, text = self.model.row_loss, self.model.row_loss.formula
        _require_same_derivative(self.model)
        if loss.is_classification and self.model.y.variables:
            text = "((1 + yᵢ) ℓ(fᵢ, 1) + (1 - yᵢ) ℓ(fᵢ, -1))/2"
            self.definitions.append(f"ℓ(fᵢ, yᵢ) = {loss.formula}")
        is_mixed = text != loss.formula and "φ" in loss.derivative_formula
        slope = "((1 + yᵢ) φ'(fᵢ) - (1 - yᵢ) φ'(-fᵢ))/2" if is_mixed else loss.derivative_formula
        gradients = self.weighted(loss.derivative_expression(self.scores, self.labels))
        return RowTerms(
            text, *(("+", f"sᵢ {slope}", gradients) if C is None else ("+ C", f"sᵢ {slope}", C * gradients))
        )

    def kinked_terms(self, C: Any = None, bound: Array | None = None, letter: str = "α") -> RowTerms:
        """Add the slacks and multipliers of a piecewise linear loss; `bound` is one on the slacks."""
        model, f, y = self.model, self.scores, self.labels
        add = lambda *parts: self._hinge(C, bound, letter, *parts)  # noqa: E731
        if not model.row_loss.is_classification:
            tilt = cast(PiecewiseLinear, model.row_loss).tilt
            self.definitions.append(f"τ = {1 - tilt:g}")
            alpha = add(
                "", "fᵢ - yᵢ", f - y, "", 1.0, lambda fresh: tilt * fresh.data.weights - fresh.loss_gradients
            )
            caps = (1.0 if C is None else C) * model.sample_weight.expression
            text = f"((1 - τ) {'' if C is None else 'C '}sᵢ - {letter}ᵢ)"
            return RowTerms(
                "(ξᵢ + (1 - τ) (fᵢ - yᵢ)),  ξᵢ ≥ yᵢ - fᵢ,  ξᵢ ≥ 0", "+", text, tilt * caps - alpha
            )
        if not model.y.variables:
            alpha = add(
                "",
                "yᵢ fᵢ - 1",
                cp.multiply(y, f) - 1,
                "",
                1.0,
                lambda fresh: -fresh.data.y * fresh.loss_gradients,
            )
            return RowTerms("ξᵢ,  ξᵢ ≥ 1 - yᵢ fᵢ,  ξᵢ ≥ 0", "-", f"{letter}ᵢ yᵢ", -cp.multiply(y, alpha))
        # A variable label is a mixture of two hinges, which keeps the conditions affine in it.
        up = add("⁺", "fᵢ - 1", f - 1, "(1 + yᵢ)/2", (1 + y) / 2, lambda fresh: _mixed_multipliers(fresh, 1))
        down = add(
            "⁻", "-fᵢ - 1", -f - 1, "(1 - yᵢ)/2", (1 - y) / 2, lambda fresh: _mixed_multipliers(fresh, -1)
        )
        text = "((1 + yᵢ) ξᵢ⁺ + (1 - yᵢ) ξᵢ⁻)/2,  ξᵢ⁺ ≥ 1 - fᵢ,  ξᵢ⁻ ≥ 1 + fᵢ,  ξᵢ⁺ ≥ 0,  ξᵢ⁻ ≥ 0"
        return RowTerms(text, "-", f"({letter}ᵢ⁺ - {letter}ᵢ⁻)", down - up)

    def _hinge(
        self,
        C: Any,
        bound: Array | None,
        letter: str,
        mark: str,
        margin_text: str,
        margin: cp.Expression,
        share_text: str,
        share: Any,
        multipliers: Callable[[Solution], Array],
    ) -> cp.Variable:
        """Add the pairs of C sᵢ share · max(0, -margin), and return its multiplier."""
        weights, suffix = (
            self.model.sample_weight.expression,
            {"": "", "⁺": "_positive", "⁻": "_negative"}[mark],
        )
        factor = C if isinstance(C, cp.Expression) else cp.Constant(1.0 if C is None else C)
        caps = factor * (cp.multiply(weights, share) if share_text else weights)
        alpha = self.variable(
            f"alpha{suffix}",
            margin.shape,
            lambda fresh, values: value_at(factor, values) * multipliers(fresh),
        )
        xi = self.positive_part(f"xi{suffix}", -margin)
        ends = largest(factor), largest(weights)
        most = None if ends[0] is None or ends[1] is None else ends[0] * ends[1]
        words = ("C" * (C is not None), "sᵢ" * self.model.is_weighted, share_text)
        cap_text = " ".join(filter(None, words)) or "1"
        for name, slack, multiplier, texts in (
            ("margin", margin + xi, alpha, (f"{margin_text} + ξᵢ{mark}", f"{letter}ᵢ{mark}")),
            ("hinge", xi, caps - alpha, (f"ξᵢ{mark}", f"{cap_text} - {letter}ᵢ{mark}")),
        ):
            self.pairs.append(Pair(name + suffix, slack, multiplier, *map(self.say, texts), bound, most))
        return alpha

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
            title, preamble, self._stationarity, complete, self.equalities, self.pairs, list(auxiliary)
        )


def _mixed_multipliers(fresh: Solution, sign: int) -> Array:
    """Return the multipliers of the hinges of class `sign`, for C = 1."""
    _, y, weights = fresh.data
    # At most one of a row's two hinges is at its kink, and the other is at a bound.
    own, other = (weights * (1 + s * y) / 2 * (s * fresh.scores < 1) for s in (sign, -sign))
    return np.where(sign * fresh.scores > 0, other - sign * fresh.loss_gradients, own)


def _require_same_derivative(model: TableModel) -> None:
    """Refuse a cvxpy form that is another loss's, as a subclass inherits: solvers would trust it."""
    loss = model.row_loss
    if model.coef.ndim > 1:
        return
    scores, y = (
        np.linspace(-3.1, 2.9, 12),
        np.resize([-1.0, 1.0] if loss.is_classification else [1.0, 2.0], 12),
    )
    y = np.clip(y, *loss.label_range)
    stated = value_at(loss.derivative_expression(cp.Constant(scores), cp.Constant(y)), {})
    if not np.allclose(stated, loss.derivative(scores, y), equal_nan=True):
        raise ModelError(
            f"The cvxpy form of the derivative of {type(loss).__name__} differs from its NumPy form. "
            "Correct it, and run bl.testing.check_learner."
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
