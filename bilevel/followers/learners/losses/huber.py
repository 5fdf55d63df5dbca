"""Huber's robust regression loss."""

from dataclasses import dataclass

import cvxpy as cp
import numpy as np

from bilevel.arrays import Array
from bilevel.followers.learners.data import read_number
from bilevel.followers.learners.losses.base import Facts
from bilevel.followers.learners.losses.scalar import ResidualLoss


@dataclass(frozen=True)
class Huber(ResidualLoss):
    """r² for a residual |r| ≤ M, and 2 M |r| - M² beyond, as `cp.huber`. M is in the units of y."""

    threshold: float = 1.0

    facts = Facts(is_nonnegative=True, is_least_at_label=True, decrease_share=1.0)
    formula, derivative_formula = "huber(fᵢ - yᵢ, M)", "2 clip(fᵢ - yᵢ, -M, M)"

    def __post_init__(self) -> None:
        object.__setattr__(self, "threshold", read_number(self.threshold, "threshold"))
        object.__setattr__(self, "definitions", (f"M = {self.threshold:g}",))

    def phi(self, u: Array) -> Array:
        clipped = np.clip(u, -self.threshold, self.threshold)
        return clipped * (2 * u - clipped)

    def phi_derivative(self, u: Array) -> Array:
        return 2 * np.clip(u, -self.threshold, self.threshold)

    def phi_curvature(self, u: Array) -> Array:
        return 2.0 * (np.abs(u) <= self.threshold)

    def phi_expression(self, u: cp.Expression) -> cp.Expression:
        return cp.huber(u, self.threshold)

    def phi_derivative_expression(self, u: cp.Expression) -> cp.Expression:
        return 2 * cp.minimum(cp.maximum(u, -self.threshold), self.threshold)
