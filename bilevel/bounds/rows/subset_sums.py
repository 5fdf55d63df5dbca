"""Upper bounds on sums over any set of at most k items: of values, of pairs, and within groups."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.optimize import minimize_scalar

from bilevel.arrays import Array
from bilevel.followers.learners.influence import equal_sized

#: The most numbers in a table of pair sums, or in a block of inner products: 32 MB.
_HELD = 4_000_000
#: A pass over pairs that would cover less than this share of the vectors is not worth its time.
_LEAST_SHARE = 1e-3
#: The share of its range to which a knapsack's price is sought. Any price gives a bound.
_PRICE_TOLERANCE = 1e-7


class Work(NamedTuple):
    """How many inner products a pass over the pairs may take, and whether time has run out."""

    pairs: float
    is_expired: Callable[[], bool] = lambda: False


def top_sum(values: Array, k: int) -> float:
    """Return the largest sum of at most k values."""
    if k < len(values):
        values = np.partition(values, -k)[len(values) - k :]
    return float(np.maximum(values, 0).sum())


def lengths_of(vectors: Array) -> Array:
    """Return the length of each row, without a temporary of the matrix's size."""
    return np.sqrt(np.einsum("ij,ij->i", vectors, vectors))


def group_sums(codes: Array, count: int, factors: Array, rows: Array, vectors: Array) -> Array:
    """Return Σ factors[e] · vectors[rows[e]] over the entries e of each code, shape (count, d)."""
    return sp.csr_array((factors, (codes, rows)), (count, len(vectors))) @ vectors


def squared_norm(matrices: Array) -> Array:
    """Return the largest eigenvalue of MᵀM, for a matrix or a stack of them."""
    transposed = matrices.swapaxes(-1, -2)
    gram = matrices @ transposed if matrices.shape[-2] < matrices.shape[-1] else transposed @ matrices
    return np.linalg.eigvalsh(gram).max(axis=-1, initial=0.0) if gram.shape[-1] != 1 else gram[..., 0, 0]


def group_norms(codes: Array, count: int, vectors: Array) -> Array:
    """Return the largest eigenvalue of Σ vvᵀ over the vectors of each code, shape (count,)."""
    norms, order = np.zeros(count), np.argsort(codes, kind="stable")
    for groups, places in equal_sized(np.bincount(codes, minlength=count)):
        norms[groups] = squared_norm(vectors[order[places]])
    return norms


class PairSums:
    """For each vector, a bound on the sum of any k of its inner products with all of them, to a power.

    Over a set S, the sum of the bounds is at least Σ_{S×S} (vᵢ·vⱼ)^power. The longest vectors get the sum of
    their k largest products, as far as `work` allows; the others get Cauchy and Schwarz's inequality.
    """

    def __init__(self, vectors: Array, depth: int, work: Work, power: int = 1) -> None:
        count = len(vectors)
        self.lengths = lengths_of(vectors) ** power
        afforded = int(min(work.pairs // count, _HELD))
        longest = np.argsort(-self.lengths, kind="stable")[
            : afforded if afforded >= _LEAST_SHARE * count else 0
        ]
        width = max(min(depth, count, _HELD // max(len(longest), 1)), 1)
        blocks = [np.zeros((0, width))]
        for start in range(0, len(longest), height := max(_HELD // 4 // count, 1)):
            if work.is_expired():
                break
            products = vectors[longest[start : start + height]] @ vectors.T
            products **= power
            products.partition(count - width, axis=1)
            blocks.append(np.maximum(np.sort(products[:, count - width :], axis=1)[:, ::-1], 0))
        self._largest = np.vstack(blocks)
        self._rows = longest[: len(self._largest)]

    def at(self, k: int, root: bool = False) -> Array:
        """Return the bounds for sets of k; with `root`, those for the square roots of the terms."""
        lengths, largest, last = self.lengths, self._largest[:, :k], self._largest[:, -1]
        if root:
            lengths, largest, last = np.sqrt(lengths), np.sqrt(largest), np.sqrt(last)
        sums = lengths * top_sum(lengths, k)
        exact = largest.sum(axis=1) + (k - largest.shape[1]) * last
        sums[self._rows] = np.minimum(sums[self._rows], exact)
        return sums


class Groups:
    """Items in groups. A *curve* has a value for each group and each j = 1, ..., its size, group by group.

    Attributes:
        group, taken: The group and the j of each entry of a curve.
    """

    def __init__(self, codes: Array) -> None:
        self.codes, self.sizes = codes, np.bincount(codes)
        self.group = np.sort(codes)
        self._first = np.cumsum(self.sizes) - self.sizes
        self.taken = np.arange(len(codes)) - self._first[self.group] + 1
        order = np.argsort(codes, kind="stable")
        self._batches = [(places, order[places]) for _, places in equal_sized(self.sizes)]

    def top_sums(self, values: Array) -> Array:
        """Return the curve of the largest sum of exactly j of a group's values."""
        curve = np.empty(len(values))
        for places, items in self._batches:
            curve[places] = np.cumsum(-np.sort(-values[items], axis=1), axis=1)
        return curve

    def of_rest(self, curve: Array) -> Array:
        """Return a curve's value at the number of items that j leaves; 0 where it leaves none."""
        left = self.sizes[self.group] - self.taken
        return np.where(left > 0, curve[self._first[self.group] + left - 1], 0.0)

    def at(self, curve: Array, k: int) -> Array:
        """Return each item's group's value at j = k, or at its size if that is less."""
        return curve[(self._first + np.minimum(self.sizes, k) - 1)[self.codes]]

    def knapsack(self, curve: Array, k: int) -> float:
        """Bound the sum of the groups' values when they share at most k items, by pricing an item.

        Any price gives a bound. The best one is at least the k-th largest of the groups' values per item,
        so only k groups matter.
        """
        rates = np.zeros(len(self.sizes))
        np.maximum.at(rates, self.group, np.where(self.taken <= k, curve, 0.0) / self.taken)
        low, high = np.sort(rates)[-k] if k <= len(rates) else 0.0, rates.max()
        is_open = (curve > low * self.taken) & (self.taken <= k)
        if not (is_open.any() and high < np.inf):
            return float(k * high)
        curve, taken = curve[is_open], self.taken[is_open]
        starts = np.flatnonzero(np.diff(self.group[is_open], prepend=-1))

        def priced(share: float) -> float:
            price = low + share * (high - low)
            return k * price + np.maximum(np.maximum.reduceat(curve - price * taken, starts), 0).sum()

        return float(
            min(priced(0.0), minimize_scalar(priced, bounds=(0, 1), options={"xatol": _PRICE_TOLERANCE}).fun)
        )
