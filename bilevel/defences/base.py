"""What every defence offers."""

from abc import ABC, abstractmethod
from numbers import Real
from typing import Any

import cvxpy as cp
import numpy as np

from bilevel.arrays import Array
from bilevel.errors import DataError, InputError
from bilevel.expressions.values import current_values
from bilevel.followers.learners import TableModel
from bilevel.followers.learners.data import Data

#: An attacker stays this far inside a threshold, relatively, since its own rows will move it.
MARGIN = 0.02


class Defence(ABC):
    """A rule that removes about `share` of a learner's training rows. It keeps no fitted state."""

    share: float

    def __init__(self, share: float = 0.05) -> None:
        if not (isinstance(share, Real) and 0 <= float(share) <= 0.5):
            raise InputError(f"share is {share!r}. Pass the fraction of rows to remove, from 0 to 0.5.")
        self.share = float(share)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.share:g})"

    @abstractmethod
    def keep(self, model: TableModel) -> Array:
        """Return a boolean for each of the learner's rows: False for those to remove.

        Data that hold variables are taken at their current values, as after an attack.
        """

    def constraints(
        self, model: TableModel, X: cp.Expression, y: Any, *, inserted: int = 0
    ) -> list[cp.Constraint] | None:
        """Return convex constraints under which new rows pass, or None if the rule has no such form.

        Args:
            model: The learner on the data from which the defender computes its statistics and thresholds.
            X, y: The new rows, with their constant labels; a regression's `y` may be an expression.
            inserted: How many of `model`'s rows, at its end, are an earlier guess at the new ones. They move
                the statistics, but the thresholds are those that would hold if they all passed.
        """
        return None

    def fixed_region(self, model: TableModel, x: cp.Expression, label: Any) -> list[cp.Constraint] | None:
        """Return convex constraints that a row `x` meets if the rule, fixed on `model`'s data, keeps it.

        `score` then bounds the harm of any attack. None, the default, says that there are none to be had.
        """
        return None


def training_data(model: TableModel) -> Data:
    """Return the learner's arrays, with encoded labels."""
    if not isinstance(model, TableModel):
        raise InputError(
            f"A defence takes a learner with its data, such as bl.SVM(X, y), not {model!r}. "
            "For a scikit-learn estimator, pass bl.from_sklearn(estimator, X, y)."
        )
    return model.data(current_values(model.inputs, required=True))


def new_labels(model: TableModel, X: cp.Expression, y: Any) -> Any:
    """Check new rows against the learner's data, and return their encoded labels or their responses."""
    labels = y if model.classes is None and isinstance(y, cp.Expression) else model.encode(y)
    if X.shape != (wanted := (labels.size, model.X.shape[1])):
        raise DataError(f"The new rows have shape {X.shape}. Give {wanted}: a row for each entry of y.")
    return labels


def groups_of(model: TableModel, y: Array) -> Array:
    """Return each row's place in `model.classes`, from its encoded label; 0 for a regression."""
    if model.classes is None:
        return np.zeros(y.size, dtype=int)
    return (y > 0 if len(model.classes) == 2 else y).astype(int)


def read_pair(pair: Any, name: str) -> tuple[Any, Any]:
    """Check that `pair` is (X, y)."""
    if not (isinstance(pair, tuple | list) and len(pair) == 2):
        raise InputError(f"{name} is a {type(pair).__name__}. Pass a pair, (X, y).")
    return pair[0], pair[1]


def without_worst(suspicion: Array, count: int, groups: Array) -> Array:
    """Keep all but the `count` most suspect rows, and at least half of each group. Ties go by row order."""
    order = np.argsort(-suspicion, kind="stable")
    removable = np.zeros(len(order), dtype=bool)
    for group in np.unique(groups):
        members = order[groups[order] == group]
        removable[members[: len(members) // 2]] = True
    keep = np.ones(len(order), dtype=bool)
    keep[order[removable[order]][:count]] = False
    return keep


def threshold(suspicion: Array, count: int) -> float:
    """Return a score below which a new row passes, if `count` of these rows are removed in its place."""
    ranked = np.sort(suspicion)[::-1]
    limit = ranked[min(max(count, 1), len(ranked)) - 1]
    return float(limit - MARGIN * abs(limit))
