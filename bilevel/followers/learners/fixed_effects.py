"""Fixed effects, partialled out of a weighted least-squares fit without being made dense.

The effect with the most parameters is block diagonal, so it is orthonormalised level by level. The others
are solved for through their Schur complement: by factoring it if it is small, else by conjugate gradients.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import LinearOperator, cg

from bilevel.arrays import Array
from bilevel.errors import SolverError
from bilevel.followers.learners.design import row_blocks
from bilevel.followers.learners.inverse import RANK_TOLERANCE

#: The most parameters, outside the largest effect, whose Schur complement is factored.
_MOST_FACTORED = 1000
#: The complement is a difference of matrices with unit diagonals, so eigenvalues below this are rounding.
_SCHUR_FLOOR = 1e-11
#: Conjugate gradients stop at this relative residual, a few digits above rounding.
_CG_TOLERANCE = 1e-13
#: The overlap of the effects is held dense if it has no more numbers than this many columns.
_HELD_COLUMNS = 4
#: The relative weight of the rows of a level that has none, so that putting them back can be predicted.
_ABSENT = 1e-9


class Effect(NamedTuple):
    """A coefficient for each level and each of `columns`.

    Attributes:
        codes: Each row's level, counted from 0, shape (n,).
        columns: Shape (n, k). None is a column of ones; a column of ones and one of times give unit trends.
    """

    codes: Array
    columns: Array | None = None

    @property
    def values(self) -> Array:
        """`columns`, or the column of ones."""
        return np.ones((len(self.codes), 1)) if self.columns is None else np.asarray(self.columns, float)

    @property
    def size(self) -> int:
        """The number of coefficients."""
        return (int(self.codes.max()) + 1) * (1 if self.columns is None else self.columns.shape[1])

    def matrix(self) -> sp.csr_array:
        """Return the effect's columns of the design, shape (n, size)."""
        values = self.values
        n, k = values.shape
        places = self.codes[:, None].astype(np.int64) * k + np.arange(k)
        return sp.csr_array((values.ravel(), places.ravel(), k * np.arange(n + 1)), (n, self.size))

    def orthonormalised(self, weights: Array) -> "Effect":
        """Return the same span with columns that are orthonormal within each level, or 0 where aliased."""
        codes = self.codes
        done: list[Array] = []
        for column in self.values.T:
            before = np.bincount(codes, weights * column**2)
            for earlier in done * 2:  # A second pass restores the digits of columns such as years.
                column = column - earlier * np.bincount(codes, weights * earlier * column)[codes]
            after = np.bincount(codes, weights * column**2)
            done.append(column / np.sqrt(np.where(after > RANK_TOLERANCE**2 * before, after, np.inf))[codes])
        return Effect(codes, np.column_stack(done))


class FixedEffects:
    """The weighted projection on one or more effects.

    Attributes:
        rank: The number of parameters that the rows determine; None if the complement is not factored.
            In that case `whitened` and `leverages` count the largest effect alone.
    """

    def __init__(self, effects: Sequence[Effect], weights: Array) -> None:
        largest, *others = sorted(effects, key=lambda effect: -effect.size)
        is_absent = (np.bincount(largest.codes, weights) == 0)[largest.codes]
        self._weights = weights
        self._first_weights = np.where(is_absent, _ABSENT * weights.mean(), weights)
        self._largest = largest.orthonormalised(self._first_weights)
        self._first = self._largest.matrix()
        blocks = [effect.orthonormalised(weights).matrix() for effect in others]
        self._rest = sp.csr_array(sp.hstack(blocks) if blocks else (len(weights), 0))
        self._overlap = sp.csr_array(self._first.T @ (self._rest * self._first_weights[:, None]))
        self._root, self.rank = np.zeros((self._rest.shape[1], 0)), None
        if self._rest.shape[1] <= _MOST_FACTORED:
            present = self._overlap * (self._first.power(2).T @ weights > 0.5)[:, None]
            schur = self._rest.T @ (self._rest * weights[:, None]) - present.T @ present
            values, vectors = np.linalg.eigh(schur.toarray())
            self._root = vectors[:, values > _SCHUR_FLOOR] / np.sqrt(values[values > _SCHUR_FLOOR])
            self.rank = round((weights @ self._first.power(2)).sum()) + self._root.shape[1]

    def residualise(self, column: Array) -> Array:
        """Return a column, shape (n,), less its weighted projection on the effects."""
        column = self._within(self._within(column))  # Twice, for a column that lies far from 0.
        if not self._rest.shape[1]:
            return column
        return column - self._within(self._rest @ self._solve(column))

    def whitened(self, rows: Array) -> Array:
        """Return coordinates for B sets of k rows, shape (B, k, ·), in which the effects' Hessian is I.

        Levels are numbered within each set, so the coordinates of different sets cannot be compared.
        """
        codes, values = self._largest.codes[rows], self._largest.values[rows]
        order = np.argsort(codes, axis=1)
        is_new = np.diff(np.take_along_axis(codes, order, 1), axis=1, prepend=-1) > 0
        local = np.empty_like(order)
        np.put_along_axis(local, order, np.cumsum(is_new, axis=1) - 1, 1)
        first = (local[..., None] == np.arange(local.max() + 1))[..., None] * values[:, :, None, :]
        rest = self._whitened_rest(rows.ravel())
        return np.concatenate([first.reshape(*rows.shape, -1), rest.reshape(*rows.shape, rest.shape[1])], 2)

    def leverages(self) -> Array:
        """Return the squared length of each row of `whitened`, shape (n,)."""
        leverages = np.square(self._largest.values).sum(axis=1)
        for block in row_blocks(len(leverages), self._root.shape[1] // 16) if self._root.size else ():
            leverages[block] += np.square(self._whitened_rest(block)).sum(axis=1)
        return leverages

    def _within(self, column: Array) -> Array:
        return column - self._first @ (self._first.T @ (self._first_weights * column))

    def _whitened_rest(self, rows: Array | slice) -> Array:
        if self._first.shape[1] * self._root.shape[1] > _HELD_COLUMNS * len(self._weights):
            return (self._rest[rows] - self._first[rows] @ self._overlap) @ self._root
        return self._rest[rows] @ self._root - self._first[rows] @ self._whitened_overlap

    @cached_property
    def _whitened_overlap(self) -> Array:
        """It is faster to multiply by, and is held only if it is small."""
        return self._overlap @ self._root

    def _solve(self, column: Array) -> Array:
        """Return the other effects' coefficients for a column that is orthogonal to the largest."""
        totals = self._rest.T @ (self._weights * column)
        if self.rank is not None:
            return self._root @ (self._root.T @ totals)

        def multiply(coef: Array) -> Array:
            return self._rest.T @ (self._weights * self._within(self._rest @ coef))

        schur = LinearOperator((len(totals), len(totals)), multiply, dtype=float)
        floor = _CG_TOLERANCE * np.sqrt(self._weights @ column**2)
        coef, has_failed = cg(schur, totals, rtol=_CG_TOLERANCE, atol=floor)
        if has_failed:
            raise SolverError(
                "The fixed effects are too weakly connected to be partialled out. Leave out or merge levels."
            )
        return coef
