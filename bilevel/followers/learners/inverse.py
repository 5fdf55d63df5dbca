"""The inverse of a Hessian, however its columns are scaled, and whether or not it has full rank."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack, lstsq, qr

from bilevel.arrays import Array
from bilevel.errors import DataError
from bilevel.followers.learners.design import Design, row_blocks

#: Columns are aliased if a combination of them is this much shorter than they are.
RANK_TOLERANCE = 1e-10


class Inverse(NamedTuple):
    """H⁻¹ = root rootᵀ on the range of H; the columns of `null` span the rest."""

    root: Array
    null: Array

    @classmethod
    def of_root(cls, root: Array) -> "Inverse":
        """Return root rootᵀ, with no direction counted as free."""
        return cls(root, np.zeros((len(root), 0)))

    def __call__(self, vector: Array) -> Array:
        """Apply it to an array whose leading axes hold H's side, in row-major order."""
        return (self.root @ (self.root.T @ vector.reshape(len(self.root), -1))).reshape(vector.shape)

    def moved(self, old: Design, new: Design) -> "Inverse":
        """Return the same operator in the coordinates of another design."""
        if old.centre is new.centre or not new.fit_intercept:
            return self
        root = self.root.reshape(new.q, -1).copy()
        root[-1] += (new.centre - old.centre) @ root[:-1]
        return Inverse(root.reshape(self.root.shape), self.null)


def invert_hessian(design: Design, weights: Array, ridge: Array | float) -> Inverse:
    """Invert Σ z zᵀ ⊗ weights_i + diag(ridge). If it is singular, the inverse gives least-norm w."""
    with np.errstate(over="ignore", invalid="ignore"):  # `invert` names an overflow.
        hessian, penalty, q = design.moments(weights), design.penalty(ridge), design.q
    is_regular = bool(np.all(ridge > 0) and hessian[-1, -1] + penalty[-1] > 0)
    if weights.ndim == 1:
        hessian.flat[:: q + 1] += penalty
        root, null = invert(hessian, lambda: _triangle(design, weights, penalty), is_regular=is_regular)
    else:
        K = weights.shape[1]
        hessian.flat[:: q * K + 1] += penalty.repeat(K)
        # A shift common to all classes changes no probability. Curvature along it keeps their sum at 0.
        size = hessian.diagonal().reshape(q, K).mean(axis=1)
        hessian.reshape(q, K, q, K)[np.arange(q), :, np.arange(q), :] += size[:, None, None] / K
        root, null = invert(hessian, is_regular=is_regular)
    return Inverse(least_norm(design, root, null), null)


def least_norm(design: Design, points: Array, null: Array) -> Array:
    """Move flat parameters, or each column of them, along `null` until the weights are shortest."""
    if not (null.size and points.size):
        return points
    size = len(null) // design.q * design.d
    null = null / np.maximum(np.linalg.norm(null[:size], axis=0), 1e-150)
    weights = null[:size]
    points = points - null @ lstsq(weights, points[:size], lapack_driver="gelsy")[0]
    # Reflections spill a large weight's rounding into the small ones. These products keep aliases apart.
    return points - null @ lstsq(weights.T @ weights, weights.T @ points[:size], lapack_driver="gelsy")[0]


def invert(
    hessian: Array, triangle: Callable[[], Array] | None = None, *, is_regular: bool = False
) -> Inverse:
    """Invert by Cholesky where that is accurate, else by a singular value decomposition.

    `triangle` gives R with RᵀR = H, which has twice the digits. `is_regular` says that H has full rank.
    """
    size = np.sqrt(np.maximum(hessian.diagonal(), 0))  # Centring can round a 0 below itself.
    if not np.isfinite(size.sum()):
        raise DataError("The data are too large to square in floating point. Rescale the columns.")
    size[size == 0] = 1.0
    factor, failed = lapack.dpotrf(hessian, clean=True)
    if not failed:
        root, failed = lapack.dtrtri(factor, overwrite_c=True)
        if not failed and (np.abs(root).max(axis=1) * size).max() < 1e4:
            return Inverse.of_root(root)
    if triangle is None:
        squares, vectors = np.linalg.eigh(hessian / np.outer(size, size))
        values, floor = np.sqrt(np.maximum(squares, 0)), 1e-7
    else:
        _, values, transposed = np.linalg.svd(triangle() / size)
        values = np.pad(values, (0, len(size) - len(values)))
        vectors, floor = transposed.T, 1e-15 if is_regular else RANK_TOLERANCE
    floor *= max(values.max(), 1.0)
    kept = np.full(len(values), True) if is_regular else values > floor
    root = vectors[:, kept] / np.maximum(values[kept], floor)
    return Inverse(root / size[:, None], sparse_basis(vectors[:, ~kept]) / size[:, None])


def sparse_basis(null: Array) -> Array:
    """Return the same span in echelon form, with exact zeros where a column takes no part in an alias."""
    if not null.size:
        return null
    pivots = qr(null.T, mode="r", pivoting=True)[1][: null.shape[1]]
    basis = np.linalg.solve(null[pivots].T, null.T).T
    return np.where(np.abs(basis) > 1e-9, basis, 0.0)


def _triangle(design: Design, weights: Array, penalty: Array) -> Array:
    triangle = np.diag(np.sqrt(penalty))[penalty > 0]
    for block in row_blocks(design.n, design.q):
        scaled = design.rows(block) * np.sqrt(weights[block])[:, None]
        triangle = np.asarray(np.linalg.qr(np.vstack([triangle, scaled]), mode="r"))
    return triangle
