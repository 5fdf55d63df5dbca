"""Confine the weights of a classifier to a box, which gives L the curvature that a large attack denies it.

Between limits l and u, (a·δ - l)(a·δ - u) ≤ 0 is a goal with curvature along a. Each limit is itself a
bound of the same kind: on the risk ±a·δ, over the attacks with E ≤ `reach` and the box so far.
"""

from typing import NamedTuple

import numpy as np

from bilevel.arrays import Array
from bilevel.bounds.free.goals import Quadratics
from bilevel.bounds.free.lagrangian import Lagrangian, Multipliers
from bilevel.bounds.table import EditTable


class Slabs(NamedTuple):
    """Every attack that meets `goals` with E ≤ `reach` has normals @ δ ≥ floors.

    The second half of the normals is minus the first.
    """

    table: EditTable
    goals: Quadratics
    normals: Array
    floors: Array
    reach: float = np.inf

    @classmethod
    def around_any_fit(cls, table: EditTable, goals: Quadratics, axes: Array) -> "Slabs":
        """Return the box along these axes, shape (k, d), that holds the ball of `Lagrangian.most_support`."""
        axes = axes / np.linalg.norm(axes, axis=1, keepdims=True)  # Or a short one's square could underflow.
        normals = np.pad(np.vstack([axes, -axes]), ((0, 0), (0, 1)))
        radius = 1.001 * np.sqrt(Lagrangian(table, goals).most_support) * np.linalg.norm(normals, axis=1)
        return cls(table, goals, normals, -radius - normals @ goals.origin)

    @property
    def widths(self) -> Array:
        """The distance between the limits on each axis. If one is negative, there is no such attack."""
        return np.asarray(-self.floors.reshape(2, -1).sum(axis=0))

    def lagrangian(self, side: int | None = None) -> Lagrangian:
        """Return L with the box among its goals; for a side, with its normal in place of the risk."""
        goals, (lower, negated) = self.goals, self.floors.reshape(2, -1)
        if side is not None:
            is_goal = ~goals.is_risk
            slopes = np.where(is_goal[:, None], goals.slopes, self.normals[side])
            hessians = goals.hessians * is_goal[:, None, None]
            goals = goals._replace(values=goals.values * is_goal, slopes=slopes, hessians=hessians)
        axes = self.normals[: len(lower)]
        squares = 2 * axes[:, :, None] * axes[:, None, :]
        return Lagrangian(
            self.table, goals.plus(-lower * negated, (negated - lower)[:, None] * axes, squares)
        )

    def narrowed(self, side: int, multipliers: Multipliers) -> "Slabs":
        """Return the box with this side moved in as far as the multipliers prove."""
        floors, owed = self.floors.copy(), multipliers.price * multipliers.reach
        floor = self.lagrangian(side).bound(multipliers) - owed
        if not (multipliers.reach > 0 and np.isfinite(floor)):
            return self
        floors[side] = max(floors[side], floor - 1e-12 * (abs(floor) + owed))
        return self._replace(floors=floors, reach=min(self.reach, multipliers.reach))
