"""Solve a follower: an interior-point solver finds the active set, and Newton's method the last digits."""

import clarabel
import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from bilevel.arrays import Array, Point, flatten, unflatten
from bilevel.errors import NoResponseError, SolverError
from bilevel.expressions.derivatives import gradient_at
from bilevel.expressions.rewriting import sound_problem
from bilevel.expressions.values import current_values, dense, value_at
from bilevel.followers.argmin.instance import Instance, typical
from bilevel.followers.argmin.newton import CONVERGED, HOPELESS, Iterate, newton
from bilevel.followers.argmin.program import Program
from bilevel.solvers.calls import SOLVED, solve_accurately

#: A leader's best point often leaves the follower one feasible point, which rounding can remove.
#: Constraints that can be met to within this relative amount count as feasible.
_LEEWAY = 1e-7

_INFEASIBLE = "is infeasible at this leader point"
_UNBOUNDED = "is unbounded at this leader point"


def solve(program: Program, inputs: Point, warm: Iterate | None, mu: float) -> Iterate:
    """Return the solution; for μ > 0, the point of the central path with λ ∘ s = μ, if there is such a path.

    Raises:
        NoResponseError: With a message that lacks its subject.
    """
    instance = Instance(program, inputs, warm.z if warm else None)
    if warm is not None and (mu > 0 or warm.mu == 0 or not program.is_qp):
        iterations = 3 if program.is_qp and mu == 0 and program.cones.is_polyhedral else 25
        if (found := newton(_carried(warm, instance, mu), iterations)).residual < CONVERGED:
            return found
    exact = _from_nothing(instance)
    if mu > 0 and (found := newton(_carried(exact, exact.instance, mu), 40)).residual < CONVERGED:
        return found
    return exact


def _carried(known: Iterate, instance: Instance, mu: float) -> Iterate:
    """Restate an iterate in the units of `instance`."""
    ratio = known.instance.rows / instance.rows
    multipliers = known.multipliers * known.instance.cost / instance.cost / ratio
    return Iterate(instance, known.z, multipliers - (known.multipliers - known.v) * ratio, mu / instance.cost)


def _from_nothing(instance: Instance) -> Iterate:
    program = instance.program
    origin = np.zeros(instance.n), np.zeros(instance.m)
    if not program.cones.has_kinks:
        found = newton(Iterate(instance, *origin), 4 if program.is_qp else 60)
        if found.residual < CONVERGED:
            return found
    if program.is_qp and not program.cones.semidefinite:
        return _by_clarabel(instance)
    return _by_cvxpy(instance)


def _by_clarabel(instance: Instance) -> Iterate:
    if not Iterate(instance, np.zeros(instance.n), np.zeros(instance.m)).residual < np.inf:
        raise NoResponseError("has data that are not finite at this leader point")
    status, found = _polished(instance, 0.0)
    if found.residual >= CONVERGED and "Infeasible" not in status and instance.cones.is_polyhedral:
        retried = _polished(instance, 0.0, rescaled=True)
        status, found = retried if retried[1].residual < found.residual else (status, found)
    if CONVERGED <= found.residual < HOPELESS:
        found = _along_central_path(found)
    if found.residual < CONVERGED or (status == "Solved" and found.residual < HOPELESS):
        return found
    if "PrimalInfeasible" in _interior_point(instance, _LEEWAY, has_objective=False)[0]:
        raise NoResponseError(_INFEASIBLE)
    # A leader's best point may also leave the follower indifferent along a ray, which rounding can tilt.
    is_tilted = "DualInfeasible" in status
    attempt = Instance(instance.program, instance.inputs, coarse=True) if is_tilted else instance
    last_status, again = _polished(attempt, _LEEWAY)
    best = min(found, again, key=lambda iterate: iterate.residual)
    if best.residual < HOPELESS:
        return best
    if last_status == "Solved" and attempt.is_balanced(again.z, again.multipliers):
        return again
    if is_tilted or "DualInfeasible" in last_status or not attempt.is_balanced(again.z, again.multipliers):
        raise NoResponseError(_UNBOUNDED)
    raise SolverError(f"Clarabel stopped on a follower with status {last_status}. Rescale its variables.")


def _polished(instance: Instance, leeway: float, *, rescaled: bool = False) -> tuple[str, Iterate]:
    status, start = _interior_point(instance, leeway, rescaled=rescaled)
    if "Infeasible" in status:  # Clarabel's point is a certificate then, and no start.
        return status, Iterate(instance, np.full(instance.n, np.nan), np.zeros(instance.m))
    return status, newton(start, 8)


def _along_central_path(near: Iterate) -> Iterate:
    """Return a better iterate, if damped steps with a falling μ mend an active set that is a few rows off."""
    best = current = near
    for mu in 10.0 ** np.arange(-8, -17, -2):
        current = newton(Iterate(near.instance, current.z, current.v, mu), 20)
        exact = newton(Iterate(near.instance, current.z, current.v), 3)
        if (best := min(best, exact, key=lambda iterate: iterate.residual)).residual < CONVERGED:
            break
    return best


def _interior_point(
    instance: Instance, leeway: float, *, has_objective: bool = True, rescaled: bool = False
) -> tuple[str, Iterate]:
    cones, origin = instance.cones, (np.zeros(instance.n), np.zeros(instance.m))
    (gradient, offset), (hessian, jacobian) = instance.values(*origin), instance.matrices(*origin)
    # With leeway, each equality becomes two inequalities.
    mirrored = cones.free if leeway else cones.free[:0]
    order = np.concatenate(
        [mirrored, cones.free, cones.plain, *(rows.ravel() for rows in cones.second_order)]
    )
    signs = np.where(np.arange(len(order)) < len(mirrored), -1.0, 1.0)
    margin = leeway * (1 + np.abs(offset))
    for rows in cones.second_order:
        margin[rows[:, 1:]] = 0.0
    equalities = len(cones.free) - len(mirrored)
    kinds = [clarabel.ZeroConeT(equalities), clarabel.NonnegativeConeT(2 * len(mirrored) + len(cones.plain))]
    kinds += [clarabel.SecondOrderConeT(len(cone)) for rows in cones.second_order for cone in rows]
    settings = clarabel.DefaultSettings()
    settings.verbose = False
    settings.tol_gap_abs = settings.tol_gap_rel = settings.tol_feas = 1e-8 if leeway else 1e-10
    matrix = sp.csc_array(jacobian.tocsr()[order] * -signs[:, None])
    rhs = signs * offset[order] + margin[order]
    quadratic, linear = sp.triu(hessian, format="csc") * has_objective, gradient * has_objective
    rows, columns, cost = np.ones(len(rhs)), np.ones(instance.n), 1.0
    if rescaled:
        rows, columns = _units(matrix, rhs)
        across = sp.diags_array(columns, format="csc")
        matrix, quadratic = sp.diags_array(rows, format="csc") @ matrix @ across, across @ quadratic @ across
        cost = typical(np.abs(linear * columns) + quadratic.diagonal())
    solution = clarabel.DefaultSolver(
        quadratic / cost, linear * columns / cost, matrix, rows * rhs, kinds, settings
    ).solve()
    z = columns * solution.x
    slack = offset + jacobian @ z
    slack[cones.free] = 0.0
    v = np.bincount(order, signs * rows * cost * solution.z, instance.m) - slack
    return str(solution.status), Iterate(instance, z, v)


def _units(matrix: sp.csc_array, rhs: Array) -> tuple[Array, Array]:
    """Return factors for the rows and columns that bring the entries near 1, in the geometric mean.

    Clarabel's own factors stop at 1e4, which is too little for variables in very different units.
    """
    entries = sp.coo_array(np.abs(sp.hstack([matrix, rhs[:, None]])))
    entries.eliminate_zeros()
    sizes, places = np.log(entries.data), (entries.row, entries.col)
    logs = [np.zeros(size) for size in entries.shape]
    for k in (0, 1) * 30:
        total = np.bincount(places[k], sizes + logs[1 - k][places[1 - k]], len(logs[k]))
        logs[k] = -total / np.maximum(np.bincount(places[k], minlength=len(logs[k])), 1)
    return np.exp(logs[0] + logs[1][-1]), np.exp(logs[1][:-1] - logs[1][-1])


def _by_cvxpy(instance: Instance) -> Iterate:
    program, inputs = instance.program, instance.inputs
    restriction = program.restriction
    objective = restriction.at(restriction.concave(-program.objective), inputs)
    constraints = [program.convex_constraint(block, inputs) for block in program.blocks]
    problem = sound_problem(cp.Maximize(objective), constraints)
    if not problem.is_dcp():
        raise NoResponseError("is not convex at this leader point, which breaks a variable's sign or bounds")
    starts: list[Iterate] = []
    ends: list[Iterate] = []
    # A looser solve ends further from the edge of an atom's domain, where Newton's method can start.
    for tolerance in (1e-10, 1e-7, 1e-4):
        status = solve_accurately(problem, tol_gap_abs=tolerance, tol_gap_rel=tolerance, tol_feas=tolerance)
        if status.startswith((cp.INFEASIBLE, cp.UNBOUNDED)) and not starts:
            raise NoResponseError(_INFEASIBLE if status.startswith(cp.INFEASIBLE) else _UNBOUNDED)
        if status in SOLVED:
            stand_ins = restriction.stand_ins.values()
            z = _off_the_edge(program, inputs, flatten(current_values(stand_ins), stand_ins))
            starts.append(_start(Instance(program, inputs, z), z, problem.constraints))
            ends.append(newton(starts[-1], 30))
            if ends[-1].residual < CONVERGED:
                break
    if not starts:
        raise SolverError("Clarabel failed on a follower. Rescale its variables.")
    if (best := min(ends, key=lambda iterate: iterate.residual)).residual <= HOPELESS:
        return best
    # Without an interior, or on the edge of a domain, an optimum has no multipliers. But as the tolerance
    # falls the solves close in on it, whereas they run away from one that is not attained.
    points = [iterate.z for iterate in (*starts, ends[0])]
    if len(starts) == 3 and np.ptp(points, axis=0).max() < 1e-2 and ends[0].residual < np.inf:
        return ends[0]
    raise NoResponseError(
        "has no point that meets its KKT conditions at this leader point: its optimum is not attained, "
        "or its constraints leave no interior"
    )


def _off_the_edge(program: Program, inputs: Point, z: Array) -> Array:
    """Move a solver's point that rounding has left just outside an atom's domain to just inside."""
    for step in 10.0 ** np.arange(-13, -4):
        point = inputs | unflatten(z, program.unknowns)
        for edge in program.edges:
            if (is_outside := value_at(edge, point) >= 0).any():
                slope = gradient_at(edge, point, 1.0 * is_outside, wrt=program.unknowns)
                z = z - step * np.sign(flatten(slope, program.unknowns))
    return z


def _start(instance: Instance, z: Array, solved: list[cp.Constraint]) -> Iterate:
    duals = [dense(dual.value).ravel() for constraint in solved for dual in constraint.dual_variables]
    multipliers = np.concatenate([np.zeros(0), *duals]) * instance.rows / instance.cost
    slack = instance.values(z, multipliers)[1]
    slack[instance.cones.free] = 0.0
    return Iterate(instance, z, multipliers - slack)
