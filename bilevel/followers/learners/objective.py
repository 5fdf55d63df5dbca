"""What one fit minimises."""

from typing import NamedTuple

import numpy as np

from bilevel.arrays import Array
from bilevel.followers.learners.design import Design
from bilevel.followers.learners.losses import Loss
from bilevel.followers.learners.penalties import Penalty
from bilevel.solvers.deadline import NEVER, Deadline


class Stopping(NamedTuple):
    """When an iteration may end: at a relative `accuracy`, or with an error at the `deadline`."""

    accuracy: float
    deadline: Deadline


EXACT = Stopping(1e-10, NEVER)


class TrainingObjective(NamedTuple):
    """Σ s_i ℓ(f_i, y_i) + strength · P(w).

    `is_mean` says that `strength` is proportional to Σ s_i, as it is beside a mean of the losses.
    """

    loss: Loss
    penalty: Penalty
    strength: float
    is_mean: bool = False
    stopping: Stopping = EXACT

    @property
    def l1(self) -> float:
        """The weight of |w|₁."""
        return self.strength * self.penalty.l1

    @property
    def ridge(self) -> float | None:
        """The weight of |w|²/2, or None if the smooth part of the penalty is something else."""
        if (l2 := self.penalty.l2) is None:
            return None if self.strength else 0.0
        return self.strength * l2

    def penalty_gradient(self, design: Design, inner: Array) -> Array:
        """Return the gradient of the smooth part of P, without `strength`, in the shape of `inner`."""
        gradient = np.zeros(inner.shape)
        gradient[: design.d] = self.penalty.derivative(inner[: design.d])
        return gradient

    def penalty_curvature(self, design: Design, inner: Array) -> Array | float:
        """Return the second derivatives of the smooth part of `strength` · P: one, or one for each weight."""
        ridge = self.ridge
        return self.strength * self.penalty.curvature(inner[: design.d]) if ridge is None else ridge
