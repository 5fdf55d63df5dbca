"""An audited scikit-learn estimator. Values come from a fresh clone, and slopes from a learner."""

from collections.abc import Mapping
from typing import Any

import cvxpy as cp
import numpy as np
import pandas as pd

from bilevel.arrays import Array
from bilevel.audits.estimators.fit import EstimatorFit
from bilevel.audits.estimators.pipeline import PipelineSetup
from bilevel.audits.model import Estimate, Refit
from bilevel.audits.question import Question
from bilevel.audits.tables.columns import near_matches
from bilevel.errors import DataError, ModelError, NoResponseError
from bilevel.followers.base import Follower
from bilevel.followers.from_sklearn import from_sklearn


class EstimatorModel(PipelineSetup):
    """The estimator, fitted to its table."""

    engine = "a clone of your estimator"
    refit_overhead = 1.5e6

    def __init__(
        self, estimator: Any, X: Any, y: Any, question: Question, weights: Any, similar_levels: str
    ) -> None:
        super().__init__(estimator, X, y, question, weights, similar_levels)
        if self.loss.is_classification and self.loss.has_kinks and question.goal != "loss":
            # An SVM's coefficient is often exactly 0, which its solver returns as noise of either sign.
            self.precision = max(self.precision, 2 * self.last.tol)
        try:
            self._clean = clean = EstimatorFit(self, self.table, np.ones(len(self.table)))
            terms = question.term if isinstance(question.term, Mapping) else {question.term: 1.0}
            self.contrast = {
                self._feature(term): weight for term, weight in terms.items() if term is not None
            }
            if question.goal == "prediction" and len(self.classes) > 2:
                self.favoured = int(np.argmax(clean.scores(self.others)))
            self.before = clean.estimate
        except NoResponseError as error:
            raise DataError(str(error)) from error
        self.subject = question.subject(self.contrast, has_log_link=self.has_log_link)
        self.scale = 0.0 if question.goal == "loss" else float(np.std(clean.scores(self.table)))
        if self.contrast:
            self.scale /= float(np.std(clean.X @ clean.contrast)) or 1.0
        self.has_learner = self.is_linear_in_response = (
            self.head is None
            and question.goal != "loss"
            and clean.learner.family == "squared"
            and abs(clean.converged_value - self.before) <= 1e-9 * self.scale
        )
        self.width = 10 * clean.X.shape[1]
        self.notes += self._remarks(clean)

    def _feature(self, term: Any) -> str:
        """Return the name by which `EstimatorFit.position` finds a feature of the last step."""
        names = self._clean.names
        found = [name for name in names if str(term) in (name, name.split("__")[-1])]
        if not found and not names and str(term) in map(str, self.features):
            return str(term)
        if not found and isinstance(term, int | np.integer) and 0 <= term < self._clean.X.shape[1]:
            return names[term] if names else f"output {term}"
        if len(found) != 1:
            raise ModelError(
                f"The model has no single feature {term!r}. "
                f"{near_matches(term, found or names or self.features)}"
            )
        return found[0]

    def estimate(self, table: pd.DataFrame) -> tuple[Estimate, list[str]]:
        fit = EstimatorFit(self, table, np.ones(len(table)))
        return fit.estimate, self._remarks(fit)

    def over(self, pool: pd.DataFrame) -> Refit:
        return lambda weights, warm: EstimatorFit(self, pool, weights)

    def outcomes(self, rows: pd.DataFrame) -> Array | None:
        return self.labels(rows).astype(float)

    def learner(self, y: Any, keep: Any) -> tuple[Follower, cp.Expression]:
        prior = self.prior(self.table)
        weights = keep if prior is None else prior if keep is None else cp.multiply(prior, keep)
        y = self.outcomes(self.table) if y is None else y
        learner = from_sklearn(self.last, self._clean.X, y, sample_weight=weights)
        if self.contrast:
            return learner, self._clean.contrast @ learner.coef
        return learner, learner.decision_function(self._clean.transform(self.others))[0]

    def _remarks(self, fit: EstimatorFit) -> list[str]:
        is_near = abs(fit.value - fit.converged_value) <= 0.01 * max(abs(fit.value), self.scale)
        has_one_side = not self.contrast or (fit.value - self.cut) * (fit.converged_value - self.cut) >= 0
        if fit.has_converged and is_near and has_one_side:
            return []
        return [
            f"Your estimator does not converge: it gives {fit.value:.4g} for {self.subject}, and "
            f"the exact minimiser gives {fit.converged_value:.4g}. The audit is of your estimator as it is. "
            "Scale the features, raise max_iter or lower tol."
        ]
