"""A linear classifier trained by stochastic gradient descent."""

from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit, softmax

from bilevel.arrays import Array
from bilevel.errors import DataError, ModelError
from bilevel.followers.learners.data import as_array
from bilevel.followers.learners.labels import encode
from bilevel.followers.learners.losses import Logistic, Loss
from bilevel.online.classifier import OnlineClassifier
from bilevel.online.divergence import RecentBatches, check_step
from bilevel.online.inputs import positive, read_batch, settle_classes


class SGDClassifier(OnlineClassifier):
    r"""A linear classifier, from zero weights. Each `partial_fit` is the step

    .. math:: \theta \leftarrow \theta - \eta \nabla L(\text{batch}, \theta)

    on the mean, unpenalised loss: the response of `bl.Learner(X, y, loss=loss).sgd_step(θ, η)`.

    Args:
        loss: Any smooth classification loss of a `bl.Learner`; by default the log-loss, for any number of
            classes. A label's probability is proportional to exp(-loss), which is exact for a likelihood.

    Attributes:
        rate: η.
        coef_, intercept_: Shapes (classes, d) and (classes,); for two classes (1, d) and (1,), which
            score the last. A step makes new arrays, so earlier ones keep their values.
        class_count_: The rows of each class learned from so far.
    """

    coef_: Array
    intercept_: Array
    class_count_: Array

    def __init__(self, rate: float = 0.1, *, loss: Loss | None = None) -> None:
        self.rate, self.loss = positive(rate, "rate"), Logistic() if loss is None else loss
        if not isinstance(self.loss, Loss) or not self.loss.is_classification or self.loss.has_kinks:
            raise ModelError(
                f"loss is {loss!r}. Pass a smooth classification loss, such as bl.losses.SquaredHinge(). "
                "For one step of any other learner, use its sgd_step."
            )
        self._classes: Array | None = None
        self._window: RecentBatches | None = None

    def __repr__(self) -> str:
        loss = "" if self.loss == Logistic() else f", loss={self.loss!r}"
        return f"SGDClassifier(rate={self.rate:g}{loss})"

    @property
    def classes_(self) -> Array:
        if self._classes is None:
            raise AttributeError("classes_ is set by the first partial_fit.")
        return self._classes

    @property
    def row_loss(self) -> Loss:
        """The version of `loss` for these classes."""
        return self.loss.for_classes(len(self.classes_))

    @property
    def weights(self) -> tuple[Array, Array]:
        """`coef_` and `intercept_` in the shapes of a `bl.Learner`, to start an `sgd_step` from."""
        if self._classes is None:
            raise ModelError("The model has not been trained. Call partial_fit(X, y, classes=...) first.")
        return (
            (self.coef_[0], self.intercept_[0]) if len(self._classes) == 2 else (self.coef_, self.intercept_)
        )

    def partial_fit(self, X: ArrayLike, y: ArrayLike, classes: ArrayLike | None = None) -> Self:
        """Take one step. A batch that raises an error leaves the model as it was."""
        rows, labels = read_batch(X, y)
        known = settle_classes(self._classes, classes)
        is_binary = len(known) == 2
        if self._classes is None:
            shape = () if is_binary else (len(known),)
            coef, intercept, seen = (
                np.zeros((*shape, rows.shape[1])),
                np.zeros(shape),
                np.zeros(len(known), int),
            )
        else:
            (coef, intercept), seen = self._weights_for(rows), self.class_count_
        encoded = encode(labels, known)
        loss, scores = self.loss.for_classes(len(known)), rows @ coef.T + intercept
        descents = loss.derivative(scores, encoded) * (-self.rate / len(rows))
        step = descents.T @ rows
        # The checks cost as much as a step, so they wait for one whose tangent lowers the loss by over 1.
        if is_large := not np.vdot(step, step) <= self.rate:
            check_step(rows, step, self.rate)
        if is_large or self._window:
            self._window = (self._window or RecentBatches()).after(rows, encoded, scores, loss, self.rate)
        step += coef
        self.coef_, self.intercept_ = (
            step.reshape(-1, rows.shape[1]),
            np.ravel(intercept + descents.sum(axis=0)),
        )
        self.class_count_ = seen + np.bincount(encoded > 0 if is_binary else encoded, minlength=len(known))
        self._classes = known
        return self

    def decision_function(self, X: ArrayLike) -> Array:
        """Return the scores: shape (n, classes), or (n,) for two classes."""
        rows = as_array(X, "X", ndim=2)
        coef, intercept = self._weights_for(rows)
        return np.asarray(rows @ coef.T + intercept)

    def predict_proba(self, X: ArrayLike) -> Array:
        scores = self.decision_function(X)
        if scores.ndim == 2:
            return np.asarray(softmax(scores, axis=1))
        odds = log_odds(self.loss, scores)
        return np.column_stack([expit(-odds), expit(odds)])

    def watch(self, window: RecentBatches | None, X: Array, y: Array) -> RecentBatches | None:
        """Check for divergence on a batch that is about to be filtered. The filter keeps the window."""
        if not (window or self._window):
            return None
        encoded, scores = encode(y, self.classes_), self.decision_function(X)
        return (window or RecentBatches()).after(X, encoded, scores, self.row_loss, self.rate)

    def _weights_for(self, rows: Array) -> tuple[Array, Array]:
        coef, intercept = self.weights
        if rows.shape[1] != coef.shape[-1]:
            raise DataError(
                f"X has {rows.shape[1]} columns, but the model was trained on {coef.shape[-1]}. "
                "Give the same features in every batch."
            )
        return coef, intercept


def log_odds(loss: Loss, scores: Array) -> Array:
    """Return log p(+1) / p(-1) = ℓ(f, -1) - ℓ(f, 1), for scores of shape (n,)."""
    ones = np.ones(len(scores))
    return loss.value(scores, -ones) - loss.value(scores, ones)
