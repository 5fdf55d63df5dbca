r"""How far k written rows, with any values within their ranges, can move a least-squares estimate.

Whiten the weighted design so that its rows uᵢ give Σ uᵢuᵢᵀ = I. The estimate is cᵀβ, aᵢ = cᵀuᵢ, and eᵢ is a
residual. Adding rows V with residuals r to a fit with Hessian H moves it by cᵀH⁻¹Vᵀ(I + VH⁻¹Vᵀ)⁻¹r, which is
at most ‖VH⁻¹c‖ ‖r‖, and at most √(cᵀH⁻¹c) ‖r‖ / 2.

An edit first drops a set S, which takes D = Σ_S uᵢuᵢᵀ from the Hessian. Let λ, A and E be the sums of the k
largest ‖uᵢ‖², aᵢ² and eᵢ², so that D ⪯ λI. While λ < 1, β moves by φ = -(I - D)⁻¹ Σ_S eᵢuᵢ, and

    ‖φ‖ ≤ √(λE) / (1 - λ),    ‖(I - D)⁻¹c - c‖ ≤ √(λA) / (1 - λ),    |cᵀφ + Σ_S aᵢeᵢ| ≤ λ√(AE) / (1 - λ).
"""

from typing import NamedTuple

import numpy as np

from bilevel.arrays import Array
from bilevel.followers.learners.influence import Influence

#: No bound is given once less than this share of the curvature is sure to remain.
_LEAST_CURVATURE = 1e-6


class WritableRows(NamedTuple):
    """The rows that could be written: each term's columns lie in the convex hull of that term's corners.

    Attributes:
        terms: For each term, the positions of its columns in the design, and its corners as rows.
        responses: Values between which the response lies.
    """

    terms: list[tuple[list[int], Array]]
    responses: Array

    def span(self, direction: Array) -> Array:
        """Return bounds (low, high) on `row @ direction`."""
        parts = [corners @ direction[columns] for columns, corners in self.terms]
        return np.sum([(part.min(), part.max()) for part in parts], axis=0)

    def longest(self, basis: Array) -> float:
        """Return a bound on the length of `row @ basis`."""
        parts = [corners @ basis[columns] for columns, corners in self.terms]
        radii = [np.linalg.norm(part - part.mean(axis=0), axis=1).max() for part in parts]
        return float(np.linalg.norm(sum(part.mean(axis=0) for part in parts)) + sum(radii))


class WrittenReach(NamedTuple):
    """Bounds on the estimate and on √(RSS cᵀH⁻¹c), after k = 0, 1, ... rows; NaN where there are none."""

    low: Array
    high: Array
    least_error: Array
    largest_error: Array


def written_reach(
    X: Array, y: Array, weights: Array, contrast: Array, rows: WritableRows, most: int, *, replace: bool
) -> WrittenReach | None:
    """Bound the fit after up to `most` rows are added, or `replace` others. Each has the weight of some row.

    Return None if X lacks full rank, since a new row could then add a coefficient.
    """
    influence, roots, count = Influence(X, weights), np.sqrt(weights), np.arange(most + 1)
    if influence.null.size:
        return None
    coef, residuals = influence.fit(y)
    a, e = roots * influence.along(contrast), roots * residuals

    def largest_sums(values: Array) -> Array:
        sums = np.r_[0.0, np.sort(np.maximum(values, 0))[::-1].cumsum()]
        return sums[np.minimum(count * replace, len(values))]

    lost, A, E = (largest_sums(values) for values in (weights * influence.leverages, a**2, e**2))
    left = np.where(lost < 1 - _LEAST_CURVATURE, 1 - lost, np.nan)
    spread, remainder = a @ a + A / left, lost * np.sqrt(A * E) / left
    # The largest |a|, |e| and ‖u‖ of a new row.
    lowest, highest = rows.span(coef)
    new_a = roots.max() * np.abs(rows.span(influence.basis @ (contrast @ influence.basis))).max()
    new_e = roots.max() * max(rows.responses.max() - lowest, highest - rows.responses.min())
    length = roots.max() * rows.longest(influence.basis)
    leverage = np.minimum(np.sqrt(count) * (new_a + length * np.sqrt(lost * A) / left), np.sqrt(spread) / 2)
    shift = leverage * np.sqrt(count) * (new_e + length * np.sqrt(lost * E) / left) + remainder
    least = np.maximum(e @ e - E / left, 0) * np.maximum(a @ a - count * new_a**2, 0)
    return WrittenReach(
        contrast @ coef - largest_sums(a * e) - shift,
        contrast @ coef + largest_sums(-a * e) + shift,
        np.sqrt(least),
        np.sqrt((e @ e + count * new_e**2) * spread),
    )
