"""Class labels of any type, encoded as ±1 for two classes and as indices for more."""

from typing import Any

import numpy as np

from bilevel.arrays import Array
from bilevel.errors import DataError, ModelError
from bilevel.followers.learners.data import Data, Source, as_expression, is_symbolic, require_finite, unwrap

SIGNS = np.array([-1, 1])
SIGNS.flags.writeable = False


def read_labels(y: Any, classes: Any) -> tuple[Source, Array]:
    """Return a classifier's encoded labels, and its classes."""
    if classes is not None:
        known = find_classes(classes, "classes")
    elif not is_symbolic(y):
        known = find_classes(y)
    else:
        is_set = not y.variables() and y.value is not None and len(np.unique(y.value)) > 1
        known = find_classes(y.value) if is_set else SIGNS
    if len(known) > 2 and known.dtype.kind == "f" and (known != np.rint(known)).any() and classes is None:
        raise DataError(f"y has {len(known)} distinct, fractional values. Threshold it, or use a regression.")
    labels = Source(as_expression(y, "y", 1) if is_symbolic(y) else encode(y, known))
    if labels.variables and len(known) > 2:
        raise ModelError(
            "Variable labels need two classes. With more, repeat each row once for each label "
            "that it may take, and let a variable sample_weight choose among the copies."
        )
    known.flags.writeable = False
    return labels, known


def class_totals(data: Data, count: int = 2) -> Array:
    """Return the total weight of each of `count` classes."""
    _, y, weights = data
    return (
        np.bincount(y, weights, count) if count > 2 else np.array([weights @ (1 - y), weights @ (1 + y)]) / 2
    )


def as_labels(given: Any, name: str = "y") -> Array:
    """Return labels as a vector, of their own type."""
    labels = unwrap(given, name)
    if labels.shape[1:] == (1,):
        labels = labels[:, 0]
    if labels.ndim != 1 or not labels.size:
        raise DataError(f"{name} has shape {labels.shape}. It needs one label for each of one or more rows.")
    if labels.dtype.kind == "f":
        require_finite(labels, name)
    elif labels.dtype == object:
        for row, label in enumerate(labels):
            # NaN and pandas' NA are the values that do not equal themselves.
            if label is None or str(label == label) != "True":
                raise DataError(f"{name} has a missing label at row {row}. Drop or fill such entries.")
    return labels


def find_classes(given: Any, name: str = "y") -> Array:
    """Return the distinct labels in sort order. The last is the positive class."""
    try:
        return np.unique(as_labels(given, name))
    except TypeError as error:
        raise DataError(
            f"{name} mixes labels that cannot be sorted together. Make them all one type."
        ) from error


def encode(given: Any, classes: Array, name: str = "y") -> Array:
    """Return ±1.0 for two classes, else each label's index in `classes`."""
    labels = as_labels(given, name)
    try:
        places = np.minimum(np.searchsorted(classes, labels), len(classes) - 1)
        unknown = classes[places] != labels
    except TypeError:
        unknown = np.array([label not in classes.tolist() for label in labels])
    if unknown.any():
        row = int(unknown.argmax())
        raise DataError(
            f"{name} has the label {labels.tolist()[row]!r} at row {row}, which is not among the classes "
            f"{classes.tolist()}. Use those labels, or name every class with classes=."
        )
    return 2.0 * places - 1 if len(classes) == 2 else places
