"""A growing set of scalar unknowns z, the *columns*, with linear rows over them.

`Rows` is a sparse matrix whose row r stands for r · z. Column 0 is fixed at 1, so it carries the constants.
Whatever is not linear gets a column of its own, defined by a `Definition` or by complementary pairs.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import scipy.sparse as sp

from bilevel.arrays import Array
from bilevel.errors import TooLargeError

Rows: TypeAlias = sp.csr_array

MAX_COLUMNS = 2**15
#: A sum that is this small beside its terms is only their rounding, as is that of a centred column.
_ROUNDING = 1e-15


class Function(NamedTuple):
    """A smooth function of some columns.

    Attributes:
        formula: `(module, *arguments)`, for a module that has exp, log and sqrt: NumPy or PySCIPOpt.
        curvature: 1 if convex, -1 if concave, else 0.
        atom: The same function of one cvxpy vector, if it has a curvature.
        degree: The p with f(t u) = tᵖ f(u) for t > 0, or 0 if there is none.
    """

    formula: Callable[..., Any]
    curvature: int = 0
    atom: Callable[[Any], Any] | None = None
    degree: float = 0.0


PRODUCT = Function(lambda _, a, b: a * b)
SQUARE = Function(lambda _, a: a * a, 1, lambda u: u**2, 2)


class Definition(NamedTuple):
    """`z[column] == function(*z[arguments])`; the arguments come before the column."""

    column: int
    function: Function
    arguments: tuple[int, ...]


def constants(values: Any) -> Rows:
    """Return one constant row for each entry, in row-major order."""
    values = np.ravel(values).astype(float)
    return units(np.zeros(len(values), dtype=int), values)


def units(columns: Any, weights: Array | float = 1.0) -> Rows:
    """Return the rows `weights * z[columns]`."""
    columns = np.ravel(columns)
    data = np.array(np.broadcast_to(weights, columns.shape), dtype=float)
    rows = Rows((data, columns.astype(int), np.arange(len(columns) + 1)), shape=(len(columns), MAX_COLUMNS))
    rows.eliminate_zeros()
    return rows


def stack(parts: Sequence[Rows]) -> Rows:
    """Return the rows of all the parts."""
    return Rows(sp.vstack(parts, format="csr")) if parts else Rows((0, MAX_COLUMNS))


def times(weights: Array, rows: Rows) -> Rows:
    """Scale each row by its weight."""
    return Rows(sp.diags_array(np.ravel(weights)) @ rows)


def combinations(weights: Rows, rows: Rows) -> Rows:
    """Return `weights @ rows`, with exact zeros where the terms cancel, as checked bounds need."""
    product = weights @ rows
    return Rows(product * (abs(product) > _ROUNDING * (abs(weights) @ abs(rows))))


def sums(rows: Rows, groups: Array) -> Rows:
    """Return, for each line of the index array `groups`, the sum of those rows."""
    starts = np.arange(0, groups.size + 1, groups.shape[1])
    members = Rows((np.ones(groups.size), groups.flatten(), starts), shape=(len(groups), rows.shape[0]))
    return combinations(members, rows)


def semidefinite_factors(matrix: Array) -> tuple[Array, Array] | None:
    """Return (d, L) with matrix = Lᵀ diag(d) L and d of one sign; None if the matrix is indefinite.

    This is Cholesky's elimination with pivoting. Unlike eigenvectors it keeps zeros, and ignores units.
    """
    size = np.sqrt(np.abs(np.diag(matrix)))
    if np.any(matrix[size == 0]):
        return None
    rest, weights, lines = matrix.copy(), [], []
    while np.any(left := np.abs(np.diag(rest)) > 1e-12 * size**2):
        k = np.argmax(np.where(left, np.abs(np.diag(rest)) / np.where(left, size, 1) ** 2, 0))
        weights.append(rest[k, k])
        lines.append(np.where(np.abs(rest[k]) > 1e-14 * size * size[k], rest[k], 0) / rest[k, k])
        rest -= weights[-1] * np.outer(lines[-1], lines[-1])
    if len(set(np.sign(weights))) > 1 or np.any(np.abs(rest) > 1e-10 * np.outer(size, size)):
        return None
    return np.array(weights), np.reshape(lines, (len(weights), len(matrix)))


class Columns:
    """The unknowns and what is required of them so far.

    A `side` says which error in a value could never help the optimiser: 1 too high, -1 too low, 0 neither.
    A convex function on side 1 needs only its epigraph.

    Attributes:
        zeros, negatives: Rows that must be 0, and at most 0.
        pairs: Two non-negative columns of which one must be 0.
        meanings: The row that a column stands for, where it was made only to name that row.
    """

    def __init__(self) -> None:
        self.lower, self.upper, self.integer = [1.0], [1.0], [False]
        self.zeros: list[Rows] = []
        self.negatives: list[Rows] = []
        self.pairs: list[tuple[int, int]] = []
        self.definitions: dict[tuple[Function, tuple[int, ...]], Definition] = {}
        self.meanings: dict[int, Rows] = {}
        self._names: dict[tuple[bytes, bytes, int], int] = {}
        self._nonlinear: set[int] = set()

    def new(self, count: int, lower: Any = -np.inf, upper: Any = np.inf, integer: Any = False) -> Array:
        """Add columns and return their indices."""
        first = len(self.lower)
        if first + count > MAX_COLUMNS:
            raise TooLargeError(
                f"The single-level program has more than {MAX_COLUMNS} scalar variables and nonlinear terms. "
                "Use fewer rows, or method='scp'."
            )
        for known, given in ((self.lower, lower), (self.upper, upper), (self.integer, integer)):
            known += np.broadcast_to(given, count).tolist()
        return np.arange(first, first + count)

    def name(self, rows: Rows, side: int = 0, lower: float = -np.inf) -> Array:
        """Return a column for each row, and require that it be at least `lower`."""
        rows = rows.copy()
        rows.sum_duplicates()
        rows.eliminate_zeros()
        columns = np.zeros(rows.shape[0], dtype=int)
        fresh: dict[int, list[int]] = {0: [], 1: [], -1: []}
        for k, (start, stop) in enumerate(zip(rows.indptr, rows.indptr[1:], strict=False)):
            used, weights = rows.indices[start:stop].astype(int), rows.data[start:stop]
            is_linear = self._nonlinear.isdisjoint(used.tolist())
            key = (used.tobytes(), weights.tobytes(), 0 if is_linear else side)
            if is_linear and len(used) == 1 and used[0] and weights[0] == 1:
                self._names[key] = int(used[0])
            elif key not in self._names:
                self._names[key] = column = int(self.new(1)[0])
                fresh[key[2]].append(k)
                if is_linear:
                    self.meanings[column] = rows[k : k + 1]
            columns[k] = column = self._names[key]
            self.lower[column] = max(self.lower[column], lower)
        for kind, new in fresh.items():
            if new:
                excess = rows[new] - units(columns[new])
                (self.negatives if kind else self.zeros).append(excess * (kind or 1))
        return columns

    def narrow(self, columns: Array, lower: Any, upper: Any) -> None:
        """Add bounds, which broadcast to the shape of `columns`."""
        for column, least, most in np.broadcast(columns, lower, upper):
            self.lower[column], self.upper[column] = (
                max(self.lower[column], least),
                min(self.upper[column], most),
            )

    def interval(self, rows: Rows) -> tuple[Array, Array]:
        """Return the least and greatest value of each row that the columns' bounds allow."""
        rising, falling = (part[:, : len(self.lower)] for part in (rows.maximum(0), rows.minimum(0)))
        return rising @ self.lower + falling @ self.upper, rising @ self.upper + falling @ self.lower

    def complementary(self, first: Rows, second: Rows) -> tuple[Array, Array]:
        """Require that both be non-negative, and that one be 0, row by row. Return their columns."""
        sides = self.name(first, lower=0), self.name(second, lower=0)
        self.pairs += zip(sides[0].tolist(), sides[1].tolist(), strict=True)
        return sides

    def apply(self, function: Function, arguments: Array) -> Rows:
        """Return the function of the columns in each line of `arguments`."""
        return units([self._defined(function, tuple(line)) for line in arguments.tolist()])

    def product(self, left: Rows, right: Rows) -> Rows:
        """Multiply row by row. Each factor is a z_i + b, so the result has one product of columns at most."""
        (i, a, b), (j, c, d) = self._factor(left, right), self._factor(right, left)
        is_nonlinear = (a != 0) & (c != 0)
        products = np.zeros(len(a), dtype=int)
        products[is_nonlinear] = [
            self._defined(SQUARE, (p,)) if p == q else self._defined(PRODUCT, (p, q))
            for p, q in zip(i[is_nonlinear].tolist(), j[is_nonlinear].tolist(), strict=True)
        ]
        return units(products, a * c) + times(d, left) + times(b, right) - constants(b * d)

    def quadratic(self, rows: Rows, matrix: Array) -> Rows:
        """Return uᵀ matrix u for u = `rows`: as squares if the matrix is semidefinite, else as products."""
        used = np.flatnonzero(np.any(matrix + matrix.T, axis=0))
        rows, matrix = rows[used], (matrix + matrix.T)[np.ix_(used, used)] / 2
        if (factors := semidefinite_factors(matrix)) is not None:
            weights, lines = factors
            terms = self.apply(SQUARE, self.name(Rows(lines) @ rows)[:, None])
        else:
            i, j = np.nonzero(np.triu(matrix))
            weights, terms = matrix[i, j] * np.where(i == j, 1, 2), self.product(rows[i], rows[j])
        return Rows(weights[None]) @ terms

    def greater(self, left: Rows, right: Rows, side: int) -> Rows:
        """Return the larger of two rows: the t with t - left and t - right complementary."""
        top = units(self.new(left.shape[0]))
        if side == 1:
            self.negatives += [left - top, right - top]
        else:
            self.complementary(top - left, top - right)
        return top

    def greatest(self, rows: Rows, groups: Array, side: int) -> Rows:
        """Return, for each line of the index array `groups`, the largest of those rows."""
        if side == 1:
            top = self.new(len(groups))
            self.negatives.append(rows[groups.ravel()] - units(np.repeat(top, groups.shape[1])))
            return units(top)
        best = rows[groups[:, 0]]
        for member in groups.T[1:]:
            best = self.greater(best, rows[member], side)
        return best

    def _defined(self, function: Function, arguments: tuple[int, ...]) -> int:
        key = (function, tuple(sorted(arguments)))
        if key not in self.definitions:
            self.definitions[key] = Definition(int(self.new(1)[0]), function, arguments)
            self._nonlinear.add(self.definitions[key].column)
        return self.definitions[key].column

    def _factor(self, rows: Rows, partner: Rows) -> tuple[Array, Array, Array]:
        """Write each row as a z_i + b, and return (i, a, b). Where the partner is constant, a is 0."""
        offset = rows[:, [0]].toarray().ravel()
        varying = rows - constants(offset)
        count = np.diff(varying.indptr) * (np.diff(partner[:, 1:].indptr) > 0)
        columns, slopes = np.zeros(len(count), dtype=int), np.zeros(len(count))
        first = varying.indptr[:-1][count == 1]
        columns[count == 1], slopes[count == 1] = varying.indices[first], varying.data[first]
        several = np.flatnonzero((count > 1) | np.isin(columns, list(self._nonlinear)))
        columns[several], slopes[several] = self.name(varying[several]), 1.0
        return columns, slopes, offset
