"""What the search needs from a formula or an estimator: the user's own numbers, and fast refits."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import cvxpy as cp
import numpy as np
import pandas as pd
import scipy.sparse as sp

from bilevel.arrays import Array
from bilevel.audits.question import AuditGoal
from bilevel.errors import DataError
from bilevel.followers.base import Follower

#: Below this share of the curvature, a row is alone in determining some parameter.
_LEAST_PIVOT = 1e-9


class Estimate(float):
    """The audited number, as the user's own model gives it: a coefficient, a prediction's score or a loss.

    Attributes:
        se, critical, p_value: Its standard error, the multiple of it that is significant, and the two-sided
            p-value; None unless it is a formula's coefficient.
        label: The predicted class, where a classifier's prediction is audited.
    """

    se: float | None = None
    critical: float | None = None
    p_value: float | None = None
    label: Any = None

    @classmethod
    def of(cls, value: float, **details: Any) -> Self:
        """Return the value with these attributes."""
        estimate = cls(value)
        vars(estimate).update(details)
        return estimate

    @property
    def estimate(self) -> float:
        """The number alone."""
        return float(self)

    @property
    def half_width(self) -> float:
        """Half the length of the confidence interval; 0 without one."""
        return (self.se or 0.0) * (self.critical or 0.0)

    @property
    def interval(self) -> tuple[float, float] | None:
        """The confidence interval."""
        return None if self.se is None else (self - self.half_width, self + self.half_width)

    def describe(self) -> str:
        """Return the number as a paper would print it."""
        if self.se is not None:
            return f"{self:.4g} (s.e. {self.se:.4g}, p = {self.p_value:.3g})"
        return f"{self:.4g}" if self.label is None else f"{self.label} (score {self:.4g})"


class WeightSlopes(NamedTuple):
    """Derivatives in each row's weight. A step δ has about the effect δ · slope / (1 + δ · leverage)."""

    value: Array
    variance: Array | float = 0.0
    leverage: Array | float = 0.0

    def damped(self, step: Array | float) -> Array:
        """Return δ / (1 + δ · leverage)."""
        return step / np.maximum(1 + step * np.asarray(self.leverage), _LEAST_PIVOT)

    def stepped(self, step: Array | float) -> Array:
        """Return the changes in the value and the variance when each weight alone moves by `step`."""
        damped = self.damped(step)
        return np.array(np.broadcast_arrays(self.value * damped, self.variance * damped))


class PoolFit(ABC):
    """The model on a pool of rows, each with a weight that is 1 if it is in the table and 0 if not."""

    value: float

    def proxy(self) -> float | None:
        """Return a number that moves like `value`, if the value itself can stand still as rows change."""
        return None

    def spread(self) -> tuple[float, float]:
        """Return the value's variance, and the number of standard errors that is significant."""
        return 0.0, 0.0

    @abstractmethod
    def slopes(self, rows: pd.DataFrame | None = None, with_variance: bool = False) -> WeightSlopes:
        """Return the derivatives in the weights of the pool, or of other rows that now have weight 0."""

    def move_effects(self, slopes: WeightSlopes, members: sp.csc_array, steps: Array) -> Array:
        """Return about the changes in the value and the variance, shape (2, m), by each of m moves alone.

        Move j adds `steps[i]` to the weight of each row i for which `members[i, j]` is 1.
        """
        return slopes.stepped(steps) @ members


#: `(weights, an earlier fit or None) -> fit`. It raises `NoResponseError` if the value is not determined.
Refit = Callable[[Array, Any], PoolFit]


class CountBound(NamedTuple):
    """The fewest changes that could reach a goal, and what that rests on."""

    least: int = 1
    proof: str = "the goal does not hold on the table as it is"

    def raised(self, other: "CountBound") -> "CountBound":
        """Return the higher of the two."""
        return other if other.least > self.least else self


class AuditedModel(ABC):
    """A user's model with its training table, and the one number of it that is audited.

    Attributes:
        source: The table as given, with the response as a column.
        used: The positions in `source` of the rows that an attack may change.
        table: Those rows and the model's columns, counted from 0.
        response, features: The columns on each side of the model.
        bookkeeping: Columns that no attack changes: weights, clusters, and those that a pipeline drops.
        weights, offset, unread: The weights' column and the offset's, or None; and those that it drops.
        categories: The columns whose numbers are mere codes.
        classes: An estimator's class labels.
        before: The number on the unattacked table.
        cut: The value that it must cross, or be told apart from.
        scale: A natural size for it.
        precision: The share of `scale` by which a goal must be passed, so that rounding never decides it.
        width, refit_overhead: A refit costs about as much as a pass over rows × width + refit_overhead cells.
        subject, description, engine: The number, the model, and what refits it, in words.
        has_learner: Whether `learner` applies: the number is linear in the coefficients of a learner that
            fits exactly what the user's model does, from rows that are built one by one.
        is_linear_in_response: Whether the number is, and the response is a column used nowhere else.
        notes: What a reader should know about how the table was read.
    """

    source: pd.DataFrame
    used: Array
    table: pd.DataFrame
    response: list[Any]
    features: list[Any]
    bookkeeping: list[Any]
    weights: Any
    offset: Any = None
    unread: tuple[Any, ...] = ()
    categories: frozenset[Any] = frozenset()
    classes: Array = np.zeros(0)
    before: Estimate
    cut: float
    scale: float
    precision: float = 1e-6
    width: int
    refit_overhead: float
    subject: str
    description: str
    engine: str
    is_classifier: bool
    has_learner: bool
    is_linear_in_response: bool
    notes: list[str]

    @abstractmethod
    def estimate(self, table: pd.DataFrame) -> tuple[Estimate, list[str]]:
        """Refit the user's own model afresh, on `table` in place of the used rows; add any remarks on it.

        Raises:
            NoResponseError: The number is undetermined.
        """

    @abstractmethod
    def over(self, pool: pd.DataFrame) -> Refit:
        """Prepare for repeated fits on subsets of `pool`."""

    @abstractmethod
    def outcomes(self, rows: pd.DataFrame) -> Array | None:
        """Return the responses as `learner` takes them; None unless they are a column used nowhere else."""

    @abstractmethod
    def learner(self, y: Any, keep: Any) -> tuple[Follower, cp.Expression]:
        """Return a learner on `table` with these responses (None: its own) and kept rows, and the number."""

    def fewest_drops(
        self, goal: AuditGoal, units: Array, most: int, is_expired: Callable[[], bool]
    ) -> CountBound:
        """Bound, up to `most` + 1, how many units must be dropped. `units` has each row's, from 0."""
        return CountBound()

    def fewest_written(
        self, goal: AuditGoal, ranges: Mapping[Any, Any], most: int, *, replace: bool
    ) -> CountBound:
        """The same for rows that are added, or that `replace` others, with any values within the ranges."""
        return CountBound()

    def usable_validation(self, rows: pd.DataFrame, is_usable: Array) -> pd.DataFrame:
        """Leave out the validation rows that have a missing value, and note how many they are."""
        if not is_usable.any():
            raise DataError("Every validation row has a missing value. Fill them in.")
        if not is_usable.all():
            self.notes.append(f"Validation rows left out for a missing value: {np.sum(~is_usable):,}.")
        return rows[is_usable]
