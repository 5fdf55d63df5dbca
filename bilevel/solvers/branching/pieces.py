"""One piece of a program: the points that share a complementarity pattern and the integer values.

A branching solver finds the right piece, but only to its tolerances. The functions here finish the job.
"""

from dataclasses import replace

import numpy as np
import scipy.sparse as sp
from scipy.linalg import lstsq

from bilevel.arrays import Array
from bilevel.expressions.lifting.columns import PRODUCT, SQUARE, Definition
from bilevel.solvers.branching.cuts import linearisations
from bilevel.solvers.branching.polyhedron import Polyhedron
from bilevel.solvers.branching.program import Program
from bilevel.solvers.problems import solve
from bilevel.solvers.tolerances import BACKWARD_ERROR, FIRST_ORDER_ACCURACY

#: Trust regions for what must be linearised. The error left is the square of the last.
_RADII = (1e-3, 3e-5, 1e-6)
#: A linearisation with a larger coefficient, as of exp far out, means nothing to a solver.
_OVERFLOW = 1e20
#: The most columns for which a dense factorisation is quick.
_MAX_DENSE = 500
#: An interior-point solver ends about this near a row that binds with a multiplier of 0.
_ACTIVE = 1e-5


def piece_at(program: Program, z: Array, first_is_zero: Array | None = None) -> Program:
    """Hold one side of each pair at 0, by default the smaller in `z`, and the integers at their values."""
    rounded = np.rint(z)
    lower, upper = (np.where(program.integer, rounded, end) for end in (program.lower, program.upper))
    first, second = program.pairs.T
    upper[np.where(z[first] <= z[second] if first_is_zero is None else first_is_zero, first, second)] = 0.0
    return replace(program, lower=lower, upper=upper, pairs=program.pairs[:0])


def polished(piece: Program, z: Array) -> Array | None:
    """Return the optimum of a convex piece, or an accurate point of any other near `z`; None on failure."""
    if not np.all(np.abs(piece.zeros.data) < _OVERFLOW):
        return None
    is_fixed = piece.lower == piece.upper
    if linear := tuple(
        d for d in piece.definitions if d.function is PRODUCT and is_fixed[list(d.arguments)].any()
    ):
        return polished(_linearised(piece, linear, np.clip(z, piece.lower, piece.upper)), z)
    if not piece.definitions:
        return Polyhedron(piece.zeros, piece.negatives).minimise(piece.cost, piece.lower, piece.upper)[1]
    if not piece.nonconvex:
        # An interior-point solver stumbles over a very loose bound, where a vertex does not.
        given = piece.completed(z)
        points = [_convex_optimum(piece), given if piece.excess(given) <= BACKWARD_ERROR else None]
        exact = [_on_face(piece, point) for point in points if point is not None]
        return min(exact, key=piece.value) if exact else None
    moving, found = [column for item in piece.definitions for column in item.arguments], None
    # A step to the edge of a wide region would spoil a point that is already accurate.
    for radius in _RADII[int(piece.excess(piece.completed(z)) <= _RADII[-1]) :]:
        z = piece.completed(np.clip(z, piece.lower, piece.upper))
        reach = np.full(len(z), np.inf)
        reach[moving] = radius * np.maximum(1.0, np.abs(z[moving]))
        nearby = replace(
            _linearised(piece, piece.definitions, z),
            lower=np.maximum(piece.lower, z - reach),
            upper=np.minimum(piece.upper, z + reach),
        )
        if (step := polished(nearby, z)) is None:
            break
        found = z = piece.completed(step)
    return found


def _linearised(piece: Program, definitions: tuple[Definition, ...], z: Array) -> Program:
    replaced = set(definitions)
    return replace(
        piece,
        zeros=sp.vstack([piece.zeros, linearisations(definitions, z)], format="csr"),
        definitions=tuple(item for item in piece.definitions if item not in replaced),
    )


def descent_ray(piece: Program, z: Array) -> Array | None:
    """Return d such that z + t d, completed, stays in the piece while the cost falls without limit.

    Along d each nonlinear term is constant, or linear (a product with one factor held), or lies on the
    helpful side of its tangent (a square that is maximised, say).
    """
    cone = Polyhedron(sp.vstack([piece.zeros, linearisations(piece.definitions, z)]), piece.negatives)
    products = [item.arguments for item in piece.definitions if item.function is PRODUCT]
    held = [
        argument
        for column, function, arguments in piece.definitions
        if function is not PRODUCT and not (function is SQUARE and piece.sides[column] == -1)
        for argument in arguments
    ]
    for factors in {tuple(pair[k] for pair in products) for k in (0, 1)}:
        lower, upper = piece.lower.copy(), piece.upper.copy()
        lower[[*held, *factors]] = upper[[*held, *factors]] = 0.0
        if (ray := cone.ray(piece.cost, lower, upper)) is not None:
            return ray
    return None


def _convex_optimum(piece: Program) -> Array | None:
    problem, z = piece.as_cvxpy()
    if np.any(piece.lower > piece.upper) or not solve(problem).is_solved:
        return None
    return piece.completed(np.clip(z.value, piece.lower, piece.upper))


def _on_face(piece: Program, z: Array) -> Array:
    """Return a quadratic program's optimum on the face near `z`, if it is better."""
    if len(z) > _MAX_DENSE or len(piece.cost_squares) < len(piece.definitions):
        return z
    slopes, curvature = piece.cost.copy(), np.zeros(len(z))
    for column, _, (argument,) in piece.definitions:
        curvature[argument] += 2 * piece.cost[column]
        slopes[column] = 0.0
    negatives = sp.vstack([piece.negatives, piece.bounds_as_rows(np.arange(1, len(z)))], "csr")
    active = sp.vstack([piece.zeros, negatives[np.flatnonzero(negatives @ z > -_ACTIVE)]], "csr")
    rows = active[:, 1:].toarray()
    matrix = np.block([[np.diag(curvature[1:]), rows.T], [rows, np.zeros((len(rows), len(rows)))]])
    residual = np.concatenate([(slopes + curvature * z)[1:], active @ z])
    step = lstsq(matrix, -residual, cond=1e-12, lapack_driver="gelsy")[0]
    exact = piece.completed(z + np.append(0.0, step[: len(z) - 1]))
    is_better = piece.cost @ (exact - z) <= FIRST_ORDER_ACCURACY * max(1.0, abs(float(piece.cost @ z)))
    return (
        np.clip(exact, piece.lower, piece.upper) if is_better and piece.excess(exact) <= BACKWARD_ERROR else z
    )
