"""An audited regression. Its library has the last word; the fast model searches and proves."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import cvxpy as cp
import numpy as np
import pandas as pd

from bilevel.arrays import Array
from bilevel.audits.formulas import proofs
from bilevel.audits.formulas.corners import find_corners
from bilevel.audits.formulas.diagnosis import explain_disagreement, explain_missing_fit
from bilevel.audits.formulas.reference import library_estimate, require_agreement
from bilevel.audits.formulas.setup import RegressionSetup
from bilevel.audits.formulas.specification import Specification
from bilevel.audits.model import CountBound, Estimate
from bilevel.audits.question import AuditGoal, Question
from bilevel.errors import DataError, NoResponseError
from bilevel.followers.base import Follower
from bilevel.followers.learners import Learner

#: Up to this many levels and cells, fixed effects are also a learner's columns, so that it can enumerate.
_FEW_LEVELS, _FEW_CELLS = 100, 1_000_000


class FormulaModel(RegressionSetup):
    """The regression, fitted to its table by both."""

    def __init__(
        self, source: pd.DataFrame, spec: Specification, question: Question, similar_levels: str
    ) -> None:
        super().__init__(source, spec, question, similar_levels)
        self._fit_clean()
        formula, sample = self.formula, self.regression.sample
        levels = sum(effect.size for effect in sample.effects)
        are_few = not levels or (spec.is_linear and levels <= min(_FEW_LEVELS, _FEW_CELLS // len(sample)))
        self._is_linear_in_coef = is_linear = formula.is_rowwise and question.goal != "loss"
        self.has_learner = is_linear and are_few and not formula.endogenous and spec.offset is None
        self.is_linear_in_response = is_linear and spec.is_linear and formula.is_plain_response
        self.width = sample.X.shape[1] + sample.Z.shape[1] + 12 * len(sample.effects)
        self.width *= 1 if spec.is_linear else 5
        self.refit_overhead = 1e5 if spec.is_linear else 3e5
        if levels:  # The effects are set up for each stage or Newton step, and each column is a call.
            self.refit_overhead = (1e6 + 3e4 * sample.X.shape[1]) * (
                1 + bool(formula.endogenous) if spec.is_linear else 4
            )
        self.refit_overhead += 2e6 * (not formula.is_rowwise)

    def _fit_clean(self) -> None:
        try:
            clean = self.regression(np.ones(len(self.table)))
            clean.model = self.regression = replace(self.regression, aliased=clean.influence.null.shape[1])
            clean.spread()
        except NoResponseError as error:
            raise DataError(explain_missing_fit(error, self.encoder, self.subject)) from error
        try:
            self.before, remarks = self.estimate(self.table)
        except NoResponseError as error:
            raise DataError(f"{error} {explain_disagreement(self.encoder, clean)}") from error
        spread = float(np.std(self.encoder.clean.y)) if self.spec.is_linear else 1.0
        self.scale = self.before.se or (0.0 if self.question.goal == "loss" else spread)
        # The margin covers the library's own error, so that it confirms what the search finds.
        error_share = require_agreement(self, clean) / (max(abs(self.before - self.cut), self.scale) or 1.0)
        self.precision = max(self.precision, 10 * error_share)
        self._clean = proofs.FitSummary(clean.model, clean.value, clean.coef, clean.contrast, clean.counts)
        self.notes += [*self._reading_notes(), *remarks]

    def _reading_notes(self) -> list[str]:
        notes, spec, encoder = [], self.spec, self.encoder
        if self.formula.is_plain_response and (
            self.is_classifier or self.table[self.response[0]].dtype.kind == "O"
        ):
            notes.append(f"The positive class is {encoder.classes[1]!r}.")
        if [effect.size for effect in self.regression.sample.effects] == [2] and not self.formula.endogenous:
            name = self.formula.effects[0].columns[0]
            notes.append(
                f"{name} is a fixed effect here. To use it as an instrument, write 'y ~ x | d ~ {name}'."
            )
        if len(encoder.weightless) and self.contrast:
            notes.append(
                "statsmodels counts the rows of weight 0 among its degrees of freedom. They stay as they are."
            )
        if self.contrast and spec.se in ("HC2", "HC3") and not self.library.convention.leverage_power:
            notes.append(f"For a {spec.model}, the {spec.se} errors of statsmodels equal HC0.")
        return notes

    def estimate(self, table: pd.DataFrame) -> tuple[Estimate, list[str]]:
        return library_estimate(self, table)

    def outcomes(self, rows: pd.DataFrame) -> Array | None:
        if not self.formula.is_plain_response:
            return None
        sample = self.regression.sample if rows is self.table else self.regression.encode(rows)
        return sample.y[: len(rows)]

    def learner(self, y: Any, keep: Any) -> tuple[Follower, cp.Expression]:
        sample, rows = self.regression.sample, slice(len(self.table))
        X = np.hstack([sample.X, *(effect.matrix().toarray() for effect in sample.effects)])[rows]
        contrast, prior = (
            np.r_[self._clean.contrast, np.zeros(X.shape[1] - sample.X.shape[1])],
            sample.prior[rows],
        )
        weights = keep if self.spec.weights is None else prior if keep is None else cp.multiply(prior, keep)
        first = int(self.encoder.clean.names[0] == "Intercept" and X.shape[1] > 1)
        y = sample.y[rows] if y is None else y
        learner = Learner(
            X[:, first:], y, loss=self.spec.family.loss, fit_intercept=bool(first), sample_weight=weights
        )
        value = contrast[first:] @ learner.coef
        return learner, value + contrast[0] * learner.intercept if first and contrast[0] else value

    def fewest_drops(
        self, goal: AuditGoal, units: Array, most: int, is_expired: Callable[[], bool]
    ) -> CountBound:
        if not self._is_linear_in_coef:
            return CountBound()
        return proofs.by_dropping(self._clean, goal, units, most, is_expired)

    def fewest_written(
        self, goal: AuditGoal, ranges: Mapping[Any, Any], most: int, *, replace: bool
    ) -> CountBound:
        # A new row could tell collinear columns apart, which adds a coefficient.
        if not (self.has_learner and self.spec.is_linear) or self.regression.aliased:
            return CountBound()
        corners = find_corners(self.encoder, ranges)
        return (
            CountBound()
            if corners is None
            else proofs.by_writing(self._clean, corners, goal, most, replace=replace)
        )
