"""Piecewise linear losses, which are fitted by quadratic or linear programming."""

from abc import abstractmethod
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from bilevel.arrays import Array
from bilevel.followers.learners.losses.base import Loss
from bilevel.followers.learners.losses.logistic import logistic_tail


class Kink(NamedTuple):
    """The term share · (max(0, r) - tilt · r) of each row, where r = offset - sign · f."""

    sign: Array | float
    offset: Array | float
    share: Array | float


@dataclass(frozen=True)
class PiecewiseLinear(Loss):
    """A sum of `kinks`. With `smoothing` τ > 0, τ softplus(r/τ) takes the place of max(0, r)."""

    smoothing: float = field(default=0.0, kw_only=True)

    @abstractmethod
    def kinks(self, y: Array) -> list[Kink]:
        """Return the terms for these labels."""

    @property
    def tilt(self) -> float:
        """The same for every `Kink`; in [0, 1)."""
        return 0.0

    @property
    def has_kinks(self) -> bool:  # type: ignore[override]
        return not self.smoothing

    def smoothed(self, width: float) -> Loss:
        rounded = replace(self, smoothing=width)
        object.__setattr__(rounded, "facts", Loss.facts if width else type(self).facts)
        return rounded

    def value(self, scores: Array, y: Array) -> Array:
        total, width = np.zeros(len(y)), self.smoothing
        for sign, offset, share in self.kinks(y):
            r = offset - sign * scores
            rounding = width * np.log1p(np.exp(-np.abs(r) / width)) if width else 0.0
            total += share * (np.maximum(r, 0) + rounding - self.tilt * r)
        return total

    def derivative(self, scores: Array, y: Array) -> Array:
        total = np.zeros(len(y))
        for sign, offset, share in self.kinks(y):
            r = offset - sign * scores
            total -= sign * share * ((expit(r / self.smoothing) if self.smoothing else r > 0) - self.tilt)
        return total

    def curvature(self, scores: Array, y: Array) -> Array:
        total = np.zeros(len(y))
        for sign, offset, share in self.kinks(y) if self.smoothing else ():
            r = offset - sign * scores
            tail = logistic_tail(r / self.smoothing)
            # With no row near a kink, only the small floor holds the intercept.
            total += share * (tail * (1 - tail) / self.smoothing + 1e-10 * (r > 0) * self.is_classification)
        return total
