"""What every loss offers."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import cvxpy as cp
import numpy as np

from bilevel.arrays import Array
from bilevel.errors import DataError, ModelError
from bilevel.expressions.elementwise import NumericFunction
from bilevel.expressions.values import value_at
from bilevel.followers.learners.subclassing import mismatch, reset_inherited


@dataclass(frozen=True)
class Facts:
    """What proofs may assume of a loss ℓ(f, y), for all f and y. Whatever is left out is unknown.

    Derivatives are in f. `bilevel.testing.check_learner` tries each fact on samples.

    Attributes:
        name: Set if ℓ is exactly "squared", "logistic", "multinomial" or "hinge", which have own formulas.
        is_nonnegative: ℓ ≥ 0.
        is_least_at_label: ℓ' ≤ 0 below f = y and ℓ' ≥ 0 above. Neither is 0, except beyond a class's margin.
        self_concordance: At least |ℓ‴| / ℓ″.
        decrease_share: At least ℓ'(f) (c - f) / ℓ(c), for any c; in a classification, for c = 0.
            1 will do for a nonnegative loss. It bounds the weights of a penalised fit.
    """

    name: str | None = None
    is_nonnegative: bool = False
    is_least_at_label: bool = False
    self_concordance: float | None = None
    decrease_share: float | None = None


class Loss(ABC):
    """The loss ℓ(f, y) of one row, convex in its score f = x·w + b. Every method works row by row.

    A classification's labels lie in [-1, 1]. A fraction stands for the mixture of the two classes' losses,
    (1 + y)/2 ℓ(f, 1) + (1 - y)/2 ℓ(f, -1), which is linear in y.
    """

    facts = Facts()
    is_classification = False
    #: Whether ℓ depends only on f - y, so that scores are in the units of y.
    is_residual = False
    #: Whether ℓ' jumps; see `smoothed`.
    has_kinks = False
    #: The least and the largest y.
    label_range = (-np.inf, np.inf)
    #: How ℓ and ℓ' are printed, and the definitions of any symbols in them.
    formula, derivative_formula = "ℓ(fᵢ, yᵢ)", "ℓ'(fᵢ, yᵢ)"
    definitions: tuple[str, ...] = ()

    def __init_subclass__(cls) -> None:
        if getattr(cls, "__final__", False):
            raise ModelError(
                f"{cls.__name__} derives from a hinge, quantile or multinomial loss, whose fit suits "
                "no other. Derive a smooth loss from MarginLoss or ResidualLoss, or use bl.Argmin."
            )
        # A subclass is another function, of which its parent's facts may be false.
        if "facts" not in vars(cls):
            cls.facts = Facts()
        functions = "value", "derivative", "curvature", "phi", "phi_derivative", "phi_curvature"
        forms = "expression", "derivative_expression", "phi_expression", "phi_derivative_expression", "mean"
        texts = "formula", "derivative_formula", "definitions"
        reset_inherited(cls, functions, (*forms, *texts, "label_derivative"))

    @abstractmethod
    def value(self, scores: Array, y: Array) -> Array:
        """Return ℓ, shape (n,)."""

    @abstractmethod
    def derivative(self, scores: Array, y: Array) -> Array:
        """Return ∂ℓ/∂f, in the shape of `scores`."""

    @abstractmethod
    def curvature(self, scores: Array, y: Array) -> Array:
        """Return ∂²ℓ/∂f², shape (n,), or (n, K, K) for K scores a row."""

    def label_derivative(self, scores: Array, y: Array) -> Array:
        """Return ∂²ℓ/∂f∂y. A regression loss that is not a function of f - y must define it."""
        if self.is_residual:
            return -self.curvature(scores, y)
        if not self.is_classification:
            raise NotImplementedError(f"Define {type(self).__name__}.label_derivative to let y vary.")
        ones = np.ones(len(scores))
        return (self.derivative(scores, ones) - self.derivative(scores, -ones)) / 2

    def expression(self, scores: cp.Expression, y: Array) -> cp.Expression:
        """Return ℓ in cvxpy, shape (n,), for constant labels. By default no solver can take it."""
        name, is_nonnegative = type(self).__name__, self.facts.is_nonnegative
        return NumericFunction(
            name, self.value, [self.derivative], scores, constants=[y], is_nonnegative=is_nonnegative
        )

    def derivative_expression(self, scores: cp.Expression, y: cp.Expression) -> cp.Expression:
        """Return ∂ℓ/∂f in cvxpy, for the KKT system. It need not be DCP. By default no solver can take it."""
        partials = self.curvature, self.label_derivative
        return NumericFunction(f"{type(self).__name__}'", self.derivative, partials, scores, y)

    def mean(self, X: Array, y: Array, coef: cp.Expression, intercept: cp.Expression) -> cp.Expression:
        """Return the mean loss on constant data."""
        return cp.sum(self.expression(score_expression(X, coef, intercept), y)) / len(y)

    def predict(self, scores: Array) -> Array:
        """Return the responses that a regression predicts from its scores: the inverse of any link."""
        return scores

    def smoothed(self, width: float) -> "Loss":
        """Return the loss with each kink rounded off over about `width` of the score."""
        return self

    def for_classes(self, count: int) -> "Loss":
        """Return the version of a classification loss for this many classes."""
        if count > 2:
            raise DataError(
                f"y has {count} classes, and the {type(self).__name__} loss takes two. "
                "Use LogisticRegression, or merge classes."
            )
        return self

    def describe_missing_fit(self, y: Array, weights: Array) -> str | None:
        """Say why, if these responses drive a free intercept to infinity."""
        return None

    def require_matching_forms(self) -> None:
        """Refuse cvxpy forms that are another function's. Solvers trust them."""
        if self.facts.name or self.has_kinks:
            return
        f, labels = np.linspace(-3.1, 2.9, 12), [-1.0, 1.0] if self.is_classification else [1.0, 2.0]
        y = np.clip(np.resize(labels, 12), *self.label_range)
        mean = value_at(self.mean(f[:, None], y, cp.Constant([1.0]), cp.Constant(0.0)), {})
        slopes = value_at(self.derivative_expression(cp.Constant(f), cp.Constant(y)), {})
        if not (np.isclose(mean, self.value(f, y).mean()) and np.allclose(slopes, self.derivative(f, y))):
            raise mismatch(self)


def loss_gradient(loss: Loss, X: Array, y: Array, coef: Array, intercept: Array) -> tuple[Array, Array]:
    """Return the gradient of the mean loss in `coef`, of shape (d,) or (K, d), and in `intercept`."""
    derivatives = loss.derivative(X @ coef.T + intercept, y) / len(y)
    return derivatives.T @ X, derivatives.sum(axis=0)


def score_expression(
    X: Array | cp.Expression, coef: cp.Expression, intercept: cp.Expression
) -> cp.Expression:
    """Return X wᵀ + b in cvxpy."""
    if coef.ndim == 1 or X.ndim == 1:
        return X @ coef.T + intercept
    return X @ coef.T + np.ones((X.shape[0], 1)) @ cp.reshape(intercept, (1, -1), order="C")


def margin_expression(X: Array, y: Array, coef: cp.Expression, intercept: cp.Expression) -> cp.Expression:
    """Return y (X w + b) in cvxpy, for labels ±1."""
    # cvxpy infers unsound bounds for multiply(y, X @ coef), so the signs go into the matrix.
    return (y[:, None] * X) @ coef + cp.multiply(y, intercept)
