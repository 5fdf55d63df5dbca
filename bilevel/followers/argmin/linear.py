"""Solve with the Jacobian of a KKT system, which ties and redundant constraints make singular."""

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import splu

from bilevel.arrays import Array
from bilevel.followers.argmin.cones import ProjectionJacobian

#: After equilibration, eigenvalues below this count as zero.
_SHIFT = 1e-11


class KKTMatrix:
    """The factors of K = [[H, -AᵀD], [A, I - D]], for D = dλ/dv.

    K + δI is nonsingular for a convex program. It is factored in place of K, and iterative refinement
    removes δ. The low-rank part of D gets unknowns of its own, so that a large cone stays sparse.
    """

    def __init__(self, hessian: sp.coo_array, jacobian: sp.coo_array, slope: ProjectionJacobian) -> None:
        m, n = jacobian.shape
        self._size, size = n + m, n + m + len(slope.weights)
        diagonal = np.arange(size)
        entries = [
            (hessian.row, hessian.col, hessian.data),
            (jacobian.col, n + jacobian.row, -jacobian.data * slope.diagonal[jacobian.row]),
            (n + jacobian.row, jacobian.col, jacobian.data),
            (diagonal[n:], diagonal[n:], np.concatenate([1 - slope.diagonal, -np.ones(size - n - m)])),
        ]
        if len(slope.weights):
            basis, image = slope.basis.tocoo(), (jacobian.T @ slope.basis).tocoo()
            entries += [
                (image.row, n + m + image.col, -image.data),
                (n + basis.row, n + m + basis.col, -basis.data),
                (n + m + basis.col, n + basis.row, basis.data * slope.weights[basis.col]),
            ]
        rows, columns, data = (np.concatenate(part) for part in zip(*entries, strict=True))
        scale = np.ones(size)
        for _ in range(3):
            sizes = np.abs(data) * scale[rows] * scale[columns]
            total = np.bincount(rows, sizes, size) + np.bincount(columns, sizes, size)
            scale /= np.sqrt(np.where(total > 0, total, 1.0))
        self._scale = scale[:, None]
        self._shift = np.where(diagonal < n + m, _SHIFT, 0.0)[:, None]
        data = np.concatenate([data * scale[rows] * scale[columns], self._shift[:, 0]])
        where = np.concatenate([rows, diagonal]), np.concatenate([columns, diagonal])
        self._factors = splu(sp.csc_array((data, where), shape=(size, size)))

    def solve(self, rhs: Array, *, transposed: bool = False) -> Array:
        """Return x with Kx = rhs, for a vector or columns. What K cannot reach of rhs is dropped."""
        trans = "T" if transposed else "N"
        b = np.zeros((len(self._scale), rhs.size // self._size))
        b[: self._size] = self._scale[: self._size] * rhs.reshape(self._size, -1)
        x = self._factors.solve(b, trans)
        correction = self._factors.solve(self._shift * x, trans)
        if np.all(np.abs(correction).max(axis=0) <= 1e-6 * np.abs(x).max(axis=0)):
            x += correction
        else:
            # Each pass leaves a share of about ε/δ of the unreachable part.
            for _ in range(4):
                b -= self._shift * self._factors.solve(self._shift * self._factors.solve(b, trans), trans)
            x = self._factors.solve(b, trans)
            for _ in range(2):
                x = self._factors.solve(b + self._shift * x, trans)
        return (self._scale * x)[: self._size].reshape(rhs.shape)

    def free_entries(self) -> Array:
        """Return which unknowns move in the null space of K."""
        x = np.random.default_rng(0).uniform(1, 2, self._scale.shape)
        for _ in range(4):
            x = self._factors.solve(self._shift * x)
        return np.abs(x[: self._size, 0]) > 1e-8
