"""A bound λ on the eigenvalues of G = Σ_S G_j, the part of the Hessian I that any k units take with them."""

import numpy as np

from bilevel.arrays import Array
from bilevel.bounds.rows.subset_sums import PairSums, Work, group_norms, top_sum
from bilevel.followers.learners.design import row_blocks
from bilevel.followers.learners.influence import equal_sized

#: The most numbers in the matrices G_j of groups: 80 MB.
_MOST_ENTRIES = 10_000_000
#: The multiplications that take as long as one pair of `Work`.
_PRODUCTS_A_PAIR = 100


class LostCurvature:
    """The least of four bounds. G_j is Σ vvᵀ over the `vectors` whose entry of the rising `units` is j.

    They are the sum of the units' own norms; the Frobenius norm of G; Gershgorin's discs of the hat matrix
    on S; and, for single rows, k/m + √(kμ), where μ is the squared norm of the m centred G_j as vectors.
    """

    def __init__(self, units: Array, count: int, vectors: Array, depth: int, work: Work) -> None:
        self._norms = group_norms(units, count, vectors)
        self._pairs, self._spread = None, np.inf
        sizes, entries = np.bincount(units, minlength=count), vectors.shape[1] * (vectors.shape[1] + 1) // 2
        if sizes.max() == 1:
            self._pairs = PairSums(vectors, depth, work, power=2)
            if entries < count and count * entries**2 <= _PRODUCTS_A_PAIR * work.pairs / 4:
                self._spread = np.inf if work.is_expired() else _spread(vectors)
        elif work.pairs and count * entries <= _MOST_ENTRIES:
            matrices = np.zeros((count, entries))
            for groups, places in equal_sized(sizes):
                matrices[groups] = _as_vectors(vectors[places].swapaxes(1, 2) @ vectors[places])
            self._pairs = PairSums(matrices, depth, work)

    def __call__(self, k: int) -> float:
        bound = top_sum(self._norms, k)
        if self._pairs is None or not k:
            return bound
        frobenius, gershgorin = np.sqrt(top_sum(self._pairs.at(k), k)), self._pairs.at(k, root=True).max()
        return float(
            min(bound, frobenius, gershgorin, k / len(self._pairs.lengths) + np.sqrt(k * self._spread))
        )


def _as_vectors(matrices: Array) -> Array:
    """Flatten symmetric matrices so that their inner products stay the same."""
    rows, columns = np.triu_indices(matrices.shape[-1])
    return matrices[..., rows, columns] * np.where(rows == columns, 1.0, np.sqrt(2))


def _spread(vectors: Array) -> float:
    """Return μ."""
    mean = _as_vectors(vectors.T @ vectors / len(vectors))
    gram = np.zeros((len(mean), len(mean)))
    for block in row_blocks(len(vectors), len(mean)):
        centred = _as_vectors(vectors[block, :, None] * vectors[block, None, :]) - mean
        gram += centred.T @ centred
    return float(np.linalg.eigvalsh(gram).max(initial=0.0))
