"""How far dropping any k units can move a standard error, without its small-sample factor.

After the drop the fit has moved by φ, and H⁻¹c by ψ = H⁻¹(I - H)c. Row i then has aᵢ + uᵢ·ψ in place of aᵢ,
and its residual is less by uᵢ·φ; the means of an absorbed level shift both. Each bound is the first-order
effect of the worst k units, plus bounds on what these moves add.
"""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from bilevel.arrays import Array
from bilevel.bounds.rows.logistic import LogisticChange
from bilevel.bounds.rows.quadratic import TINY, ByCount, QuadraticChange
from bilevel.bounds.rows.subset_sums import Groups, group_norms, group_sums, squared_norm, top_sum


class ErrorRange(NamedTuple):
    """Bounds from both sides; NaN where there is none."""

    low: float = np.nan
    high: float = np.nan


class _Moves(NamedTuple):
    """Bounds on |φ| and |ψ|, and on what a change in the loss's curvature adds to the clusters' scores."""

    phi: float
    psi: float
    drift: float = 0.0


def classical(
    change: QuadraticChange, contrast: Array, residuals: Array, logistic: LogisticChange | None
) -> Callable[[int], ErrorRange]:
    """Bound √(cᵀH⁻¹c); for least squares, times the root of the residual sum of squares.

    `residuals` are minus the rows' weighted ℓ′.
    """
    if logistic is not None:
        return lambda k: _logistic_classical(change, contrast, logistic, k)
    most, squares = _most_spread(change, contrast), _squares(change, residuals)
    spread = np.sum((contrast @ change.influence.basis) ** 2)
    of_levels = change.over_levels(lambda levels: levels.size(levels.residuals) ** 2)

    def bound(k: int) -> ErrorRange:
        lost = change.most(squares, k) + of_levels(k) + change.gradient_length(k) ** 2 / change.left(k)
        return ErrorRange(
            np.sqrt(spread * np.maximum(squares.sum() - lost, 0)), np.sqrt(most(k) * squares.sum())
        )

    return bound


def sandwich(
    change: QuadraticChange,
    contrast: Array,
    residuals: Array,
    logistic: LogisticChange | None,
    clusters: Array,
) -> Callable[[int], ErrorRange]:
    """Bound the length of the vector that has each cluster's sum of aᵢ times the residual."""
    U, weights, along = change.influence.rows, change.influence.weights, change.influence.along(contrast)
    scores, count = _ClusterScores(change, clusters, along * residuals), clusters.max() + 1
    by_residuals, by_along = (
        np.sqrt(squared_norm(group_sums(clusters, count, factors, np.arange(len(U)), U)))
        for factors in (residuals, weights * along)
    )
    leverage = np.sqrt(group_norms(clusters, count, U * np.sqrt(weights)[:, None]).max())
    squares, spreads = _squares(change, residuals), weights * along**2
    level_squares = change.over_levels(lambda levels: levels.size(levels.residuals) ** 2)
    level_spread = change.over_levels(lambda levels: levels.size(along) ** 2)
    splits_levels = change.levels is not None and not change.levels.lie_within(clusters)
    contrast_length = change.contrast_length(along)

    def bound(k: int) -> ErrorRange:
        if logistic is None:
            moves = _Moves(change.gradient_length(k) / change.left(k), contrast_length(k) / change.left(k))
        else:
            moves = _logistic_moves(change, along, clusters, logistic, k, contrast_length(k))
        phi, psi, drift = moves
        drift += by_residuals * psi + by_along * phi + leverage * psi * phi
        if scores.splits_clusters:
            lost = np.sqrt(change.most(squares, k)) * psi + np.sqrt(change.most(spreads, k)) * phi
            drift += np.sqrt(change.lost_in_rows(k)) * lost
        # The lengths of the shifts of the levels' means, in a and in the residuals.
        mu = np.sqrt(level_spread(k)) + np.sqrt(change.lost_in_levels(k)) * psi
        nu = np.sqrt(level_squares(k)) + np.sqrt(change.lost_in_levels(k)) * phi
        drift += mu * nu
        if splits_levels:
            drift += mu * (_longest(clusters, squares) + leverage * phi)
            drift += nu * (_longest(clusters, spreads) + leverage * psi)
        low, high = scores.length(k)
        return ErrorRange(np.maximum(low - drift, 0), high + drift)

    return bound


def _most_spread(change: QuadraticChange, contrast: Array) -> ByCount:
    """Bound cᵀH⁻¹c = cᵀc + cᵀGc + (Gc)ᵀ(I - G)⁻¹Gc."""
    along, spread = change.influence.along(contrast), np.sum((contrast @ change.influence.basis) ** 2)
    spreads, length = change.influence.weights * along**2, change.contrast_length(along)
    of_levels = change.over_levels(lambda levels: levels.size(along) ** 2)
    return lambda k: spread + change.most(spreads, k) + of_levels(k) + length(k) ** 2 / change.left(k)


def _logistic_classical(
    change: QuadraticChange, contrast: Array, logistic: LogisticChange, k: int
) -> ErrorRange:
    """The new Hessian lies between those with each row's least and largest curvature."""
    if (around := logistic.ellipsoid(k)) is None:
        return ErrorRange()
    flattest, steepest = (change.reweighted(weights) for weights in logistic.curvatures(around))
    if flattest is None or steepest is None:
        return ErrorRange()
    return ErrorRange(
        float(np.linalg.norm(contrast @ steepest.influence.basis)),
        np.sqrt(_most_spread(flattest, contrast)(k)),
    )


def _logistic_moves(
    change: QuadraticChange, along: Array, clusters: Array, logistic: LogisticChange, k: int, length: float
) -> _Moves:
    """`length` bounds |Gc|. The Hessian also changes by the rows' deviations from their clean curvature."""
    if (around := logistic.ellipsoid(k)) is None:
        return _Moves(np.nan, np.nan)
    (least, most), clean = logistic.curvatures(around), change.influence
    if (flattest := change.reweighted(least)) is None:
        return _Moves(np.nan, np.nan)
    deviations = np.maximum(clean.weights - least, most - clean.weights)
    bend = np.sqrt(squared_norm(clean.rows * np.sqrt(deviations)[:, None]))
    phi = around.radius * float(squared_norm(around.change.influence.turn)) ** 0.5
    psi = (
        (length + bend * np.sqrt(deviations @ along**2))
        * squared_norm(flattest.influence.turn)
        / flattest.left(k)
    )
    return _Moves(phi, psi, (_longest(clusters, deviations * along**2) + bend * psi) * bend * phi)


def _squares(change: QuadraticChange, residuals: Array) -> Array:
    return residuals**2 / (change.influence.weights + TINY)


def _longest(clusters: Array, squares: Array) -> float:
    return float(np.sqrt(np.bincount(clusters, squares).max()))


class _ClusterScores:
    """The clusters' sums T of the rows' `scores`, from which a set S takes Σ_S tⱼ, the units' own sums."""

    def __init__(self, change: QuadraticChange, clusters: Array, scores: Array) -> None:
        changes = change.changes
        self._count, self._totals = changes.unit_count, np.bincount(clusters, scores)
        places, shape = (changes.units, clusters[changes.rows]), (changes.unit_count, len(self._totals))
        parts = sp.coo_array((scores[changes.rows], places), shape)
        parts.sum_duplicates()
        self._parts, self._clusters = parts, Groups(parts.col)
        self._is_alone = self._clusters.sizes[parts.col] == 1
        is_touched = np.bincount(parts.col, minlength=shape[1]) > 0
        #: Whether some set takes only a part of a cluster.
        self.splits_clusters = not self._is_alone.all() or is_touched[np.delete(clusters, changes.rows)].any()

    @cached_property
    def _curves(self) -> list[Array]:
        return [self._clusters.top_sums(np.maximum(sign * self._parts.data, 0)) for sign in (1, -1)]

    def length(self, k: int) -> ErrorRange:
        """Bound |T - Σ_S tⱼ|, whose square is |T|² - 2 T·Σ_S tⱼ + |Σ_S tⱼ|²."""
        own, linear = self._parts.data, 2 * self._totals[self._parts.col] * self._parts.data
        alike = np.abs(own) * np.where(own > 0, *(self._clusters.at(curve, k) for curve in self._curves))
        less, more = (
            top_sum(np.bincount(self._parts.row, values, self._count), k)
            for values in (linear - own**2 * self._is_alone, alike - linear)
        )
        square = float(self._totals @ self._totals)
        return ErrorRange(np.sqrt(max(square - less, 0)), np.sqrt(square + more))
