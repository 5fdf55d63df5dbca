"""One step of stochastic gradient descent, as a follower."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import cvxpy as cp
import numpy as np

from bilevel.arrays import Array
from bilevel.errors import DataError, InputError, ModelError, NoResponseError
from bilevel.expressions.values import value_at
from bilevel.followers.kkt import KKTSystem
from bilevel.followers.learners.conditions.loss_terms import LossTerms, loss_terms
from bilevel.followers.learners.conditions.writer import Writer
from bilevel.followers.learners.data import Data, Source, is_symbolic, read_number, require_finite
from bilevel.followers.learners.design import Design
from bilevel.followers.learners.fit import Fit
from bilevel.followers.learners.labels import SIGNS
from bilevel.followers.learners.losses import Loss, score_expression
from bilevel.followers.learners.model import LinearModel
from bilevel.followers.learners.objective import Stopping, TrainingObjective
from bilevel.followers.learners.penalties import L2
from bilevel.followers.learners.solution import Solution
from bilevel.followers.learners.table_model import TableModel


class GradientStep(Solution):
    """θ = θ₀ - rate · Σ s_i ∇ℓ_i(θ₀) / Σ s_i. The scores and the loss's derivatives are those at θ₀."""

    def __init__(self, loss: Loss, data: Data, design: Design, start: Array, rate: float) -> None:
        self.loss, self.data, self.scores = loss, data, design.scores(start)
        self._total = data.weights.sum()
        self._gain, self._start = rate / self._total, start
        self._gradient = design.total(self.loss_gradients)
        inner = start - self._gain * self._gradient
        super().__init__(TrainingObjective(loss, L2(0), 0.0), data, design, inner, self.scores, 0.0)

    @property
    def scoring_coef(self) -> Array:
        return self._start[: self.design.d].T

    @property
    def total_weight_gradient(self) -> Array:
        return -self._gradient / self._total

    def solve_hessian(self, gradient: Array) -> Array:
        return self._gain * gradient

    def free_directions(self) -> Array:
        return np.zeros((self.inner.size, 0))

    def scale(self) -> Array:
        """Return the typical size of the weights, and of the intercepts, before and after the step."""
        sizes = np.maximum(np.abs(self._start), np.abs(self.inner))
        d = self.design.d
        weights = sizes[:d].mean() or 1.0
        return np.repeat(
            [weights, (sizes[d:].mean() if self.design.fit_intercept else 0) or weights],
            [self.coef.size, self.intercept.size],
        )


class SGDStep(LinearModel):
    """The model after one gradient step from `start` on a learner's mean, unpenalised loss.

    It minimises the linearised loss plus |θ - θ₀|² / (2 rate) (Collinge, Lupu and Muñoz-González, 2019).
    """

    def __init__(self, learner: TableModel, start: Any, rate: Any) -> None:
        super().__init__(
            f"{learner.name}.step",
            learner.row_loss,
            learner.sources,
            learner.classes,
            learner.fit_intercept,
            learner.feature_names,
        )
        self._learner, self.is_weighted = learner, learner.is_weighted
        self.smoothing_schedule = learner.smoothing_schedule if self.classes is not None else ()
        self._rate = (
            rate if isinstance(rate, cp.Expression) and rate.is_constant() else read_number(rate, "rate")
        )
        coef, intercept = self._unpack(start)
        self.start = (
            _read_start(coef, "coef", self.coef.shape),
            _read_start(intercept, "intercept", self.intercept.shape),
        )

    @property
    def rate(self) -> float:
        """The learning rate."""
        return read_number(self._rate, "rate", parameter=True)

    def reweighted(self, sample_weight: Any) -> "SGDStep":
        start = [source.expression for source in self.start]
        return SGDStep(self._learner.reweighted(sample_weight), start, self._rate)

    def is_affine(self) -> bool:
        moves_only_labels = not (self.X.variables or self.sample_weight.variables)
        is_linear = self.row_loss.facts.name == "squared" or self.row_loss.is_classification
        return moves_only_labels and (is_linear or not self.y.variables)

    def _unpack(self, start: Any) -> tuple[Any, Any]:
        theirs = getattr(start, "classes", getattr(start, "classes_", None))
        ours = None if self.y.variables else self.classes
        if theirs is not None and ours is not None and np.asarray(theirs).tolist() != ours.tolist():
            raise DataError(
                f"start has the classes {np.asarray(theirs).tolist()}, and the learner has "
                f"{ours.tolist()}. Give the learner the same ones with classes=."
            )
        if isinstance(start, Fit):
            return start.coef, start.intercept
        if hasattr(start, "coef_") and hasattr(start, "intercept_"):
            return start.coef_, start.intercept_
        if isinstance(start, tuple | list) and len(start) == 2:
            return start[0], start[1]
        raise InputError(
            f"start is a {type(start).__name__}. "
            "Pass learner.fit(), a pair (coef, intercept), or a fitted estimator."
        )

    @cached_property
    def _origin(self) -> Array:
        # A gradient step depends on the coordinates, so the columns are not centred.
        return np.zeros(self.X.shape[1])

    def _solve(
        self,
        data: Data,
        point: Mapping[cp.Variable, Array],
        warm: Solution | None,
        smoothing: float,
        stopping: Stopping,
    ) -> Solution:
        coef, intercept = (source.value({}) for source in self.start)
        if not self.fit_intercept and intercept.any():
            raise DataError("start has an intercept, and the learner has fit_intercept=False. Set it to 0.")
        design = Design(data.X, self.fit_intercept, self._origin)
        loss = self.row_loss.smoothed(smoothing)
        solution = GradientStep(loss, data, design, design.to_inner(coef.T, intercept), self.rate)
        if not np.isfinite(solution.inner.sum()):
            raise NoResponseError(
                f"The step at rate {self.rate:g} overflows. Lower the rate, or rescale the columns."
            )
        return solution

    def kkt(self) -> KKTSystem:
        """Return the step's equations. They may hold the values of parameters, so they are not kept."""
        w, b = (source.expression for source in self.start)
        loss, k = self.row_loss, "ₖ" * (self.coef.ndim - 1)
        writer = Writer(self, score_expression(self.X.expression, w, b), f"fᵢ{k} = w₀{k}·xᵢ + b₀{k}")
        if not loss.has_kinks or self.X.variables or (self.y.variables and loss.is_residual):
            rows = loss_terms(writer)
        else:
            scores = value_at(writer.scores, {})
            y = self.y.value({}) if loss.is_residual else 0 * scores
            slopes = loss.derivative(scores, y) + cp.multiply(
                loss.label_derivative(scores, y), writer.labels - y
            )
            rows = LossTerms("", "+", "sᵢ ℓ'(fᵢ, yᵢ)", writer.weighted(slopes))
        writer.definitions.append(f"η = {self.rate:g}")
        gain = self.rate / cp.sum(self.sample_weight.expression)
        term = f"{rows.prefix} η Σᵢ {rows.gradient}"
        writer.stationary(
            f"w{k} - w₀{k} {term} xᵢ / (Σᵢ sᵢ)", self.coef - w + gain * writer.total(rows.gradients)
        )
        if self.fit_intercept:
            moved = self.intercept - b + gain * cp.sum(rows.gradients, axis=0)
            writer.stationary(f"b{k} - b₀{k} {term} / (Σᵢ sᵢ)", moved)
        else:
            writer.equal("b = 0", self.intercept)
        return writer.finish("minimise the linearised mean loss + ½ (‖w - w₀‖² + (b - b₀)²) / η")


def classes_of_start(start: Any, seen: Array) -> Any:
    """Return the classes of a start, or None, given the labels `seen` in a batch.

    A pair (coef, intercept) names none, so K rows of `coef` stand for the classes 0 to K - 1, and one row
    for -1 and 1, or for 0 and 1.
    """
    if not (isinstance(start, tuple | list) and len(start) == 2 and seen.dtype.kind in "biuf"):
        return getattr(start, "classes", getattr(start, "classes_", None))
    shape = start[0].shape if isinstance(start[0], cp.Expression) else np.shape(start[0])
    if shape[1:] and shape[0] > 2:
        return np.arange(shape[0])
    return SIGNS if seen[0] else np.arange(2)


def _read_start(given: Any, name: str, shape: tuple[int, ...]) -> Source:
    """Read `coef` or `intercept`; scikit-learn gives those of a binary model a leading axis of length 1."""
    if isinstance(given, cp.Expression) and given.variables():
        raise ModelError(f"The {name} of start holds a variable. Pass numbers or a cp.Parameter.")
    if not is_symbolic(given):
        given = np.array(given.value if isinstance(given, cp.Expression) else given, dtype=float)
        require_finite(given, f"The {name} of start")
        given = np.full(shape, given) if given.ndim == 0 else given
    if given.shape not in (shape, (1, *shape)):
        raise DataError(
            f"The {name} of start has shape {given.shape}, and the learner's has {shape}. "
            "Use the same columns, and list every class with classes=."
        )
    return Source(given if given.shape == shape else given.reshape(shape, order="C"))
