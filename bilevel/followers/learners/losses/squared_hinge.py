"""The loss of LIBLINEAR's default support vector machine."""

from dataclasses import dataclass

import cvxpy as cp
import numpy as np

from bilevel.arrays import Array
from bilevel.followers.learners.losses.base import Facts
from bilevel.followers.learners.losses.scalar import MarginLoss


@dataclass(frozen=True)
class SquaredHinge(MarginLoss):
    """max(0, 1 - y f)²."""

    facts = Facts(is_nonnegative=True, is_least_at_label=True, decrease_share=0.5)
    definitions = ("φ(m) = max(0, 1 - m)²",)

    def phi(self, u: Array) -> Array:
        return np.maximum(1 - u, 0) ** 2

    def phi_derivative(self, u: Array) -> Array:
        return -2 * np.maximum(1 - u, 0)

    def phi_curvature(self, u: Array) -> Array:
        return 2.0 * (u < 1)

    def phi_expression(self, u: cp.Expression) -> cp.Expression:
        return cp.square(cp.pos(1 - u))

    def phi_derivative_expression(self, u: cp.Expression) -> cp.Expression:
        return -2 * cp.pos(1 - u)
