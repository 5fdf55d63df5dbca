"""How far any k dropped or relabelled units can move a logistic regression.

Suppose that no row's score moves by more than its *reach*. On its way the row then has a least mean
curvature, and the new fit lies in an ellipsoid of the quadratic objective with those curvatures. If that
ellipsoid keeps each score strictly within its reach, convexity shows that the supposition was true.

Stationarity then gives -c·φ = c·b - (Gc)·φ + Σ wᵢaᵢρᵢ, where ρᵢ is the remainder of ℓ′ after its tangent.
Each row's remainder has the sign of its ℓ‴, so only about half of the rows can help the attacker.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from bilevel.arrays import Array
from bilevel.bounds.rows.quadratic import TINY, ByCount, QuadraticChange
from bilevel.bounds.rows.subset_sums import squared_norm, top_sum

#: ℓ‴ is largest at minus this score, and least at it.
_STEEPEST = np.log(2 + np.sqrt(3))
#: The ends of the nested intervals over which the remainder's integral is bounded.
_SHARES = np.arange(1, 5) / 4
#: A reach is supposed this much longer than the last ellipsoid asks, at most so many times for one k.
_GROWTH, _ATTEMPTS = 1.1, 12
#: Below this reach, a difference of ℓ′ loses too many digits.
_SHORTEST = 1e-4


class Ellipsoid(NamedTuple):
    """It holds the new fit: a ball of this `radius` in the coordinates of `change`."""

    change: QuadraticChange
    radius: float

    @property
    def reach(self) -> Array:
        """How far each row's score can move."""
        return np.sqrt(self.change.influence.leverages) * self.radius


def curvature(scores: Array) -> Array:
    """Return ℓ″."""
    tail = expit(-np.abs(scores))
    return tail * (1 - tail)


class LogisticChange:
    """Bounds about the point with these `scores`, where the clean objective has this `gradient` in φ."""

    def __init__(self, change: QuadraticChange, scores: Array, weights: Array, gradient: Array) -> None:
        self._change, self._scores, self._weights, self._gradient = change, scores, weights, gradient
        #: The reaches that were supposed with success, each with its quadratic objective.
        self._supposed: list[tuple[Array, QuadraticChange]] = []
        self.ellipsoid = cache(self._find_ellipsoid)

    def fall(self, contrast: Array) -> ByCount:
        """Bound how far `contrast @ θ` falls."""
        clean = self._change.influence
        along, drift = clean.along(contrast), float(contrast @ clean.basis @ self._gradient)
        first = self._change.first_order(along)

        @cache
        def contrast_length(change: QuadraticChange) -> ByCount:
            return change.contrast_length(along * clean.weights / (change.influence.weights + TINY))

        def bound(k: int) -> float:
            if (around := self.ellipsoid(k)) is None:
                return np.nan
            second = contrast_length(around.change)(k) * around.radius + self._remainder(along, around)
            return drift + top_sum(first, k) + second

        return bound

    def curvatures(self, around: Ellipsoid) -> tuple[Array, Array]:
        """Return each row's least and largest weighted ℓ″ in the ellipsoid."""
        sizes, reach = np.abs(self._scores), around.reach
        return self._weights * curvature(sizes + reach), self._weights * curvature(
            np.maximum(sizes - reach, 0)
        )

    def _find_ellipsoid(self, k: int) -> Ellipsoid | None:
        around = self._around(self._change, k)
        for reach, change in self._supposed:
            if ((around := self._around(change, k)).reach < reach).all():
                return around
        for _ in range(_ATTEMPTS):
            reach = np.maximum(_GROWTH * around.reach, _SHORTEST)
            if np.isnan(around.radius) or (flatter := self._change.reweighted(self._means(reach))) is None:
                break
            if ((around := self._around(flatter, k)).reach < reach).all():
                self._supposed = [*self._supposed[-1:], (reach, flatter)]
                return around
        return None

    def _around(self, change: QuadraticChange, k: int) -> Ellipsoid:
        turn = change.influence.turn
        # The clean objective's bound on |b| has had more work put into it.
        length = min(
            change.gradient_length(k), self._change.gradient_length(k) * float(squared_norm(turn)) ** 0.5
        )
        return Ellipsoid(change, (length + float(np.linalg.norm(self._gradient @ turn))) / change.left(k))

    def _means(self, reach: Array) -> Array:
        """Return the least mean of the weighted ℓ″ over a move within reach: the longest, away from 0."""
        sizes = np.abs(self._scores)
        return self._weights * (expit(-sizes) - expit(-sizes - reach)) / reach

    def _remainder(self, along: Array, around: Ellipsoid) -> float:
        """Bound Σ wᵢaᵢρᵢ, where ρ = δ² ∫₀¹ (1 - s) ℓ‴(f + sδ) ds. ℓ‴ is odd, so a's sign goes to f."""
        scores, reach = np.sign(along) * self._scores, around.reach
        parts = -np.diff((1 - np.append(0, _SHARES)) ** 2) / 2
        most = sum(
            part * _most_third(scores, share * reach) for part, share in zip(parts, _SHARES, strict=True)
        )
        factors = self._weights * np.abs(along) * np.maximum(most, 0)
        return (
            float(squared_norm(around.change.influence.rows * np.sqrt(factors)[:, None])) * around.radius**2
        )


def _most_third(scores: Array, reach: Array) -> Array:
    """Return the largest ℓ‴ within `reach` of each score: nearest to its peak, or at the upper end."""
    places = np.clip(-_STEEPEST, scores - reach, scores + reach), scores + reach
    return np.maximum(*(-curvature(place) * np.tanh(place / 2) for place in places))
