"""Losses that are a function φ of one number: the margin y f, or the residual f - y."""

from abc import abstractmethod
from collections.abc import Callable

import cvxpy as cp
import numpy as np

from bilevel.arrays import Array
from bilevel.expressions.elementwise import NumericFunction
from bilevel.followers.learners.losses.base import Loss, margin_expression


class ScalarLoss(Loss):
    """A loss given by a convex φ with a continuous derivative."""

    @abstractmethod
    def phi(self, u: Array) -> Array:
        """Return φ(u)."""

    @abstractmethod
    def phi_derivative(self, u: Array) -> Array:
        """Return φ'(u)."""

    @abstractmethod
    def phi_curvature(self, u: Array) -> Array:
        """Return φ″(u); where it jumps, that of either side."""

    def phi_expression(self, u: cp.Expression) -> cp.Expression:
        """Return φ(u) in cvxpy. By default no solver can take it."""
        return NumericFunction(
            type(self).__name__, self.phi, [self.phi_derivative], u, is_nonnegative=self.facts.is_nonnegative
        )

    def phi_derivative_expression(self, u: cp.Expression) -> cp.Expression:
        """Return φ'(u) in cvxpy. It need not be DCP. By default no solver can take it."""
        return NumericFunction(f"{type(self).__name__}'", self.phi_derivative, [self.phi_curvature], u)


class ResidualLoss(ScalarLoss):
    """The regression loss φ(f - y)."""

    is_residual = True
    formula, derivative_formula = "φ(fᵢ - yᵢ)", "φ'(fᵢ - yᵢ)"

    def value(self, scores: Array, y: Array) -> Array:
        return self.phi(scores - y)

    def derivative(self, scores: Array, y: Array) -> Array:
        return self.phi_derivative(scores - y)

    def curvature(self, scores: Array, y: Array) -> Array:
        return self.phi_curvature(scores - y)

    def expression(self, scores: cp.Expression, y: Array) -> cp.Expression:
        return self.phi_expression(scores - y)

    def derivative_expression(self, scores: cp.Expression, y: cp.Expression) -> cp.Expression:
        return self.phi_derivative_expression(scores - y)


class MarginLoss(ScalarLoss):
    """The classification loss φ(y f), for labels ±1."""

    is_classification, label_range = True, (-1.0, 1.0)
    formula, derivative_formula = "φ(yᵢ fᵢ)", "yᵢ φ'(yᵢ fᵢ)"

    def value(self, scores: Array, y: Array) -> Array:
        return _mixture(lambda signs: self.phi(signs * scores), y)

    def derivative(self, scores: Array, y: Array) -> Array:
        return _mixture(lambda signs: signs * self.phi_derivative(signs * scores), y)

    def curvature(self, scores: Array, y: Array) -> Array:
        return _mixture(lambda signs: self.phi_curvature(signs * scores), y)

    def expression(self, scores: cp.Expression, y: Array) -> cp.Expression:
        return self.phi_expression(cp.multiply(y, scores))

    def derivative_expression(self, scores: cp.Expression, y: cp.Expression) -> cp.Expression:
        slope = self.phi_derivative_expression
        if not y.variables():
            return cp.multiply(y, slope(cp.multiply(y, scores)))
        return cp.multiply((1 + y) / 2, slope(scores)) - cp.multiply((1 - y) / 2, slope(-scores))

    def mean(self, X: Array, y: Array, coef: cp.Expression, intercept: cp.Expression) -> cp.Expression:
        return cp.sum(self.phi_expression(margin_expression(X, y, coef, intercept))) / len(y)


def _mixture(of_signs: Callable[[Array], Array], y: Array) -> Array:
    """Extend a function of labels ±1 linearly to the fractions between them."""
    signs = np.where(y > 0, 1.0, -1.0)
    own, other_share = of_signs(signs), np.maximum(1 - np.abs(y), 0) / 2
    if not other_share.any():
        return own
    # A row that is wholly of one class is not asked for the other's loss, which may overflow.
    return (1 - other_share) * own + other_share * of_signs(np.where(other_share > 0, -signs, signs))
