"""State a goal for the bounds on dropped and written rows, with the library's small-sample rules."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from bilevel.arrays import Array
from bilevel.audits.formulas.libraries.base import Counts, critical_value
from bilevel.audits.formulas.regression import Regression
from bilevel.audits.model import CountBound
from bilevel.audits.question import AuditGoal
from bilevel.bounds.rows.dropping import DropGoal, ErrorRule, fewest_drops
from bilevel.bounds.rows.written import WritableRows, written_reach
from bilevel.followers.learners.influence import Influence

#: A bound must leave more slack than this to rule a number of changes out.
_ROUNDING = 1e-9
#: Where singletons may still strand others after so many rounds, every row is taken for lost.
_CASCADES = 20
_WRITTEN = "how far the rows' leverages and residuals let the fit move, whatever is written within the ranges"


class FitSummary(NamedTuple):
    """What the bounds need of the fit to the table as it is. The rest of it takes 170 bytes a row."""

    model: Regression
    value: float
    coef: Array
    contrast: Array
    counts: Counts


def by_dropping(
    fit: FitSummary, goal: AuditGoal, units: Array, most: int, is_expired: Callable[[], bool]
) -> CountBound:
    """Bound how many units must be dropped from least squares, a logit, or one instrument's two stages."""
    sample, model = fit.model.sample, fit.model.spec.model
    units = np.r_[units, np.full(len(sample) - len(units), -1)]

    def fewest(X: Array, y: Array, contrast: Array, threshold: float, **options: Any) -> CountBound:
        stated = DropGoal(contrast, threshold, sample.prior, sample.effects, units)._replace(**options)
        certificate = fewest_drops(X, y, stated, most, is_expired)
        return CountBound(int(min(certificate.bound, most + 1)), certificate.proof or "")

    if (k := sample.endogenous) is not None:
        if (
            goal.width_sign < 0
            or sample.Z.shape != sample.X.shape
            or np.flatnonzero(fit.contrast).tolist() != [k]
        ):
            return CountBound()
        # The estimate less the cut is a ratio of the instrument's two coefficients; one must change sign.
        exogenous = np.delete(sample.X, k, axis=1)
        excluded = [not any(np.array_equal(z, x) for x in exogenous.T) for z in sample.Z.T]
        if sum(excluded) != 1 or goal.side * (fit.value - goal.cut) <= 0:
            return CountBound()
        bounds, instruments = [], Influence(sample.Z, sample.prior, effects=sample.effects)
        for y in (sample.y - goal.cut / fit.contrast[k] * sample.X[:, k], sample.X[:, k]):
            sign = np.sign(instruments.fit(y)[0] @ excluded)
            bounds.append(fewest(sample.Z, y, sign * np.array(excluded, dtype=float), 0.0))
        return CountBound().raised(
            CountBound(min(bounds).least, f"in the reduced form or the first stage, {min(bounds).proof}")
        )
    if model != "linear" and (model != "logit" or sample.effects):
        return CountBound()
    errors = _error_rule(fit, goal, units, most) if goal.width_sign else None
    if errors is None and goal.width_sign < 0:
        return CountBound()
    most = most if errors is None else len(errors.multiples) - 1
    logistic = {"loss": "logistic", "coef": fit.coef} if model == "logit" else {}
    threshold = goal.side * goal.cut - goal.margin
    return CountBound().raised(
        fewest(sample.X, sample.y, goal.side * fit.contrast, threshold, errors=errors, **logistic)
    )


def _error_rule(fit: FitSummary, goal: AuditGoal, units: Array, most: int) -> ErrorRule | None:
    """Return the multiple of the raw standard error that favours the attacker most, after k drops.

    It ends where too few rows or clusters may remain for a standard error.
    """
    convention, sample, counts = fit.model.library.convention, fit.model.sample, fit.counts
    if len(sample.clusters) > 1 or (convention.leverage_power and goal.width_sign < 0):
        return None
    assert fit.model.alpha is not None
    largest = np.r_[0, np.sort(np.bincount(units[units >= 0]))[::-1].cumsum()]
    lost = _most_rows_lost(fit, largest[: most + 1])
    if goal.width_sign > 0:
        # No factor is below 1, but that of the noise. pyfixest may gain a degree of freedom with each level.
        freedom = counts.rows - counts.parameters + lost * max(len(sample.effects) - 1, 0)
        divisor = np.minimum(freedom if convention.adjusts_rows else np.inf, counts.rows)
        multiples = critical_value(np.inf, fit.model.alpha) / np.sqrt(
            divisor if convention.estimates_noise else 1.0
        )
    else:
        # Rows that were singletons from the start are in the clusters' sizes, but not in `lost`.
        gone = lost + len(sample) - counts.rows
        clusters = tuple(codes.max() + 1 - _levels_within(codes, gone) for codes in sample.clusters)
        worst = Counts(counts.rows - lost, counts.parameters, clusters)
        multiples = -critical_value(convention.freedom(worst), fit.model.alpha) * np.sqrt(
            convention.factors(worst)[0]
        )
    codes = None if convention.kind == "classical" else (*sample.clusters, np.arange(len(sample)))[0]
    multiples = np.broadcast_to(multiples, lost.shape)
    multiples = multiples[np.isfinite(multiples).cumprod() > 0]
    return ErrorRule(multiples, codes) if len(multiples) else None


def _most_rows_lost(fit: FitSummary, dropped: Array) -> Array:
    """Add to the rows dropped those that pyfixest may then leave out, as alone in a level.

    A level strands its last row only after its others have gone: dropped, or stranded by another effect.
    """
    sample, rows = fit.model.sample, fit.counts.rows
    others = [np.sort(np.bincount(effect.codes) - 1) for effect in sample.effects]
    stranded = np.zeros((len(others), len(dropped)), dtype=int)
    for _ in range(_CASCADES):
        before = stranded.sum(axis=0)
        for own, sizes in zip(stranded, others, strict=True):
            gone = dropped + len(sample) - rows + stranded.sum(axis=0) - own
            own[:] = np.searchsorted(sizes[sizes > 0].cumsum(), gone, side="right")
        if (is_settled := stranded.sum(axis=0) == before).all():
            break
    return np.where(is_settled, dropped + before, rows)


def _levels_within(codes: Array, rows: Array) -> Array:
    """Return the most levels that so many rows can fill."""
    return np.searchsorted(np.sort(np.bincount(codes)).cumsum(), rows, side="right")


def by_writing(
    fit: FitSummary, corners: WritableRows, goal: AuditGoal, most: int, *, replace: bool
) -> CountBound:
    """Bound how many rows must be added to least squares, or be replaced."""
    sample, convention = fit.model.sample, fit.model.library.convention
    X, contrast = sample.X, fit.contrast
    for position, effect in enumerate(sample.effects):
        if effect.columns is not None:
            return CountBound()
        indicators = np.eye(effect.size)[:, position > 0 :]
        columns = list(range(X.shape[1], X.shape[1] + indicators.shape[1]))
        X, contrast = np.hstack([X, indicators[effect.codes]]), np.r_[contrast, np.zeros(len(columns))]
        corners = corners._replace(terms=[*corners.terms, (columns, indicators)])
    if (reach := written_reach(X, sample.y, sample.prior, contrast, corners, most, replace=replace)) is None:
        return CountBound()
    value = (
        np.clip(goal.cut, reach.low, reach.high)
        if goal.width_sign < 0
        else reach.low
        if goal.side > 0
        else reach.high
    )
    width = np.inf if goal.width_sign < 0 else 0.0
    if (
        goal.width_sign
        and convention.estimates_noise
        and convention.adjusts_rows
        and fit.counts.parameters == X.shape[1]
    ):
        assert fit.model.alpha is not None
        freedom = len(X) - X.shape[1] + np.arange(most + 1) * (not replace)
        raw = reach.largest_error if goal.width_sign < 0 else reach.least_error
        width = (
            critical_value(freedom if convention.uses_t else np.inf, fit.model.alpha) * raw / np.sqrt(freedom)
        )
    is_ruled_out = goal.slack(value, width) > _ROUNDING
    return CountBound().raised(CountBound(int(np.argmin(np.r_[is_ruled_out, False])), _WRITTEN))
