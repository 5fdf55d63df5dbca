"""The rows of a table that a regression uses, and the arrays of any rows like them."""

from typing import Any

import numpy as np
import pandas as pd

from bilevel.arrays import Array
from bilevel.audits.formulas.design import ModelMatrices, build, require_small_design
from bilevel.audits.formulas.parsing import RegressionFormula
from bilevel.audits.formulas.sample import Sample, effect_columns
from bilevel.audits.formulas.specification import Specification
from bilevel.audits.tables.columns import refuse_numbers_as_text
from bilevel.errors import DataError, NoResponseError


class Encoder:
    """A regression's rows.

    Attributes:
        used, table: The positions of the rows that bear on the fit, and those rows in the model's columns.
        weightless: The rows of weight 0 that statsmodels still counts.
        clean: The matrices of `table`, followed by `weightless`.
        classes: The two values of a classifier's response, the positive one last.
    """

    def __init__(self, source: pd.DataFrame, formula: RegressionFormula, spec: Specification) -> None:
        self.formula, self.spec = formula, spec
        self.bookkeeping = [name for name in (spec.weights, *spec.clusters, spec.offset) if name is not None]
        names = list(dict.fromkeys([*formula.response, *formula.features, *self.bookkeeping]))
        whole = source[names].infer_objects().reset_index(drop=True)
        whole.attrs = {}
        if whole.empty:
            raise DataError("The table has no rows.")
        require_small_design(formula, whole)
        is_complete = whole.notna().all(axis=1).to_numpy()
        is_weighty = self._is_weighty(whole, is_complete, source.index)
        # A centre or a knot is found from incomplete rows too, as long as the library is handed them.
        is_handed = np.ones(len(whole), dtype=bool)
        if formula.is_fixest:
            is_handed = is_weighty & (
                is_complete if formula.is_rowwise else whole[self.bookkeeping].notna().all(axis=1)
            )
        is_handed = np.asarray(is_handed)
        if is_complete.any() and not len((design := self._build(whole[is_handed])).rows):
            design = self._build(whole[is_handed := is_handed & is_complete])  # A gap spoils a mean.
        is_kept = np.zeros(len(whole), dtype=bool)
        is_kept[np.flatnonzero(is_handed)[design.rows] if is_complete.any() else []] = True
        is_kept &= is_complete
        self.used = np.flatnonzero(is_kept & is_weighty)
        if not len(self.used):
            if empty := [name for name in names if whole[name].isna().all()]:
                raise DataError(f"Column {empty[0]!r} is empty. Fill it in, or leave it out of the model.")
            raise DataError(
                f"No row has a usable value in each of {', '.join(map(str, names))}. Use fewer columns."
            )
        self.table = whole.iloc[self.used].infer_objects().reset_index(drop=True)
        # Only least squares counts them; a GLM's robust errors are not even defined with them.
        is_counted = is_kept & (is_weighty | spec.is_linear)
        self.weightless, self._incomplete = whole[is_counted & ~is_weighty], whole[is_handed & ~is_counted]
        self._values: Array | None = None
        self.clean = design if len(self.table) == is_handed.sum() else self.afresh(self.table)
        self._refuse_infinite(source.index[np.r_[self.used, self.weightless.index]])
        self._read_response()
        self._levels = {name: pd.Index(whole[name].unique()) for name in self._label_columns()}

    def _build(self, rows: pd.DataFrame) -> ModelMatrices:
        """A declared level without rows counts as a column in least squares; a GLM would be singular."""
        declared = [] if self.spec.is_linear else rows.select_dtypes("category").columns
        return build(
            self.formula, rows.assign(**{n: rows[n].cat.remove_unused_categories() for n in declared})
        )

    def _is_weighty(self, whole: pd.DataFrame, is_complete: Array, labels: pd.Index) -> Array:
        if self.spec.weights is None:
            return np.ones(len(whole), dtype=bool)
        refuse_numbers_as_text(whole[self.spec.weights].set_axis(labels))
        prior = pd.to_numeric(whole[self.spec.weights], errors="coerce").to_numpy(float, na_value=np.nan)
        if (wrong := is_complete & ~(np.isfinite(prior) & (prior >= 0))).any():
            raise DataError(f"Row {labels[wrong.argmax()]} has a weight that is negative or no number.")
        return prior > 0

    def _refuse_infinite(self, labels: pd.Index) -> None:
        design, formula = self.clean, self.formula
        slopes = [name for term in formula.effects for name in term.slopes]
        columns = [(design.y, formula.left), *zip(design.X.T, design.names, strict=True)]
        columns += [(column, formula.instruments) for column in design.Z.T]
        for column, name in columns + [(self.table[name].to_numpy(float), name) for name in slopes]:
            if np.isinf(column).any():
                raise DataError(
                    f"Row {labels[np.isinf(column).argmax()]} has an infinite {name!r} once the formula is "
                    "applied. Correct it, or leave the row out."
                )

    def _read_response(self) -> None:
        y, model = self.clean.y[: len(self.table)], self.spec.model
        values, self.classes = np.unique(y), [False, True]
        if self.spec.family.loss.is_classification and len(values) != 2:
            raise DataError(f"A {model} needs two classes, but the response has {len(values)} values.")
        if len(values) == 1:
            raise DataError("The response is the same in every row, so there is no result to audit.")
        if model == "poisson" and values[0] < 0:
            raise DataError(f"A Poisson response cannot be negative, and this one reaches {values[0]:g}.")
        if self.formula.is_plain_response and len(values) == 2:
            column = self.table[self.formula.response[0]]
            self.classes = [column[y == value].tolist()[0] for value in values]
        if self.spec.family.loss.is_classification:
            self._values = values
            self.clean = self._coded(self.clean)

    def _coded(self, design: ModelMatrices) -> ModelMatrices:
        """Put 0 and 1 for a classifier's two values, and NaN for any other."""
        if self._values is None:
            return design
        return design._replace(y=np.select([design.y == value for value in self._values], [0.0, 1.0], np.nan))

    def _label_columns(self) -> list[Any]:
        absorbed = [name for term in self.formula.effects for name in term.columns]
        return [*absorbed, *self.spec.clusters, *self._vanishing_categories()]

    def _vanishing_categories(self) -> list[Any]:
        """Return the categories whose columns go with their rows, if that bears on a standard error."""
        columns = [self.table[name] for name in self.formula.features if self.spec.clusters]
        return [
            c.name
            for c in columns
            if self.formula.is_coded(c) and (c.dtype != "category" or not self.spec.is_linear)
        ]

    def with_weightless(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Return the rows that the library fits if `rows` take the place of `table`."""
        return pd.concat([rows, self.weightless], ignore_index=True) if len(self.weightless) else rows

    def handed(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Return those rows, followed by the incomplete ones that the library is handed too."""
        rows = self.with_weightless(rows)
        return pd.concat([rows, self._incomplete], ignore_index=True) if len(self._incomplete) else rows

    def afresh(self, rows: pd.DataFrame) -> ModelMatrices:
        """Return the matrices of `with_weightless(rows)`, with levels, centres and knots found anew."""
        design, count = self._build(self.handed(rows)), len(rows) + len(self.weightless)
        if np.count_nonzero(design.rows < count) < count:
            raise NoResponseError("The formula is undefined on some of these rows.")
        return self._coded(design.take(slice(count)))

    def matrices(self, rows: pd.DataFrame, like: ModelMatrices) -> ModelMatrices:
        """Return the matrices of any rows, with the levels, centres and knots of `like`."""
        if not self.formula.uses_i:
            return self._coded(build(self.formula, rows, like.spec))
        # i() forgets its reference level, so the rows are built afresh, behind those that have every level.
        both = self._coded(self._build(pd.concat([self.table, rows])))
        places = pd.Index(both.rows).get_indexer(len(self.table) + np.arange(len(rows)))
        own = both.take(places)
        return own._replace(y=np.where(places < 0, np.nan, own.y))

    def sample(self, rows: pd.DataFrame, design: ModelMatrices) -> Sample:
        """Return the rows, whose matrices are `design`, as the fast model takes them."""
        spec, effects = self.spec, self.formula.effects
        y = 2 * design.y - 1 if spec.family.loss.is_classification else design.y
        prior = np.ones(len(rows)) if spec.weights is None else rows[spec.weights].to_numpy(float)
        if spec.offset is not None:  # A count with an exposure has the likelihood of a weighted rate.
            exposure = np.exp(rows[spec.offset].to_numpy(float))
            y, prior = y / exposure, prior * exposure
        return Sample(
            design.X,
            design.Z,
            design.endogenous,
            y,
            prior,
            tuple(self._keys(rows, *term.columns) for term in effects),
            tuple(effect_columns(rows, term.slopes, term.has_level) for term in effects),
            tuple(self._keys(rows, name) for name in spec.clusters),
            tuple(self._keys(rows, name) for name in self._vanishing_categories()),
        )

    def _keys(self, rows: pd.DataFrame, *names: Any) -> Array:
        codes = [self._levels[name].get_indexer(rows[name]) for name in names]
        return np.ravel_multi_index(codes, [len(self._levels[name]) for name in names])
