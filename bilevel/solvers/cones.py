"""A product of convex cones, in the order and with the conventions of cvxpy and Clarabel."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bilevel.arrays import Array


@dataclass(frozen=True)
class Cones:
    """The number of rows in, or the shape of, each cone.

    Attributes:
        zero, nonneg: Rows that are 0, then rows that are at least 0.
        second_order: The length of each cone ‖u‖ ≤ t, with t first.
        semidefinite: The order of each matrix. Its rows are the upper triangle by columns, times √2 off
            the diagonal.
        exponential: The number of cones y exp(x/y) ≤ z.
        power: The exponents α of each cone |z| ≤ Π xᵢ^αᵢ, with z last.
    """

    zero: int = 0
    nonneg: int = 0
    second_order: tuple[int, ...] = ()
    semidefinite: tuple[int, ...] = ()
    exponential: int = 0
    power: tuple[tuple[float, ...], ...] = ()

    @property
    def is_polyhedral(self) -> bool:
        """Whether there are only equations and inequalities."""
        return not (self.second_order or self.semidefinite or self.exponential or self.power)

    @cached_property
    def _lengths(self) -> dict[str, Array]:
        return {
            "linear": np.ones(self.zero + self.nonneg, dtype=int),
            "second_order": np.array(self.second_order, dtype=int),
            "semidefinite": np.array([n * (n + 1) // 2 for n in self.semidefinite], dtype=int),
            "exponential": np.full(self.exponential, 3),
            "power": np.array([len(alpha) + 1 for alpha in self.power], dtype=int),
        }

    @cached_property
    def owner(self) -> Array:
        """The number of each row's cone. A linear row is a cone of its own."""
        lengths = np.concatenate(list(self._lengths.values()))
        return np.repeat(np.arange(len(lengths)), lengths)

    def groups(self, kind: str) -> Iterator[tuple[Array, Array]]:
        """Yield the cones of one kind by length: their places among that kind, and their rows (k, length)."""
        kinds, lengths = list(self._lengths), self._lengths[kind]
        before = sum(int(self._lengths[other].sum()) for other in kinds[: kinds.index(kind)])
        starts = before + np.cumsum(lengths) - lengths
        for length in np.unique(lengths):
            places = np.flatnonzero(lengths == length)
            yield places, starts[places, None] + np.arange(length)

    def largest(self, sizes: Array) -> Array:
        """Return, for each row, the largest of `sizes` over its cone."""
        if self.is_polyhedral:
            return sizes
        return np.maximum.reduceat(sizes, np.flatnonzero(np.diff(self.owner, prepend=-1)))[self.owner]

    def negligible(self, vector: Array, share: float) -> Array:
        """Mark the other entries of u, in each cone ‖u‖ ≤ t where one entry alone is within `share` of t."""
        marks = np.zeros(len(vector), dtype=bool)
        for _, rows in self.groups("second_order"):
            is_whole = np.abs(vector[rows[:, 1:]]) >= (1 - share) * vector[rows[:, :1]]
            marks[rows[:, 1:]] = is_whole.any(axis=1, keepdims=True) & ~is_whole
        return marks

    def nearby(self, vector: Array, *, dual: bool = False) -> Array:
        """Return a member of the cones, or of their duals, that is close to `vector` if any member is."""
        v, linear = np.array(vector, dtype=float), slice(self.zero, self.zero + self.nonneg)
        v[linear] = np.maximum(v[linear], 0.0)
        if not dual:
            v[: self.zero] = 0.0
        if self.is_polyhedral:
            return v
        for _, rows in self.groups("second_order"):
            v[rows[:, 0]] = np.maximum(v[rows[:, 0]], np.linalg.norm(v[rows[:, 1:]], axis=1))
        for places, rows in self.groups("semidefinite"):
            v[rows] = _semidefinite_part(v[rows], self.semidefinite[places[0]])
        for _, rows in self.groups("exponential"):
            v[rows] = _in_exponential(v[rows], dual)
        for places, rows in self.groups("power"):
            alpha = np.array([self.power[k] for k in places])
            v[rows[:, :-1]] = bases = np.maximum(v[rows[:, :-1]], 0.0)
            mean = np.prod((bases / alpha if dual else bases) ** alpha, axis=1)
            v[rows[:, -1]] = np.clip(v[rows[:, -1]], -mean, mean)
        return v


def triangle(order: int) -> tuple[Array, Array, Array]:
    """Return the row, the column and the factor of each entry of a semidefinite cone."""
    columns, rows = np.tril_indices(order)
    return rows, columns, np.where(rows == columns, 1.0, np.sqrt(2))


def _semidefinite_part(packed: Array, order: int) -> Array:
    rows, columns, factors = triangle(order)
    matrices = np.zeros((len(packed), order, order))
    matrices[:, rows, columns] = packed / factors
    values, vectors = np.linalg.eigh(matrices, UPLO="U")
    negative = (vectors * np.minimum(values, 0.0)[:, None]) @ vectors.swapaxes(1, 2)
    return packed - negative[:, rows, columns] * factors


def _in_exponential(triples: Array, dual: bool) -> Array:
    """(u, v, w) is in the dual cone when (u - v, -u, w) is in the cone."""
    x, y, z = triples.T
    if dual:
        x, y = x - y, -x
    is_inner = (y > 0) & (z > 0)
    y, z = np.where(is_inner, y, 0.0), np.maximum(z, 0.0)
    x = np.minimum(x, y * (np.log(np.where(is_inner, z, 1.0)) - np.log(np.where(is_inner, y, 1.0))))
    return np.stack([-y, -y - x, z] if dual else [x, y, z], axis=1)
