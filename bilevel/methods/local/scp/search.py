"""The descent loop: a convex step, a refit, and a line search on the objective plus priced violations."""

import numpy as np

from bilevel.arrays import Array, Point
from bilevel.errors import ModelError, NoResponseError, SolverError
from bilevel.methods.base import Run
from bilevel.methods.local.scp.pace import Pace
from bilevel.methods.local.steps.iterate import Iterate
from bilevel.methods.local.steps.setup import NO_BUDGET, Stepper, first_weights
from bilevel.methods.local.steps.step import Step
from bilevel.modelling.responses import Responses, stages
from bilevel.modelling.violations import violation

#: Without goals, a step must beat the worst of this many recent values, as spectral step lengths need.
_MEMORY = 5


class Search:
    """The state that carries over from step to step and from stage to stage."""

    def __init__(self, stepper: Stepper, first: Iterate, run: Run, steps: int) -> None:
        self.stepper, self.model, self.run, self.steps_left = stepper, first.model, run, steps
        self.iterate = first
        #: The level of smoothing; None for the true followers.
        self.level: int | None = None
        self.weights, self.sizes = first_weights(first), first.requirement_sizes()
        #: The merit function's price of each requirement: a little above its multiplier.
        self.prices = [np.zeros(size.shape) for size in self.sizes]
        self.is_infeasible = False
        #: The solver's error, if one ended a stage.
        self.failure: str | None = None
        self._leeway, self._pace = np.inf, Pace(self.model)
        self._record()

    @property
    def may_go_on(self) -> bool:
        """Whether there are steps, time and a feasible region left."""
        return self.steps_left > 0 and not self.run.expired and not self.is_infeasible

    @property
    def violation(self) -> float:
        """The present iterate's worst relative violation."""
        return self.iterate.violation(self.sizes)

    @property
    def tolerated_gain(self) -> float:
        """How much better a point can look just by breaking the requirements within the tolerance."""
        worth = sum(np.sum(price * size) for price, size in zip(self.prices, self.sizes, strict=True))
        return float(worth) * self.run.feasibility_tolerance

    def enter(self, level: int | None, point: Point | None = None) -> None:
        """Begin a stage, at `point` or where the last one ended."""
        self.level, self.model = level, self.stepper.model
        if level is not None:
            schedule = max(map(stages, self.model.form.followers), key=len)
            self.model = self.model.rounded(schedule[level])
        self.iterate = self._solved(point or self.iterate.leader)
        self._record()

    def _solved(self, point: Point) -> Iterate:
        return Iterate(
            self.model, Responses(self.model.form, point, warm=self.iterate.responses, level=self.level)
        )

    def _try(self, point: Point) -> Iterate | None:
        try:
            return self._solved(point)
        except (NoResponseError, SolverError):
            return None

    def _record(self) -> None:
        here = self.iterate
        self.run.record(
            here.leader, here.risk, here.effort, self.violation, approximate=self.level is not None
        )

    def _penalty(self, levels: list[Array]) -> float:
        parts = zip(self.model.requirements, self.prices, levels, strict=True)
        return float(sum(np.sum(price * item.excess(level)) for item, price, level in parts))

    def _merit(self, iterate: Iterate | None) -> float:
        if iterate is None or iterate.violation(self.sizes) > self._leeway:
            return np.inf
        merit = iterate.value + self._penalty(iterate.levels)
        return merit if np.isfinite(merit) else np.inf

    def descend(self, tolerance: float, steps: int, leeway: float = 0.3) -> bool:
        """Take at most `steps` steps in this stage. Return whether they came to rest at a feasible point.

        No step may violate a requirement by more than `leeway`, or than the stage's start does: the prices
        are right only nearby, and far off a cheap point that ignores the goal could look better.
        """
        allowed = self.run.feasibility_tolerance if self.level is None else 10 * tolerance
        self._leeway = max(leeway, 1.2 * self.violation)
        recent, raises, idle = [self.iterate.value], 0, 0
        for _ in range(steps):
            if not self.may_go_on or (step := self._step()) is None:
                return False
            wanted = [1.5 * np.abs(multiplier) for multiplier in step.multipliers]
            # A requirement that a step cannot feel, as on a plateau, keeps its price: else the search cycles.
            self.prices = [
                np.where(new > 1e-6 * old, np.maximum(new, (old + new) / 2), old)
                for new, old in zip(wanted, self.prices, strict=True)
            ]
            effort = self.model.form.effort_at(step.point, with_others=False)
            model_value = effort + step.kept + self.iterate.linearised_at(step.point)
            merit, before = self._merit(self.iterate), self.violation
            promised = merit - model_value - self._penalty(step.levels)
            negligible = tolerance * max(
                abs(recent[-1] - self.model.form.constant), 1e-6 * self.weights.worth
            )
            if promised <= negligible and before <= allowed / 100:
                return True
            ceiling = (
                np.inf if self._breaks_firm_limits() else merit if self.prices else max(recent[-_MEMORY:])
            )
            proximal = self.weights.proximal
            is_closing = promised <= negligible and self._meets_requirements(step)
            moved = (promised > 0 or ceiling == np.inf) and self._move(step, model_value, ceiling, promised)
            del step  # It is as large as the data.
            if is_closing:
                # Only feasibility is left to gain, and long steps miss a curved constraint again and again.
                self.weights = self.weights._replace(proximal=max(10 * proximal, self.weights.proximal))
            recent.append(self.iterate.value)
            is_idle = abs(merit - self._merit(self.iterate)) <= negligible and self.violation >= 0.9 * before
            idle = idle + 1 if is_idle else 0
            if not moved or idle >= 3:
                # No step helps at a kink. But a goal that is still unmet may only need a higher penalty.
                if self.violation <= allowed or raises == 2:
                    return self.violation <= allowed
                raises, idle = raises + 1, 0
                self.weights = self.weights._replace(
                    penalties=[100 * weight for weight in self.weights.penalties]
                )
        return False

    def _meets_requirements(self, step: Step) -> bool:
        """Whether the step, as linearised, removes nearly all of the present violation."""
        return self._penalty(step.levels) < 1e-3 * self._penalty(self.iterate.levels)

    def _step(self, retries: int = 2) -> Step | None:
        try:
            step = self.stepper.step(self.iterate, self.weights, self.run.seconds_left)
        except SolverError as error:
            if retries and self.weights.proximal and not self.run.expired:
                # A shorter step is a better conditioned problem.
                self.weights = self.weights._replace(proximal=10 * self.weights.proximal)
                return self._step(retries - 1)
            if len(self.run.history) == 1 and not self.run.expired:
                raise
            self.failure = str(error)
            return None
        self.is_infeasible = step is None
        return step

    def _breaks_firm_limits(self) -> bool:
        """Whether a constraint is broken that steps through cvxpy keep exactly, and so put no price on."""
        if self.stepper.solver is None or self.violation <= self.run.feasibility_tolerance:
            return False
        here = self.iterate
        firm = [limit for limit in (*self.model.form.region.others, *self.model.cones) if limit.is_dcp()]
        return any(
            violation(c, here.responses.point, here.scales) > self.run.feasibility_tolerance for c in firm
        )

    def _move(self, step: Step, model_value: float, ceiling: float, promised: float) -> bool:
        """Shorten the step until the merit is under `ceiling`, and set ρ to the curvature it met."""
        here, proximal = self.iterate, self.weights.proximal
        if (length := self.weights.distance(step.point, here.leader)) == 0:
            return False
        trial = self._try(step.point)
        if trial is not None and np.isfinite(trial.value):
            errors = zip(step.multipliers, trial.levels, step.levels, strict=True)
            error = trial.value - model_value + sum(np.sum(m * (true - linear)) for m, true, linear in errors)
            proximal = max(2 * error / length, proximal / (4 if error > 0 else 10))
        share, merit = 1.0, self._merit(here)
        while (found := self._merit(trial)) > ceiling - 1e-4 * share * promised or trial is None:
            if share < 1e-6 or self.run.expired:
                return False
            # The minimum of the parabola through the two values, with the slope that the model promises.
            curve = found - merit + share * promised
            share *= float(np.clip(share * promised / (2 * curve), 0.1, 0.5)) if 0 < curve < np.inf else 0.3
            del trial
            trial = self._try(
                {v: value + share * (step.point[v] - value) for v, value in here.leader.items()}
            )
        if share < 1:
            implied = promised / (share * length)
            proximal = max(float(np.clip(proximal, implied / 4, 4 * implied)), self.weights.proximal)
        self.weights = self.weights._replace(
            proximal=proximal and max(proximal, 1e-12 * self.weights.worth / length),
            metric=self._pace.metric(here.leader, trial.leader),
        )
        self.iterate, self.steps_left = trial, self.steps_left - 1
        self._record()
        if trial.value < -1e12 * max(self.weights.worth, 1.0) - abs(self.model.form.constant):
            reached = self.model.form.sense * trial.value
            raise ModelError(f"The objective passed {reached:.1e} and the steps keep growing, {NO_BUDGET}")
        return True
