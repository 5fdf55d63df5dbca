"""The loss of Poisson regression, with the log link."""

from dataclasses import dataclass

import cvxpy as cp
import numpy as np
from scipy.special import xlogy

from bilevel.arrays import Array
from bilevel.followers.learners.losses.base import Facts, Loss


@dataclass(frozen=True)
class Poisson(Loss):
    """Half the Poisson deviance, exp(f) - y f + y log y - y, for responses y ≥ 0."""

    facts = Facts(is_nonnegative=True, self_concordance=1.0)
    label_range = (0.0, np.inf)
    formula, derivative_formula = "(exp(fᵢ) - yᵢ fᵢ)", "(exp(fᵢ) - yᵢ)"

    def value(self, scores: Array, y: Array) -> Array:
        return np.exp(scores) - y * scores + xlogy(y, y) - y

    def derivative(self, scores: Array, y: Array) -> Array:
        return np.exp(scores) - y

    def curvature(self, scores: Array, y: Array) -> Array:
        return np.exp(scores)

    def label_derivative(self, scores: Array, y: Array) -> Array:
        return np.full(len(y), -1.0)

    def expression(self, scores: cp.Expression, y: Array) -> cp.Expression:
        return cp.exp(scores) - cp.multiply(y, scores) + (xlogy(y, y) - y)

    def derivative_expression(self, scores: cp.Expression, y: cp.Expression) -> cp.Expression:
        return cp.exp(scores) - y

    def predict(self, scores: Array) -> Array:
        return np.exp(scores)

    def describe_missing_fit(self, y: Array, weights: Array) -> str | None:
        return None if weights @ y > 0 else "Every count is 0"
