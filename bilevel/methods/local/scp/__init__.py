"""Sequential convexification: linearise the followers, solve the convex step, and judge it by a refit."""

from contextlib import suppress
from dataclasses import dataclass

import cvxpy as cp
import numpy as np

from bilevel.errors import MethodError, NoResponseError, TooLargeError
from bilevel.methods.base import Method, Proposal, Run
from bilevel.methods.local.scp.restoration import restored
from bilevel.methods.local.scp.search import Search
from bilevel.methods.local.scp.starts import leaks, may_be_saddle, nudged, off_the_flat, scattered
from bilevel.methods.local.steps.general import step_program, too_large
from bilevel.methods.local.steps.iterate import Iterate
from bilevel.methods.local.steps.model import Model
from bilevel.methods.local.steps.setup import (
    choose_stepper,
    first_iterate,
    first_weights,
    local_obstacle,
    require_budget,
)
from bilevel.modelling.form import Form
from bilevel.modelling.responses import Responses
from bilevel.result import Status

#: The tolerance and the most steps for a smoothed follower, whose optimum is only the next stage's start.
_ROUGH_TOLERANCE, _ROUGH_STEPS = 3e-5, 40
#: The same after the first stage, if the whole objective is linearised: such steps soon only creep.
_BARE_STEPS = 15
#: The steps taken after a nudge however little they promise: beside a saddle, the first ones are tiny.
_ESCAPE_STEPS = 8
#: A leader with at most this many entries is polished further: steps are cheap, and users read its digits.
_FEW_ENTRIES = 20
#: The further starts if no feasible point is found, and the most entries of a leader that gets them.
_RESTARTS, _RESTARTED_ENTRIES = 3, 1000


@dataclass(frozen=True)
class Options:
    """The options of "scp".

    Attributes:
        max_iterations: The most steps, smoothed stages included.
        tolerance: Stop when a step promises less than this share of the objective. By default 1e-6, or 1e-9
            for a leader of a few entries.
        smoothing: Round off a follower's kinks first, and sharpen them stage by stage.
    """

    max_iterations: int = 1000
    tolerance: float | None = None
    smoothing: bool = True

    def __post_init__(self) -> None:
        if not (self.max_iterations >= 0 and (self.tolerance is None or self.tolerance >= 0)):
            raise MethodError("max_iterations and tolerance must be at least 0.")


def solve(form: Form, run: Run, options: Options) -> Proposal:
    """Descend through the smoothed stages, then on the true followers."""
    if any(np.any(lower > upper) for lower, upper in form.region.boxes.values()):
        return Proposal(Status.INFEASIBLE, notes=("A lower bound is above its upper bound.",))
    require_budget(form)
    model, steps, tolerance = Model(form), options.max_iterations, options.tolerance
    size = sum(variable.size for variable in form.leaders)
    if tolerance is None:
        tolerance = 1e-9 if size <= _FEW_ENTRIES else 1e-6
    stepper = choose_stepper(model, run.solver)
    search = Search(stepper, off_the_flat(first_iterate(model, run.start), run), run, steps)
    first = search.iterate.responses.values
    levels = (
        max((len(follower.smoothing_schedule) for follower in form.followers), default=0) * options.smoothing
    )
    converged = _through_stages(search, levels, tolerance, steps)
    if search.steps_left == steps and search.may_go_on and not run.has_own_start and may_be_saddle(search):
        search = Search(stepper, first_iterate(model, nudged(form, run)), run, steps)
        search.descend(0.0, _ESCAPE_STEPS)
        converged = _through_stages(search, levels, tolerance, steps)
    if options.smoothing and not levels and search.may_go_on and (n_stages := leaks(search, first)):
        search = Search(stepper, first_iterate(model, run.start), run, search.steps_left)
        converged = _through_stages(search, n_stages, tolerance, steps)
    rng = np.random.default_rng(run.seed)
    for _ in range(_RESTARTS if levels and size <= _RESTARTED_ENTRIES else 0):
        # At a kink a goal can stay just out of reach, although other starts meet it.
        if run.best is None and search.may_go_on and not run.has_own_start:
            with suppress(NoResponseError):
                search = Search(stepper, first_iterate(model, scattered(search, rng)), run, search.steps_left)
                converged = _through_stages(search, levels, tolerance, steps)
    if search.is_infeasible:
        notes = ("The leader's own constraints admit no point.",)
        return Proposal(Status.INFEASIBLE, solver=stepper.solver, notes=notes)
    if run.best is not None and search.may_go_on and not _is_near_best(search, 1e-3):
        # Smoothing led somewhere worse than a point already seen.
        search.enter(None, run.best)
        converged = search.descend(tolerance, steps, leeway=run.feasibility_tolerance if levels else 0.3)
    is_last = run.best is None or _is_near_best(search, 1e-5 * bool(model.requirements))
    status = Status.LOCAL if converged and _is_near_best(search, 1e-3) else Status.FEASIBLE
    point = search.iterate.leader if is_last else run.best
    why = () if status == Status.LOCAL or run.expired else (_why_early(search, steps),)
    return Proposal(status, point, solver=stepper.solver, notes=why)


def _why_early(search: Search, steps: int) -> str:
    if search.steps_left <= 0:
        return f"It stopped at max_iterations={steps}."
    return search.failure or "No step made further progress."


def _through_stages(search: Search, levels: int, tolerance: float, steps: int) -> bool:
    """Return whether the last stage came to rest at a feasible point."""
    if not levels:
        return search.descend(tolerance, steps)
    first, model = search.weights, search.model
    is_bare = not (model.kept or model.form.effort_terms or model.form.goals)
    for level in range(levels):
        if search.may_go_on:
            search.enter(level)
            search.descend(
                max(tolerance, _ROUGH_TOLERANCE), _BARE_STEPS if level and is_bare else _ROUGH_STEPS
            )
    smoothed = search.iterate
    search.enter(None)
    if not search.model.form.goals:
        return search.descend(tolerance, steps)
    if search.descend(tolerance, _ROUGH_STEPS // 3, leeway=0.01):
        return True
    if not search.may_go_on or (point := restored(smoothed, first, search.run)) is None:
        return search.descend(tolerance, 2 * _ROUGH_STEPS, leeway=0.01)
    search.enter(None, point)
    return search.violation <= search.run.feasibility_tolerance


def _is_near_best(search: Search, share: float) -> bool:
    run = search.run
    slack = share * max(abs(run.best_value - search.model.form.constant), 1e-6 * search.weights.worth)
    slack += search.tolerated_gain
    return search.violation <= run.feasibility_tolerance and search.iterate.value <= run.best_value + slack


def first_step_problem(responses: Responses, proximal: float | None) -> cp.Problem:
    """Return the step at `responses` over the leader's own variables; see `Problem.convexify`."""
    model = Model(responses.form)
    if (size := too_large(model)) is not None:
        raise TooLargeError(
            f"The step is too large to write out: {size}. Use fewer rows; solve() does not need it."
        )
    iterate = Iterate(model, responses)
    weights = first_weights(iterate)
    return step_program(
        iterate, weights if proximal is None else weights._replace(proximal=proximal), None
    ).problem


METHOD = Method(
    name="scp",
    summary="sequential convexification around implicit gradients; local",
    obstacle=local_obstacle,
    solve=solve,
    options=Options,
    takes_solver=True,
    takes_start=True,
)
