"""Followers whose KKT systems are affine leave a convex program, which cvxpy solves globally."""

from dataclasses import replace
from typing import NamedTuple

import cvxpy as cp
import numpy as np

from bilevel.arrays import Array, Point
from bilevel.errors import SolverError, TooLargeError
from bilevel.expressions.regions import Box
from bilevel.expressions.rewriting import freeze_parameters
from bilevel.expressions.terms import Term
from bilevel.expressions.values import current_values
from bilevel.methods.base import Method, NoOptions, Proposal, Run
from bilevel.methods.local.steps.general import step_program, step_units, too_large
from bilevel.methods.local.steps.iterate import Iterate
from bilevel.methods.local.steps.model import Model
from bilevel.methods.local.steps.setup import first_weights
from bilevel.methods.local.steps.sparsity import untouched
from bilevel.modelling.evaluation import evaluate
from bilevel.modelling.form import Form
from bilevel.modelling.preflight import require_determined
from bilevel.modelling.reformulation.export import to_cvxpy
from bilevel.modelling.responses import Responses
from bilevel.result import Status
from bilevel.solvers.calls import SOLVED, solve_accurately

#: The solver's value is trusted to this share of the objective's unit: its tolerances are tighter.
_ACCURACY = 1e-8


class _Solved(NamedTuple):
    status: str
    point: Point | None = None
    value: float = np.inf
    bound: float | None = None


def obstacle(form: Form) -> str | None:
    """Name what keeps the single-level program from being convex."""
    if _is_settled(form):
        return None
    if form.integers:
        return f"{next(iter(form.integers)).name()} is integer"
    for follower in form.followers:
        if not follower.is_affine():
            return f"the KKT system of {follower.name} is not affine in all variables"
    for weight, expression in (*form.risk_terms, *form.effort_terms):
        if not Term(weight, freeze_parameters(expression)).is_convex:
            return f"the objective's term in {_names(expression)} is not convex by the DCP rules"
    for constraint in (*form.goals, *form.limits):
        if not freeze_parameters(constraint).is_dcp():
            return f"a constraint on {_names(constraint)} is not convex by the DCP rules"
    return None


def _names(node: cp.Expression | cp.Constraint) -> str:
    return ", ".join(variable.name() for variable in node.variables())


def _is_settled(form: Form) -> bool:
    """Whether there are only learners on constant data, whose fits are the only point."""
    return bool(form.followers) and not form.leaders and not any(f.is_optimistic for f in form.followers)


def _has_choice(form: Form) -> bool:
    return not form.followers or not form.leaders or any(f.is_optimistic for f in form.followers)


def reservation(form: Form) -> str | None:
    """Leave a program that is too large for cvxpy to the low-rank steps of "scp"."""
    return None if _has_choice(form) else too_large(Model(form, "all"))


def solve(form: Form, run: Run, options: NoOptions) -> Proposal:
    """Solve the single-level program."""
    if _is_settled(form):
        require_determined(Responses(form, {}))
        if (only := evaluate(form, {}, run.feasibility_tolerance)).feasible:
            return Proposal(Status.LOCAL, {}, form.sense * only.value)
        return Proposal(Status.INFEASIBLE, notes=(f"The leader has no variable to move. {only.reasons[0]}",))
    if (size := reservation(form)) is not None:
        raise TooLargeError(f"The convex program is too large: {size}. Use method='scp', or edit fewer rows.")
    solver = run.solver or "CLARABEL"
    if _has_choice(form):
        found = _solve_kkt(form, run, solver)
    else:
        responses = Responses(form, run.start)
        require_determined(responses)
        found = _sparsest(form, responses, run, solver, _solve_reduced(form, responses, run, solver))
    if found.status in (cp.INFEASIBLE, cp.UNBOUNDED):
        return Proposal(
            Status(found.status), solver=solver, notes=(f"{solver} found a certificate of this.",)
        )
    if found.point is None:
        if run.expired or found.status == cp.USER_LIMIT:
            notes = () if run.expired else (f"{solver} ran out of iterations. Name another solver=.",)
            return Proposal(Status.NOT_FOUND, solver=solver, notes=notes)
        raise SolverError(
            f"{solver} ended with the status {found.status!r}. Name another solver=, or rescale."
        )
    effort = form.effort_at(found.point)
    run.record(found.point, found.value - effort, effort, approximate=True)
    status = Status.LOCAL if found.status == cp.OPTIMAL else Status.FEASIBLE
    return Proposal(status, found.point, found.bound, solver)


def _solve_kkt(form: Form, run: Run, solver: str) -> _Solved:
    """Keep the followers' variables, among whose optimal values the leader may choose."""
    problem = to_cvxpy(form)
    if (status := solve_accurately(problem, solver, run.seconds_left)) not in SOLVED:
        return _Solved(status)
    value = float(problem.value) * (1 if isinstance(problem.objective, cp.Minimize) else -1)
    point = run.start | current_values(v for v in problem.variables())
    return _Solved(status, point, value, value - _ACCURACY * abs(value) if status == cp.OPTIMAL else None)


def _solve_reduced(form: Form, responses: Responses, run: Run, solver: str) -> _Solved:
    """Substitute θ = θ₀ + J(v - v₀), which is exact here, and solve in units that suit the answer."""
    iterate = Iterate(Model(form, "all"), responses)
    weights = first_weights(iterate)
    units, found = step_units(iterate.model, weights), None
    is_curved = any(np.any(a) for a in iterate.model.curvature.values())
    for _ in range(2):
        # OSQP stalls on most LPs in units that suit the other solvers, and finishes in smaller ones.
        for share in (1e-2, 1e-3, 1.0) if solver == "OSQP" and not is_curved else (1.0,):
            shrunk = {v: share * unit for v, unit in units.items()}
            program = step_program(iterate, weights._replace(proximal=0.0), shrunk, hard=True)
            status = solve_accurately(program.problem, solver, run.seconds_left)
            if status != cp.USER_LIMIT or run.expired:
                break
        if status not in SOLVED or (found is not None and status != cp.OPTIMAL):
            return found or _Solved(status)
        value = float(program.problem.value) * weights.worth
        bound = max(form.floor, value - _ACCURACY * max(weights.worth, abs(value)))
        found = _Solved(status, program.point(), value, bound if status == cp.OPTIMAL else None)
        if abs(value) >= 0.05 * weights.worth:
            break
        weights = weights._replace(worth=max(abs(value), 1e-6 * weights.worth))
    return found or _Solved(cp.SOLVER_ERROR)


def _sparsest(form: Form, responses: Responses, run: Run, solver: str, found: _Solved) -> _Solved:
    """Among equally good sparse attacks, return one with exact zeros that prefers later entries.

    An interior-point solver returns the middle of a tie, which changes more rows; a simplex returns any end.
    """
    if found.point is None or found.bound is None or not (masks := list(untouched(form, found.point, 1e-6))):
        return found

    def on_support(point: Point, share: float) -> Form:
        narrowed = dict(form.narrowed)
        for distance, mask in untouched(form, point, share):
            box = Box(np.where(mask, distance.centre, -np.inf), np.where(mask, distance.centre, np.inf))
            narrowed[distance.variable] = box & narrowed.get(distance.variable, box)
        return replace(form, narrowed=narrowed)

    supports = [on_support(found.point, 1e-6)]
    tilt = [
        cp.norm1(cp.multiply(distance.weights * _earliness(~mask), distance.variable - distance.centre))
        for distance, mask in masks
        if distance.kind == "l1" and distance in form.effort.penalties and not mask.all()
    ]
    if tilt:
        tilted = _solve_reduced(
            replace(form, objective=form.objective + 1e-3 * sum(tilt)), responses, run, solver
        )
        supports = supports if tilted.point is None else [on_support(tilted.point, 1e-4), *supports]
    for support in supports:
        again = _solve_reduced(support, responses, run, solver)
        if again.point is not None and again.value - found.value <= 10 * (found.value - found.bound):
            point = {v: support.region.boxes[v].clip(value) for v, value in again.point.items()}
            return found._replace(point=point, value=again.value)
    return found


def _earliness(changed: Array) -> Array:
    """Fall from 2 to 0 in row-major order, by larger steps at the entries that are known to tie."""
    rank = np.cumsum(changed) / np.count_nonzero(changed)
    return (2 - rank - np.linspace(0, 1, changed.size)).reshape(changed.shape)


METHOD = Method(
    name="convex",
    summary="the KKT system is affine, so cvxpy solves the single-level program; global",
    obstacle=obstacle,
    solve=solve,
    reservation=reservation,
    takes_solver=True,
)
