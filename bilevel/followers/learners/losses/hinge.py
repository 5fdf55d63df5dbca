"""The loss of the support vector machine."""

from dataclasses import dataclass
from typing import final

import cvxpy as cp
import numpy as np

from bilevel.arrays import Array
from bilevel.followers.learners.losses.base import Facts, margin_expression
from bilevel.followers.learners.losses.piecewise import Kink, PiecewiseLinear


@final
@dataclass(frozen=True)
class Hinge(PiecewiseLinear):
    """max(0, 1 - y f)."""

    facts = Facts("hinge", is_nonnegative=True, is_least_at_label=True, decrease_share=1.0)
    is_classification, label_range = True, (-1.0, 1.0)

    def kinks(self, y: Array) -> list[Kink]:
        if (np.abs(y) == 1).all():
            return [Kink(y, 1.0, 1.0)]
        return [Kink(sign, 1.0, np.clip(1 + sign * y, 0, 2) / 2) for sign in (1.0, -1.0)]

    def expression(self, scores: cp.Expression, y: Array) -> cp.Expression:
        return cp.pos(1 - cp.multiply(y, scores))

    def mean(self, X: Array, y: Array, coef: cp.Expression, intercept: cp.Expression) -> cp.Expression:
        return cp.sum(cp.pos(1 + margin_expression(X, -y, coef, intercept))) / len(y)
