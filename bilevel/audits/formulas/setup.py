"""A regression with its table, its library and the number that is asked about, before anything is fitted."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from bilevel.arrays import Array
from bilevel.audits.formulas.design import ModelMatrices, read_contrast
from bilevel.audits.formulas.encoding import Encoder
from bilevel.audits.formulas.libraries.base import Library
from bilevel.audits.formulas.libraries.with_statsmodels import Statsmodels
from bilevel.audits.formulas.parsing import RegressionFormula
from bilevel.audits.formulas.regression import Estimand, Regression, RegressionFit
from bilevel.audits.formulas.sample import Sample
from bilevel.audits.formulas.specification import Specification
from bilevel.audits.model import AuditedModel, Refit
from bilevel.audits.question import Question
from bilevel.audits.tables.categories import checked_levels
from bilevel.audits.tables.columns import row_values, with_column
from bilevel.errors import DataError, ModelError, NoResponseError


class RegressionSetup(AuditedModel):
    """Least squares in one stage or two, logit, probit or Poisson, with or without fixed effects.

    Attributes:
        spec: The settings, with weights, clusters and the offset as names of columns.
        contrast: The weight of each coefficient in the audited number; empty for a prediction or a loss.
        regression: The fast model on `table`.
    """

    def __init__(
        self, source: pd.DataFrame, spec: Specification, question: Question, similar_levels: str
    ) -> None:
        self.question, self.notes = question, []
        self.formula = formula = _read_formula(source.infer_objects(), spec, question)
        source, self.spec = _with_bookkeeping(source, spec)
        labels = [name for name in (*formula.response, *formula.features) if formula.is_coded(source[name])]
        self.source = checked_levels(source.copy(), [*labels, *self.spec.clusters], similar_levels)
        self.encoder = encoder = Encoder(self.source, formula, self.spec)
        self.used, self.table, self.bookkeeping = encoder.used, encoder.table, encoder.bookkeeping
        self.response, self.features, self.categories = formula.response, formula.features, formula.categories
        self.weights, self.offset = self.spec.weights, self.spec.offset
        self.is_classifier = spec.family.loss.is_classification
        self.library = self._library()
        self.engine, self.description = self.library.name, f"{spec.formula} ({self._settings()})"
        self.contrast = {} if question.term is None else read_contrast(encoder.clean.names, question.term)
        self.cut = question.cut(self.is_classifier, spec.family.link)
        self.subject = question.subject(self.contrast, has_log_link=spec.model == "poisson")
        self._others = question.other_rows(self.features, self.response)
        if question.goal == "loss":
            self._others = self.usable_validation(self._others, self._others.notna().all(axis=1).to_numpy())
        self.regression = self._prepare(self.table, encoder.clean)

    def _library(self) -> Library:
        if not self.formula.is_fixest:
            return Statsmodels(self.spec)
        from bilevel.audits.formulas.libraries.with_pyfixest import Pyfixest  # It takes seconds to import.

        return Pyfixest(self.spec, self.formula, self.table)

    def _settings(self) -> str:
        spec, formula = self.spec, self.formula
        words = ["two-stage least squares" if formula.endogenous else spec.model]
        if formula.effects:
            words.append(
                f"fixed effects of {' and '.join('^'.join(term.columns) for term in formula.effects)}"
            )
        if spec.weights is not None:
            words.append(f"weighted by {spec.weights}")
        if self.question.term is not None:
            ways = " and ".join(map(str, spec.clusters))
            words.append(f"errors clustered by {ways}" if ways else f"{spec.se} errors")
        return ", ".join(words)

    def estimand(self, design: ModelMatrices) -> Estimand:
        """Return the audited number as a function of the coefficients of `design`."""
        if self.contrast:
            if absent := [name for name in self.contrast if name not in design.names]:
                raise NoResponseError(f"The attacked table has no term {absent[0]!r}.")
            return Estimand(np.array([[self.contrast.get(name, 0.0) for name in design.names]]))
        missing = [name for name in self.response if name not in self._others]
        others = self._others.assign(
            **{name: self.table[name].iloc[[0] * len(self._others)].array for name in missing}
        )
        A, y, *_ = self.encoder.matrices(others, design)
        if self.is_classifier and np.isnan(y).any():
            raise DataError(
                "The validation rows have a class that the training rows lack. Correct the labels."
            )
        if not (np.isfinite(A).all() and np.isfinite(y).all()):
            raise DataError("The point or the validation rows have missing or infinite values. Fill them in.")
        if self.question.goal == "prediction":
            return Estimand(A)
        loss, y = self.spec.family.loss, 2 * y - 1 if self.is_classifier else y
        factor = (2.0 if self.spec.model == "poisson" else 1.0) / len(y)  # A deviance is twice that loss.
        return Estimand(A, lambda f: (factor * float(loss.value(f, y).sum()), factor * loss.derivative(f, y)))

    def _prepare(self, pool: pd.DataFrame, design: ModelMatrices, aliased: int = 0) -> Regression:
        """`design` has the matrices of the pool, followed by the rows of weight 0."""
        encoder = self.encoder

        def encode(rows: pd.DataFrame) -> Sample:
            return encoder.sample(rows, encoder.matrices(rows, design))

        sample = encoder.sample(encoder.with_weightless(pool), design)
        alpha = self.question.alpha if self.contrast else None
        return Regression(sample, self.estimand(design), self.spec, self.library, alpha, encode, aliased)

    def over(self, pool: pd.DataFrame) -> Refit:
        encoder, fixed = self.encoder, self.regression
        if pool is not self.table:
            fixed = self._prepare(
                pool, encoder.matrices(encoder.with_weightless(pool), encoder.clean), fixed.aliased
            )
        return fixed if self.formula.is_rowwise else lambda weights, warm: self._rebuilt(pool, weights, fixed)

    def _rebuilt(self, pool: pd.DataFrame, weights: Array, fixed: Regression) -> RegressionFit:
        """Refit with centres, scales and knots found again from the rows that are present."""
        encoder = self.encoder
        is_present = np.r_[weights >= 0.5, np.ones(len(encoder.weightless), dtype=bool)]
        try:
            own = encoder.afresh(pool[weights >= 0.5])
            if own.names == encoder.clean.names:
                design = encoder.matrices(encoder.with_weightless(pool), own)
            else:
                fixed(weights)  # A level is gone. This raises if the estimate was relative to it.
                design = own.take(np.maximum(np.cumsum(is_present) - 1, 0))
        except ModelError as error:
            raise NoResponseError(str(error)) from error
        if not all(np.isfinite(part).all() for part in own[:3]):
            raise NoResponseError("The formula is undefined on these rows.")
        X, y, Z = (np.nan_to_num(part, posinf=0, neginf=0) for part in design[:3])
        X[is_present], y[is_present], Z[is_present] = own[:3]
        return self._prepare(pool, design._replace(X=X, y=y, Z=Z), fixed.aliased)(weights)


def _read_formula(table: pd.DataFrame, spec: Specification, question: Question) -> RegressionFormula:
    formula = RegressionFormula(spec.formula, table, spec.context, is_fixest=spec.is_fixest)
    if question.term is None and (formula.endogenous or formula.uses_i or spec.offset is not None):
        raise ModelError(f"With instruments, i() or an offset, audit a term, not the {question.goal}.")
    if question.term is None and formula.effects:  # A prediction needs each level's coefficient.
        return RegressionFormula(formula.with_indicators(), table, spec.context, is_fixest=False)
    return formula


def _with_bookkeeping(table: pd.DataFrame, spec: Specification) -> tuple[pd.DataFrame, Specification]:
    """Make columns of the weights, clusters and offset, and name them in the settings."""

    def named(given: Any, option: str) -> Any:
        nonlocal table
        if given is not None:
            table, given = with_column(table, row_values(table, given, option))
        return given

    clusters = tuple(named(way, "cluster") for way in spec.clusters)
    spec = replace(
        spec, weights=named(spec.weights, "weights"), offset=named(spec.offset, "offset"), clusters=clusters
    )
    return table, spec
