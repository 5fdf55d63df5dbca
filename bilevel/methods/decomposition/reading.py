"""Recognise a problem that the method can solve, or say what prevents it."""

from dataclasses import dataclass, replace

import cvxpy as cp
import numpy as np

from bilevel.arrays import Array, Point, accumulate, flatten, unflatten
from bilevel.bounds.base import Obstacle
from bilevel.bounds.edits import FeatureEdits, read_edits
from bilevel.bounds.models import Models, read_models
from bilevel.expressions.derivatives import gradient_at
from bilevel.methods.decomposition.moves import RowMoves
from bilevel.modelling.form import Form


@dataclass(frozen=True, eq=False)
class Decomposable(FeatureEdits):
    """Feature edits whose only goals are equalities.

    Attributes:
        form: The problem, with its effort squared if the user's is a Frobenius norm.
    """

    models: Models

    @property
    def has_limits(self) -> bool:
        """Whether the leader has constraints that the reading leaves out: any but those that fix entries."""
        boxes, balls, others = self.form.region
        is_bounded = any(
            np.any((lower != upper) & (np.isfinite(lower) | np.isfinite(upper)))
            for lower, upper in boxes.values()
        )
        return is_bounded or bool(balls or others)

    def as_posed(self, effort: float) -> float:
        """Return an effort of `form` in the user's own terms."""
        return effort if self.power == 1 else self.offset + max(effort - self.offset, 0.0) ** self.power

    @property
    def watches_intercept(self) -> bool:
        """Whether the risk or a goal involves the intercept, so that the attacked data must determine it."""
        nodes = (*self.form.goals, *(term.expression for term in self.form.risk_terms))
        return any(v is self.learner.intercept for node in nodes for v in node.variables())

    def risk(self, theta: Array) -> float:
        """Return the risk of a model."""
        return self.form.risk_at(unflatten(theta, self.form.model_variables))

    def risk_gradient(self, theta: Array) -> Array:
        """Return its gradient."""
        point, total = unflatten(theta, self.form.model_variables), dict[cp.Variable, Array]()
        for weight, expression in self.form.risk_terms:
            accumulate(total, gradient_at(expression, point, weight))
        return flatten(total, self.form.model_variables)

    def point(self, attack: RowMoves) -> Point:
        """Return the leader's values that make the attack's edits."""
        point = dict(self.centre)
        for variable, slope in self.learner.X.current_map().pull(attack.effort_gradient(self.table)).items():
            point[variable] = slope * self.freedom[variable]
            point[variable] += self.centre[variable]
        return point


def read(form: Form) -> Decomposable:
    """Return the reading, or raise `Obstacle`."""
    edits = read_edits(form)
    if edits.learner.family == "squared":
        raise Obstacle("the learner is not a binary SVM or LogisticRegression")
    if not edits.price:
        raise Obstacle("the entries of X move at no cost; it needs a squared effort on each")
    if edits.power != 1 and form.risk_terms:
        raise Obstacle(
            "the effort is a Frobenius norm beside a risk, and only a squared change splits by rows"
        )
    if (models := read_models(form, edits.learner.fit_intercept)).is_relaxed:
        raise Obstacle("a goal is an inequality, is not linear, or holds the leader's variables")
    if edits.power != 1:
        # Squaring a lone effort keeps its minimisers.
        weight, norm = form.effort_terms[0]
        form = replace(form, objective=weight**2 * cp.square(norm) + form.constant)
    return Decomposable(**vars(replace(edits, form=form)), models=models)
