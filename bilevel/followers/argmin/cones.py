"""Complementarity in a product of cones, as the two parts of one free vector.

Every v splits as λ - s with λ and s in the cone and λ ∘ s = μ (Moreau's decomposition, for μ = 0). Both parts
are spectral functions of v: an eigenvalue e gives λ the eigenvalue p(e) = (e + √(e² + 4μ)) / 2.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from bilevel.arrays import Array


class ProjectionJacobian(NamedTuple):
    """The symmetric matrix dλ/dv = diag(diagonal) + basis diag(weights) basisᵀ."""

    diagonal: Array
    basis: sp.csr_array
    weights: Array

    def __matmul__(self, x: Array) -> Array:
        product = self.diagonal * x.T
        if len(self.weights):
            product = product + (self.basis @ (self.weights * (self.basis.T @ x).T).T).T
        return product.T

    def matrix(self) -> sp.csr_array:
        """Return it as one matrix, which is dense within each cone."""
        return sp.csr_array(sp.diags_array(self.diagonal) + (self.basis * self.weights) @ self.basis.T)


def _plus(e: Array, mu: float) -> Array:
    large = (np.abs(e) + np.sqrt(e * e + 4 * mu)) / 2
    return np.where(e > 0, large, mu / np.maximum(large, 1e-300))


def _divided(a: Array, b: Array, mu: float) -> Array:
    """(p(a) - p(b)) / (a - b), and p'(a) where a = b, without cancellation."""
    roots = np.sqrt(a * a + 4 * mu) + np.sqrt(b * b + 4 * mu)
    return (_plus(a, mu) + _plus(b, mu)) / np.maximum(roots, 1e-300)


def _spectrum(block: Array) -> tuple[Array, Array, Array]:
    """The two eigenvalues of each row (t, x), and the direction of x."""
    length = np.linalg.norm(block[:, 1:], axis=1)
    return block[:, 0] + length, block[:, 0] - length, block[:, 1:] / np.maximum(length, 1e-300)[:, None]


class ConeRows:
    """Which rows are equalities and which form cones; the rest are inequalities.

    Attributes:
        second_order: Index arrays of shape (cones, 1 + dimension).
        semidefinite: Square index arrays.
    """

    def __init__(self, size: int, free: Array, second_order: list[Array], semidefinite: list[Array]) -> None:
        self.size, self.free, self.second_order, self.semidefinite = size, free, second_order, semidefinite
        self.curved = [*second_order, *(rows.reshape(1, -1) for rows in semidefinite)]
        self.plain = np.setdiff1d(np.arange(size), np.concatenate([free, *(r.ravel() for r in self.curved)]))
        self.is_polyhedral = not self.curved
        self.has_kinks = len(free) < size

    def shared(self, values: Array) -> Array:
        """Give the rows of each curved cone their largest value."""
        values = values.copy()
        for rows in self.curved:
            values[rows] = values[rows].max(axis=1, keepdims=True)
        return values

    def split(self, v: Array, mu: float = 0.0) -> tuple[Array, Array]:
        """Return λ and s. On an equality's row, λ = v and s = 0."""
        multiplier, slack = self._project(v, mu), self._project(-v, mu)
        multiplier[self.free], slack[self.free] = v[self.free], 0.0
        for rows in self.semidefinite:
            slack[rows] = multiplier[rows] - v[rows]
        return multiplier, slack

    def _project(self, v: Array, mu: float) -> Array:
        result = _plus(v, mu)
        for rows in self.second_order:
            high, low, direction = _spectrum(v[rows])
            high, low = _plus(high, mu), _plus(low, mu)
            result[rows] = np.column_stack([high + low, (high - low)[:, None] * direction]) / 2
        for rows in self.semidefinite:
            values, vectors = np.linalg.eigh((v[rows] + v[rows].T) / 2)
            result[rows] = vectors * _plus(values, mu) @ vectors.T
        return result

    def slope(self, v: Array, mu: float = 0.0) -> ProjectionJacobian:
        """Return dλ/dv. A row with λ = s = 0 counts as inactive."""
        diagonal = _divided(v, v, mu)
        diagonal[self.free] = 1.0
        bases, weights = [], [np.zeros(0)]
        for rows in self.second_order:
            high, low, direction = _spectrum(v[rows])
            across = _divided(high, low, mu)
            diagonal[rows] = across[:, None]
            for sign, e in ((1, high), (-1, low)):
                bases.append(
                    self._columns(rows, np.column_stack([np.ones(len(e)), sign * direction]) / 2**0.5)
                )
                weights.append(_divided(e, e, mu) - across)
        for rows in self.semidefinite:
            values, vectors = np.linalg.eigh((v[rows] + v[rows].T) / 2)
            i, j = np.triu_indices(len(values))
            outer = np.einsum("ak,bk->kab", vectors[:, i], vectors[:, j])
            units = (outer + outer.transpose(0, 2, 1)).reshape(len(i), -1)
            diagonal[rows] = 0.0
            units /= np.linalg.norm(units, axis=1, keepdims=True)
            bases.append(self._columns(np.broadcast_to(rows.ravel(), units.shape), units))
            weights.append(_divided(values[i], values[j], mu))
        basis = sp.hstack(bases, format="csr") if bases else self._no_basis
        return ProjectionJacobian(diagonal, basis, np.concatenate(weights))

    @cached_property
    def _no_basis(self) -> sp.csr_array:
        return sp.csr_array((self.size, 0))

    def _columns(self, rows: Array, values: Array) -> sp.csr_array:
        columns = np.repeat(np.arange(len(rows)), rows.shape[1])
        return sp.csr_array((values.ravel(), (rows.ravel(), columns)), shape=(self.size, len(rows)))
