r"""Mei and Zhu's (2015) projected gradient method: v ← Proj(v - (a/t) ∇F(v)) at step t.

The projection is onto the leader's constraints and the linearised goals. There is no line search, so the
iterates need not improve; the best feasible one is returned.
"""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from bilevel.arrays import Point, accumulate
from bilevel.errors import MethodError, NoResponseError, SolverError, TooLargeError
from bilevel.expressions.derivatives import gradient_at
from bilevel.followers.learners import as_learner
from bilevel.methods.base import Method, Proposal, Run
from bilevel.methods.local import scp
from bilevel.methods.local.race import finalists
from bilevel.methods.local.starts import Starts
from bilevel.methods.local.steps.iterate import Iterate
from bilevel.methods.local.steps.model import StepModel
from bilevel.methods.local.steps.setup import (
    NO_POINT,
    choose_stepper,
    first_weights,
    local_obstacle,
    require_budget,
)
from bilevel.modelling.form import Form
from bilevel.modelling.responses import Responses
from bilevel.result import Status, relative_gap

#: The most halvings in the search for the first step's length.
_HALVINGS = 30
#: The steps that "scp" gets to confirm a local optimum.
_TEST_STEPS = 50


@dataclass(frozen=True)
class GradientOptions:
    """The options of "gradient".

    Attributes:
        step: The constant a. By default, the best of a few lengths for the first step.
        max_iterations: The most steps.
        tolerance: Stop when the projected gradient has fallen to this share of its first length.
        printed_jacobian: Use the paper's eq. 25 for an SVM, ∂w/∂xᵢ = αᵢyᵢ I. It holds the multipliers fixed,
            so it is not the derivative; it is here to reproduce the paper.
        restarts: How many further starts are raced against the first. The paper has none.
    """

    step: float | None = None
    max_iterations: int = 100
    tolerance: float = 1e-6
    printed_jacobian: bool = False
    restarts: int = 0

    def __post_init__(self) -> None:
        if not (
            (self.step is None or self.step > 0)
            and min(self.max_iterations, self.tolerance, self.restarts) >= 0
        ):
            raise MethodError("step must be above 0, and max_iterations, tolerance and restarts at least 0.")


class _PrintedIterate(Iterate):
    """An iterate whose slope follows the paper's eq. 25."""

    @property
    def slope(self) -> Point:
        form, point = self.model.form, self.responses.point
        (svm,), (response,) = form.followers, self.responses.parts
        partial = gradient_at(form.objective, point)
        multipliers = -svm.C * response.solution.loss_gradients  # type: ignore[attr-defined]
        through_model = svm.X.map.pull(np.outer(multipliers, partial.get(svm.coef, np.zeros(svm.coef.shape))))  # type: ignore[attr-defined]
        return accumulate(through_model, {v: partial[v] for v in form.leaders if v in partial})


class GradientDescent:
    """The paper's steps from one start.

    Attributes:
        is_stationary, is_infeasible: Whether the steps came to rest, or found that the limits admit no point.
        failure: Why the steps could not go on, if so.
    """

    def __init__(self, first: Iterate, run: Run, options: GradientOptions) -> None:
        self.run, self.options = run, options
        self._kind = _PrintedIterate if options.printed_jacobian else Iterate
        self.iterate: Iterate = self._kind(first.model, first.responses)
        self.stepper, self._weights = choose_stepper(first.model, run.solver), first_weights(self.iterate)
        self._sizes = first.requirement_sizes()
        self.is_stationary = self.is_infeasible = False
        self.failure: str | None = None
        self._steps, self._first_speed = 0, 0.0
        self._record()
        self._a = options.step or self._first_length()

    def trial(self, steps: int) -> tuple[float, float]:
        """Take a few steps, and return the violation and the value reached."""
        self.descend(min(steps, self.options.max_iterations))
        return self.iterate.violation(self._sizes), self.iterate.value

    def descend(self, last: int) -> None:
        """Take the steps up to number `last`."""
        while self._steps < last and not (
            self.run.expired or self.is_stationary or self.is_infeasible or self.failure
        ):
            self._steps += 1
            try:
                self._step(self._a / self._steps)
            except (NoResponseError, SolverError) as error:
                self.failure = f"Step {self._steps} could not be taken; a smaller step= may help. {error}"

    def _step(self, length: float) -> None:
        here, weights = self.iterate, self._weights
        if (point := self._projected(length)) is None:
            self.is_infeasible = True
            return
        speed = np.sqrt(weights.distance(point, here.leader)) / length
        self._first_speed = self._first_speed or speed
        is_feasible = here.violation(self._sizes) <= self.run.feasibility_tolerance
        if is_feasible and speed <= self.options.tolerance * self._first_speed:
            self.is_stationary = True
            return
        self.iterate = self._solved(point)
        self._record()
        if not abs(self.iterate.value) < 1e12 * weights.objective_scale + abs(here.model.form.constant):
            self.failure = "The steps diverged. Pass a smaller step=, or give the leader a budget."

    def _projected(self, length: float) -> Point | None:
        step = self.stepper.step(
            self.iterate, self._weights._replace(proximal=1 / length), self.run.seconds_left
        )
        return None if step is None else step.point

    def _solved(self, point: Point) -> Iterate:
        model = self.iterate.model
        return self._kind(model, Responses(model.form, point, warm=self.iterate.responses))

    def _record(self) -> None:
        here = self.iterate
        self.run.record(here.leader, here.risk, here.effort, here.violation(self._sizes))

    def _first_length(self) -> float:
        """Halve the first step while that improves it, from a length that suits the problem's units."""
        model = self.iterate.model
        if any(item.is_goal for item in model.requirements):
            # The goals set the first step; later ones trade effort along them.
            curvature = max(float(np.max(a)) for a in StepModel(model.form).curvature.values())
            return 1 / (curvature or self._weights.proximal)
        a, best = 4 / self._weights.proximal, np.inf
        for _ in range(_HALVINGS):
            if self.run.expired:
                break
            value = np.inf
            with suppress(NoResponseError, SolverError):
                value = np.inf if (point := self._projected(a)) is None else self._solved(point).value
            if value >= best and best <= self.iterate.value:
                return 2 * a
            a, best = a / 2, value
        return a


def solve(form: Form, run: Run, options: GradientOptions) -> Proposal:
    """Take the steps from the most promising start."""
    learner = as_learner(form.followers[0]) if len(form.followers) == 1 else None
    if options.printed_jacobian and (learner is None or learner.family != "hinge"):
        raise MethodError("printed_jacobian is the paper's rule for one SVM follower. Leave it out.")
    require_budget(form)
    if (starts := Starts(StepModel(form, "none"), run)).point is None:
        return NO_POINT
    descent = next(finalists(starts, lambda start: GradientDescent(start, run, options), options.restarts))
    descent.descend(options.max_iterations)
    if descent.is_infeasible:
        return NO_POINT
    is_local = descent.is_stationary and not options.printed_jacobian and _is_local(form, run)
    return Proposal(
        Status.LOCAL if is_local else Status.FEASIBLE,
        run.best or descent.iterate.leader,
        solver=descent.stepper.solver,
        notes=(descent.failure,) if descent.failure and not run.expired else (),
    )


def _is_local(form: Form, run: Run) -> bool:
    """A stationary point may be a saddle, a kink or a plateau, so put the best point to the test of "scp"."""
    inner = run.silent(run.best or run.start)
    with suppress(TooLargeError):
        verdict = scp.solve(form, inner, scp.ScpOptions(max_iterations=_TEST_STEPS, smoothing=False))
        return verdict.status == Status.LOCAL and relative_gap(run.best_value, inner.best_value) <= scp.GAIN
    return False


METHOD = Method(
    name="gradient",
    summary="Mei and Zhu's projected gradient with steps a/t; local",
    obstacle=local_obstacle,
    solve=solve,
    options=GradientOptions,
    reservation=lambda form: "it is the paper's baseline, and scp does better",
    takes_solver=True,
    takes_start=True,
)
