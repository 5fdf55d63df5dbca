"""The risk and the goals as quadratics in the model: exact where they are quadratic, else tangent planes."""

from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np

from bilevel.arrays import Array, flatten, unflatten
from bilevel.bounds.base import EPSILON, Obstacle
from bilevel.bounds.models import Models
from bilevel.expressions.convexity.degrees import degree
from bilevel.expressions.derivatives import gradient_at
from bilevel.expressions.penalties import read_norm
from bilevel.expressions.regions import read_relation
from bilevel.expressions.rewriting import rewrite
from bilevel.expressions.values import value_at
from bilevel.modelling.form import Form

#: The most quadratics, and the most numbers in all their Hessians. More goals are left out.
_MOST_QUADRATICS, _MOST_ENTRIES = 200, 10**7


class Quadratics(NamedTuple):
    """Functions f(θ) = value + slope·δ + δᵀ hessian δ / 2 of δ = θ - origin, in the span of `basis`.

    The risk is at least each f for which `is_risk` holds. The goals imply f ≤ 0 for each of the others.
    """

    origin: Array
    basis: Array
    values: Array
    slopes: Array
    hessians: Array
    is_risk: Array

    def at(self, theta: Array) -> tuple[Array, Array]:
        """Return the values, shape (K,), and the gradients, shape (K, d + 1)."""
        delta = theta - self.origin
        bends = self.hessians @ delta
        return self.values + (self.slopes + bends / 2) @ delta, self.slopes + bends

    def plus(self, values: Any, slopes: Any, hessians: Any, is_risk: bool = False) -> "Quadratics":
        """Return these functions and then some more."""
        pairs = zip(self[2:], (values, slopes, hessians, np.full(len(values), is_risk)), strict=True)
        return Quadratics(self.origin, self.basis, *map(np.concatenate, pairs))


def require_readable_risk(form: Form) -> None:
    """Raise `Obstacle` unless each term of the risk is quadratic, or convex and defined everywhere."""
    if not all(_is_quadratic(term.expression) or _has_tangents(term.scaled()) for term in form.risk_terms):
        raise Obstacle("a term of the risk is neither convex nor quadratic in the model")


class Outline:
    """The `quadratics` of a problem, which `refine` extends. Goals that cannot be read are left out."""

    def __init__(self, form: Form, models: Models, near: Array) -> None:
        self.variables, origin = form.model_variables, models.nearest(near)
        values, slopes, hessians = (np.zeros((0, *origin.shape * order)) for order in range(3))
        self.quadratics = Quadratics(origin, models.basis, values, slopes, hessians, np.zeros(0, dtype=bool))
        terms = [term.scaled() for term in form.risk_terms]
        self._risk = sum(terms, cp.Constant(0.0))
        self._risk_hessian = self._hessian(sum(filter(_is_quadratic, terms), cp.Constant(0.0)), 1.0)
        relations = [read_relation(goal) for goal in form.goals if not form.involves_leader(goal)]
        self._goals = [
            relation.expression
            for relation in relations
            if relation is not None
            and not relation.is_equality
            and (_is_quadratic(relation.expression) or _has_tangents(relation.expression))
        ]
        #: For each goal, the entries that `quadratics` holds exactly.
        self._is_stated = [np.zeros(goal.size, dtype=bool) for goal in self._goals]
        self._add(self._risk, 1.0, self._risk_hessian, origin, is_risk=True)
        self._add_goals(origin, -np.inf)

    def refine(self, theta: Array, tolerance: float) -> bool:
        """Add tangents where θ misses a goal or has its risk understated by `tolerance`; say if any were."""
        count = len(self.quadratics.values)
        stated = self.quadratics.at(theta)[0][self.quadratics.is_risk].max()
        if value_at(self._risk, unflatten(theta, self.variables)) > stated + tolerance:
            self._add(self._risk, 1.0, self._risk_hessian, theta, is_risk=True)
        self._add_goals(theta, 0.0)
        return len(self.quadratics.values) > count

    def _add_goals(self, theta: Array, above: float) -> None:
        for goal, is_stated in zip(self._goals, self._is_stated, strict=True):
            values = np.where(is_stated, -np.inf, value_at(goal, unflatten(theta, self.variables)).ravel())
            worst = np.argsort(-values, kind="stable")[: len(theta)]
            for entry in worst[values[worst] > above]:
                pick = (np.arange(goal.size) == entry).reshape(goal.shape) * 1.0
                is_stated[entry] = _is_quadratic(goal)
                self._add(goal, pick, self._hessian(goal, pick), theta, is_risk=False)

    def _add(
        self, node: cp.Expression, pick: Array | float, hessian: Array, theta: Array, is_risk: bool
    ) -> None:
        """Add the quadratic with this Hessian that touches `pick`·`node` at θ, lowered for rounding."""
        known, step = self.quadratics, self.quadratics.origin - theta
        slope = self._gradient(node, pick, theta)
        value = float(np.sum(pick * value_at(node, unflatten(theta, self.variables))))
        size = abs(value) + abs(slope) @ (abs(theta) + abs(step)) + abs(step) @ abs(hessian @ step)
        value += (slope + hessian @ step / 2) @ step - (len(theta) + 32) * EPSILON * size
        is_full = len(known.values) >= _MOST_QUADRATICS or known.hessians.size >= _MOST_ENTRIES
        # A goal that the equalities settle could be broken by their rounding alone.
        is_settled = not hessian.any() and np.linalg.norm(slope @ known.basis) <= 1e-9 * np.linalg.norm(slope)
        if np.isfinite(value) and not is_full and (is_risk or not is_settled):
            self.quadratics = known.plus([value], [slope + hessian @ step], [hessian], is_risk)

    def _gradient(self, node: cp.Expression, pick: Array | float, theta: Array) -> Array:
        return flatten(gradient_at(node, unflatten(theta, self.variables), pick), self.variables)

    def _hessian(self, node: cp.Expression, pick: Array | float) -> Array:
        """Return that of a quadratic, and 0 for anything else. A long step leaves no cancellation."""
        size, step = len(self.quadratics.origin), 2.0**100
        if node.is_affine() or not _is_quadratic(node):
            return np.zeros((size, size))
        hessian = np.array([self._gradient(node, pick, unit) for unit in step * np.eye(size)])
        hessian -= self._gradient(node, pick, np.zeros(size))
        return (hessian + hessian.T) / (2 * step)


def _is_quadratic(node: cp.Expression) -> bool:
    def expanded(item: cp.Expression) -> cp.Expression:
        norm = read_norm(item) if isinstance(item, cp.Power) and item.size == 1 else None
        return cp.sum_squares(norm.argument) if norm is not None and norm.kind == "squared" else item

    return degree(rewrite(node, expanded), {variable.id for variable in node.variables()}).total <= 2


def _has_tangents(node: cp.Expression) -> bool:
    return node.is_convex() and not any(constraint.variables() for constraint in node.domain)
