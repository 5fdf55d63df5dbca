"""Followers whose KKT systems are affine leave a convex program, which cvxpy solves globally."""

from dataclasses import replace

import cvxpy as cp
import numpy as np

from bilevel import solvers
from bilevel.arrays import Array, Point
from bilevel.errors import TooLargeError
from bilevel.expressions.regions import Box
from bilevel.expressions.rewriting import freeze_parameters
from bilevel.expressions.terms import Term
from bilevel.expressions.values import current_values
from bilevel.methods.base import Method, NoOptions, Proposal, Run
from bilevel.methods.local.steps.general import step_program, too_large
from bilevel.methods.local.steps.iterate import Iterate
from bilevel.methods.local.steps.model import StepModel
from bilevel.methods.local.steps.sparsity import untouched
from bilevel.modelling.evaluation import evaluate
from bilevel.modelling.form import Form
from bilevel.modelling.preflight import require_determined
from bilevel.modelling.reformulation.export import to_cvxpy
from bilevel.modelling.responses import Responses
from bilevel.result import Status
from bilevel.solvers import Outcome, Verdict

#: A sparser attack is taken if it costs at most this share more. The default gap is ten times as wide.
_TIE = 1e-7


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
    return None if _has_choice(form) else too_large(StepModel(form, "all"))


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
        found, point = _solve_kkt(form, run, solver)
    else:
        responses = Responses(form, run.start)
        require_determined(responses)
        found, point = _solve_reduced(form, responses, run, solver, prove=True)
        if point is not None and abs(found.value) > found.resolution:
            point = _sparsest(form, responses, run, found.value, point)
    if found.status == Verdict.INFEASIBLE:
        return Proposal(
            Status.INFEASIBLE, solver=solver, notes=("A Farkas certificate of this was checked.",)
        )
    if found.status == Verdict.UNBOUNDED:
        return Proposal(Status.UNBOUNDED, solver=solver, notes=("A feasible point and a ray were checked.",))
    if point is None:
        notes = () if run.expired else (f"{found.reason}. Name another solver=.",)
        return Proposal(Status.NOT_FOUND, solver=solver, notes=notes)
    effort = form.effort_at(point)
    run.record(point, found.value - effort, effort, approximate=True)
    if found.bound == -np.inf:
        return Proposal(Status.FEASIBLE, point, solver=solver, notes=(f"No bound: {found.reason}.",))
    return Proposal(Status.LOCAL, point, max(found.bound, form.floor), solver, resolution=found.resolution)


def _solve_kkt(form: Form, run: Run, solver: str) -> tuple[Outcome, Point | None]:
    """Keep the followers' variables, among whose optimal values the leader may choose."""
    problem = to_cvxpy(form)
    found = solvers.solve(problem, solver, run.seconds_left, prove=True)
    return found, run.start | current_values(problem.variables()) if found.is_solved else None


def _solve_reduced(
    form: Form, responses: Responses, run: Run, solver: str = "CLARABEL", *, prove: bool = False
) -> tuple[Outcome, Point | None]:
    """Substitute θ = θ₀ + J(v - v₀), which is exact here, and solve for the change v - v₀."""
    iterate = Iterate(StepModel(form, "all"), responses)
    program = step_program(iterate)
    found = solvers.solve(program.problem, solver, run.seconds_left, prove=prove)
    return found, program.point() if found.is_solved else None


def _sparsest(form: Form, responses: Responses, run: Run, value: float, point: Point) -> Point:
    """Among equally good sparse attacks, return one with exact zeros that prefers later entries.

    An interior-point solver returns the middle of a tie, which changes more rows; a simplex returns any end.
    """
    if not (masks := list(untouched(form, point, 1e-6))):
        return point

    def on_support(near: Point, share: float) -> Form:
        narrowed = dict(form.narrowed)
        for distance, mask in untouched(form, near, share):
            box = Box(np.where(mask, distance.centre, -np.inf), np.where(mask, distance.centre, np.inf))
            narrowed[distance.variable] = box & narrowed.get(distance.variable, box)
        return replace(form, narrowed=narrowed)

    supports = [on_support(point, 1e-6)]
    tilt = [
        cp.norm1(cp.multiply(distance.weights * _earliness(~mask), distance.variable - distance.centre))
        for distance, mask in masks
        if distance.kind == "l1" and distance in form.effort.penalties and not mask.all()
    ]
    if tilt:
        tilted_form = replace(form, objective=form.objective + 1e-3 * sum(tilt))
        if (tilted := _solve_reduced(tilted_form, responses, run)[1]) is not None:
            supports.insert(0, on_support(tilted, 1e-4))
    for support in supports:
        again, sparse = _solve_reduced(support, responses, run)
        if sparse is not None and again.value - value <= _TIE * abs(value):
            return {v: support.region.boxes[v].clip(entries) for v, entries in sparse.items()}
    return point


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
