"""The loss of least squares."""

from dataclasses import dataclass

import cvxpy as cp
import numpy as np

from bilevel.arrays import Array
from bilevel.followers.learners.losses.base import Facts
from bilevel.followers.learners.losses.scalar import ResidualLoss


@dataclass(frozen=True)
class Squared(ResidualLoss):
    """(f - y)²."""

    facts = Facts(
        "squared",
        is_nonnegative=True,
        is_least_at_label=True,
        self_concordance=0.0,
        decrease_share=0.5,
    )
    formula, derivative_formula = "(fᵢ - yᵢ)²", "2 (fᵢ - yᵢ)"

    def phi(self, u: Array) -> Array:
        return u**2

    def phi_derivative(self, u: Array) -> Array:
        return 2 * u

    def phi_curvature(self, u: Array) -> Array:
        return np.full(u.shape, 2.0)

    def phi_expression(self, u: cp.Expression) -> cp.Expression:
        return cp.square(u)

    def phi_derivative_expression(self, u: cp.Expression) -> cp.Expression:
        return 2 * u

    def mean(self, X: Array, y: Array, coef: cp.Expression, intercept: cp.Expression) -> cp.Expression:
        return cp.sum_squares(X @ coef + intercept - y) / len(y)
