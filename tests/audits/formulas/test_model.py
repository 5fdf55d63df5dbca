"""Whole audits of the regressions that economists run, held against their own library before and after."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

import bilevel as bl
from tests.audits.samples import assert_same_estimate, fewest, fixest, formula_model, panel, trial


@pytest.mark.parametrize(
    ("formula", "term", "options", "attack"),
    [
        ("y ~ x + d | unit + year", "d", {"cluster": "unit"}, {"goal": "significance", "groups": "unit"}),
        ("y ~ x | area^year", "x", {"se": "HC1"}, {"threat": "insert"}),
        ("y ~ x | year | d ~ z", "d", {"cluster": "unit", "weights": "w"}, {}),
        ("y ~ x | d ~ z + z2", "d", {}, {"threat": "edit", "goal": "significance"}),
        ("visits ~ x | area", "x", {"model": "poisson", "cluster": "unit"}, {}),
        ("won ~ x | area", "x", {"model": "logit"}, {"threat": "flip"}),
    ],
)
def test_a_finding_holds_in_pyfixest(formula, term, options, attack):
    found = bl.audit(panel(), formula, term=term, effort=0.03, **options, **attack)
    assert_same_estimate(found.before, fixest(panel(), formula, **options), term)
    assert_same_estimate(found.after, fixest(found.attacked, formula, **options), term)
    assert found.after.p_value > 0.05 if "goal" in attack else found.after < 0 < found.before
    assert found.count >= found.lower_bound >= 1


@pytest.mark.parametrize("options", [{}, {"cluster": "unit", "weights": "w"}])
def test_trends_that_are_partialled_out_equal_those_given_as_columns(monkeypatch, options):
    table = panel().assign(t=lambda table: table.year - 2002)
    oracle = fixest(table, "y ~ x + i(unit, t) | unit + year | d ~ z", **options)
    for most in (300, 0):
        monkeypatch.setattr("bilevel.audits.formulas.libraries.with_pyfixest._MOST_TREND_COLUMNS", most)
        model = formula_model(table, "y ~ x | unit[year] + year | d ~ z", "d", **options)
        assert_same_estimate(model.before, oracle, "d")


def test_trends_in_calendar_years_keep_their_significance():
    table, formula = panel(20, 10), "y ~ x + C(unit):year | unit + year"
    before = formula_model(table, formula, "x", cluster="unit").before
    assert_same_estimate(before, fixest(table, formula, cluster="unit"), "x")
    assert before.p_value < 1e-3


def test_an_event_study_keeps_its_reference_year_for_other_rows():
    table, formula = panel(), "y ~ i(year, x, ref=2000) | unit"
    model = formula_model(table, formula, "year::2002:x")
    assert_same_estimate(model.before, fixest(table, formula), "year::2002:x")
    assert np.array_equal(model.regression.encode(model.table[7:10]).X, model.regression.sample.X[7:10])


def test_a_declared_level_without_rows_is_no_obstacle_to_a_probit():
    table = panel().astype({"area": "category"}).query("area != 'south'")
    oracle = smf.probit("won ~ x + area", table.astype({"area": object})).fit(disp=0)
    model = formula_model(table, "won ~ x + area", "x", "probit")
    assert_same_estimate(model.before, oracle, "x")
    assert np.array_equal(model.regression.encode(model.table).X, model.regression.sample.X)


def test_fixed_effects_are_not_counted_among_the_columns():
    rng, n = np.random.default_rng(0), 12_000
    table = pd.DataFrame({"x": rng.normal(size=n), "y": rng.normal(size=n), "unit": np.arange(n) // 3})
    assert bl.audit(table, "y ~ x | unit", term="x", time_limit=0).n_rows == n
    with pytest.raises(bl.TooLargeError, match=r"after \|"):
        bl.audit(table, "y ~ x + C(unit)", term="x")


@pytest.mark.parametrize("kind", ["linear", "logit"])
def test_rows_of_weight_zero_count_as_they_do_in_statsmodels(kind):
    table = panel().assign(w=lambda table: table.w * (table.unit > 1))
    if kind == "linear":
        oracle = smf.wls("y ~ x", table, weights=table.w).fit(
            cov_type="cluster", cov_kwds={"groups": table.unit}
        )
        model = formula_model(table, "y ~ x", "x", cluster="unit", weights="w")
    else:
        oracle = smf.glm("won ~ x", table, family=sm.families.Binomial(), var_weights=table.w).fit(tol=1e-13)
        model = formula_model(table, "won ~ x", "x", "logit", weights="w")
    assert_same_estimate(model.before, oracle, "x")


@pytest.mark.parametrize(
    ("change", "formula", "cause"),
    [
        ({"z": lambda t: 1.7e9 + t.z}, "y ~ x + z", "statsmodels gives .* 'z' reaches 1.7e\\+09"),
        ({"z": lambda t: 1e-7 * t.z}, "y ~ x + z | unit", "pyfixest gives .* 'z' varies by only"),
    ],
)
def test_the_audit_stops_where_the_library_disagrees_with_an_exact_fit(change, formula, cause):
    with pytest.raises(bl.DataError, match=cause):
        bl.audit(panel().assign(**change), formula, term="x")


def _with_gap():
    table = panel().rename(index="r{}".format)
    return table.assign(x=table.x.mask(table.index == table.index[4]))


FITS = {
    "clustered": lambda t: smf.wls("y ~ x + area", t, weights=t.w).fit(
        cov_type="cluster", cov_kwds={"groups": t.dropna().unit}, use_t=True
    ),
    "gaussian": lambda t: smf.glm("y ~ x", t, var_weights=t.w).fit(cov_type="HC1"),
    "probit": lambda t: smf.probit("won ~ x + z", t).fit(disp=0),
    "exposure": lambda t: smf.poisson("visits ~ x", t, exposure=t.w).fit(disp=0, cov_type="HC0"),
    "arrays": lambda t: sm.OLS(t.dropna().y, sm.add_constant(t.dropna()[["x", "z"]])).fit(cov_type="HC3"),
    "pyfixest": lambda t: fixest(t, "y ~ x | unit | d ~ z", cluster="area", weights="w"),
}


@pytest.mark.parametrize("kind", FITS)
def test_a_fitted_result_is_audited_as_it_was_fitted(kind):
    table = _with_gap()
    result = FITS[kind](table)
    found = bl.audit(
        result, *[table] * (kind == "pyfixest"), term="x", goal="significance", alpha=0.5, effort=0.02
    )
    assert found.count
    assert_same_estimate(found.before, result, "x")
    assert_same_estimate(found.after, FITS[kind](table.drop(index=found.rows)), "x")


@pytest.mark.parametrize("formula", ["y ~ x + C(id)", "y ~ x | id"])
def test_long_ids_beside_a_gap_stay_apart(formula):
    table = panel()
    table["id"] = (table.unit.astype("Int64") + 10**18).mask(table.index == table.index[0])
    expected = smf.ols("y ~ x + C(unit)", table[1:]).fit().params["x"]
    assert formula_model(table, formula, "x").before == pytest.approx(expected)
    with pytest.raises(bl.DataError, match="too long for floating point"):
        formula_model(table.assign(id=table.id.astype(object).where(table.id.notna(), np.nan)), formula, "x")
    with pytest.raises(bl.DataError, match="too long for floating point"):
        bl.audit(table, "y ~ x", term="x", groups=table.unit + 1e18)


@pytest.mark.parametrize(("threat", "formula"), [("insert", "visits ~ x"), ("edit", "visits ~ x + w")])
def test_written_rows_keep_the_column_that_an_exposure_is_made_from(threat, formula):
    def fit(table):
        return smf.poisson(formula, table, exposure=table.w).fit(disp=0)

    found = bl.audit(fit(panel()), term="x", threat=threat, effort=0.02)
    assert_same_estimate(found.after, fit(found.attacked), "x")


def test_a_result_that_cannot_be_repeated_is_refused():
    table = panel()
    result, uncorrected = smf.ols("y ~ x", table).fit(), {"groups": table.unit, "df_correction": False}
    for subject, options, cause in [
        (result, {"se": "HC1"}, "has its own"),
        (result.model, {}, "not been fitted"),
        (result.model.fit(cov_type="HAC", cov_kwds={"maxlags": 1}), {}, "HAC errors"),
        (result.model.fit(cov_type="cluster", cov_kwds=uncorrected, use_t=True), {}, "df_correction"),
        (smf.quantreg("y ~ x", table).fit(), {}, "QuantReg"),
        (fixest(table, "y + d ~ x"), {}, "one fitted model"),
    ]:
        with pytest.raises(bl.InputError, match=cause):
            bl.audit(subject, term="x", **options)
    table["y"] += table.x
    with pytest.raises(bl.DataError, match="changed since"):
        bl.audit(result, term="x")


@pytest.mark.parametrize("term", ["x - 2 * area[T.north]", {"x": 1, "area[T.north]": -2}])
def test_a_contrast_is_tested_against_a_threshold(term):
    table, formula = panel(), "y ~ x + area"
    found = bl.audit(table, formula, term=term, threshold=5, goal="significance", effort=0.02)
    for estimate, rows in (found.before, table), (found.after, found.attacked):
        test = smf.ols(formula, rows).fit().t_test("x - 2 * area[T.north] = 5")
        assert (estimate, estimate.se, estimate.p_value) == pytest.approx(
            (test.effect[0], test.sd[0, 0], float(test.pvalue))
        )
    assert found.before.p_value < 0.05 < found.after.p_value


def test_a_null_result_is_made_significant_with_the_fewest_rows_on_either_side():
    table = trial(9, 3, effect=0)
    X, y = sm.add_constant(table[["w"]].to_numpy()), table.y.to_numpy()

    def is_significant(rows):
        return sm.OLS(np.delete(y, rows), np.delete(X, rows, axis=0)).fit().pvalues[1] < 0.05

    found = bl.audit(table, "y ~ w", term="w", goal="significant")
    assert found.count == found.lower_bound == fewest(range(9), is_significant, 6) > 0
    assert is_significant(found.positions)


def test_poisson_and_probit_predictions_cross_a_mean_and_a_probability():
    table, point = panel(), pd.DataFrame({"x": [0.0]})
    for model, response, threshold in ("poisson", "visits", 1.4), ("probit", "won", 0.45):
        options = {"goal": "prediction", "point": point, "threshold": threshold}
        found = bl.audit(table, f"{response} ~ x", model=model, effort=0.02, **options)
        fits = [getattr(smf, model)(f"{response} ~ x", rows).fit(disp=0) for rows in (table, found.attacked)]
        assert np.prod([fit.predict(point)[0] - threshold for fit in fits]) < 0
        assert found.after == pytest.approx(fits[1].params.Intercept)


def test_card_and_krueger_as_a_panel(data_dir):
    stores = pd.read_csv(data_dir / "card_krueger.csv")
    table = pd.concat(
        [stores.assign(fte=stores.fte_before, after=0), stores.assign(fte=stores.fte_after, after=1)]
    )
    model = formula_model(
        table.assign(did=table.nj * table.after), "fte ~ did | store + after", "did", cluster="store"
    )
    assert (model.before, model.before.p_value) == pytest.approx((2.75, 0.040), abs=1e-3)


def test_cards_estimate_flips_with_no_more_rows_than_greedy_removal(data_dir):
    table = pd.read_csv(data_dir / "card.csv")
    formula = "lwage ~ exper + expersq + black + south + smsa | educ ~ nearc4"
    found = bl.audit(table, formula, term="educ", se="HC1", effort=0.2)
    assert (found.before, found.before.se) == pytest.approx((0.13229, 0.04858), abs=1e-5)
    assert found.count <= 43
    assert fixest(found.attacked, formula).coef()["educ"] < 0
