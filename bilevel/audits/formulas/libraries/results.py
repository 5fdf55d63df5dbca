"""Read the regression that a fitted statsmodels or pyfixest result holds, so that it can be run again."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bilevel.arrays import Array
from bilevel.audits.formulas.parsing import quoted
from bilevel.audits.formulas.specification import ERRORS, Specification
from bilevel.errors import InputError, ModelError

_STATSMODELS = {"OLS": "linear", "WLS": "linear", "Logit": "logit", "Probit": "probit", "Poisson": "poisson"}
_GLM = {
    ("Binomial", "logit"): "logit",
    ("Binomial", "probit"): "probit",
    ("Poisson", "log"): "poisson",
    ("Gaussian", "identity"): "linear",
}
_PYFIXEST = {"feols": "linear", "feglm-logit": "logit", "feglm-probit": "probit", "fepois": "poisson"}
_KINDS = "least squares, two-stage least squares, logit, probit or Poisson"
_MISCOUNTED = (
    "Also, given 'a+b' without spaces, pyfixest at times takes the wrong fixed effect for nested in the "
    "clusters. Write 'a + b'."
)
_INCOMPLETE = "If a centre or a knot came from rows that pyfixest left out, call audit(result, table, ...)."


class FittedRegression(NamedTuple):
    """A result's table and settings, and what it reports: coefficients by name, and their covariance.

    `doubt` is the likeliest cause, with its remedy, should a refit give other numbers.
    """

    table: pd.DataFrame
    spec: Specification
    coef: pd.Series
    covariance: Array
    notes: tuple[str, ...] = ()
    doubt: str = (
        "Its table has changed since, it has not converged, or it has a setting that an audit does not know, "
        "such as a scale. Fit it again with the default settings."
    )


def is_fitted_result(subject: Any) -> bool:
    """Whether `subject` comes from either library."""
    return type(subject).__module__.partition(".")[0] in ("statsmodels", "pyfixest")


def read_result(result: Any, table: pd.DataFrame | None, context: Mapping[str, Any]) -> FittedRegression:
    """Return the regression. `table` is what a pyfixest result was fitted to, with its own row labels."""
    if type(result).__module__.startswith("pyfixest"):
        return _from_pyfixest(result, table, context)
    if not hasattr(result, "params"):
        raise InputError(f"This {type(result).__name__} has not been fitted. Pass the result of its fit().")
    if table is not None:
        raise InputError("A statsmodels result holds its own table. Call audit(result, term=...).")
    return _from_statsmodels(result, context)


def _require_errors(kind: str) -> str:
    known = {name.lower(): name for name in ERRORS}
    known |= {"nonrobust": "classical", "iid": "classical", "hetero": "HC1", "crv1": "cluster"}
    if kind.lower() not in known:
        raise ModelError(
            f"The result has {kind} errors, which an audit cannot follow as rows change. Fit it with "
            "classical, HC0 to HC3 or clustered errors; an audit of the sign does not depend on them."
        )
    return known[kind.lower()]


def _from_pyfixest(fit: Any, table: pd.DataFrame | None, context: Mapping[str, Any]) -> FittedRegression:
    if getattr(fit, "_method", None) not in _PYFIXEST or hasattr(fit, "all_fitted_models"):
        raise ModelError(f"Cannot audit a {type(fit).__name__}. Pass one fitted model: {_KINDS}.")
    if fit._weights_name is not None and fit._weights_type != "aweights":
        raise ModelError("With frequency weights a row stands for several. Repeat the rows, and fit again.")
    notes: tuple[str, ...] = ()
    if table is None:
        if not hasattr(fit, "_data"):
            raise InputError("The result has not stored its data. Call audit(result, table, term=...).")
        table = fit._data
        notes = ("pyfixest numbers the rows from 0. For your own labels, call audit(result, table, ...).",)
    options = {"ssc": fit._ssc_dict, "collin_tol": fit._collin_tol, "demeaner": fit._demeaner}
    spec = Specification(
        fit._fml,
        _PYFIXEST[fit._method],
        _require_errors(fit._vcov_type_detail),
        fit._weights_name,
        tuple(fit._clustervar or ()),
        fit._offset_name,
        # By default its context is the caller's whole namespace, where a column's name may mean anything.
        {name: value for name, value in (fit._context or {}).items() if name in fit._fml} | dict(context),
        is_fixest=True,
        options=options | {"fixef_rm": "singleton" if fit._drop_singletons else "none"},
    )
    fitted = FittedRegression(table, spec, fit.coef(), fit._vcov, notes)
    may_miscount = "+" in (fit._fixef or "") and not set(spec.clusters).isdisjoint(fit._fixef.split("+"))
    doubts = [fitted.doubt, *[_MISCOUNTED] * may_miscount, *[_INCOMPLETE] * bool(notes)]
    return fitted._replace(doubt=" ".join(doubts))


def _from_statsmodels(result: Any, context: Mapping[str, Any]) -> FittedRegression:
    model, kind = result.model, type(result.model).__name__
    name = _STATSMODELS.get(kind)
    if kind == "GLM":
        family = type(model.family).__name__, type(model.family.link).__name__.lower()
        name, kind = _GLM.get(family), f"GLM with the family {family[0]} and the link {family[1]}"
        if np.any(model.freq_weights != 1):
            raise ModelError(
                "With frequency weights a row stands for several. Repeat the rows, and fit again."
            )
    if name is None or not hasattr(result, "cov_type"):
        raise ModelError(f"Cannot audit this {kind}. Pass an unpenalised fit by {_KINDS}.")
    table, formula, kept = _table_of(model)

    def column(values: Any, label: str) -> Any:
        """Return the name of the table's column that holds these values, or else the values."""
        for candidate in table.columns.drop_duplicates(keep=False):
            cells = table[candidate].iloc[kept]
            if not cells.hasnans and np.array_equal(cells, values):
                return candidate
        spread = pd.Series(pd.array(values), kept, name=label).reindex(range(len(table)))
        return spread.set_axis(table.index)

    se, weights = (
        _require_errors(result.cov_type),
        getattr(model, "var_weights", getattr(model, "weights", 1)),
    )
    if kind.startswith("GLM") and name == "linear" and se.startswith("HC"):
        se = "HC0"  # A GLM makes none of the corrections.
    if se == "cluster" and result.use_t and not result.cov_kwds["adjust_df"]:
        raise ModelError("An audit takes a test's degrees of freedom from the clusters. Omit df_correction.")
    groups = np.asarray(result.cov_kwds["groups"]).reshape(len(kept), -1).T if se == "cluster" else ()
    offsets = [part for key in ("offset", "exposure") if (part := getattr(model, key, None)) is not None]
    if offsets and name != "poisson":
        raise ModelError("An audit takes an offset only in a Poisson regression. Make it a regressor.")
    spec = Specification(
        formula,
        name,
        se,
        None if np.all(weights == 1) else column(np.asarray(weights, float), "weights"),
        tuple(column(way, f"cluster{k + 1}") for k, way in enumerate(groups)),
        column(np.asarray(sum(offsets), float), "offset") if offsets else None,
        context,
        options={
            "use_t": bool(result.use_t),
            "use_correction": result.cov_kwds.get("use_correction", True),
            "is_glm": type(model).__name__ == "GLM",
        },
    )
    coef = pd.Series(np.asarray(result.params), list(map(str, model.exog_names)))
    return FittedRegression(table, spec, coef, np.asarray(result.cov_params()))


def _table_of(model: Any) -> tuple[pd.DataFrame, str, Array]:
    """Return a model's table, its formula, and the positions of the rows that it uses."""
    if isinstance(formula := getattr(model, "formula", None), str):
        table = pd.DataFrame(model.data.frame)
        return table, formula, np.delete(np.arange(len(table)), getattr(model.data, "missing_row_idx", []))
    names, response = list(map(str, model.exog_names)), str(model.endog_names)
    while response in names:
        response += "_"
    table = pd.DataFrame(model.exog, model.data.row_labels, names).assign(**{response: model.endog})
    return table, f"{quoted(response)} ~ 0 + {' + '.join(map(quoted, names))}", np.arange(len(table))
