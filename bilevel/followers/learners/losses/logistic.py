"""The log-loss, for two classes and for more."""

from dataclasses import dataclass
from typing import final

import cvxpy as cp
import numpy as np

from bilevel.arrays import Array
from bilevel.followers.learners.losses.base import Facts, Loss, margin_expression, score_expression


@dataclass(frozen=True)
class Logistic(Loss):
    """log(1 + exp(-y f)). A mixed label has a closed form, which is faster than a `MarginLoss`."""

    facts = Facts(
        "logistic",
        is_nonnegative=True,
        self_concordance=1.0,
        decrease_share=0.402,  # m σ(-m) ≤ 0.2785 < 0.402 log 2.
    )
    is_classification, label_range = True, (-1.0, 1.0)
    formula, derivative_formula = "log(1 + exp(-yᵢ fᵢ))", "(σ(fᵢ) - (1 + yᵢ)/2)"
    definitions = ("σ(f) = 1/(1 + exp(-f))",)

    def value(self, scores: Array, y: Array) -> Array:
        size = np.abs(scores)
        return np.log1p(np.exp(-size)) + (size - y * scores) / 2

    def derivative(self, scores: Array, y: Array) -> Array:
        # σ(f) - (1 + y)/2, arranged so that a well-fitted row's tiny derivative keeps its digits.
        side = np.copysign(0.5, scores)
        return (side - y / 2) - np.copysign(logistic_tail(scores), scores)

    def curvature(self, scores: Array, y: Array) -> Array:
        tail = logistic_tail(scores)
        return tail * (1 - tail)

    def expression(self, scores: cp.Expression, y: Array) -> cp.Expression:
        return cp.logistic(cp.multiply(-y, scores))

    def derivative_expression(self, scores: cp.Expression, y: cp.Expression) -> cp.Expression:
        return cp.exp(-cp.logistic(-scores)) - (1 + y) / 2

    def mean(self, X: Array, y: Array, coef: cp.Expression, intercept: cp.Expression) -> cp.Expression:
        return cp.sum(cp.logistic(margin_expression(X, -y, coef, intercept))) / len(y)

    def for_classes(self, count: int) -> Loss:
        return Multinomial() if count > 2 and self.facts.name else super().for_classes(count)


@final
@dataclass(frozen=True)
class Multinomial(Loss):
    """log Σ_k exp(f_k) - f_y. A row has one score for each class, and its label is its class's index."""

    facts = Facts("multinomial", is_nonnegative=True)
    is_classification = True
    formula, derivative_formula = "Σₖ [yᵢ = k] (-log pᵢₖ)", "(pᵢₖ - [yᵢ = k])"
    definitions = ("pᵢₖ = exp(fᵢₖ) / Σₖ exp(fᵢₖ)",)

    def value(self, scores: Array, y: Array) -> Array:
        shifted = scores - scores.max(axis=1, keepdims=True)
        return np.log(np.exp(shifted).sum(axis=1)) - shifted[np.arange(len(y)), y]

    def derivative(self, scores: Array, y: Array) -> Array:
        slopes, own = _softmax(scores), (np.arange(len(y)), y)
        # p_y - 1 as minus the sum of the others keeps its digits when p_y is near 1.
        slopes[own] = 0.0
        slopes[own] = -slopes.sum(axis=1)
        return slopes

    def curvature(self, scores: Array, y: Array) -> Array:
        p, k = _softmax(scores), np.arange(scores.shape[1])
        matrices = p[:, :, None] * -p[:, None, :]
        matrices[:, k, k] = 0.0
        matrices[:, k, k] = -matrices.sum(axis=2)
        return matrices

    def expression(self, scores: cp.Expression, y: Array) -> cp.Expression:
        return cp.log_sum_exp(scores, axis=1) - scores[np.arange(len(y)), y]

    def derivative_expression(self, scores: cp.Expression, y: cp.Expression) -> cp.Expression:
        count = scores.shape[1]
        chosen = np.eye(count)[np.asarray(y.value, dtype=int)]
        return cp.exp(scores - cp.outer(cp.log_sum_exp(scores, axis=1), np.ones(count))) - chosen

    def mean(self, X: Array, y: Array, coef: cp.Expression, intercept: cp.Expression) -> cp.Expression:
        chosen = np.eye(coef.shape[0])[y]
        own = (chosen.T @ X).ravel() @ cp.vec(coef, order="C") + chosen.sum(axis=0) @ intercept
        total = cp.sum(cp.log_sum_exp(score_expression(X, coef, intercept), axis=1)) - own
        # The difference is never negative, but cvxpy has to be told.
        return cp.pos(total / len(y))

    def for_classes(self, count: int) -> Loss:
        return Logistic().for_classes(count)


def _softmax(scores: Array) -> Array:
    p = np.exp(scores - scores.max(axis=1, keepdims=True))
    p /= p.sum(axis=1, keepdims=True)
    return p


def logistic_tail(scores: Array) -> Array:
    """Return σ(-|f|)."""
    small = np.exp(-np.abs(scores))
    return small / (1 + small)
