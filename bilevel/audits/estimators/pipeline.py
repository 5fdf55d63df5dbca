"""A scikit-learn estimator or Pipeline with its table and its question, before anything is fitted."""

from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp
from scipy.special import logit
from sklearn.base import clone, is_classifier
from sklearn.compose import ColumnTransformer
from sklearn.linear_model import PoissonRegressor
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing  # Documented, in spite of its name.

from bilevel.arrays import Array
from bilevel.audits.model import AuditedModel
from bilevel.audits.question import Question
from bilevel.audits.tables.categories import checked_levels
from bilevel.audits.tables.columns import (
    as_list,
    refuse_numbers_as_text,
    require_columns,
    require_size,
    row_values,
    with_column,
)
from bilevel.errors import DataError, InputError, ModelError
from bilevel.expressions.values import dense
from bilevel.followers.from_sklearn import from_sklearn
from bilevel.followers.learners import as_learner


class PipelineSetup(AuditedModel):
    """A linear model that `from_sklearn` can read, after any preprocessing steps.

    Attributes:
        head, last: The steps before the last, as a Pipeline or None; and the last.
        loss, is_penalised, has_l1: The last step's loss, and whether it has an ℓ2 and an ℓ1 penalty.
        has_log_link: Whether it predicts the exponential of its score.
        others: The point, or the validation rows.
        contrast: The weight of each feature's coefficient in the audited number.
        places: Where a column goes among so many outputs, if the steps have no names for them.
        favoured: The class that is predicted at first, of more than two.
    """

    def __init__(
        self, estimator: Any, X: Any, y: Any, question: Question, weights: Any, similar_levels: str
    ) -> None:
        if question.needs_errors:
            raise InputError(
                f"The goal {question.goal!r} needs standard errors, which scikit-learn lacks. Use a formula."
            )
        self.question, self.notes = question, []
        self.contrast: dict[str, float] = {}
        self.places: dict[tuple[str, int], int] = {}
        self.favoured, steps = 0, _flat_steps(estimator)
        self.head, self.last = (Pipeline(steps[:-1]) if steps[1:] else None), steps[-1][1]
        self.description = " → ".join(" ".join(repr(step).split()) for _, step in steps)
        # A trial on two rows refuses an unknown estimator before it is fitted.
        if (trial := as_learner(from_sklearn(self.unweighted(), np.eye(2), np.arange(2)))) is None:
            raise ModelError(
                f"An audit needs a linear last step, and {self.last!r} has a kernel. Use a linear one."
            )
        self.loss, self.is_penalised = trial.row_loss, bool(trial.alpha and trial.penalty.l2)
        self.has_l1 = bool(trial.alpha and trial.penalty.l1)
        self.is_classifier, self.has_log_link = (
            is_classifier(self.last),
            isinstance(self.last, PoissonRegressor),
        )
        self._read_table(X, y, weights, similar_levels)
        self.classes = np.unique(self.labels(self.table)) if self.is_classifier else np.zeros(0)
        self.others = question.other_rows(self.features, self.response)
        if question.goal == "loss":
            self.others = self.usable_validation(self.others, self._is_usable(self.others))
        self._check_question()
        self.cut = question.cut(
            self.is_classifier, logit if self.is_classifier else np.log if self.has_log_link else float
        )

    def unweighted(self) -> Any:
        """Return the last step without its class weights."""
        has_weights = getattr(self.last, "class_weight", None) is not None
        return clone(self.last).set_params(class_weight=None) if has_weights else self.last

    def _read_table(self, X: Any, y: Any, weights: Any, similar_levels: str) -> None:
        self._is_frame, self._is_sparse = isinstance(X, pd.DataFrame), sp.issparse(X)
        if np.ndim(X) != 2 or np.shape(y) not in ((np.shape(X)[0],), (np.shape(X)[0], 1)):
            raise DataError(f"X has shape {np.shape(X)} and y has {np.shape(y)}. They need (n, d) and (n,).")
        require_size(*np.shape(X))
        if not self._is_frame:
            X = (
                pd.DataFrame(X.toarray() if self._is_sparse else np.asarray(X))
                .add_prefix("x")
                .infer_objects()
            )
        self.source, self.features = X.copy(), list(X.columns)
        require_columns(X, self.features, "X")
        self.response = [self._add_column(y, "target")]
        self.weights = None
        if weights is not None:
            self.source, self.weights = with_column(self.source, row_values(self.source, weights, "weights"))
            if (wrong := ~(pd.to_numeric(self.source[self.weights], errors="coerce") >= 0)).any():
                raise DataError(f"Row {X.index[wrong.argmax()]} has a weight that is negative or no number.")
        self.unread = self._dropped_columns(X)
        self.bookkeeping = [*as_list(self.weights), *self.unread]
        if not self.is_classifier:
            refuse_numbers_as_text(self.source[self.response[0]])
        labels = [
            name for name in self.source if self.source[name].dtype.kind == "O" and name not in self.unread
        ]
        self.source = checked_levels(self.source, labels, similar_levels)
        self.used = np.flatnonzero(self._is_usable(self.source))
        self.table = self.source.iloc[self.used].reset_index(drop=True)
        self.table.attrs = {}
        numbers = self.table.select_dtypes("number")
        for row, column in np.argwhere(np.isinf(numbers.to_numpy(float, na_value=0)))[:1]:
            name = numbers.columns[column]
            raise DataError(f"Row {X.index[self.used[row]]} has an infinite {name!r}. Correct it.")

    def _dropped_columns(self, X: pd.DataFrame) -> tuple[Any, ...]:
        """Return the columns that a first step which is a `ColumnTransformer` hands to nothing."""
        if self.head is None or not isinstance(step := self.head[0], ColumnTransformer):
            return ()
        named: dict[bool, set[Any]] = {True: set(), False: set()}
        for _, transformer, columns in step.transformers:
            columns = columns(X) if callable(columns) else columns
            try:
                chosen = _safe_indexing(
                    X.head(0),
                    columns if np.ndim(columns) or isinstance(columns, slice) else [columns],
                    axis=1,
                )
            except (ValueError, IndexError) as error:
                raise DataError(
                    f"The pipeline reads the columns {columns!r}, and X lacks some. Add them."
                ) from error
            named[transformer != "drop"].update(chosen)
        unread = set(X) if step.remainder == "drop" else named[False]
        return tuple(name for name in X if name in unread - named[True])

    def _is_usable(self, rows: pd.DataFrame) -> Array:
        """Gaps that the pipeline fills or ignores are no reason to leave a row out."""
        is_usable = rows[self.response[0]].notna().to_numpy(copy=True)
        if (has_gap := rows[self.features].isna().any(axis=1).to_numpy()).any():
            try:
                is_usable[is_usable] = ~np.isnan(self.preprocess(rows[is_usable])[1]).any(axis=1)
            except ValueError:
                is_usable &= ~has_gap
        return is_usable

    def _add_column(self, values: Any, default: str) -> Any:
        """Rows are matched by position, as in scikit-learn."""
        values = values.iloc[:, 0] if isinstance(values, pd.DataFrame) else values
        name = default if getattr(values, "name", None) is None else values.name
        while name in self.source.columns:
            name = f"{name}_"
        self.source[name] = values.array if isinstance(values, pd.Series) else np.ravel(values)
        return name

    def _check_question(self) -> None:
        # An SVM's probabilities come from a fit of their own, which its score does not determine.
        question, has_odds = self.question, self.loss.facts.name == "logistic" and len(self.classes) == 2
        if self.is_classifier and self.classes.dtype.kind == "f" and (self.classes % 1).any():
            raise DataError(
                "y holds fractions, and the estimator is a classifier. Use Ridge, or give classes."
            )
        if question.goal == "sign" and len(self.classes) > 2:
            raise InputError(
                "With several classes a feature has no single sign. Use goal 'prediction' or 'loss'."
            )
        if (
            self.is_classifier
            and question.goal == "prediction"
            and question.threshold is not None
            and not has_odds
        ):
            raise InputError(
                "A classifier's threshold is a probability, which an audit can follow only in a binary "
                "logistic regression. Leave it out."
            )
        if (
            question.goal == "loss"
            and self.is_classifier
            and not np.isin(self.labels(self.others), self.classes).all()
        ):
            raise DataError(
                "The validation rows have a class that the training rows lack. Correct the labels."
            )

    def inputs(self, rows: pd.DataFrame) -> Any:
        """Return the features in the form in which the user gave them."""
        X = rows[self.features].copy()  # A step with copy=False writes to what it is given.
        return (
            X if self._is_frame else sp.csr_array(X.to_numpy()) if self._is_sparse else X.to_numpy(copy=True)
        )

    def labels(self, rows: pd.DataFrame) -> Array:
        """Return the responses."""
        return np.asarray(rows[self.response[0]])

    def prior(self, rows: pd.DataFrame) -> Array | None:
        """Return the user's sample weights."""
        return None if self.weights is None else rows[self.weights].to_numpy(float)

    def preprocess(self, rows: pd.DataFrame) -> tuple[Any, Array, Any]:
        """Refit the steps before the last. Return them, and their output as floats and as it comes."""
        head = None if self.head is None else clone(self.head)
        output = (
            self.inputs(rows) if head is None else head.fit_transform(self.inputs(rows), self.labels(rows))
        )
        require_size(*output.shape)
        return head, dense(output), output


def _flat_steps(estimator: Any) -> list[tuple[str, Any]]:
    """Return the steps, with those of a Pipeline that is itself the last step."""
    if not isinstance(estimator, Pipeline):
        return [("model", estimator)]
    steps = [step for _, step in estimator.steps[:-1] if step not in (None, "passthrough")]
    steps += [step for _, step in _flat_steps(estimator.steps[-1][1])]
    return [(f"step{k}", step) for k, step in enumerate(steps)]
