"""The pinball loss of quantile regression (Koenker and Bassett, 1978)."""

from dataclasses import dataclass
from numbers import Real
from typing import final

import cvxpy as cp

from bilevel.arrays import Array
from bilevel.errors import InputError
from bilevel.followers.learners.losses.base import Facts
from bilevel.followers.learners.losses.piecewise import Kink, PiecewiseLinear


@final
@dataclass(frozen=True)
class Quantile(PiecewiseLinear):
    """max(τ r, (τ - 1) r) for r = y - f and the quantile τ."""

    quantile: float = 0.5

    facts = Facts(is_nonnegative=True, is_least_at_label=True, decrease_share=1.0)
    is_residual = True

    def __post_init__(self) -> None:
        if not (isinstance(self.quantile, Real) and 0 < self.quantile < 1):
            raise InputError(f"quantile is {self.quantile!r}. Pass a number strictly between 0 and 1.")

    @property
    def tilt(self) -> float:
        return 1 - self.quantile

    def kinks(self, y: Array) -> list[Kink]:
        return [Kink(1.0, y, 1.0)]

    def expression(self, scores: cp.Expression, y: Array) -> cp.Expression:
        return self.quantile * cp.pos(y - scores) + self.tilt * cp.pos(scores - y)
