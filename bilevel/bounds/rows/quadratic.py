"""How far any k units can move the minimiser of a quadratic objective.

In the coordinates of an `Influence`, a set S adds b = Σ_S gᵢuᵢ to the gradient and takes G = -Σ_S hᵢuᵢuᵢᵀ
from the Hessian I. With aᵢ = c·uᵢ and λ < 1 above G's eigenvalues, c·φ falls by

    Σ_S gᵢaᵢ + (Gc)ᵀ(I - G)⁻¹b  ≤  Σ_S gᵢaᵢ + |t Gc + b/t|² / 4(1 - λ),    for any t > 0.

Rubinstein and Hopkins's ACRE (2024) bounds the first term, |Gc|, |b| and λ over a worst set each. Here both
terms become one score for each unit, so they share their worst set.
"""

from bisect import bisect_left
from collections.abc import Callable
from functools import cache, cached_property

import numpy as np

from bilevel.arrays import Array
from bilevel.bounds.rows.levels import Levels
from bilevel.bounds.rows.lost_curvature import LostCurvature
from bilevel.bounds.rows.subset_sums import PairSums, Work, group_sums, lengths_of, squared_norm, top_sum
from bilevel.followers.learners.influence import Influence, RowChanges

#: A bound over the sets of at most k units, as a function of k; NaN where there is none.
ByCount = Callable[[int], float]

#: With less than this share of the curvature left, rounding could be all of it.
_LEAST_CURVATURE = 1e-6
#: The share of the work that each of the many reweighted objectives gets.
_REWEIGHTED_WORK = 0.01
#: Keeps a ratio of two sizes finite where one is 0.
TINY = 1e-100


class QuadraticChange:
    """Bounds for sets of at most k ≤ `depth` units. With `levels`, every change must drop its rows.

    Attributes:
        lost_in_rows, lost_in_levels: The two parts of λ.
    """

    def __init__(
        self, influence: Influence, changes: RowChanges, depth: int, work: Work, levels: Levels | None = None
    ) -> None:
        self.influence, self.changes, self.levels = influence, changes, levels
        self._depth, self._work = depth, work
        self.lost_in_rows: ByCount = lambda k: 0.0
        if (losing := np.flatnonzero(changes.weights < 0)).size:
            vectors = influence.rows[changes.rows[losing]]
            vectors *= np.sqrt(-changes.weights[losing, None])
            self.lost_in_rows = cache(
                LostCurvature(changes.units[losing], changes.unit_count, vectors, depth, work)
            )
            del vectors  # The levels need the room.
        self.lost_in_levels = self.over_levels(lambda levels: levels.row_size**2)

    def left(self, k: int) -> float:
        """Return 1 - λ, or NaN if that is not safely positive."""
        left = 1 - self.lost_in_rows(k) - self.lost_in_levels(k)
        return left if left > _LEAST_CURVATURE else np.nan

    def reweighted(self, weights: Array) -> "QuadraticChange | None":
        """Return the bounds with other Hessian weights and the same gradients; None if those are singular."""
        influence, changes = self.influence.reweighted(weights), self.changes
        shares = changes.weights / (self.influence.weights[changes.rows] + TINY)
        changes = changes._replace(weights=shares * weights[changes.rows])
        work = self._work._replace(pairs=self._work.pairs * _REWEIGHTED_WORK)
        return QuadraticChange(influence, changes, self._depth, work) if influence.is_regular else None

    def by_unit(self, values: Array) -> Array:
        """Sum a value for each entry of `changes` over each unit."""
        return np.bincount(self.changes.units, values, self.changes.unit_count)

    def most(self, values: Array, k: int) -> float:
        """Return the largest sum of a value for each row over the rows of k units."""
        return top_sum(self.by_unit(values[self.changes.rows]), k)

    def over_levels(self, curve_of: Callable[[Levels], Array]) -> ByCount:
        """Bound the sum of a curve over the levels; 0 without them."""
        if (levels := self.levels) is None:
            return lambda k: 0.0
        curve = curve_of(levels)
        return cache(lambda k: levels.groups.knapsack(curve, k))

    def first_order(self, along: Array) -> Array:
        """Return each unit's Σ gᵢaᵢ."""
        return self.by_unit(self.changes.gradients * along[self.changes.rows])

    def fall(self, contrast: Array) -> ByCount:
        """Bound how far `contrast @ θ` falls."""
        along, levels = self.influence.along(contrast), self.levels
        first = self.first_order(along)
        if not self.changes.weights.any():
            return lambda k: top_sum(first, k)
        product = None if levels is None else levels.product(along, levels.residuals)
        sizes = [lengths_of(self._vectors(along, *mix)) for mix in ((0, 1), (1, 0))]
        of_gradient, of_contrast = (top_sum(size, self.typical) + TINY for size in sizes)
        t = np.sqrt(of_gradient / of_contrast)
        squares, of_levels = self._squared_length(along, t, 1 / t)

        def bound(k: int) -> float:
            if np.isnan(left := self.left(k)):
                return np.nan
            totals = []
            for scores in squares(k):
                # (x + y)² ≤ (x₀ + y)(x²/x₀ + y), for the lengths x through the rows and y through the levels.
                own, extra = np.sqrt(top_sum(scores, k)) + TINY, of_levels(k)
                scores = first + scores / own * (own + extra) / (4 * left)
                totals.append(self._top_sum(scores, product, k) + extra * (own + extra) / (4 * left))
            return min(totals)

        return bound

    @cached_property
    def gradient_length(self) -> ByCount:
        """A bound on |b|."""
        return self._length(np.zeros(len(self.influence.rows)), 0, 1)

    def contrast_length(self, along: Array) -> ByCount:
        """Bound |Gc|."""
        return self._length(along, 1, 0)

    @cached_property
    def typical(self) -> int:
        """The largest k with λ < ½, or 1. Free parameters are chosen for it; any choice gives a bound."""
        return max(bisect_left(range(1, self._depth + 1), True, key=lambda k: not self.left(k) > 0.5), 1)

    def _top_sum(self, scores: Array, curve: Array | None, k: int) -> float:
        """Bound the units' scores plus a curve of the levels, over one set."""
        if self.levels is None or curve is None:
            return top_sum(scores, k)
        groups = self.levels.groups
        return groups.knapsack(groups.top_sums(np.pad(scores, (0, len(curve) - len(scores)))) + curve, k)

    def _vectors(self, along: Array, of_contrast: float, of_gradient: float) -> Array:
        """Return each unit's part of `of_contrast` Gc + `of_gradient` b, shape (count, rank)."""
        changes = self.changes
        factors = of_gradient * changes.gradients - of_contrast * changes.weights * along[changes.rows]
        return group_sums(changes.units, changes.unit_count, factors, changes.rows, self.influence.rows)

    def _length(self, along: Array, of_contrast: float, of_gradient: float) -> ByCount:
        squares, of_levels = self._squared_length(along, of_contrast, of_gradient)
        return cache(lambda k: np.sqrt(min(top_sum(scores, k) for scores in squares(k))) + of_levels(k))

    def _squared_length(
        self, along: Array, of_contrast: float, of_gradient: float
    ) -> tuple[Callable[[int], list[Array]], ByCount]:
        """Return scores whose sums over S each bound |Σ_S `_vectors`|², and the length that levels add."""
        vectors = self._vectors(along, of_contrast, of_gradient)
        pairs = PairSums(vectors, self._depth, self._work)
        # |Σ_S v|² ≤ γ Σ_S s for any s > 0, where γ is the largest eigenvalue of Σ vvᵀ/s.
        shares = np.maximum(pairs.lengths, top_sum(pairs.lengths, self.typical) / self.typical) + TINY
        vectors /= np.sqrt(shares)[:, None]
        spectral = shares * squared_norm(vectors)

        def through(levels: Levels) -> Array:
            return levels.size(of_contrast * along + of_gradient * levels.residuals) * levels.row_size

        return lambda k: [pairs.at(k), spectral], self.over_levels(through)
