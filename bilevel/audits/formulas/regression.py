r"""The fast model: a regression on a pool of weighted rows, with its derivatives in the weights.

Row i has the regressors xᵢ, a weight wᵢ that is 1 or 0, and the generalised residual rᵢ = -pᵢℓ′ and curvature
dᵢ = pᵢℓ″ under its prior weight. The fit solves Σ wᵢrᵢx̂ᵢ = 0, where x̂ is x, or its projection on the
instruments. With H = Σ wᵢdᵢx̂ᵢx̂ᵢᵀ and aᵢ = x̂ᵢᵀH⁻¹c, the estimate cᵀβ has the derivative aᵢrᵢ in wᵢ.
`Influence` does the linear algebra, and absorbs the fixed effects.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse as sp

from bilevel.arrays import Array
from bilevel.audits.formulas.libraries.base import Counts, Library, critical_value
from bilevel.audits.formulas.likelihood import Likelihood, maximise
from bilevel.audits.formulas.sample import Sample
from bilevel.audits.formulas.specification import Specification
from bilevel.audits.formulas.variance import ScoreVectors, Variance
from bilevel.audits.model import PoolFit, WeightSlopes
from bilevel.errors import NoResponseError
from bilevel.followers.learners.influence import Influence, RowChanges

#: Dropping a group is solved for up to this many rows, at the cube of that; beyond, its rows' effects add up.
_LARGEST_SOLVED_GROUP = 100
#: The step of the central difference that gives ℓ‴, which only guides the search.
_SCORE_STEP = 1e-4


class Estimand(NamedTuple):
    """The audited number, f(Aβ); `function` returns f and its gradient."""

    A: Array
    function: Callable[[Array], tuple[float, Array]] = lambda score: (float(score[0]), np.ones(1))


class UndeterminedError(NoResponseError):
    """The rows leave the audited number free. `columns` are the regressors that are aliased."""

    def __init__(self, columns: Array) -> None:
        super().__init__("The remaining rows do not determine the estimate.")
        self.columns = columns


@dataclass(frozen=True, eq=False)
class Regression:
    """A pool of rows, ready to be fitted with any weights.

    Attributes:
        sample: The pool, followed by any rows that are always present, with a prior weight of 0.
        alpha: The level of the test; None if the number has no standard error.
        encode: Makes a `Sample` of other rows of the table.
        aliased: How many of the regressors are collinear on the table as it is.
    """

    sample: Sample
    estimand: Estimand
    spec: Specification
    library: Library
    alpha: float | None
    encode: Callable[[pd.DataFrame], Sample]
    aliased: int

    def __call__(self, weights: Array, warm: Any = None) -> "RegressionFit":
        earlier = warm.likelihood if warm is not None and warm.model is self else None
        return RegressionFit(
            self, np.r_[weights, np.ones(len(self.sample) - len(weights))], earlier, len(weights)
        )


class RegressionFit(PoolFit):
    """The regression at one vector of weights. The first `size` rows are the pool.

    Attributes:
        residuals, curvatures: rᵢ and dᵢ. For least squares they are p (y - xᵀβ) and p.
        first_stage: The residuals of the instrumented column; 0 without one.
    """

    def __init__(self, model: Regression, weights: Array, warm: Likelihood | None, size: int) -> None:
        self.model, self.weights, self.size, sample = model, weights, size, model.sample
        self.likelihood, self.first_stage = None, np.zeros(1)
        if not (weights * sample.prior).any():
            raise NoResponseError("No rows remain.")
        if model.spec.is_linear:
            self._fit_least_squares()
        else:
            self.likelihood = maximise(sample, model.spec.family.loss, weights, warm)
            self.coef, self.errors = self.likelihood.coef, np.zeros(1)
            self.residuals, self.curvatures = self._derivatives(self.likelihood.scores)
            self.influence = Influence(sample.X, weights * self.curvatures, effects=sample.effects)
        A, null = model.estimand.A, self.influence.null
        if not self.influence.determines(A).all():
            moves = np.abs(null @ (A @ null).T).max(axis=1) * np.linalg.norm(sample.X, axis=0).clip(1e-300)
            raise UndeterminedError(np.flatnonzero(moves >= 1e-7 * moves.max()))
        self.value, outer = model.estimand.function(A @ self.coef)
        self.contrast = A.T @ outer

    def _fit_least_squares(self) -> None:
        sample, k = self.model.sample, self.model.sample.endogenous
        X, weights = sample.X, self.weights * sample.prior
        if k is not None:
            self._instruments = Influence(sample.Z, weights, effects=sample.effects)
            X, self.first_stage = X.copy(), self._instruments.fit(X[:, k])[1]
            X[:, k] -= self.first_stage
        self.influence = Influence(X, weights, effects=sample.effects)
        self.coef, errors = self.influence.fit(sample.y)
        self.errors = errors if k is None else errors - self.first_stage * self.coef[k]
        self.residuals, self.curvatures = sample.prior * self.errors, sample.prior

    def _derivatives(self, scores: Array) -> tuple[Array, Array]:
        assert self.likelihood is not None
        loss, y = self.model.spec.family.loss, self.model.sample.y
        prior, slope = self.model.sample.prior * self.likelihood.is_informative, loss.derivative(scores, y)
        if loss.is_classification and self.model.library.convention.expects_curvature:
            return -prior * slope, -prior * slope * loss.derivative(scores, -y)
        return -prior * slope, prior * loss.curvature(scores, y)

    @cached_property
    def _along(self) -> Array:
        return self.influence.along(self.contrast)

    @cached_property
    def _instrumented(self) -> Array:
        """The column of H⁻¹ for the instrumented regressor, as a combination of `Influence.basis`."""
        k = self.model.sample.endogenous
        return np.zeros(self.influence.rank) if k is None else self.influence.basis[k]

    @cached_property
    def _leverages(self) -> Array:
        """dᵢ xᵢᵀH⁻¹x̂ᵢ."""
        instrumented = self.first_stage * (self.influence.rows @ self._instrumented)
        return self.curvatures * (self.influence.leverages + instrumented)

    @cached_property
    def counts(self) -> Counts:
        """The rows, parameters and clusters, as the library counts them."""
        model = self.model
        return model.library.count(model.sample, self.weights >= 0.5, self.influence, model.aliased)

    @cached_property
    def _variance(self) -> Variance:
        convention = self.model.library.convention
        leverages = self._leverages if convention.leverage_power else np.zeros(1)
        scores = ScoreVectors(
            self.weights, self._along, self.residuals, self.curvatures, self.errors, leverages
        )
        return Variance(convention, self.counts, self.model.sample.clusters, scores)

    def spread(self) -> tuple[float, float]:
        if self.model.alpha is None:
            return 0.0, 0.0
        freedom = self.model.library.convention.freedom(self.counts)
        return self._variance.value, float(critical_value(freedom, self.model.alpha))

    def slopes(self, rows: pd.DataFrame | None = None, with_variance: bool = False) -> WeightSlopes:
        if rows is None:
            return self._slopes(slice(self.size), with_variance)
        model, count = self.model, len(self.weights)
        others = model.encode(rows)
        # A row on which the formula is undefined must not spoil the others.
        is_defined = np.isfinite(np.column_stack([others.X, others.Z, others.y])).all(axis=1)
        others = replace(
            others, **{key: np.nan_to_num(getattr(others, key), posinf=0, neginf=0) for key in "XZy"}
        )
        warm = self.likelihood and self.likelihood.extended(len(rows))
        wider = replace(model, sample=model.sample.extended(others))
        fit = RegressionFit(wider, np.r_[self.weights, np.zeros(len(rows))], warm, self.size)
        slopes = fit._slopes(slice(count, None), with_variance)
        return slopes._replace(value=np.where(is_defined, slopes.value, np.nan))

    def _slopes(self, rows: slice, with_variance: bool) -> WeightSlopes:
        value = self._along * self.residuals
        if self.model.sample.endogenous is not None:  # With more instruments than needed, x̂ moves too.
            fitted_errors = self.errors - self._instruments.fit(self.errors)[1]
            share = self.contrast @ self.influence.basis @ self._instrumented
            value = value + self.curvatures * self.first_stage * share * fitted_errors
        variance = self._variance_slopes()[rows] if with_variance else 0.0
        return WeightSlopes(value[rows], variance, self._leverages[rows])

    def _variance_slopes(self) -> Array:
        """Add to the direct effect of a weight those through H⁻¹c and through β, by two adjoint solves."""
        w, a, variance = self.weights, self._along, self._variance
        through_contrast = self._solve(variance.by_along, of_instruments=True)
        by_score = -self.curvatures * variance.by_residual
        if self.likelihood is not None:
            up, down = (
                self._derivatives(self.likelihood.scores + step)[1] for step in (_SCORE_STEP, -_SCORE_STEP)
            )
            by_score += (up - down) / (2 * _SCORE_STEP) * (variance.by_curvature - w * a * through_contrast)
        through_coef = self._solve(by_score, of_instruments=False)
        return variance.by_weight + self.residuals * through_coef - self.curvatures * a * through_contrast

    def _solve(self, totals: Array, *, of_instruments: bool) -> Array:
        """Return X H⁻¹X̂ᵀ `totals` if `of_instruments`, else X̂ H⁻¹Xᵀ `totals`, with the effects."""
        influence, weights = self.influence, self.influence.weights
        response = np.divide(totals, weights, out=np.zeros(len(weights)), where=weights > 0)
        coef, left = influence.fit(response)
        if (k := self.model.sample.endogenous) is None:
            return response - left
        if of_instruments:
            return response - left + self.first_stage * coef[k]
        return response - left + (self.first_stage @ totals) * (influence.rows @ self._instrumented)

    def move_effects(self, slopes: WeightSlopes, members: sp.csc_array, steps: Array) -> Array:
        sizes, n = np.diff(members.indptr), self.size
        is_grouped = (
            members.nnz == n > members.shape[1] and sizes.min() > 0 and len(set(members.indices)) == n
        )
        if is_grouped:  # The leverage that a row has within its group is no guide to the whole group's.
            slopes = slopes._replace(leverage=0.0)
        effects = super().move_effects(slopes, members, steps)
        if is_grouped and (sizes.max() <= _LARGEST_SOLVED_GROUP or not self.model.sample.effects):
            units, rows = np.repeat(np.arange(len(sizes)), sizes), members.indices
            changes = (-(steps * self.residuals[:n])[rows], (steps * self.curvatures[:n])[rows])
            effects[0] = (
                self.influence.unit_steps(RowChanges(len(sizes), units, rows, *changes)) @ self.contrast
            )
        if np.ndim(slopes.variance):
            effects[1] += self._variance.second_order(slopes.damped(steps), members)
        return effects
