"""What online models and defences share: scikit-learn's incremental interface."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from bilevel.arrays import Array
from bilevel.errors import ModelError
from bilevel.online.inputs import read_batch, settle_classes


class OnlineClassifier(ABC):
    """A classifier that learns one batch at a time."""

    @property
    @abstractmethod
    def classes_(self) -> Array:
        """The sorted labels. As in scikit-learn, the attribute exists only once they are known."""

    @abstractmethod
    def partial_fit(self, X: ArrayLike, y: ArrayLike, classes: ArrayLike | None = None) -> Self:
        """Take one step on a batch. The first call needs `classes`: every label that the stream may hold."""

    @abstractmethod
    def predict_proba(self, X: ArrayLike) -> Array:
        """Return each row's probability of each of `classes_`, shape (n, classes)."""

    def predict(self, X: ArrayLike) -> Array:
        """Return each row's most probable label."""
        columns = self.predict_proba(X).argmax(axis=1)
        return self.classes_[columns]

    def score(self, X: ArrayLike, y: ArrayLike) -> float:
        """Return the accuracy."""
        _, labels = read_batch(X, y)
        return float(np.mean(self.predict(X) == labels))


class Wrapper(OnlineClassifier):
    """A defence: a classifier around another, `model`, which it trains in place."""

    def __init__(self, model: Any) -> None:
        for method in ("partial_fit", "predict_proba"):
            if isinstance(model, type) or not hasattr(model, method):
                raise ModelError(
                    f"{type(self).__name__} needs a classifier with {method}, and {model!r} is not one. Use "
                    'bl.online.SGDClassifier(), or scikit-learn\'s SGDClassifier(loss="log_loss").'
                )
        self.model = model

    @property
    def classes_(self) -> Array:
        return np.asarray(self.model.classes_)

    def _classes_for(self, classes: ArrayLike | None) -> Array:
        return settle_classes(getattr(self.model, "classes_", None), classes)


def layers(model: Any) -> Iterator[Any]:
    """Yield `model`, then what it wraps, down to the learner."""
    yield model
    if isinstance(model, Wrapper):
        yield from layers(model.model)


def learner_of(model: Any) -> Any:
    """Return the learner inside any defences."""
    return list(layers(model))[-1]


def is_started(model: Any) -> bool:
    """Whether `partial_fit` or `fit` has been called."""
    return hasattr(model, "classes_")
