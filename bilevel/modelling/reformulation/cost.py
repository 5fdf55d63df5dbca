"""Find the convex function behind a quadratic cost that does not look convex. That spares spatial branching.

x² - xy + y² is convex as a whole. A revenue, price times quantity, is not. But strong duality trades it for
other terms, if the price is in a follower's objective (Labbé, Marcotte and Savard, 1998) or is one of its
multipliers (Ruiz and Conejo, 2009).
"""

from collections.abc import Iterator, Sequence

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import lsqr

from bilevel.arrays import Array
from bilevel.expressions.lifting import Lifter
from bilevel.expressions.lifting.columns import (
    PRODUCT,
    SQUARE,
    Rows,
    semidefinite_factors,
    stack,
    times,
    units,
)
from bilevel.followers.base import Follower
from bilevel.solvers.scaling import fit_exponents

#: A sum that is this small beside its terms is 0 but for rounding.
_CANCELLED = 1e-12


def convex_where_possible(z: Lifter, cost: Rows, followers: Sequence[Follower]) -> Rows:
    """Return a cost that equals `cost` at every KKT point, with squares for its products if it can."""
    weights = cost.toarray().ravel()
    terms = [d for d in z.definitions.values() if weights[d.column] and d.function in (PRODUCT, SQUARE)]
    if all(d.function is SQUARE and weights[d.column] > 0 for d in terms):
        return cost
    left, right = (
        stack([z.meanings.get(d.arguments[k], units(d.arguments[k])) for d in terms]) for k in (0, -1)
    )
    columns = [d.column for d in terms]
    matrix = _symmetric_product(times(weights[columns], left), right)
    weights[columns] = 0
    for equal in _equal_forms(z, matrix, followers):
        if (squares := _as_squares(z, equal)) is not None:
            return Rows(weights[None]) + squares
    return cost


def _symmetric_product(left: Rows, right: Rows) -> Rows:
    """Return the symmetric M with zᵀ M z = (left z) · (right z)."""
    half, sizes = left.T @ right / 2, abs(left).T @ abs(right)
    return _cleaned(half + half.T, sizes + sizes.T)


def _cleaned(total: Rows, sizes: Rows) -> Rows:
    return Rows(total.multiply(abs(total) > _CANCELLED * sizes))


def _as_squares(z: Lifter, matrix: Rows) -> Rows | None:
    """Return zᵀ matrix z as squares and a linear part, or None if it is not convex."""
    matrix.eliminate_zeros()
    used = np.unique(matrix[1:, 1:].indices) + 1
    curved = matrix[used][:, used].toarray()
    if (factors := semidefinite_factors(curved)) is None or np.any(factors[0] < 0):
        return None
    linear = 2 * matrix[[0]] - units([0], matrix[0, 0])
    return linear + z.quadratic(units(used), curved) if len(used) else linear


def _equal_forms(z: Lifter, matrix: Rows, followers: Sequence[Follower]) -> Iterator[Rows]:
    """Yield the matrix, and then others whose quadratic forms equal its own at every KKT point.

    Each variable times its stationarity, and each multiplier times its slack, is 0. A follower's products
    sum to its duality gap. Multiples of the gaps are subtracted first, and then of the single products.
    """
    yield matrix
    factors = [
        (number, z.rows(pair[0]), z.rows(pair[1]))
        for number, follower in enumerate(followers)
        for pair in follower.kkt().orthogonal
        if all(side.is_affine() for side in pair)
    ]
    if not factors:
        return
    owners = np.concatenate([np.full(rows.shape[0], number) for number, rows, _ in factors])
    left, right = stack([rows for _, rows, _ in factors]), stack([rows for _, _, rows in factors])
    design, wanted = _cancellation(matrix, left, right)
    gaps = Rows((np.ones(len(owners)), (np.arange(len(owners)), owners)))
    for shares in (gaps, sp.eye_array(len(owners), format="csr")):
        combined = _cleaned(design @ shares, abs(design) @ shares)
        weighted = times(shares @ _solution(combined, wanted), left)
        yield _cleaned(matrix - _symmetric_product(weighted, right), abs(matrix))


def _cancellation(matrix: Rows, left: Rows, right: Rows) -> tuple[Rows, Array]:
    """Return equations for the weights of products that match `matrix` wherever no square could cover it."""
    first = left.tocoo()
    second = right[first.row].tocoo()
    i, j = first.col[second.row].astype(np.int64), second.col
    is_curved = np.isin(np.arange(matrix.shape[0]), i[i == j])
    kept = (i > 0) & (j > 0) & ~(is_curved[i] & is_curved[j])
    entries, equation = np.unique(np.sort([i, j], axis=0)[:, kept], axis=1, return_inverse=True)
    halves = first.data[second.row] * second.data / 2
    design = Rows(
        (halves[kept], (equation.ravel(), first.row[second.row][kept])), (entries.shape[1], left.shape[0])
    )
    return design, matrix[*entries] if entries.size else np.zeros(0)


def _solution(design: Rows, wanted: Array) -> Array:
    """Solve linear equations to rounding error, in any units. If they conflict, any weights will do."""
    system = sp.hstack([design, wanted[:, None]], "coo")
    system.eliminate_zeros()
    if not wanted.any():
        return np.zeros(design.shape[1])
    factors = sp.hstack(
        [sp.eye_array(n, format="csr")[k] for n, k in zip(system.shape, system.coords, strict=True)], "csr"
    )
    rows, columns = np.split(np.exp2(fit_exponents(factors, np.abs(system.data))), [len(wanted)])
    scaled = times(rows, design) @ sp.diags_array(columns[:-1])
    found = lsqr(scaled, rows * wanted, atol=1e-16, btol=1e-16, iter_lim=10 * len(columns))[0]
    return np.where(np.abs(found) > _CANCELLED * np.abs(found).max(), found, 0.0) * columns[:-1]
