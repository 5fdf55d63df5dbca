"""The fast model that guides the search, against the libraries and finite differences."""

import numpy as np
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

from tests.audits.samples import fixest, formula_model, panel

FIXEST = [
    ("y ~ x + d | unit + year", {}),
    ("y ~ x | unit + area^year", {"cluster": "unit", "weights": "w"}),
    ("y ~ x | unit + year", {"cluster": ["unit", "year"]}),
    ("y ~ x | unit", {"se": "HC0"}),
    ("y ~ x + area | 0", {"se": "HC3"}),
    ("y ~ x | unit | d ~ z", {"cluster": "area", "weights": "w"}),
    ("y ~ x | d ~ z", {}),
    ("y ~ x | year | d ~ z + z2", {"se": "HC1"}),
    ("visits ~ x | unit + year", {"model": "poisson", "cluster": "unit", "weights": "w"}),
    ("won ~ x | area", {"model": "probit", "se": "HC1"}),
    ("won ~ x | year", {"model": "logit"}),
]
PLAIN = [
    *(("y", {"se": se, "weights": "w"}) for se in ("classical", "HC0", "HC1", "HC2", "HC3")),
    ("y", {"cluster": "unit"}),
    ("y", {"cluster": ["unit", "year"], "weights": "w"}),
    ("won", {"model": "logit", "cluster": "unit"}),
    ("won", {"model": "probit"}),
    ("won", {"model": "probit", "weights": "w"}),
    ("visits", {"model": "poisson", "se": "HC1"}),
]


def kept_rows(table):
    """A whole unit goes, another is left with one row, and a level of `area` goes with its units."""
    return (
        (table.unit != 3) & ((table.unit != 4) | (table.year == 2001)) & (table.area != "south")
    ).to_numpy()


def interval(model, keep):
    fit = model.over(model.table)(keep.astype(float), None)
    variance, critical = fit.spread()
    return fit.value + critical * np.sqrt(variance) * np.array([-1, 1])


@pytest.mark.parametrize(("formula", "options"), FIXEST)
def test_weights_of_zero_equal_rows_deleted_in_pyfixest(formula, options):
    table = panel(18)
    table.loc[table.unit == 0, "visits"] = 0
    keep = (kept_rows(table) | (table.unit == 7) | ((table.unit == 4) & (table.year == 2001))).to_numpy()
    oracle = fixest(table[keep], formula, **options).confint().loc["x"]
    # pyfixest's reweighting stops a step short of the fit.
    tolerance = 1e-3 if "model" in options else 1e-6
    own = interval(formula_model(table, formula, "x", **options), keep)
    assert own == pytest.approx(oracle.to_numpy(), abs=tolerance * np.ptp(oracle))


@pytest.mark.parametrize(("response", "options"), PLAIN)
def test_weights_of_zero_equal_rows_deleted_in_statsmodels(response, options):
    table, formula = panel(18), f"{response} ~ x * z + area"
    rows, kind = table[kept_rows(table)], options.get("model")
    covariance = {"cov_type": options.get("se", "classical").replace("classical", "nonrobust")}
    if "cluster" in options:
        covariance = {"cov_type": "cluster", "cov_kwds": {"groups": rows[options["cluster"]].to_numpy()}}
    if kind is None:
        oracle = smf.wls(formula, rows, weights=rows.w if "weights" in options else 1.0).fit(**covariance)
    elif "weights" in options:
        family = sm.families.Binomial(sm.families.links.Probit())
        oracle = smf.glm(formula, rows, family=family, var_weights=rows.w).fit(tol=1e-14)
    else:
        oracle = getattr(smf, kind)(formula, rows).fit(disp=0, **covariance)
    own = interval(formula_model(table, formula, "x", **options), kept_rows(table))
    assert own == pytest.approx(oracle.conf_int().loc["x"].to_numpy(), rel=1e-6)


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ x + area", {"weights": "w"}),
        ("y ~ x | unit[year] + year", {"se": "HC1"}),
        ("y ~ x | unit", {"cluster": ["unit", "year"]}),
        ("y ~ x | d ~ z", {"weights": "w"}),
        ("y ~ x | year | d ~ z", {"cluster": "unit"}),
        ("won ~ x + z", {"model": "probit"}),
        ("won ~ x + z", {"model": "logit", "cluster": "unit", "weights": "w"}),
        ("visits ~ x | year", {"model": "poisson", "se": "HC1"}),
    ],
)
def test_slopes_equal_finite_differences(formula, options):
    model, rng = formula_model(panel(), formula, "x", **options), np.random.default_rng(0)
    here, direction = rng.uniform(0.6, 1, len(model.table)), rng.normal(size=len(model.table))
    fit, up, down = (model.over(model.table)(here + step * direction, None) for step in (0, 1e-5, -1e-5))
    slopes = fit.slopes(None, True)
    assert slopes.value @ direction == pytest.approx((up.value - down.value) / 2e-5, rel=1e-5)
    assert slopes.variance @ direction == pytest.approx((up.spread()[0] - down.spread()[0]) / 2e-5, rel=1e-5)


def test_the_slope_of_an_overidentified_estimate_counts_the_first_stage():
    model = formula_model(panel(), "y ~ x | d ~ z + z2", "d")
    direction = np.random.default_rng(0).normal(size=len(model.table))
    fit, up, down = (model.over(model.table)(1 + step * direction, None) for step in (0, 1e-5, -1e-5))
    assert fit.slopes().value @ direction == pytest.approx((up.value - down.value) / 2e-5, rel=1e-6)


@pytest.mark.parametrize("formula", ["y ~ x | unit + year", "y ~ x | unit | d ~ z"])
def test_the_predicted_effect_of_one_row_is_exact(formula):
    table = panel()
    model = formula_model(table, formula, "x", weights="w")
    fit = model.over(model.table)(np.ones(len(table)), None)
    dropped, copied = fit.slopes().stepped(-1)[0, 5], fit.slopes(model.table.iloc[[5]]).stepped(1)[0, 0]
    tables = table.drop(table.index[5]), table.iloc[[*range(len(table)), 5]]
    refits = [fixest(rows, formula, weights="w").coef()["x"] for rows in tables]
    assert fit.value + np.array([dropped, copied]) == pytest.approx(refits, rel=1e-6)
