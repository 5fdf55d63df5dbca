"""Audits of formulas, held against statsmodels' own formula interface and brute force."""

from itertools import combinations_with_replacement, product

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

import bilevel as bl
from tests.audits.samples import assert_same_estimate, fewest, greedy_removal, overturned, refit, trial


@pytest.mark.parametrize(
    ("goal", "threat", "se", "model", "weights"),
    [
        ("sign", "drop", "classical", "linear", "w"),
        ("significance", "drop", "cluster", "linear", "w"),
        ("opposite", "drop", "HC1", "linear", None),
        ("sign", "edit", "classical", "linear", None),
        ("significance", "edit", "cluster", "linear", "w"),
        ("significance", "insert", "HC1", "linear", "w"),
        ("sign", "flip", "classical", "logit", None),
        ("significance", "drop", "cluster", "logit", None),
        ("significance", "insert", "HC1", "logit", None),
    ],
)
def test_a_finding_holds_in_statsmodels_after_export(tmp_path, goal, threat, se, model, weights):
    table, formula = (
        trial(70, effect=1.3),
        f"{'won' if model == 'logit' else 'y'} ~ t + x * np.log(age) + region",
    )
    untouched, cluster = table.copy(), "village" if se == "cluster" else None
    found = bl.audit(
        table,
        formula,
        term="t",
        goal=goal,
        threat=threat,
        se=se,
        cluster=cluster,
        model=model,
        weights=weights,
        effort=0.1,
    )
    found.save(tmp_path / "attacked.csv")
    attacked = pd.read_csv(tmp_path / "attacked.csv", index_col=0)
    before, after = (refit(rows, formula, se, weights, model) for rows in (table, attacked))
    assert_same_estimate(found.before, before, "t")
    assert_same_estimate(found.after, after, "t")
    assert overturned(goal, before, after, "t")
    assert 1 <= found.lower_bound <= len(found.rows) == found.count
    shared = table.index.intersection(attacked.index)
    differs = ~np.isclose(
        table.loc[shared].select_dtypes("number"), attacked.loc[shared].select_dtypes("number")
    )
    edited = shared[differs.any(axis=1) | (table.region[shared] != attacked.region[shared])]
    assert set(found.rows) == {*edited, *table.index.symmetric_difference(attacked.index)}
    assert found.curve.estimate.iloc[[0, -1]].tolist() == [found.before, found.after]
    assert list(found.row_ranking.index[: found.count]) == found.rows
    assert found.row_ranking.index.is_unique
    pd.testing.assert_frame_equal(table, untouched)


@pytest.mark.parametrize(
    ("goal", "se"), [("sign", "classical"), ("significance", "HC1"), ("opposite", "HC1")]
)
def test_small_tables_equal_brute_force(goal, se):
    table = trial(10, 1, effect=0)
    table["y"] += 1.2 * table.x * (goal == "significance")
    X, y = sm.add_constant(table[["x"]]).to_numpy(), table.y.to_numpy()

    def fit(rows):
        return sm.OLS(np.delete(y, rows), np.delete(X, rows, axis=0)).fit(
            cov_type={"HC1": "HC1"}.get(se, "nonrobust")
        )

    least = fewest(range(10), lambda rows: overturned(goal, fit([]), fit(rows), 1), 5)
    found = bl.audit(table, "y ~ x", term="x", goal=goal, se=se, max_rows=5)
    assert (found.count, found.status) == (least, "infeasible" if least is None else "optimal")
    assert found.lower_bound == (6 if least is None else least)


@pytest.mark.parametrize("threat", ["drop", "flip"])
def test_a_logit_equals_brute_force(threat):
    table = trial(16, seed=6)
    X, y = sm.add_constant(table[["w"]]).to_numpy(), table.won.to_numpy()

    def slope(rows):
        picked = np.isin(np.arange(16), rows)
        data = (y[~picked], X[~picked]) if threat == "drop" else (y ^ picked, X)
        return sm.Logit(*data).fit(disp=0).params[1]

    first = slope([])
    found = bl.audit(table, "won ~ w", term="w", model="logit", threat=threat)
    assert found.count == found.lower_bound == fewest(range(16), lambda rows: slope(rows) * first < 0, 3)


@pytest.mark.parametrize(("seed", "threat"), [(2, "edit"), (4, "insert")])
def test_written_rows_do_as_well_as_the_best_corners_of_the_ranges(seed, threat):
    table = trial(14, seed).assign(y=lambda table: table.y + 0.8 * table.x)
    cells = table[["t", "x", "y"]].to_numpy()
    corners = np.array(list(product(*zip(cells.min(axis=0), cells.max(axis=0), strict=True))))

    def slope(rows):
        return np.linalg.lstsq(np.c_[np.ones(len(rows)), rows[:, :2]], rows[:, 2])[0][2]

    def works(rows):
        kept = np.delete(cells, rows, axis=0) if threat == "edit" else cells
        written = combinations_with_replacement(corners, len(rows))
        return any(slope(np.vstack([kept, *new])) * slope(cells) < 0 for new in written)

    found = bl.audit(table, "y ~ t + x", term="x", threat=threat)
    assert found.lower_bound <= found.count <= fewest(range(14 if threat == "edit" else 3), works, 3)


def test_weights_and_clusters_may_be_values_or_index_levels():
    table = trial(40)
    panel = table.drop(columns="w").set_index("village", append=True)
    found = bl.audit(panel, formula="y ~ t", term="t", weights=table.w.to_numpy(), cluster="village")
    assert_same_estimate(found.before, refit(table, "y ~ t", "cluster", "w"), "t")
    assert_same_estimate(
        found.after, refit(table.drop(table.index[found.positions]), "y ~ t", "cluster", "w"), "t"
    )


def test_the_worst_loss_is_proved_on_a_small_table():
    table, held_out = trial(12), trial(20, seed=1)
    held_out.loc["h0", "x"] = np.nan
    losses = [
        ((refit(table.drop(row), "y ~ x").predict(held_out) - held_out.y) ** 2).mean() for row in table.index
    ]
    found = bl.audit(table, "y ~ x", goal="loss", validation=held_out, max_rows=1)
    assert (found.status, found.after) == ("optimal", pytest.approx(max(losses)))
    assert found.notes == ("Validation rows left out for a missing value: 1.",)


def test_ctrl_c_in_one_solve_ends_the_whole_search(monkeypatch):
    presses = []

    def press(*_):
        presses.append(1)
        raise KeyboardInterrupt

    monkeypatch.setattr("bilevel.audits.search.moves.SlackResponse.toggled", press)
    found = bl.audit(trial(effect=3), "y ~ t + x", term="t", threat="insert")
    assert (found.status, len(presses)) == ("not_found", 1)
    assert "cut short" in found.notes[0]


def test_whole_groups_are_dropped_and_counted():
    table = trial(64, seed=3, effect=0.3)
    before = refit(table, "y ~ t")
    least = fewest(
        range(8),
        lambda gone: overturned("sign", before, refit(table[~table.village.isin(gone)], "y ~ t"), "t"),
        6,
    )
    found = bl.audit(table, "y ~ t", term="t", groups="village")
    assert found.lower_bound == len(found.groups) == least
    assert set(found.rows) == set(table.index[table.village.isin(found.groups)])


def test_a_stateful_transform_is_refitted_and_its_bound_holds():
    table, formula = trial(9, seed=4, effect=0.3), "y ~ t + t:I(x - x.mean())"
    X, y = table[["t", "x"]].to_numpy(), table.y.to_numpy()

    def slope(gone):
        t, x = np.delete(X, gone, axis=0).T
        coef, _, rank, _ = np.linalg.lstsq(np.c_[np.ones(len(t)), t, t * (x - x.mean())], np.delete(y, gone))
        return coef[1] if rank == 3 else np.nan

    found = bl.audit(table, formula, term="t", max_rows=3)
    assert found.count == found.lower_bound == fewest(range(9), lambda gone: slope(gone) * slope([]) < 0, 3)
    assert found.after == pytest.approx(slope(found.positions))
    centred = bl.audit(trial(40), "y ~ t * center(x)", term="t", max_rows=12, effort=0.1)
    assert centred.after == pytest.approx(refit(centred.attacked, "y ~ t * center(x)").params["t"])


@pytest.mark.parametrize("threat", ["edit", "insert"])
def test_new_cells_keep_to_range_and_type_and_protected_columns_stay(threat):
    table = trial(40, effect=1.2).astype({"region": "category", "age": "uint8", "t": bool})
    found = bl.audit(
        table,
        "y ~ t + age + x + region",
        term="t",
        threat=threat,
        protect=["x"],
        ranges={"y": (-3, 3)},
        effort=0.1,
    )
    new = found.attacked.loc[found.rows]
    assert new.age.between(table.age.min(), table.age.max()).all()
    assert new.x.isin(table.x).all()
    columns = ["t", "age", "region", "y"]
    assert list(found.attacked[columns].dtypes) == list(table[columns].dtypes)
    assert new.y[~new.y.isin(table.y)].between(-3, 3).all()
    assert found.attacked.x[table.index].equals(table.x)
    assert found.column_ranking.index[0] in ("y", "t")


def test_response_edits_are_proved_least():
    table = trial(60, effect=1.5)
    found = bl.audit(table, "y ~ t + x", term="t", threat="edit", protect=["t", "x"])
    pull = np.linalg.pinv(np.c_[np.ones(60), table.t, table.x])[1]
    best = np.sort(np.minimum(pull * (table.y.min() - table.y), pull * (table.y.max() - table.y)))
    assert (found.status, found.count) == ("optimal", 1 + np.argmax(pull @ table.y + np.cumsum(best) < 0))
    assert set(found.changes.column) == {"y"}


def test_predictions_and_losses():
    table, held_out = trial(), trial(40, seed=1)
    point = {"t": 1, "x": 0.2, "region": "east"}
    found = bl.audit(table, "y ~ t + x + region", goal="prediction", point=point, threshold=0.3)
    predicted = [
        refit(rows, "y ~ t + x + region").predict(pd.DataFrame([point])).item()
        for rows in (table, found.attacked)
    ]
    assert [found.before, found.after] == pytest.approx(predicted)
    assert predicted[0] > 0.3 > predicted[1]
    found = bl.audit(
        table,
        "won ~ t + x",
        model="logit",
        goal="loss",
        validation=held_out,
        threat="flip",
        increase=0.1,
        effort=0.05,
    )
    chance = refit(found.attacked, "won ~ t + x", model="logit").predict(held_out)
    assert found.after == pytest.approx(-np.mean(np.log(np.where(held_out.won, chance, 1 - chance))))
    assert found.after > 1.1 * found.before


def test_missing_rows_are_counted_and_labels_are_the_tables_own():
    table = trial()
    table.loc[["h0", "h5"], "x"], table.loc["h7", "w"], table.loc["h9", "age"] = np.nan, 0.0, np.nan
    found = bl.audit(table, "y ~ t + x", term="t", weights="w")
    assert (found.left_out, found.n_rows) == (["h0", "h5", "h7"], 77)
    assert found.after == pytest.approx(
        refit(table.drop(index=found.rows), "y ~ t + x", weights="w").params["t"]
    )


def test_zero_to_rounding_is_no_flip_and_nor_is_an_empty_arm():
    # Without the 0.7 both means are 0.2.
    table = pd.DataFrame({"t": [0, 0, 1, 1, 1], "y": [0.2, 0.2, 0.2, 0.2, 0.7]})
    found = bl.audit(table, "y ~ t", term="t")
    assert (found.status, found.rows, found.after) == ("infeasible", [], None)


def test_failure_to_find_is_not_called_robust():
    found = bl.audit(trial(200, effect=5), "y ~ t + I(x**2)", term="t", threat="edit", max_rows=2, effort=0.1)
    assert (found.status, found.lower_bound) == ("not_found", 1)
    assert "does not prove" in found.verdict


def test_a_goal_that_holds_needs_no_rows():
    found = bl.audit(trial(effect=0), "y ~ t", term="t", goal="significance")
    assert (found.status, found.rows, found.lower_bound, found.after) == ("optimal", [], 0, found.before)


def test_scale_mirror_and_order_do_not_matter():
    table = trial(30)
    other = table.assign(y=-1e-9 * table.y, x=1.7e9 + 1e4 * table.x).sample(frac=1, random_state=0)
    assert (
        len({frozenset(bl.audit(rows, "y ~ t + x | region", term="t").rows) for rows in (table, other)}) == 1
    )


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ t + agee", {}, "Did you mean 'age'"),
        ("y ~ t + np.log(Age)", {}, "Did you mean 'age'"),
        ("y ~ t", {"term": "tt"}, "Did you mean 't'"),
        ("y ~ t + region", {"term": "region"}, r"region\[T.north\]"),
        ("y - x ~ t", {}, r"I\(y - x\)"),
        ("y ~ t + I(1 - t)", {}, r"t, I\(1 - t\) are collinear"),
        ("y ~ t + np.log(t)", {}, "infinite"),
        ("y ~ t + income", {}, r"'income' looks like numbers.*h3.*'\?'"),
        ("y ~ t + net pay", {}, "`net pay`"),
        ("y ~ t", {"threat": "flip"}, "class labels"),
        ("y ~ t", {"threat": "edit", "groups": "village"}, "takes no groups"),
        ("y ~ t", {"threat": "edit", "protect": ["y", "t"]}, "protected"),
        ("y ~ t", {"se": "cluster"}, "column of clusters"),
        ("y ~ t", {"goal": "loss"}, "needs a validation"),
        ("y ~ t", {"threat": "edit", "ranges": {"y": (3, -3)}}, "lower first"),
        ("y ~ t", {"term": ["t"]}, "one coefficient"),
        ("I(x > 0) ~ t + C(age)", {"model": "logit"}, "whose 'age' is .* one class"),
        ("y ~ t", {"weights": "x"}, "negative"),
        ("y ~ t", {"model": "logit"}, "two classes"),
        ("I(x > 0) ~ t + x", {"model": "logit"}, "separa"),
    ],
)
def test_bad_input_is_named(formula, options, message):
    table = trial().assign(income=[*"123?", *map(str, range(76))], **{"net pay": 1.0})
    with pytest.raises(bl.InputError, match=message):
        bl.audit(table, formula, **{"term": "t", **options})


def test_a_design_past_the_limit_is_refused_before_it_is_built():
    table = pd.DataFrame(
        {"y": np.arange(20_000.0), "a": np.arange(20_000) % 900, "b": np.arange(20_000) % 901}
    )
    with pytest.raises(bl.TooLargeError, match="limit"):
        bl.audit(table, "y ~ C(a):C(b)", term="a")


@pytest.mark.parametrize("seed", range(2))
def test_no_more_rows_than_refitting_greedy_removal(seed):
    table, formula = trial(200, seed, effect=0.6), "y ~ t + x * region + age + C(village)"
    model = smf.ols(formula, table)
    assert bl.audit(table, formula, term="t").count <= greedy_removal(
        model.exog, model.endog, model.exog_names.index("t")
    )


def test_mexico(data_dir):
    """The figures of Broderick, Giordano and Meager."""
    table = pd.read_csv(data_dir / "microcredit.csv").query("country == 'mexico'")
    found = bl.audit(
        table, "profit ~ treatment", term="treatment", goal="sign", threat="drop", se="classical"
    )
    assert (found.before, found.before.se, found.after) == pytest.approx((-4.55, 5.88, 0.398), abs=0.005)
    assert (len(found.rows), found.lower_bound, found.status) == (1, 1, "optimal")
    found = bl.audit(table, "profit ~ treatment", term="treatment", goal="opposite", effort=0.05)
    after = refit(table.drop(index=found.rows), "profit ~ treatment")
    assert len(found.rows) <= 15
    assert after.params["treatment"] > 0
    assert after.pvalues["treatment"] < 0.05


@pytest.mark.parametrize(("threat", "seed"), [("edit", 0), ("insert", 1)])
def test_written_cells_keep_to_a_range_narrower_than_the_column(threat, seed):
    table = trial(30, seed).astype({"age": "uint8"})
    ranges = {"y": (0, 1), "x": (0, 0.5), "age": (30, 40)}
    found = bl.audit(table, "y ~ t + x + age", term="x", threat=threat, ranges=ranges, effort=0.2)
    new, old = found.attacked.loc[found.rows], table.reindex(found.rows)
    for name, ends in ranges.items():
        assert (new[name].between(*ends) | (new[name] == old[name])).all()


def test_dropping_groups_that_have_fixed_effects_is_proved_least():
    table, formula = trial(144, seed=1, effect=0.4), "y ~ t + x + C(village)"
    found = bl.audit(table, formula, term="t", groups="village")
    assert found.status == "optimal"
    assert refit(table[~table.village.isin(found.groups)], formula).params["t"] == pytest.approx(found.after)


def test_a_series_in_another_order_is_not_matched_by_position():
    table = trial()
    with pytest.raises(bl.DataError, match="another order"):
        bl.audit(table, "y ~ t", term="t", weights=table.w.sort_values())


def test_an_unknown_function_is_told_where_to_go():
    with pytest.raises(bl.ModelError, match="context="):
        bl.audit(trial(), "y ~ t + mine(x)", term="t")


@pytest.mark.filterwarnings("error")
def test_a_perfect_fit_has_finite_slopes():
    table = pd.DataFrame({"x": [1.0, 1, 1, 1, 1, 1], "y": [0.0, 0, 0, 0, 3, 4]})
    assert bl.audit(table, "y ~ 0 + x", term="x", goal="opposite").count is None
