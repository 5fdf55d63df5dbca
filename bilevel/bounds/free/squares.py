"""Least squares has little or no penalty, so L must get its curvature in θ from the rows.

With w° the origin's weights, ξ = p - m - w°·u equals (w - w°)·u. So every attack with E ≤ `reach` has

    Σ ξ²/κ ≤ 2 reach |w - w°|²,

which joins L with the weight γ/2. Minimising over u then leaves one more square for each row.
"""

import numpy as np

from bilevel.arrays import Array
from bilevel.bounds.base import EPSILON
from bilevel.bounds.free.lagrangian import Expansion, Lagrangian, Multipliers
from bilevel.bounds.free.parabolas import Parabolas


class SquaresLagrangian(Lagrangian):
    """L with that term. Its bound holds for the attacks with E ≤ `reach`."""

    def expand(self, multipliers: Multipliers, rows: Parabolas) -> Expansion:
        base, (weights, xi, by_alpha, by_theta) = (
            super().expand(multipliers, rows),
            self._squares(multipliers, rows),
        )
        omega, *_ = self.padded()
        cost = 2 * multipliers.gamma * multipliers.reach if multipliers.gamma > 0 else 0.0
        return Expansion(
            value=base.value + np.sum(weights * xi**2) / 2,
            gradient=base.gradient - (weights * xi) @ by_theta,
            hessian=base.hessian + (by_theta.T * weights) @ by_theta - np.diag(max(cost, 0.0) * omega),
            slopes=base.slopes + weights * xi * by_alpha,
            curvatures=base.curvatures + weights * by_alpha**2,
            couplings=base.couplings @ base.directions + (weights * by_alpha)[:, None] * by_theta,
            directions=np.eye(len(omega)),
        )

    def rounding(self, multipliers: Multipliers, rows: Parabolas) -> Expansion:
        base, (weights, xi, by_alpha, by_theta) = (
            super().rounding(multipliers, rows),
            self._squares(multipliers, rows),
        )
        n, size = by_theta.shape
        summed = (n + size + 64) * EPSILON
        sizes = self.table.margin_sizes(self.goals.origin) + np.abs(multipliers.rows[0]) + np.abs(xi)
        in_xi = weights * ((size + 64) * EPSILON * sizes + summed * np.abs(xi))
        return base._replace(
            value=base.value + in_xi @ (np.abs(xi) + summed * sizes),
            gradient=base.gradient + in_xi @ np.abs(by_theta),
            hessian=base.hessian + np.diag(4 * size * summed * weights @ by_theta**2),
            slopes=base.slopes + in_xi * np.abs(by_alpha),
            curvatures=base.curvatures + summed * weights * by_alpha**2,
        )

    def _squares(self, multipliers: Multipliers, rows: Parabolas) -> tuple[Array, Array, Array, Array]:
        """Return each square's weight, its ξ at u = k (αv + πw), and the slopes of that in α and in -θ."""
        table, gamma = self.table, max(multipliers.gamma, 0.0)
        omega, v, w = self.padded(multipliers.v, self.goals.origin)
        k, vw, ww = table.inverse_cost / self.effort_weight(multipliers), omega * v @ w, omega * w @ w
        # A row that cannot move has ξ = 0, and may take any weight.
        kappa = np.where(table.inverse_cost > 0, table.inverse_cost, table.typical_inverse_cost / 100)
        xi = multipliers.rows[0] - self.margins - k * (rows.alpha * vw + rows.pi * ww)
        by_theta = np.column_stack([table.X, np.ones(len(k))]) + np.outer(k * rows.pi, omega * w)
        return gamma / (kappa + gamma * k * ww), xi, -1 / table.caps - k * vw, by_theta
