r"""Check what a solver claims about a cone program, with no solver.

Each kind of evidence is a vector in a cone that solves linear equations M v = c:

    a bound:      P x + Aᵀz = -q,  z ∈ K*.   Then no feasible point is below -½ xᵀP x - bᵀz.
    infeasible:   Aᵀz = 0,  z ∈ K*,  and bᵀz < 0 (Farkas).
    a point:      A x + s = b,  s ∈ K.
    a ray:        P d = 0,  A d + s = 0,  s ∈ K,  and qᵀd < 0.

The vector is put in its cone exactly. It passes if |M v - c| ≤ ε (|M| |v| + |c|) in every row, for then it
is exact for data that differ by the share ε in each entry (Oettli and Prager, 1964). No choice of units
changes that test, and no small coefficient can hide behind a large one.

Huge entries that cancel would pass that test for any c. So the residual of a bound or a point, with its
rounding, must also be small beside the gradient or the constants. That assumes a scaled program.

At the edge of a second-order cone, a change of ε in the data makes room for an entry of √ε, and so turns a
parabola into a wedge that has rays. In a ray or a Farkas certificate such entries must therefore be 0. A dual
point must also pass with the terms of each cone (u + v, u - v, w) counted in u and v, after they cancel.
"""

from collections.abc import Callable, Iterator

import numpy as np
import qdldl
import scipy.sparse as sp

from bilevel.arrays import Array
from bilevel.solvers.cone_program import ConeProgram
from bilevel.solvers.cones import Cones
from bilevel.solvers.scaling import rotated_cones, sum_and_difference
from bilevel.solvers.tolerances import BACKWARD_ERROR, CLOSED_GAP, CURVED_BACKWARD_ERROR

#: An interior-point solver never returns 0. Entries under each share of the largest are tried as 0 in turn.
_ZERO_SHARES = (1e-9, 1e-6, 0.0)
_CORRECTIONS = 4
#: An entry that a correction shrinks to this share of its size is on its way to 0.
_COLLAPSE = 1e-3
#: Damps the least squares. Its square must stay well above rounding for a factorisation without pivots.
_DAMPING = 1e-6
#: The backward error after a cone's terms have cancelled, which costs digits. A false dual point has 1.
_CANCELLED_ERROR = 1e-4


def dual_bound(program: ConeProgram, x: Array, z: Array) -> float:
    """Return the lower bound on the optimum that a dual point near (x, z) proves, or -inf."""
    P, q, A, b, n = program.P, program.q, program.A, program.b, len(x)
    tolerance = BACKWARD_ERROR if program.cones.is_polyhedral else CURVED_BACKWARD_ERROR
    equations = sp.hstack([P, sp.csr_array(A.T)], format="csr")
    # Without a linear term, x = 0 and z = 0 are a dual point.
    least = -np.inf if q.any() else program.offset
    rotated = rotated_cones(program)
    magnitudes = abs(sum_and_difference(A, rotated)).T
    for v in _solutions(equations, -q, np.concatenate([x, z]), program.cones, True, tolerance):
        curvature, z, errors = v[:n] @ (P @ v[:n]) / 2, v[n:], np.abs(equations @ v + q)
        terms = abs(P) @ np.abs(v[:n]) + magnitudes @ np.abs(sum_and_difference(z, rotated)) + np.abs(q)
        is_small = _is_small_beside(equations, -q, v, np.concatenate([q, P @ v[:n]]))
        if not is_small or np.any(errors > _CANCELLED_ERROR * terms):
            continue
        residual = errors @ np.abs(x)
        rounding = BACKWARD_ERROR * (np.abs(v[:n]) @ (abs(P) @ np.abs(v[:n])) + np.abs(b) @ np.abs(z))
        return max(least, float(program.offset - curvature - b @ z - residual - rounding))
    return least


def farkas_certificate(program: ConeProgram, z: Array) -> Array | None:
    """Return a vector near `z` which proves that the constraints conflict, or None."""
    equations, zero = sp.csr_array(program.A.T), np.zeros(len(program.q))
    candidates = _solutions(equations, zero, z, program.cones, True, BACKWARD_ERROR)
    return _first(candidates, lambda v: _is_negative(program.b, v))


def feasible_point(program: ConeProgram, x: Array) -> Array | None:
    """Return a point near `x` that meets the constraints, or None."""
    equations, b = _with_slacks(program), program.b
    start = np.concatenate([x, b - program.A @ x])
    candidates = _solutions(equations, b, start, program.cones, False, BACKWARD_ERROR)
    # Without constants, 0 is feasible and sets no size.
    found = _first(candidates, lambda v: not b.any() or _is_small_beside(equations, b, v, b))
    return None if found is None else found[: len(x)]


def improving_ray(program: ConeProgram, d: Array) -> Array | None:
    """Return a direction near `d` in which any feasible point can go on for ever and gain, or None."""
    m, n = program.A.shape
    equations = sp.vstack([sp.hstack([program.P, sp.csr_array((n, m))]), _with_slacks(program)], format="csr")
    start = np.concatenate([d, -(program.A @ d)])
    candidates = _solutions(equations, np.zeros(n + m), start, program.cones, False, BACKWARD_ERROR)
    found = _first(candidates, lambda v: _is_negative(program.q, v[:n]))
    return None if found is None else found[:n]


def _with_slacks(program: ConeProgram) -> sp.csr_array:
    return sp.hstack([program.A, sp.eye_array(len(program.b), format="csr")], format="csr")


def _first(candidates: Iterator[Array], passes: Callable[[Array], bool]) -> Array | None:
    return next(filter(passes, candidates), None)


def _is_small_beside(equations: sp.csr_array, rhs: Array, v: Array, reference: Array) -> bool:
    error = np.abs(equations @ v - rhs) + np.finfo(float).eps * (abs(equations) @ np.abs(v))
    return bool(np.max(error, initial=0.0) <= CLOSED_GAP * np.max(np.abs(reference), initial=0.0))


def _is_negative(data: Array, v: Array) -> bool:
    """Whether data·v < 0 by more than a change of the data by the backward error could undo."""
    return bool(data @ v < -1e3 * BACKWARD_ERROR * (np.abs(data) @ np.abs(v)))


def _solutions(
    equations: sp.csr_array, rhs: Array, start: Array, cones: Cones, dual: bool, tolerance: float
) -> Iterator[Array]:
    """Yield vectors near `start` that pass the test. The last entries are in the cones, the others free.

    A solver's vector seldom passes as it is. Each entry is therefore moved in proportion to its size, by the
    least squares that solve the equations. That is only a search: the test alone decides.
    """
    if not np.isfinite(start).all():
        return
    free, magnitudes = len(start) - len(cones.owner), abs(equations)

    def kept(entries: Array) -> Array | float:
        return 1.0 if rhs.any() else ~cones.negligible(entries, 1e3 * tolerance)

    def in_cones(v: Array) -> Array:
        entries = cones.nearby(v[free:], dual=dual)
        return np.concatenate([v[:free], entries * kept(entries)])

    def sizes(v: Array) -> Array:
        return np.concatenate([np.abs(v[:free]), cones.largest(np.abs(v[free:])) * kept(v[free:])])

    start = in_cones(start)
    for share in _ZERO_SHARES:
        v = np.where(sizes(start) > share * np.max(np.abs(start), initial=0.0), start, 0.0)
        for _ in range(_CORRECTIONS + 1):
            residual, terms = rhs - equations @ v, magnitudes @ np.abs(v) + np.abs(rhs)
            if np.all(np.abs(residual) <= tolerance * terms):
                yield v
                break
            size, terms = sizes(v), np.where(terms > np.finfo(float).tiny, terms, 1.0)
            relative = sp.diags_array(1 / terms) @ equations @ sp.diags_array(size)
            v = in_cones(v + size * _least_norm(relative, residual / terms))
            v[sizes(v) < _COLLAPSE * size] = 0.0


def _least_norm(matrix: sp.csr_array, rhs: Array) -> Array:
    """Return the shortest u with matrix @ u ≈ rhs. The augmented system stays sparse despite dense rows."""
    m, n = matrix.shape
    damping = sp.diags_array(_DAMPING * np.concatenate([np.ones(n), -np.ones(m)]), format="csc")
    corner = sp.coo_array(matrix)
    upper = sp.csc_array((corner.data, (corner.col, n + corner.row)), shape=damping.shape) + damping
    return np.asarray(qdldl.Solver(sp.csc_matrix(upper), upper=True).solve(np.pad(rhs, (n, 0))))[:n]
