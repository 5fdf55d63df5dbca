"""One piece of a program: the points that share a complementarity pattern and the integer values.

A branching solver finds the right piece, but only to its tolerances. The functions here finish the job.
"""

from dataclasses import replace

import cvxpy as cp
import numpy as np
import scipy.sparse as sp
from scipy.linalg import lstsq

from bilevel.arrays import Array
from bilevel.expressions.lifting.columns import PRODUCT, SQUARE, Definition, Rows, constants, units
from bilevel.modelling.reformulation.polyhedron import Polyhedron
from bilevel.modelling.reformulation.program import Program
from bilevel.solvers.calls import SOLVED, solve_accurately

#: Trust regions for what must be linearised. The error left is the square of the last.
_RADII = (1e-3, 3e-5, 1e-6)
_MAX_DENSE = 1500


def piece_at(program: Program, z: Array, first_is_zero: Array | None = None) -> Program:
    """Hold one side of each pair at 0, by default the smaller in `z`, and the integers at their values."""
    rounded = np.rint(z)
    lower, upper = (np.where(program.integer, rounded, end) for end in (program.lower, program.upper))
    first, second = program.pairs.T
    upper[np.where(z[first] <= z[second] if first_is_zero is None else first_is_zero, first, second)] = 0.0
    return replace(program, lower=lower, upper=upper, pairs=program.pairs[:0])


def is_empty(piece: Program) -> bool:
    """Whether the linear rows alone show that the piece has no point."""
    least, _ = Polyhedron(piece.zeros, piece.negatives).minimise(0 * piece.cost, piece.lower, piece.upper)
    return least == np.inf


def polished(piece: Program, z: Array) -> Array | None:
    """Return the optimum of a convex piece, or an accurate point of any other near `z`; None on failure."""
    is_fixed = piece.lower == piece.upper
    if linear := tuple(
        d for d in piece.definitions if d.function is PRODUCT and is_fixed[list(d.arguments)].any()
    ):
        return polished(_linearised(piece, linear, np.clip(z, piece.lower, piece.upper)), z)
    if not piece.definitions:
        return Polyhedron(piece.zeros, piece.negatives).minimise(piece.cost, piece.lower, piece.upper)[1]
    if not piece.nonconvex:
        return _convex_optimum(piece)
    moving = np.unique([column for item in piece.nonconvex for column in item.arguments])
    found = None
    for radius in _RADII:
        z = piece.completed(np.clip(z, piece.lower, piece.upper))
        reach = np.full(len(z), np.inf)
        reach[moving] = radius * np.maximum(1.0, np.abs(z[moving]))
        nearby = replace(
            _linearised(piece, piece.nonconvex, z),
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
        zeros=sp.vstack([piece.zeros, tangents(definitions, z)], format="csr"),
        definitions=tuple(item for item in piece.definitions if item not in replaced),
    )


def tangents(definitions: tuple[Definition, ...], z: Array) -> Rows:
    """Return the rows (the function's linearisation at `z`) - (its column), by complex-step derivatives."""
    rows = sp.lil_array((len(definitions), len(z)))
    for k, (column, function, arguments) in enumerate(definitions):
        here = z[list(arguments)]
        with np.errstate(all="ignore"):
            values = np.nan_to_num(
                function.formula(np, *(here[:, None] + 1e-30j * np.eye(len(here)))), posinf=0
            )
        slopes = values.imag / 1e-30
        for argument, slope in zip(arguments, slopes, strict=True):
            rows[k, argument] += slope
        rows[k, 0], rows[k, column] = values[0].real - slopes @ here, -1.0
    return Rows(rows)


def descent_ray(piece: Program, z: Array) -> Array | None:
    """Return d such that z + t d, completed, stays in the piece while the cost falls without limit.

    Along d each nonlinear term is constant, or linear (a product with one factor held), or lies on the
    helpful side of its tangent (a square that is maximised, say).
    """
    cone = Polyhedron(sp.vstack([piece.zeros, tangents(piece.definitions, z)]), piece.negatives)
    products = [item.arguments for item in piece.definitions if item.function is PRODUCT]
    held = [
        argument
        for column, function, arguments in piece.definitions
        if function is not PRODUCT and not (function is SQUARE and piece.sides[column] == -1)
        for argument in arguments
    ]
    for factors in {tuple(pair[k] for pair in products) for k in (0, 1)}:
        lower, upper = -1.0 * np.isinf(piece.lower), 1.0 * np.isinf(piece.upper)
        lower[[*held, *factors]] = upper[[*held, *factors]] = 0.0
        slope, ray = cone.minimise(piece.cost, lower, upper)
        if ray is not None and slope < -1e-7:
            return ray
    return None


def _convex_optimum(piece: Program) -> Array | None:
    constrained = {*piece.zeros.indices.tolist(), *piece.negatives.indices.tolist()}
    cost, curvature = piece.cost.copy(), np.zeros(len(piece.cost))
    lower, upper = piece.lower.copy(), piece.upper.copy()
    z, epigraphs = cp.Variable(len(cost)), []
    for column, function, arguments in piece.definitions:
        if function is SQUARE and column not in constrained:
            curvature[arguments[0]] += 2 * cost[column]
            cost[column] = lower[column] = upper[column] = 0.0
        elif function.atom is not None:
            value = function.atom(z[list(arguments)])
            epigraphs.append(value <= z[column] if function.curvature == 1 else value >= z[column])
    # An interior-point solver needs a fixed column as an equation, not as two bounds.
    fixed = np.flatnonzero(lower == upper)[1:]
    zeros = sp.vstack([piece.zeros, (units(fixed) - constants(lower[fixed]))[:, : len(cost)]], format="csr")
    loose = replace(
        piece, lower=np.where(lower == upper, -np.inf, lower), upper=np.where(lower == upper, np.inf, upper)
    )
    negatives = sp.vstack([piece.negatives, loose.bounds_as_rows(), -units(0)[:, : len(cost)]], format="csr")
    objective = cost @ z + cp.quad_form(z, sp.diags_array(curvature / 2, format="csc"), assume_PSD=True)
    rows = [negatives @ z <= 0, z[0] == 1, *([zeros @ z == 0] if zeros.shape[0] else [])]
    if solve_accurately(cp.Problem(cp.Minimize(objective), rows + epigraphs)) not in SOLVED:
        return None
    found = np.append(1.0, z.value[1:])
    if not epigraphs and len(found) <= _MAX_DENSE:
        active = negatives[np.flatnonzero(rows[0].dual_value > -(negatives @ found))]
        exact = _on_face(cost, curvature, sp.vstack([zeros, active], format="csr"), found)
        excess = max(np.max(negatives @ exact), np.max(np.abs(zeros @ exact), initial=0))
        before, after = (float(piece.cost @ piece.completed(point)) for point in (found, exact))
        if excess <= 1e-11 * np.max(np.abs(exact)) and after <= before + 1e-9 * max(1.0, abs(before)):
            found = exact
    return piece.completed(np.clip(found, lower, upper))


def _on_face(cost: Array, curvature: Array, active: Rows, z: Array) -> Array:
    """Minimise on the face where the active rows are 0. An interior point only comes near it."""
    rows = active[:, 1:].toarray()
    matrix = np.block([[np.diag(curvature[1:]), rows.T], [rows, np.zeros((len(rows), len(rows)))]])
    residual = np.concatenate([(cost + curvature * z)[1:], active @ z])
    step = lstsq(matrix, -residual, cond=1e-12, lapack_driver="gelsy")[0]
    return z + np.append(0.0, step[: len(z) - 1])
