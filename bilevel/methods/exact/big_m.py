"""Complementarity as booleans and bounds, in a cvxpy mixed-integer program for any installed solver."""

from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np

from bilevel.arrays import Array, Point
from bilevel.expressions.derivatives import gradient_at
from bilevel.expressions.values import value_at
from bilevel.methods.base import Method, Proposal, Run
from bilevel.methods.exact.global_.incumbent import Incumbent
from bilevel.methods.exact.global_.pieces import descent_ray, is_empty, piece_at
from bilevel.modelling.form import Form
from bilevel.modelling.reformulation import obstacles
from bilevel.modelling.reformulation.assembly import assemble
from bilevel.modelling.reformulation.export import with_switches
from bilevel.modelling.reformulation.pair_bounds import GivenBounds, pair_bounds
from bilevel.result import Status
from bilevel.solvers.calls import SOLVED, solve_accurately

#: Choices that may be cut off because the solver's tolerances, or a learner's ties, flattered them.
_MAX_ROUNDS = 60
#: The relative gap at which solvers stop by default. It is assumed of one whose bound cannot be read.
_USUAL_GAP = 1e-4
#: The solver works in the user's units, and takes a coefficient below 1e-9 for 0.
_WIDEST = 1e8


def obstacle(form: Form) -> str | None:
    """Name what keeps the single-level program from being mixed-integer convex."""
    if all(follower.is_affine() for follower in form.followers):
        return "no follower has an inequality, so there is no complementarity to encode"
    return (
        obstacles.oversize(form)
        or obstacles.unqualified(form)
        or obstacles.nonlinear_follower(form)
        or obstacles.nonconvex_leader(form)
        or obstacles.untranslatable(form)
    )


def solve(form: Form, run: Run, options: GivenBounds) -> Proposal:
    """Bound each pair, and solve. Nothing is proved, bar unboundedness, if one of the bounds is a guess."""
    limits, guessed = pair_bounds(form, options, lambda: run.expired)
    if np.isinf(limits).any():
        return Proposal(Status.NOT_FOUND)
    search = _Search(form, run, limits)
    bound = search.prove()
    if guessed:
        note = (
            f"The bounds given for {', '.join(map(repr, guessed))} are not proved, and may cut off better "
            "points. method='global' needs none."
        )
        return search.best.proposal(None, search.solver, note)
    units = np.concatenate([search.program.scale[place].ravel() for place in search.program.places.values()])
    if units.max() > _WIDEST * min(1.0, units.min()):
        note = (
            f"Nothing is proved: the variables have sizes from {units.min():.0e} to {units.max():.0e}, and "
            f"{search.solver} may drop small coefficients. Rescale them, or use method='global', which does."
        )
        return search.best.proposal(None, search.solver, note)
    if bound == np.inf and search.best.point is None:
        return Proposal(Status.INFEASIBLE, solver=search.solver)
    return search.best.proposal(bound, search.solver, "Every bound that was used follows from the model.")


class _Answer(NamedTuple):
    """A lower bound, and the solver's point if it has one: the columns, and which slacks are 0."""

    bound: float
    z: Array | None = None
    pattern: Array | None = None


class _Search:
    """The solver chooses a pattern, and that pattern's convex piece is solved exactly.

    A boolean that is off by the solver's tolerance lets M times as much through. Where that has flattered
    a pattern, the pattern is cut off and the solver is asked again.
    """

    def __init__(self, form: Form, run: Run, limits: Array) -> None:
        self.form, self.run = form, run
        self.program, self.best = assemble(form), Incumbent(form, run)
        problem, self.is_active = with_switches(form, limits)
        self.objective, self.constraints = form.sense * problem.objective.expr, problem.constraints
        self.solver = run.solver or ("HIGHS" if problem.is_lp() else "SCIP")
        self.is_open = self._has_ray_beside_pairs()

    def prove(self) -> float:
        """Return a lower bound that holds if the limits do."""
        best, program = self.best, self.program
        bound, least_cut_off = -np.inf, np.inf
        for _ in range(_MAX_ROUNDS):
            found, z, pattern = self._ask()
            bound = max(bound, min(least_cut_off, found))
            if z is None or pattern is None:
                break
            accurate = best.offer(piece := piece_at(program, z, pattern), z)
            if best.is_unbounded or best.meets(bound) or self.run.expired:
                break
            if best.has_learner and (cut := best.exclusion(program, z)) is not None:
                places = program.places
                self.constraints.append(
                    cut[0] + sum(cp.vdot(cut[places[v]], v) for v in self.form.leaders) <= 0
                )
                least_cut_off = min(least_cut_off, best.value)
                continue
            if self.form.integers:
                if accurate is not None and program.definitions:
                    self._add_tangent(program.point(accurate))
                least = self._least_with(pattern)
            else:
                least = (
                    program.value(accurate) if accurate is not None else np.inf if is_empty(piece) else found
                )
            if least <= bound:
                break
            least_cut_off = min(least_cut_off, least)
            self.constraints.append(np.where(pattern, -1.0, 1.0) @ self.is_active >= 1 - pattern.sum())
        return bound

    def _least_with(self, pattern: Array) -> float:
        """Bound the pattern's value over all the leader's integers. A fixed boolean lets nothing through."""
        bound, z, _ = self._ask(self.is_active == pattern)
        if z is not None:
            self.best.offer(piece_at(self.program, z, pattern), z)
        return bound

    def _add_tangent(self, point: Point) -> None:
        """A solver meets a curved objective only to its tolerance, but is exact where it has the tangent."""
        cost = self.form.objective
        rises = [cp.vdot(slope, v - point[v]) for v, slope in gradient_at(cost, point).items()]
        self.objective = cp.maximum(self.objective, value_at(cost, point).item() + sum(rises))

    def _has_ray_beside_pairs(self) -> bool:
        """Whether a ray of descent leaves every pair alone. Then any feasible point shows unboundedness."""
        z = np.zeros(len(self.program.cost))
        held = piece_at(self.program, z)
        held.upper[self.program.pairs] = 0.0
        return descent_ray(held, z) is not None

    def _ask(self, *further: cp.Constraint) -> _Answer:
        problem = cp.Problem(
            cp.Minimize(0 if self.is_open else self.objective), [*self.constraints, *further]
        )
        seconds = self.run.seconds_left
        settings: dict[str, dict[str, Any]] = {
            "HIGHS": {"mip_abs_gap": 0.0},
            "SCIPY": {"scipy_options": {"mip_rel_gap": 1e-9, "time_limit": seconds}},
        }
        status = solve_accurately(problem, self.solver, seconds, **settings.get(self.solver, {}))
        if status == cp.INFEASIBLE:
            return _Answer(np.inf)
        if status not in (*SOLVED, cp.USER_LIMIT) or self.is_active.value is None:
            return _Answer(-np.inf)
        z = np.eye(1, len(self.program.cost))[0]
        for variable, place in self.program.places.items():
            z[place] = 0.0 if variable.value is None else variable.value
        bound = problem.solution.opt_val - self._gap(problem)
        is_proved = np.isfinite(bound) and not self.is_open
        return _Answer(
            float(bound) if is_proved else -np.inf, z / self.program.scale, self.is_active.value > 0.5
        )

    def _gap(self, problem: cp.Problem) -> float:
        """Return the solver's absolute gap. Its own bound lacks the objective's constant term."""
        stats = problem.solver_stats.extra_stats
        if self.solver == "HIGHS":
            return abs(float(stats.objective_function_value - stats.mip_dual_bound))
        if self.solver == "SCIP":
            return abs(float(stats["model"].getPrimalbound() - stats["model"].getDualbound()))
        if problem.status != cp.OPTIMAL:
            return np.inf
        size = abs(problem.solution.opt_val) + abs(self.program.cost[0] * self.program.unit)
        return float(size * (stats["mip_gap"] if self.solver == "SCIPY" else _USUAL_GAP))


METHOD = Method(
    name="big_m",
    summary="complementarity as booleans, for any mixed-integer solver; global if its bounds are proved",
    obstacle=obstacle,
    solve=solve,
    options=GivenBounds,
    reservation=lambda form: "'global' solves the same program, and needs no bounds",
    takes_solver=True,
)
