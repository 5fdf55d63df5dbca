"""The nearest point within the leader's own convex constraints."""

from dataclasses import replace
from functools import cached_property

import cvxpy as cp

from bilevel.arrays import Point
from bilevel.errors import SolverError
from bilevel.expressions.rewriting import freeze_parameters
from bilevel.methods.base import Run
from bilevel.methods.local.steps.iterate import Iterate
from bilevel.methods.local.steps.model import StepModel
from bilevel.methods.local.steps.setup import Stepper, choose_stepper, first_weights
from bilevel.modelling.responses import Responses
from bilevel.modelling.start import into_region
from bilevel.modelling.violations import violation


class RegionProjection:
    """Projection in the model's metric. It is a step of the problem with no objective and no followers."""

    def __init__(self, model: StepModel, run: Run) -> None:
        self._model, self._run = model, run

    @cached_property
    def _stepper(self) -> Stepper:
        form = self._model.form
        limits = tuple(limit for limit in form.limits if freeze_parameters(limit).is_dcp())
        bare = replace(
            form,
            objective=cp.Constant(0.0),
            followers=(),
            limits=limits,
            goals=(),
            narrowed=form.region.boxes,
        )
        return choose_stepper(StepModel(bare), self._run.solver)

    def __call__(self, point: Point) -> Point | None:
        """Return the projection; None means that the constraints admit no point."""
        model = self._stepper.model
        outside = Iterate(model, Responses(model.form, point))
        weights = first_weights(outside)._replace(metric=self._model.metric)
        step = self._stepper.step(outside, weights, self._run.seconds_left)
        return None if step is None else into_region(model.form, step.point)

    def of_start(self) -> Point | None:
        """Return the projection of the run's start, which is already in its boxes and balls."""
        region, run = self._model.form.region, self._run
        if any((lower > upper).any() for lower, upper in region.boxes.values()):
            return None
        convex = (limit for limit in map(freeze_parameters, region.others) if limit.is_dcp())
        is_outside = any(violation(limit, run.start, {}) > run.feasibility_tolerance for limit in convex)
        try:
            return self(run.start) if is_outside else run.start
        except SolverError:
            if run.expired:
                return run.start
            raise
