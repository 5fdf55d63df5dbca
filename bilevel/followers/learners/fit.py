"""A fitted linear model."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bilevel.arrays import Array
from bilevel.errors import DataError
from bilevel.followers.learners.data import as_array, as_sparse, column_names, stays_sparse, unwrap
from bilevel.followers.learners.losses import Loss, Squared


@dataclass(frozen=True, eq=False)
class Fit:
    """What a learner concludes from some data. Its arrays are read-only copies.

    Attributes:
        coef: Shape (d,), or (K, d) for K > 2 classes.
        intercept: A scalar, or shape (K,).
        classes: The labels in sort order, or None for a regression.
        feature_names: The columns of the training table, if it had names.
        loss: The loss that was minimised.
    """

    coef: Array
    intercept: Any
    classes: Array | None = None
    feature_names: list[str] | None = None
    loss: Loss = field(default_factory=Squared, repr=False)

    def __post_init__(self) -> None:
        for name in ("coef", "intercept"):
            array = np.array(getattr(self, name), dtype=float)
            array.flags.writeable = False
            object.__setattr__(self, name, array[()])

    def decision_function(self, X: Any) -> Array:
        """Return the scores X wᵀ + b of some rows, or of one."""
        return (
            read_rows(X, self.coef.shape[-1], self.feature_names, sparse=True) @ self.coef.T + self.intercept
        )

    def predict(self, X: Any) -> Array:
        """Return the predicted responses or labels."""
        scores = self.decision_function(X)
        if self.classes is None:
            return self.loss.predict(scores)
        return self.classes[scores.argmax(axis=-1) if self.coef.ndim == 2 else (scores > 0).astype(int)]


def read_rows(
    X: Any, width: int, names: list[str] | None, *, copy: bool = False, sparse: bool = False
) -> Any:
    """Check rows to be scored, or a single row, against the columns of the training data.

    With `sparse`, a large, sparse matrix is not made dense.
    """
    if names is not None and (given := column_names(X)) not in (None, names):
        raise DataError(
            f"X has the columns {given}, and the training data have {names}. Select those, in order."
        )
    if sparse and stays_sparse(X):
        rows = as_sparse(X, "X")
    else:
        rows = as_array(X, "X", 1 if unwrap(X, "X").ndim == 1 else 2, copy=copy)
    if rows.shape[-1] != width:
        raise DataError(
            f"X has shape {rows.shape}, and the training data have {width} columns. Pass the same columns."
        )
    return rows
