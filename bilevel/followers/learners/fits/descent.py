"""What the Newton fits share: the iterate, the Hessian's row weights, and the line along a step."""

from typing import NamedTuple

import numpy as np

from bilevel.arrays import Array
from bilevel.errors import SolverError
from bilevel.followers.learners.data import Data, by_row, median_and_spread
from bilevel.followers.learners.design import Design
from bilevel.followers.learners.objective import TrainingObjective
from bilevel.solvers.newton import NewtonStep

#: A fit ends with a step that moves no score by more than this share, or by `STALLED` if rounding holds it.
TOLERANCE, STALLED = 1e-10, 1e-6
ITERATIONS = 300
#: The least curvature that a row is given, as a share of |ℓ'| / unit. It keeps a flat loss's step
#: finite ("huber" in examples/benchmarks/learners.py).
_LEAST_DAMPING = 1e-10
#: The most units by which one step moves a score that is near 0; exp(100) is still far from overflow.
_REACH = 100


class FitIterate(NamedTuple):
    """Parameters, their scores, s ℓ' there, and the length of the step that led to them."""

    inner: Array
    scores: Array
    loss_gradients: Array
    length: float


class Descent:
    """One objective on one data set. A subclass proposes the steps of `damped_newton`."""

    def __init__(self, objective: TrainingObjective, data: Data, design: Design) -> None:
        self.objective, self.loss, self.data, self.design = objective, objective.loss, data, design
        self.present = slice(None) if data.weights.all() else data.weights > 0
        self._level, self.unit = median_and_spread(data) if self.loss.is_residual else (0.0, 1.0)
        self.last_decrement, self._damping = np.inf, _LEAST_DAMPING

    def origin(self, outputs: tuple[int, ...]) -> Array:
        """Return parameters that score every row 0, or a regression's rows at the median response."""
        inner = np.zeros((self.design.q, *outputs))
        inner[self.design.d :] = self._level
        return inner

    def iterate(self, inner: Array, scores: Array | None = None, length: float = 1.0) -> FitIterate:
        scores = self.design.scores(inner) if scores is None else scores
        gradients = by_row(self.data.weights, self.loss.derivative(scores, self.data.y))
        return FitIterate(inner, scores, gradients, length)

    def gradient(self, at: FitIterate) -> Array:
        """Return the gradient of the smooth part of the objective. Each step starts here."""
        self.objective.stopping.deadline.check()
        return self.design.total(at.loss_gradients) + self._penalty_gradient(at.inner)

    def hessian_weights(self, at: FitIterate) -> Array:
        """Return s ℓ″, damped as by Levenberg and Marquardt: more after a step that was cut short."""
        weights = by_row(self.data.weights, self.loss.curvature(at.scores, self.data.y))
        if weights.ndim > 1 or self.loss.facts.name == "squared":
            return weights
        change = 1 / at.length if at.length < 1 else 0.1
        self._damping = min(max(self._damping * change, _LEAST_DAMPING), 1.0)
        return weights + self._damping / self.unit * np.abs(at.loss_gradients)

    def relative_size(self, at: FitIterate, moves: Array) -> float:
        """Return the largest relative change that a step makes in a score."""
        sizes = np.abs(at.scores - self.data.y if self.loss.is_residual else at.scores)
        # A score is known only to its rounding, which beside a Unix time is far above `TOLERANCE`.
        rounding = 1e-15 / TOLERANCE * np.abs(at.scores) if self.loss.is_residual else 0.0
        return float((np.abs(moves) / (self.unit + sizes + rounding))[self.present].max())

    def line(
        self, at: FitIterate, step: Array, moves: Array, decrement: float, *, may_extend: bool = False
    ) -> NewtonStep[FitIterate]:
        """Return the step, judged by slopes alone: near the minimum, differences of values are rounding.

        Whatever `decrement` counts beyond the smooth terms, such as the chord of |w|₁, is linear along it.
        """
        self.last_decrement, d = decrement, self.design.d
        reach, ridge, probed = (
            np.abs(moves[self.present]).max(),
            self.objective.ridge,
            dict[float, tuple[FitIterate, float]](),
        )
        offset = -decrement - np.vdot(at.loss_gradients, moves)
        # Within this length the curvature changes by a factor of at most √e.
        concordance = None if ridge is None else self.loss.facts.self_concordance
        safe = 0.0 if concordance is None else 0.5 / max(concordance * reach, 1e-300)

        def probe(length: float) -> tuple[FitIterate, float]:
            if length not in probed:
                point = self.iterate(at.inner + length * step, at.scores + length * moves, length)
                if ridge is None:
                    bend = np.vdot(
                        self._penalty_gradient(point.inner) - self._penalty_gradient(at.inner), step
                    )
                else:
                    bend = length * ridge * np.vdot(step[:d], step[:d])
                probed[length] = point, float(np.vdot(point.loss_gradients, moves) + offset + bend)
            return probed[length]

        def move(length: float) -> tuple[FitIterate, float]:
            point, slope = probe(length)
            if slope <= TOLERANCE * decrement or (length < safe and slope < decrement / 2):
                return point, length * (slope - decrement) / 2
            # The slope of a convex function only rises, so this bounds the change from above.
            return point, length * (probe(length / 2)[1] + slope) / 2

        # Where the curvature vanishes, Newton's step is far too long; in an exponential tail, too short
        # ("separable logistic" in the same benchmark).
        length = 1.0
        if reach > _REACH * self.unit:
            length = min(1.0, (_REACH * self.unit + 2 * np.abs(at.scores).max()) / reach)
        while may_extend and 1 <= length < 1e6 and probe(length)[1] < -0.2 * decrement / length:
            if not probe(2 * length)[1] < 0:
                break
            length *= 2
        return NewtonStep(decrement, move, length)

    def _penalty_gradient(self, inner: Array) -> Array:
        return self.objective.strength * self.objective.penalty_gradient(self.design, inner)


def not_converged() -> SolverError:
    """Return the error of a fit that ran out of steps."""
    return SolverError(
        "Newton's method did not converge on these data. Rescale the columns or strengthen the penalty. "
        "A loss of your own needs a continuous derivative."
    )
