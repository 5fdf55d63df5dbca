"""Solve a cvxpy problem to high accuracy, whichever solver is named."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import cvxpy as cp
import numpy as np
import osqp
import scipy.sparse as sp

from bilevel.errors import MethodError

# Default tolerances (1e-4 in SCS) are too loose for a check by refit at 1e-6.
_ACCURATE: dict[str, dict[str, Any]] = {
    "CLARABEL": {"tol_gap_abs": 1e-10, "tol_gap_rel": 1e-10, "tol_feas": 1e-10},
    # At its default of 1e-4, OSQP calls a problem infeasible whose constraint merely has small coefficients.
    "OSQP": dict.fromkeys(("eps_abs", "eps_rel", "eps_prim_inf", "eps_dual_inf"), 1e-9)
    | {"max_iter": 50_000, "polishing": True},
    "SCS": {"eps_abs": 1e-9, "eps_rel": 1e-9, "max_iters": 50_000},
    "HIGHS": {"primal_feasibility_tolerance": 1e-9, "dual_feasibility_tolerance": 1e-9, "mip_rel_gap": 1e-9},
}
_TIME_LIMIT = {
    "CLARABEL": "time_limit",
    "OSQP": "time_limit",
    "SCS": "time_limit_secs",
    "HIGHS": "time_limit",
}

#: Statuses that come with a point.
SOLVED = (cp.OPTIMAL, cp.OPTIMAL_INACCURATE)


def installed_solver(name: str) -> str:
    """Return cvxpy's name for the solver, or raise if it is not installed."""
    if str(name).upper() not in cp.installed_solvers():
        raise MethodError(
            f"The solver {name!r} is not installed. "
            f"Install it, or use one of {', '.join(cp.installed_solvers())}."
        )
    return name.upper()


def solve_accurately(
    problem: cp.Problem, solver: str = "CLARABEL", seconds: float | None = None, **extra: Any
) -> str:
    """Solve and return cvxpy's status, which is "solver_error" after a numerical failure.

    Raises:
        MethodError: The solver does not take this class of problem.
    """
    options = _ACCURATE.get(solver, {}) | extra
    if seconds is not None and solver in _TIME_LIMIT:
        options[_TIME_LIMIT[solver]] = max(seconds, 1e-3)
    elif seconds is not None and solver == "SCIP":
        options["scip_params"] = {"limits/time": max(seconds, 1e-3), **options.get("scip_params", {})}
    status = _solve(problem, solver, options)
    if solver == "CLARABEL" and (status == cp.SOLVER_ERROR or status.endswith("inaccurate")):
        # Rounding can put 1e-10 out of reach on cones where 1e-8 is within it.
        status = _solve(problem, solver, options | dict.fromkeys(_ACCURATE[solver], 1e-8))
    if solver == "CLARABEL" and status == cp.INFEASIBLE and problem.objective.variables():
        # It says so too where the objective is merely huge at every feasible point.
        bare = cp.Problem(cp.Minimize(0), [*problem.constraints, *problem.objective.expr.domain])
        if bare.is_dcp() and _solve(bare, solver, options) == cp.OPTIMAL:
            return str(cp.SOLVER_ERROR)
    return status


def _solve(problem: cp.Problem, solver: str, options: dict[str, Any]) -> str:
    with _refusals(solver):
        problem.solve(solver=solver, **options)
        return str(problem.status)
    _pass_on_interrupt(getattr(problem.solver_stats, "extra_stats", None))
    return str(cp.SOLVER_ERROR)


def _pass_on_interrupt(raw: Any) -> None:
    """OSQP and SCS catch Ctrl-C themselves, and return it as a status."""
    info = raw.get("info") if isinstance(raw, dict) else getattr(raw, "info", None)
    status = info.get("status") if isinstance(info, dict) else getattr(info, "status", None)
    if status == "interrupted":
        raise KeyboardInterrupt


@contextmanager
def _refusals(solver: str) -> Iterator[None]:
    """Leave the block after a numerical failure; raise if the solver does not take this class of problem."""
    try:
        with warnings.catch_warnings():
            # The status says the same, and callers act on it.
            warnings.filterwarnings("ignore", "Solution may be inaccurate")
            warnings.filterwarnings("ignore", ".*Defaulting to the SCIPY backend")
            yield
    except cp.SolverError as error:
        if "failed" not in str(error):
            raise MethodError(
                f"{solver} does not take this kind of problem. Leave solver= out, or name another. "
                f"cvxpy says: {error}"
            ) from error
    except ValueError as error:
        # So cvxpy reports a status that it has no name for, as HiGHS gives when it gives up.
        if "Cannot unpack invalid solution" not in str(error):
            raise


class WarmOSQP:
    """OSQP on a sequence of QPs of one shape, each started from the last one's multipliers.

    cvxpy warm-starts only a problem that is solved again, and a Jacobian is too large to be a `cp.Parameter`.
    """

    def __init__(self) -> None:
        self._multipliers = np.zeros(0)

    def solve(self, problem: cp.Problem, seconds: float | None = None, *, patient: bool = True) -> str:
        """Return cvxpy's status. Unless `patient`, give up where another solver would be quicker."""
        with _refusals("OSQP"):
            data, chain, inverse = problem.get_problem_data(cp.OSQP)
        rows = sp.csc_matrix(sp.vstack([data["A"], data["F"]]))
        lower = np.concatenate([data["b"], np.full(len(data["G"]), -np.inf)])
        upper = np.concatenate([data["b"], data["G"]])
        settings = _ACCURATE["OSQP"] | ({} if patient else {"max_iter": 2000})
        if seconds is not None:
            settings["time_limit"] = max(seconds, 1e-3)
        solver = osqp.OSQP()
        solver.setup(sp.csc_matrix(data["P"]), data["q"], rows, lower, upper, verbose=False, **settings)
        if len(self._multipliers) == len(upper):
            solver.warm_start(y=self._multipliers)
        found = solver.solve(raise_error=False)
        _pass_on_interrupt(found)
        if found.info.status_val == osqp.SolverStatus.OSQP_SOLVED:
            self._multipliers = found.y
        with _refusals("OSQP"):
            problem.unpack_results(found, chain, inverse)
        return str(problem.status or cp.SOLVER_ERROR)
