"""Each convex solver behind one call. What they return here is their own word, and is not yet checked."""

import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from threading import Event
from typing import Any

import clarabel
import cvxpy as cp
import numpy as np
import osqp
import scipy.sparse as sp

from bilevel.arrays import Array
from bilevel.errors import MethodError
from bilevel.solvers.cone_program import ConeProgram, Outcome, Verdict
from bilevel.solvers.cones import Cones, triangle
from bilevel.solvers.tolerances import FIRST_ORDER_ACCURACY

#: Seconds past its time limit for which a solver is awaited. It looks at its clock only between iterations.
_GRACE = 0.25
_FIRST_ORDER_ITERATIONS = 50_000

_CLARABEL = {
    "Solved": Verdict.SOLVED,
    "PrimalInfeasible": Verdict.INFEASIBLE,
    "DualInfeasible": Verdict.UNBOUNDED,
    "MaxTime": Verdict.LIMIT,
}
_OSQP = {
    "solved": Verdict.SOLVED,
    "primal infeasible": Verdict.INFEASIBLE,
    "dual infeasible": Verdict.UNBOUNDED,
    "maximum iterations reached": Verdict.LIMIT,
    "run time limit reached": Verdict.LIMIT,
}
_CVXPY = {
    "optimal": Verdict.SOLVED,
    "infeasible": Verdict.INFEASIBLE,
    "infeasible_or_unbounded": Verdict.INFEASIBLE,
    "unbounded": Verdict.UNBOUNDED,
    "user_limit": Verdict.LIMIT,
}


def installed_solver(name: str) -> str:
    """Return cvxpy's name for the solver, or raise if it is not installed."""
    if str(name).upper() not in cp.installed_solvers():
        raise MethodError(
            f"The solver {name!r} is not installed. "
            f"Install it, or use one of {', '.join(cp.installed_solvers())}."
        )
    return name.upper()


def call(
    solver: str,
    program: ConeProgram,
    accuracy: float,
    seconds: float,
    iterations: int | None = None,
    warm: Array | None = None,
) -> Outcome:
    """Run a solver once. `iterations` and the multipliers `warm` are for OSQP.

    Raises:
        MethodError: The solver does not take this class of problem.
    """
    stop, first_order = Event(), max(accuracy, FIRST_ORDER_ACCURACY)
    jobs: dict[str, Callable[[], Outcome]] = {
        "CLARABEL": lambda: _clarabel(program, accuracy, seconds, stop),
        "OSQP": lambda: _osqp(program, first_order, seconds, iterations, warm),
    }
    # In a thread, so that this one hears Ctrl-C and keeps time whatever the solver is doing.
    worker = ThreadPoolExecutor(1)
    try:
        job = worker.submit(jobs.get(solver, lambda: _through_cvxpy(solver, program, first_order, seconds)))
        if wait([job], seconds + _GRACE if np.isfinite(seconds) else None).done:
            return job.result()
        return Outcome(Verdict.LIMIT, reason=f"{solver} ran out of time")
    finally:
        stop.set()
        worker.shutdown(wait=False)


def _clarabel(program: ConeProgram, accuracy: float, seconds: float, stop: Event) -> Outcome:
    settings, cones = clarabel.DefaultSettings(), program.cones
    settings.verbose, settings.time_limit = False, seconds
    settings.tol_gap_abs = settings.tol_gap_rel = settings.tol_feas = accuracy
    kinds = [
        clarabel.ZeroConeT(cones.zero),
        clarabel.NonnegativeConeT(cones.nonneg),
        *map(clarabel.SecondOrderConeT, cones.second_order),
        *map(clarabel.PSDTriangleConeT, cones.semidefinite),
        *[clarabel.ExponentialConeT()] * cones.exponential,
        *(clarabel.PowerConeT(a[0]) if len(a) == 2 else clarabel.GenPowerConeT(a, 1) for a in cones.power),
    ]
    upper = sp.triu(program.P, format="csc") if program.P.nnz else program.P.T
    try:
        solver = clarabel.DefaultSolver(upper, program.q, program.A.tocsc(), program.b, kinds, settings)
        solver.set_termination_callback(lambda _: stop.is_set())
        found = solver.solve()
    except BaseException as error:
        # A panic in Rust is no Exception. It comes from a factorisation that breaks down.
        if type(error).__name__ != "PanicException":
            raise
        return Outcome(Verdict.FAILED, reason="CLARABEL broke down")
    status = str(found.status)
    verdict = _CLARABEL.get(status.removeprefix("Almost"), Verdict.FAILED)
    reason = "" if status == "Solved" else f"CLARABEL ended with {status}"
    return Outcome(verdict, np.array(found.x), np.array(found.z), reason=reason)


def _osqp(
    program: ConeProgram, accuracy: float, seconds: float, iterations: int | None, warm: Array | None
) -> Outcome:
    if not program.cones.is_polyhedral:
        raise _refusal("OSQP", "it solves only linear and quadratic programs")
    lower = np.where(np.arange(len(program.b)) < program.cones.zero, program.b, -np.inf)
    settings: dict[str, Any] = dict.fromkeys(("eps_abs", "eps_rel", "eps_prim_inf", "eps_dual_inf"), accuracy)
    settings |= {"max_iter": iterations or _FIRST_ORDER_ITERATIONS, "time_limit": min(seconds, 1e10)}
    solver, (P, A) = osqp.OSQP(), (sp.csc_matrix(matrix) for matrix in (program.P, program.A))
    solver.setup(P, program.q, A, lower, program.b, verbose=False, polishing=True, **settings)
    if warm is not None:
        solver.warm_start(y=warm)
    found = solver.solve(raise_error=False)
    _pass_on_interrupt(status := found.info.status)
    verdict = _OSQP.get(status.removesuffix(" inaccurate"), Verdict.FAILED)
    x = found.dual_inf_cert if verdict == Verdict.UNBOUNDED else found.x
    z = found.prim_inf_cert if verdict == Verdict.INFEASIBLE else found.y
    return Outcome(verdict, x, z, reason="" if status == "solved" else f"OSQP ended with {status!r}")


def _through_cvxpy(solver: str, program: ConeProgram, accuracy: float, seconds: float) -> Outcome:
    """Any other solver that cvxpy knows. It hands over no certificates."""
    seconds = min(seconds, 1e10)
    settings: dict[str, dict[str, Any]] = {
        "SCS": {"eps_abs": accuracy, "eps_rel": accuracy, "time_limit_secs": seconds}
        | {"max_iters": _FIRST_ORDER_ITERATIONS},
        "HIGHS": dict.fromkeys(("primal_feasibility_tolerance", "dual_feasibility_tolerance"), accuracy)
        | {"time_limit": seconds},
        "SCIP": {"scip_params": {"limits/time": seconds}},
    }
    x = cp.Variable(len(program.q))
    rows, memberships = _constraints(program.A @ x - program.b, program.cones)
    curvature = cp.quad_form(x, program.P, assume_PSD=True) / 2 if program.P.nnz else 0
    problem = cp.Problem(cp.Minimize(curvature + program.q @ x), rows + memberships)
    try:
        data, chain, inverse = problem.get_problem_data(solver)
    except cp.SolverError as error:
        raise _refusal(solver, str(error).rstrip(".")) from error
    try:
        raw = chain.solve_via_data(problem, data, solver_opts=settings.get(solver, {}))
        _pass_on_interrupt(raw.get("info", {}).get("status") if solver == "SCS" else "")
        with warnings.catch_warnings(action="ignore"):
            problem.unpack_results(raw, chain, inverse)
    except (cp.SolverError, ValueError, KeyError):
        # The last two are how cvxpy meets a status, or a missing point, that it has no name for.
        return Outcome(Verdict.FAILED, reason=f"{solver} failed")
    verdict = _CVXPY.get(problem.status.removesuffix("_inaccurate"), Verdict.FAILED)
    reason = "" if problem.status == cp.OPTIMAL else f"{solver} ended with {problem.status!r}"
    if verdict != Verdict.SOLVED:
        return Outcome(verdict, reason=reason)
    duals = [np.zeros(row.size) if row.dual_value is None else np.ravel(row.dual_value) for row in rows]
    return Outcome(verdict, x.value, np.concatenate([np.zeros(0), *duals]), reason=reason)


def _constraints(excess: cp.Expression, cones: Cones) -> tuple[list[cp.Constraint], list[cp.Constraint]]:
    """Write -excess ∈ cones as linear rows, whose multipliers are z, and cones on slack variables."""
    linear = cones.zero + cones.nonneg
    rows = [excess[: cones.zero] == 0] if cones.zero else []
    rows += [excess[cones.zero : linear] <= 0] if cones.nonneg else []
    if cones.is_polyhedral:
        return rows, []
    slack = cp.Variable(excess.size - linear)

    def at(places: Array) -> cp.Expression:
        return slack[places - linear]

    memberships = [cp.SOC(at(r[:, 0]), at(r[:, 1:]), axis=1) for _, r in cones.groups("second_order")]
    for places, group in cones.groups("semidefinite"):
        i, j, factors = triangle(order := cones.semidefinite[places[0]])
        for packed in group:
            matrix = cp.Variable((order, order), PSD=True)
            memberships.append(cp.multiply(factors, matrix[i, j]) == at(packed))
    memberships += [cp.ExpCone(*map(at, r.T)) for _, r in cones.groups("exponential")]
    for places, r in cones.groups("power"):
        alpha = np.array([cones.power[k] for k in places])
        memberships.append(cp.PowConeND(at(r[:, :-1]), at(r[:, -1]), alpha, axis=1))
    return [*rows, excess[linear:] + slack == 0], memberships


def _pass_on_interrupt(status: str) -> None:
    """OSQP and SCS catch Ctrl-C themselves, and return it as a status."""
    if status == "interrupted":
        raise KeyboardInterrupt


def _refusal(solver: str, cause: str) -> MethodError:
    return MethodError(
        f"{solver} does not take this kind of problem: {cause}. Leave solver= out, or name another."
    )
