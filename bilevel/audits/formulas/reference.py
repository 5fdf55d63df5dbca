"""The audited number as the library reports it, and the checks that it is that of the same model."""

import warnings

import numpy as np
import pandas as pd
from scipy.special import stdtr

from bilevel.arrays import Array
from bilevel.audits.formulas.diagnosis import explain_disagreement
from bilevel.audits.formulas.libraries.base import critical_value
from bilevel.audits.formulas.libraries.results import FittedRegression
from bilevel.audits.formulas.regression import RegressionFit
from bilevel.audits.formulas.setup import RegressionSetup
from bilevel.audits.model import Estimate
from bilevel.errors import BilevelError, DataError, NoResponseError

#: The share of a standard error by which two fits may differ. pyfixest's iterations stop near a tenth of it.
_AGREEMENT = 1e-3


def library_estimate(model: RegressionSetup, table: pd.DataFrame) -> tuple[Estimate, list[str]]:
    """Have the library fit `table` in place of the model's rows. Return the number, and any remarks."""
    encoder = model.encoder
    design = encoder.clean if table is model.table else encoder.afresh(table)
    A, function = model.estimand(design)
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        try:
            coef, covariance, freedom, remarks = model.library.fit(encoder.handed(table), design)
        except (BilevelError, MemoryError):
            raise
        except Exception as error:  # Their errors share no base class.
            reason = " ".join(str(error).split()).rstrip(".")
            raise NoResponseError(f"{model.engine} cannot fit these rows: {reason}.") from error
    if dropped := [name for name in model.contrast if name not in coef.index]:
        raise NoResponseError(f"{model.engine} leaves out {dropped[0]!r} as collinear.")
    value = function(A @ coef.reindex(design.names, fill_value=0.0).to_numpy())[0]
    if not model.contrast:
        is_labelled = model.is_classifier and model.question.goal == "prediction"
        label = encoder.classes[value > model.cut] if is_labelled else None
        return Estimate.of(value, label=label), list(remarks)
    if not np.isfinite(se := _standard_error(model, coef, covariance)):
        raise NoResponseError(f"{model.engine} gives no standard error for these rows.")
    p_value = float(2 * stdtr(freedom, -abs(value - model.cut) / se) if se else value == model.cut)
    critical = float(critical_value(freedom, model.question.alpha))
    return Estimate.of(value, se=se, critical=critical, p_value=p_value), list(remarks)


def _standard_error(model: RegressionSetup, coef: pd.Series, covariance: Array) -> float:
    places, weights = coef.index.get_indexer(list(model.contrast)), np.array(list(model.contrast.values()))
    variance = weights @ covariance[np.ix_(places, places)] @ weights
    return float(np.sqrt(variance)) if variance >= 0 and (places >= 0).all() else np.nan


def require_agreement(model: RegressionSetup, fit: RegressionFit) -> float:
    """Raise unless the fast model agrees with `model.before`. Return by how much the goal's sides differ."""
    before, (variance, critical) = model.before, fit.spread()
    own = Estimate.of(fit.value, se=np.sqrt(variance), critical=critical)
    in_value, in_width = abs(own - before), abs(own.half_width - before.half_width)
    if not _is_small(model, in_value, in_width):
        raise DataError(
            f"{model.engine} gives {_in_full(before)} for {model.subject}, but an exact fit of the same "
            f"rows gives {_in_full(own)}. {explain_disagreement(model.encoder, fit)}"
        )
    return in_value + model.question.needs_errors * in_width


def require_reproduced(model: RegressionSetup, fitted: FittedRegression) -> None:
    """Raise unless a fitted result's coefficients and covariance are those of the model's table."""
    coef = fitted.coef
    if model.contrast:
        value = sum(weight * coef.get(name, np.nan) for name, weight in model.contrast.items())
        given = Estimate.of(value, se=_standard_error(model, coef, fitted.covariance))
    elif coef.index.tolist() == model.encoder.clean.names:
        A, function = model.regression.estimand
        given = Estimate.of(function(A @ coef.to_numpy())[0])
    else:  # The result has no coefficients for its fixed effects.
        return
    if not _is_small(model, given - model.before, (given.se or 0.0) - (model.before.se or 0.0)):
        raise DataError(
            f"The result reports {_in_full(given)} for {model.subject}, but its formula and rows now give "
            f"{_in_full(model.before)}. {fitted.doubt}"
        )


def _is_small(model: RegressionSetup, *differences: float) -> bool:
    tolerance = _AGREEMENT * model.scale + model.precision * abs(model.before)
    return all(abs(difference) <= tolerance for difference in differences)


def _in_full(estimate: Estimate) -> str:
    return f"{estimate:.6g}" + (f" (s.e. {estimate.se:.6g})" if estimate.se else "")
