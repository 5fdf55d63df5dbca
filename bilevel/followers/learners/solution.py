"""A fit on plain arrays: its derivatives, its natural sizes, and what the data leave undetermined."""

from typing import Any

import numpy as np

from bilevel.arrays import Array
from bilevel.followers.learners.inverse import invert_hessian
from bilevel.followers.learners.sensitivity import Sensitivity
from bilevel.followers.learners.stationary import StationaryPoint


class Solution(StationaryPoint):
    """The minimiser of a smooth objective. Subclasses cover kinks and changes of coordinates."""

    #: What a smoothed fit's widths are multiples of. The next fit keeps it, so that the problem is the same.
    smoothing_unit: Any = None

    @property
    def sensitivity(self) -> Sensitivity:
        """Products with the Jacobian of `theta` in the data."""
        return Sensitivity(self)

    def scale(self) -> Array:
        """Return, for each entry of `theta`, the size at which its column alone moves the scores by one unit.

        That is unit · √n |x_j| / (|x_j|² + ridge/ℓ''), with centred, weighted norms. The unit is 1, or in a
        regression the typical residual, which no other column's effect changes.
        """
        weights, unit, curvature = self.data.weights, 1.0, 0.25
        if self.loss.is_residual:
            unit = self._typical_residual()
            curvature = float(np.diff(self.loss.derivative(np.array([-unit, unit]), np.zeros(2)))[0]) / (
                2 * unit
            )
        spreads, total = self.design.spreads(weights), weights.sum()
        spreads[spreads == 0] = total
        columns = unit * np.sqrt(total * spreads) / (spreads + (self.objective.ridge or 0.0) / curvature)
        return np.concatenate([np.tile(columns, self.intercept.size), np.full(self.intercept.size, unit)])

    def _typical_residual(self) -> float:
        _, y, weights = self.data
        shares, errors = weights / weights.sum(), self.scores - y
        level = np.sqrt(shares @ y**2)
        spread = np.sqrt(shares @ (y - shares @ y) ** 2) if self.design.fit_intercept else level
        if self.loss.facts.name == "squared":
            typical = np.sqrt(shares @ errors**2)
        else:  # A robust loss is chosen for data whose outliers would set the mean square.
            typical, spread = (
                np.median(np.abs(errors[weights > 0])),
                np.median(np.abs(y - np.median(y))) or spread,
            )
        # An exact fit has no residuals to go by, equal responses no spread, and a tiny unit hides ties.
        return float((max(typical, 1e-3 * spread, 1e-12 * level) if spread > 1e-14 * level else level) or 1.0)

    def free_directions(self) -> Array:
        """Return, as columns, the directions of `inner` along which the objective is flat."""
        weights = self.least_hessian_weights()
        if self.objective.ridge and (weights.any() or not self.loss.is_residual):
            return np.zeros((self.inner.size, 0))
        if weights is self.hessian_weights:
            return self.inverse.null
        return invert_hessian(
            self.design, weights, self.objective.penalty_curvature(self.design, self.inner)
        ).null

    def least_hessian_weights(self) -> Array:
        """Return `hessian_weights`, with 0 for rows at the edge of a straight piece of the loss.

        A fit at the end of a segment of equally good fits has such a row.
        """
        f, y, weights = self.scores, self.data.y, self.hessian_weights
        if f.ndim > 1 or self.loss.facts.self_concordance is not None:
            return weights
        step = 1e-7 * np.abs(f - y if self.loss.is_residual else f) + 1e-14 * np.abs(f)
        is_edge = (np.minimum(self.loss.curvature(f - step, y), self.loss.curvature(f + step, y)) == 0) & (
            weights > 0
        )
        return np.where(is_edge, 0.0, weights) if is_edge.any() else weights

    def undetermined(self) -> Array:
        """Return the free directions of `theta`, shape (p, k), with exact zeros for estimable entries."""
        free, design = self.free_directions(), self.design
        if not free.size:
            return np.zeros((self.coef.size + self.intercept.size, 0))
        free = free.reshape(design.q, -1, free.shape[1])
        directions = self.to_theta(free.reshape(*self.inner.shape, -1))
        if design.fit_intercept:
            # The intercept is a difference of terms that cancel where it is estimable.
            terms = np.abs(free[-1]) + np.tensordot(np.abs(design.centre), np.abs(free[:-1]), 1)
            intercepts = directions[self.coef.size :]
            intercepts[np.abs(intercepts) <= 1e-9 * terms] = 0.0
        return directions
