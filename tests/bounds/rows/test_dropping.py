"""The bound on dropped rows: never above brute force, and at least what the published bounds prove."""

import cvxpy as cp
import formulaic
import numpy as np
import pandas as pd
import pytest

import bilevel as bl
from bilevel.bounds.rows.dropping import DropGoal, fewest_drops
from bilevel.followers.learners.fixed_effects import Effect
from tests.bounds.rows import sweep


def test_no_bound_is_above_brute_force_and_many_are_exact():
    counts, false = sweep.outcomes(range(20))
    assert false == []
    assert counts["exact"] > counts["below"] / 2


def sign_flip(X, y, column, most, effects=()):
    dense = np.hstack([X, *(effect.matrix().toarray() for effect in effects)])
    side = np.sign(np.linalg.lstsq(dense, y)[0][column])
    return fewest_drops(X, y, DropGoal(side * np.eye(X.shape[1])[column], effects=effects), most).bound


def test_a_default_solve_proves_more_than_acre_on_gaussian_rows():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2000, 50))
    y = 0.2 * X[:, 0] + X[:, 1:] @ rng.normal(size=49) + rng.normal(size=2000)
    ols = bl.OLS(X, y, sample_weight=1 - (drop := cp.Variable(2000, boolean=True)))
    result = bl.Problem(cp.Minimize(cp.sum(drop)), [ols, ols.coef[0] <= 0]).solve(max_refits=4, max_subsets=0)
    # ACRE proves 54.
    assert 78 <= result.bound <= result.value


def test_a_country_of_eight_rows_does_not_end_the_bound(data_dir):
    table = pd.read_csv(data_dir / "nightlights.csv").dropna()
    X = table[["lndn13_fiw", "fiw", "fiw2", "lndn13"]].to_numpy()
    effects = [Effect(pd.factorize(table[name])[0]) for name in ("year", "countrycode")]
    # OHARE proves 29, and 110 rows suffice.
    assert 29 <= sign_flip(X, table.lngdp14.to_numpy(), 0, 110, effects) <= 110


@pytest.mark.parametrize("seed", [None, 0])
def test_indicator_columns_are_found_in_any_order(data_dir, seed):
    formula = "st_icpsr_MI_rate_black ~ vra2_x_post1965 + st_census_urban_perc + C(state) + C(year)"
    y, X = formulaic.model_matrix(formula, pd.read_csv(data_dir / "eubank_fresh.csv"))
    X = X if seed is None else X.sample(frac=1, axis=1, random_state=seed)
    column = X.columns.get_loc("vra2_x_post1965")
    # OHARE proves 13, and 28 rows suffice.
    assert 13 <= sign_flip(X.to_numpy(float), y.to_numpy(float).ravel(), column, 28) <= 28


def test_rows_that_are_alone_in_a_level_cost_nothing():
    rng = np.random.default_rng(0)
    X, unit, period = rng.normal(size=(200, 2)), np.arange(200) // 10, np.arange(200) % 10
    y = X.sum(axis=1) + rng.normal(size=200)
    plain = sign_flip(X[2:], y[2:], 0, 100, [Effect(unit[2:]), Effect(period[2:])])
    unit[0], period[1] = 20, 10
    assert sign_flip(X, y, 0, 100, [Effect(unit), Effect(period)]) == plain > 5
