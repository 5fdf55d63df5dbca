r"""The variance of an estimate, and its partial derivatives in each row's parts.

In the notation of `regression`, and before a library's small-sample factors, it is

    classical: Σ wᵢdᵢaᵢ², for least squares times Σ wᵢrᵢeᵢ with the residuals e
    robust:    Σ wᵢ(aᵢrᵢ)² / (1 - hᵢ)^(2 power)
    clustered: Σ_g (Σ_{i in g} wᵢaᵢrᵢ)²; for two ways, the sum of theirs less that of their intersection
"""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from bilevel.arrays import Array
from bilevel.audits.formulas.libraries.base import Counts, ErrorConvention
from bilevel.errors import NoResponseError

#: A row whose 1 - h is below this has a parameter of its own, and its scaled residual is 0/0.
_LEAST_PIVOT = 1e-10


class ScoreVectors(NamedTuple):
    """Each row's w, a, r, d, e and h."""

    weights: Array
    along: Array
    residuals: Array
    curvatures: Array
    errors: Array
    leverages: Array


class Variance:
    """The variance at one fit.

    Attributes:
        by_weight, by_along, by_residual, by_curvature: Its derivatives in each w, a, r and d, with the
            others held, as are the leverages and the small-sample factors.
    """

    def __init__(
        self, convention: ErrorConvention, counts: Counts, clusters: list[Array], rows: ScoreVectors
    ) -> None:
        self._factors, self._clusters = convention.factors(counts), clusters
        if not np.isfinite(self._factors).all():
            raise NoResponseError("There are too few rows or clusters for a standard error.")
        w, a, r, d, e, h = rows
        self._scores, factor = a * r, float(self._factors[0])
        self.by_curvature = np.zeros(len(w))
        if convention.kind == "classical":
            core, noise = w @ (d * a**2), w @ (r * e) if convention.estimates_noise else 1.0
            self.value = float(factor * noise * core)
            self.by_weight = factor * (noise * d * a**2 + core * r * e)
            self.by_along, self.by_curvature = 2 * factor * noise * w * d * a, factor * noise * w * a**2
            self.by_residual = 2 * factor * core * w * e
            return
        if convention.kind == "robust":
            if (w * h > 1 - _LEAST_PIVOT).any():
                raise NoResponseError(
                    "A row has a parameter to itself, so HC2 and HC3 are undefined. Use HC1."
                )
            totals = (
                factor * self._scores / np.maximum(1 - h, _LEAST_PIVOT) ** (2 * convention.leverage_power)
            )
            self.by_weight = totals * self._scores
        else:
            sums = (np.bincount(codes, w * self._scores)[codes] for codes in clusters)
            totals = sum(share * own for share, own in zip(self._factors, sums, strict=True))
            self.by_weight = 2 * totals * self._scores
        self.value = float(totals @ (w * self._scores))
        self.by_along, self.by_residual = 2 * w * totals * r, 2 * w * totals * a
        if self.value < 0:
            raise NoResponseError("The two-way clustered variance is negative. Cluster one way.")

    def second_order(self, steps: Array, members: sp.csc_array) -> Array | float:
        """Return what the squares of the clusters' sums add when each move makes its rows' `steps`."""
        rows, total = np.arange(len(steps)), 0.0
        for factor, codes in zip(self._factors, self._clusters, strict=False):
            changes = sp.csr_array((steps * self._scores[rows], (codes[rows], rows))) @ members
            total += factor * changes.power(2).sum(axis=0)
        return total
