"""A learner's response, in the variables in which the follower was written."""

from collections.abc import Mapping

import cvxpy as cp
import numpy as np

from bilevel.arrays import Array, Point, accumulate, flatten, unflatten
from bilevel.expressions.derivatives import gradient_at
from bilevel.expressions.derivatives.forward import Differentiator
from bilevel.expressions.values import EvaluationTrace, dense
from bilevel.followers.argmin.recognition.learner import WrittenLearner
from bilevel.followers.base import Response
from bilevel.followers.learners.losses.piecewise import PiecewiseLinear
from bilevel.followers.learners.response import ModelResponse

#: A row holds the fit at its kink if its multiplier is further than this from both ends of its range.
_INSIDE = 1e-5


class WrittenResponse(Response):
    """The fit at `inputs`, with derivatives by the chain rule through the `meanings`."""

    fit: ModelResponse

    def __init__(self, written: WrittenLearner, inputs: Point, warm: Response | None) -> None:
        self._written, self._inputs = written, inputs
        self.fit = written.learner.respond(
            inputs, warm=warm.fit if isinstance(warm, WrittenResponse) else None
        )
        self.point = {**inputs, **self.fit.values}
        self._trace = EvaluationTrace(self.point)
        self.values = {v: np.array(dense(self._trace.value(e))) for v, e in written.meanings.items()}
        self.residual = self.fit.residual

    def is_only_solution(self) -> bool:
        """Whether this is certain to solve the follower as it was written, and nothing else nearly does."""
        learner, solution = self._written.learner, self.fit.solution
        _, y, weights = solution.data
        is_mixed = learner.row_loss.is_classification and np.any(np.abs(y) != 1)
        has_free_slack = self._written.slacks and not weights.all()
        if is_mixed or has_free_slack or self.fit.undetermined().size:
            return False
        if not isinstance(loss := learner.row_loss, PiecewiseLinear):
            return True
        # Each direction that no ℓ2 penalty holds needs a row at its kink.
        used = weights > 0
        shares = loss.tilt - (solution.loss_gradients * loss.kinks(y)[0].sign)[used] / weights[used]
        is_held = bool(learner.penalty.l2) and learner.strength.value(self._inputs) > 0
        needed = learner.fit_intercept + (0 if is_held else learner.coef.size)
        return bool(np.count_nonzero((shares > _INSIDE) & (shares < 1 - _INSIDE)) >= needed)

    def push(self, direction: Mapping[cp.Variable, Array]) -> Array:
        moved = {**direction, **unflatten(self.fit.push(direction), self.fit.values)}
        seeds = {variable: np.reshape(change, (-1, 1)) for variable, change in moved.items()}
        return Differentiator().tangents(list(self._written.meanings.values()), self._trace, seeds)[:, 0]

    def pull(self, cotangent: Array) -> Point:
        seeds: Point = {}
        for variable, seed in unflatten(cotangent, self.values).items():
            accumulate(
                seeds, gradient_at(self._written.meanings[variable], self.point, seed, trace=self._trace)
            )
        accumulate(seeds, self.fit.pull(flatten(seeds, self.fit.values)))
        return {v: np.array(seeds[v]) if v in seeds else np.zeros(v.shape) for v in self._inputs}

    def scale(self) -> Array:
        sizes = EvaluationTrace({**self._inputs, **unflatten(self.fit.scale(), self.fit.values)})
        # A slack is 0 in many rows, so all of them get the scale of the largest.
        scales = {
            v: np.full(v.shape, np.abs(self.values[v]).max() or 1.0)
            if v in self._written.slacks
            else sizes.term_size(e)
            for v, e in self._written.meanings.items()
        }
        return flatten(scales, self.values)
