r"""Mei and Zhu's (2015) projected gradient method: v ← Proj(v - (a/t) ∇F(v)) at step t.

The projection is onto the leader's constraints and the linearised goals. There is no line search, so the
iterates need not improve; the best feasible one is returned.
"""

from dataclasses import dataclass

import numpy as np

from bilevel.arrays import Point, accumulate
from bilevel.errors import MethodError, NoResponseError, SolverError
from bilevel.expressions.derivatives import gradient_at
from bilevel.followers.learners import SVM
from bilevel.methods.base import Method, Proposal, Run
from bilevel.methods.local.steps.iterate import Iterate
from bilevel.methods.local.steps.model import Model
from bilevel.methods.local.steps.setup import (
    Stepper,
    choose_stepper,
    first_iterate,
    first_weights,
    local_obstacle,
    require_budget,
)
from bilevel.methods.local.steps.step import Weights
from bilevel.modelling.form import Form
from bilevel.modelling.responses import Responses
from bilevel.result import Status


@dataclass(frozen=True)
class Options:
    """The options of "gradient".

    Attributes:
        step: The constant a. By default, the best of a few lengths for the first step.
        max_iterations: The most steps.
        tolerance: Stop when the projected gradient has fallen to this share of its first length.
        printed_jacobian: Use the paper's eq. 25 for an SVM, ∂w/∂xᵢ = αᵢyᵢ I. It holds the multipliers fixed,
            so it is not the derivative; it is here to reproduce the paper.
    """

    step: float | None = None
    max_iterations: int = 100
    tolerance: float = 1e-6
    printed_jacobian: bool = False

    def __post_init__(self) -> None:
        if not ((self.step is None or self.step > 0) and self.max_iterations >= 0 and self.tolerance >= 0):
            raise MethodError("step must be above 0, and max_iterations and tolerance at least 0.")


class _PrintedIterate(Iterate):
    """An iterate whose slope follows the paper's eq. 25."""

    @property
    def slope(self) -> Point:
        form, point = self.model.form, self.responses.point
        (svm,), (response,) = form.followers, self.responses.parts
        partial = gradient_at(form.objective, point)
        pulls = -svm.C * response.solution.forces  # type: ignore[attr-defined]
        through_model = svm.X.map.pull(np.outer(pulls, partial.get(svm.coef, np.zeros(svm.coef.shape))))  # type: ignore[attr-defined]
        return accumulate(through_model, {v: partial[v] for v in form.leaders if v in partial})


def solve(form: Form, run: Run, options: Options) -> Proposal:
    """Take the steps."""
    if options.printed_jacobian and not (len(form.followers) == 1 and isinstance(form.followers[0], SVM)):
        raise MethodError("printed_jacobian is the paper's rule for one SVM follower. Leave it out.")
    require_budget(form)
    model, kind = Model(form, "none"), _PrintedIterate if options.printed_jacobian else Iterate
    stepper = choose_stepper(model, run.solver)
    here = kind(model, first_iterate(model, run.start).responses)
    weights, sizes = first_weights(here), here.requirement_sizes()
    run.record(here.leader, here.risk, here.effort, here.violation(sizes))
    a = options.step or _first_length(stepper, here, weights)
    first_speed, status = None, Status.FEASIBLE
    notes: tuple[str, ...] = ()
    for t in range(1, options.max_iterations + 1):
        if run.expired:
            break
        try:
            step = stepper.step(here, weights._replace(proximal=t / a), run.seconds_left)
            if step is None:
                return Proposal(
                    Status.INFEASIBLE,
                    solver=stepper.solver,
                    notes=("The leader's own constraints admit no point.",),
                )
            speed = np.sqrt(weights.distance(step.point, here.leader)) * t / a
            first_speed = first_speed or speed
            if (
                speed <= options.tolerance * first_speed
                and here.violation(sizes) <= run.feasibility_tolerance
            ):
                is_stationary = (
                    here.value <= run.best_value + 1e-9 * abs(run.best_value) and not options.printed_jacobian
                )
                status = Status.LOCAL if is_stationary else Status.FEASIBLE
                break
            here = kind(model, Responses(form, step.point, warm=here.responses))
        except (NoResponseError, SolverError) as error:
            notes = (f"Step {t} could not be taken; a smaller step= may help. {error}",)
            break
        run.record(here.leader, here.risk, here.effort, here.violation(sizes))
        if not abs(here.value) < 1e12 * weights.worth + abs(form.constant):
            notes = ("The steps diverged. Pass a smaller step=, or give the leader a budget.",)
            break
    return Proposal(status, run.best or here.leader, solver=stepper.solver, notes=notes)


def _first_length(stepper: Stepper, here: Iterate, weights: Weights) -> float:
    """Halve the first step for as long as that improves it, from a length that suits the problem's units."""
    if any(item.is_goal for item in here.model.requirements):
        # The goals set the first step; later ones trade effort along them.
        curvature = max(float(np.max(a)) for a in Model(here.model.form).curvature.values())
        return 1 / (curvature or weights.proximal)
    a, best = 4 / weights.proximal, np.inf
    for _ in range(30):
        step = stepper.step(here, weights._replace(proximal=1 / a))
        try:
            value = (
                np.inf
                if step is None
                else Iterate(here.model, Responses(here.model.form, step.point, warm=here.responses)).value
            )
        except (NoResponseError, SolverError):
            value = np.inf
        if value >= best and best <= here.value:
            return 2 * a
        a, best = a / 2, value
    return a


METHOD = Method(
    name="gradient",
    summary="Mei and Zhu's projected gradient with steps a/t; local",
    obstacle=local_obstacle,
    solve=solve,
    options=Options,
    reservation=lambda form: "it is the paper's baseline, and scp does better",
    takes_solver=True,
    takes_start=True,
)
