"""statsmodels, called as its formula interface would call it."""

import numpy as np
import pandas as pd
from statsmodels.discrete.discrete_model import Probit
from statsmodels.genmod import families
from statsmodels.genmod.generalized_linear_model import GLM
from statsmodels.regression.linear_model import WLS

from bilevel.arrays import Array
from bilevel.audits.formulas.design import ModelMatrices
from bilevel.audits.formulas.libraries.base import (
    LEVERAGE_POWERS,
    Counts,
    ErrorConvention,
    Library,
    LibraryFit,
    kind_of,
)
from bilevel.audits.formulas.sample import Sample, codes_of, count_levels
from bilevel.audits.formulas.specification import Specification
from bilevel.followers.learners.influence import Influence

#: Far below GLM's default, so that the fit equals that of the Newton steps of `Logit` and `Poisson`.
_DEVIANCE_TOLERANCE = 1e-13
_FAMILIES = {
    "logit": families.Binomial(),
    "probit": families.Binomial(families.links.Probit()),
    "poisson": families.Poisson(),
}


class Statsmodels(Library):
    """`WLS`, `Probit` or `GLM`. The options are `use_t`, `use_correction` and `is_glm`."""

    name = "statsmodels"

    def __init__(self, spec: Specification) -> None:
        self.spec, se, options = spec, spec.se, spec.options
        self._is_glm = spec.model != "probit" or options.get("is_glm", spec.weights is not None)
        is_corrected = se == "cluster" and options.get("use_correction", True)
        self.convention = ErrorConvention(
            kind=kind_of(se),
            estimates_noise=spec.is_linear and se == "classical",
            adjusts_rows=is_corrected or (spec.is_linear and se in ("classical", "HC1")),
            adjusts_clusters=is_corrected,
            uses_fewest_clusters=False,
            leverage_power=LEVERAGE_POWERS.get(se, 0.0) * spec.is_linear,
            uses_t=options.get("use_t", spec.is_linear and se == "classical"),
            expects_curvature=self._is_glm and se == "classical",
        )

    def fit(self, table: pd.DataFrame, design: ModelMatrices) -> LibraryFit:
        spec, table = self.spec, table.iloc[: len(design.y)]
        weights = np.ones(len(table)) if spec.weights is None else table[spec.weights].to_numpy(float)
        offset = None if spec.offset is None else table[spec.offset].to_numpy(float)
        options = {
            "cov_type": "nonrobust" if spec.se == "classical" else spec.se,
            "use_t": self.convention.uses_t,
        }
        if spec.clusters:
            groups = np.column_stack([codes_of(table[name]) for name in spec.clusters]).squeeze()
            options["cov_kwds"] = {"groups": groups, "use_correction": self.convention.adjusts_clusters}
        if spec.is_linear:
            fit = WLS(design.y, design.X, weights).fit(**options)
        elif self._is_glm:
            model = GLM(design.y, design.X, _FAMILIES[spec.model], offset=offset, var_weights=weights)
            fit = model.fit(rtol=_DEVIANCE_TOLERANCE, atol=0.0, **options)
        else:
            fit = Probit(design.y, design.X).fit(disp=False, **options)
        freedom = getattr(fit, "df_resid_inference", fit.df_resid) if fit.use_t else np.inf
        return LibraryFit(pd.Series(fit.params, design.names), fit.cov_params(), freedom)

    def count(self, sample: Sample, is_present: Array, influence: Influence, aliased: int) -> Counts:
        parameters = influence.rank
        if sample.clusters:  # Here it counts columns, aliased ones too. A level without rows has none.
            has_lost_level = any(
                count_levels(keys, is_present) <= keys.max() for keys in sample.category_keys
            )
            parameters = influence.rank + aliased if has_lost_level else sample.X.shape[1]
        clusters = tuple(count_levels(codes, is_present) for codes in sample.clusters)
        return Counts(int(is_present.sum()), parameters, clusters)
