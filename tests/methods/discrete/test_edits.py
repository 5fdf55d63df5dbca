"""At most B edited rows, against a continuous solve or a grid for every set of rows."""

import itertools

import cvxpy as cp
import numpy as np
import pytest

import bilevel as bl
from tests.methods.discrete import oracles

ROWS, BUDGET, LIMIT = 7, 2, 1.5


def linear_fit(kind, X):
    """Return the matrix that takes responses to (coef, intercept)."""
    return np.array([oracles.fit(kind, X, unit, np.ones(len(X))) for unit in np.eye(len(X))]).T


def by_helper(delta):
    budget = bl.at_most_rows(delta, BUDGET, LIMIT)
    return budget.pick, budget


def by_hand(delta):
    pick = cp.Variable(ROWS, boolean=True)
    return pick, [cp.abs(delta) <= LIMIT * pick, cp.sum(pick) <= BUDGET]


def two_sided(delta):
    pick = cp.Variable(ROWS, boolean=True)
    return pick, [delta <= LIMIT * pick, -LIMIT * pick <= delta, np.ones(ROWS) @ pick <= BUDGET]


def by_what_stays(delta):
    stays = cp.Variable(ROWS, boolean=True)
    return 1 - stays, [cp.abs(delta) <= LIMIT * (1 - stays), cp.sum(stays) >= ROWS - BUDGET]


SPELLINGS = by_helper, by_hand, two_sided, by_what_stays
QUESTIONS = {
    "damage": lambda coef, delta, count, aim: (coef[0], []),
    "fewest": lambda coef, delta, count, aim: (count, [coef[0] <= aim]),
    "squared": lambda coef, delta, count, aim: (cp.sum_squares(delta), [coef[0] <= aim]),
    "absolute": lambda coef, delta, count, aim: (cp.norm1(delta), [coef[0] <= aim]),
    "soft": lambda coef, delta, count, aim: (cp.sum_squares(coef) + 0.01 * cp.sum_squares(delta), []),
    "priced": lambda coef, delta, count, aim: (cp.sum_squares(coef) + 0.05 * count, []),
}


@pytest.mark.parametrize(("seed", "question"), list(enumerate(QUESTIONS)))
def test_response_edits_equal_a_convex_solve_for_each_set(seed, question):
    kind, spelling = ("ols", "ridge")[seed % 2], SPELLINGS[seed % 4]
    X, y = oracles.table(kind, ROWS, 2, seed)
    solver, delta = linear_fit(kind, X), cp.Variable(ROWS)
    aim = solver[0] @ y - 0.8 * LIMIT * np.sort(np.abs(solver[0]))[-BUDGET:].sum()

    opened = cp.Parameter(ROWS, nonneg=True)
    objective, goals = QUESTIONS[question](solver[:-1] @ (y + delta), delta, cp.sum(opened), aim)
    plain, values = cp.Problem(cp.Minimize(objective), [cp.abs(delta) <= LIMIT * opened, *goals]), []
    for opened.value in oracles.indicators(ROWS, BUDGET):
        values.append(plain.solve("CLARABEL"))

    model, (pick, limits) = oracles.learner(kind, X, y + delta), spelling(delta)
    objective, goals = QUESTIONS[question](model.coef, delta, cp.sum(pick), aim)
    result = bl.Problem(cp.Minimize(objective), [model, *limits, *goals]).solve()
    assert (result.status, result.value) == ("optimal", pytest.approx(min(values), rel=1e-5))
    assert result.bound <= min(values) + 1e-7
    assert np.abs(delta.value).max() <= LIMIT
    np.testing.assert_array_equal(delta.value != 0, pick.value == 1)


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("options", [{}, {"max_subsets": 0}], ids=["proved", "searched"])
def test_the_largest_loss_is_that_of_the_best_corner(spelling, options):
    (X, y), validation = oracles.table("ols", ROWS, 2, 1), oracles.table("ols", 20, 2, 2)
    solver, edited = linear_fit("ols", X), cp.Variable(ROWS)
    corners = [c for c in itertools.product((-LIMIT, 0, LIMIT), repeat=ROWS) if np.count_nonzero(c) <= BUDGET]
    best = max(oracles.loss("ols", solver @ (y + corner), *validation) for corner in corners)
    ols = bl.OLS(X, edited)
    result = bl.Problem(cp.Maximize(ols.loss(*validation)), [ols, *spelling(edited - y)[1]]).solve(**options)
    assert (result.status, result.value) == ("feasible" if options else "optimal", pytest.approx(best))


def test_edits_that_cannot_reach_the_goal_are_infeasible():
    X, y = oracles.table("ols", ROWS, 2, 0)
    row, delta = linear_fit("ols", X)[0], cp.Variable(ROWS)
    least = row @ y - LIMIT * np.sort(np.abs(row))[-BUDGET:].sum()
    ols = bl.OLS(X, y + delta)
    problem = bl.Problem(cp.Minimize(cp.norm1(delta)), [ols, *by_hand(delta)[1], ols.coef[0] <= least - 1e-3])
    assert problem.solve().status == "infeasible"


def test_many_rows_are_edited_as_sorting_says():
    X, y = oracles.table("ols", 500, 3, 0)
    row, delta = np.linalg.pinv(np.column_stack([X, np.ones(500)]))[0], cp.Variable(500)
    gains = np.sort(np.maximum(row * (y - y.min()), row * (y - y.max())))[::-1]
    ols, budget = bl.OLS(X, y + delta), bl.at_most_rows(delta, None, (y.min() - y, y.max() - y))
    result = bl.Problem(cp.Minimize(cp.sum(budget.pick)), [ols, budget, ols.coef[0] <= 0]).solve()
    assert (result.status, result.value) == ("optimal", 1 + np.searchsorted(np.cumsum(gains), row @ y))


@pytest.mark.parametrize("kind", oracles.KINDS)
def test_feature_edits_are_as_good_as_a_grid_on_each_row(kind):
    X, y = oracles.table(kind, ROWS, 2, 0)
    steps = list(itertools.product((-LIMIT, 0, LIMIT), repeat=2))
    grid = [X + np.outer(row, step) for row in np.eye(ROWS) for step in steps]
    best = min(oracles.fit(kind, edited, y, np.ones(ROWS))[0] for edited in grid)
    delta, pick = cp.Variable(X.shape), cp.Variable(ROWS, boolean=True)
    model, limits = (
        oracles.learner(kind, X + delta, y),
        [cp.abs(delta) <= LIMIT * pick[:, None], cp.sum(pick) <= 1],
    )
    result = bl.Problem(cp.Minimize(model.coef[0]), [model, *limits]).solve(max_refits=8)
    assert result.value <= best + 1e-5
    assert result.value == pytest.approx(oracles.fit(kind, X + delta.value, y, np.ones(ROWS))[0], abs=1e-5)
    assert result.status == "feasible", "each set's solve is only local"
    np.testing.assert_array_equal(delta.value.any(axis=1), pick.value == 1)


def test_a_limit_of_zero_protects_a_column_and_the_budget_may_be_a_parameter():
    X, y = oracles.table("ridge", ROWS, 2, 0)
    edited, rows = cp.Variable(X.shape), cp.Parameter(nonneg=True)
    ridge = bl.Ridge(edited, y)
    problem = bl.Problem(cp.Minimize(ridge.coef[0]), [ridge, bl.at_most_rows(edited - X, rows, [1.0, 0.0])])
    for rows.value in (0, 2):
        problem.solve()
        assert np.count_nonzero(edited.value != X, axis=0).tolist() == [rows.value, 0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.zeros(3), 1, 1.0), "affine cvxpy expression"),
        ((cp.Variable(), 1, 1.0), "one row for each row"),
        ((cp.Variable(3), -1, 1.0), "whole number"),
        ((cp.Variable(3), 1.5, 1.0), "whole number"),
        ((cp.Variable(3), 1, np.inf), "finite"),
        ((cp.Variable(3), 1, (1.0, 2.0)), "lower ≤ 0 ≤ upper"),
        ((cp.Variable((3, 2)), 1, np.ones(3)), r"limit\[:, None\]"),
    ],
)
def test_the_helper_names_a_bad_argument(arguments, message):
    with pytest.raises(bl.InputError, match=message):
        bl.at_most_rows(*arguments)


@pytest.mark.parametrize("limit", [1e3, 1e12])
@pytest.mark.parametrize("effort", ["squared", "absolute"])
def test_a_huge_limit_proves_nothing_false(effort, limit):
    X, y = oracles.table("ols", 12, 2, 2)
    solver, target, delta = linear_fit("ols", X)[:2], np.array([0.0, -1.0]), cp.Variable(12)
    pairs = itertools.combinations(range(12), 2)
    edits = np.array([np.linalg.solve(solver[:, pair], target - solver @ y) for pair in pairs])
    best = np.sum(edits**2 if effort == "squared" else np.abs(edits), axis=1).min()
    ols, objective = bl.OLS(X, y + delta), cp.sum_squares(delta) if effort == "squared" else cp.norm1(delta)
    problem = bl.Problem(cp.Minimize(objective), [ols, ols.coef == target, bl.at_most_rows(delta, 2, limit)])
    result = problem.solve()
    assert (result.status, result.value) == ("optimal", pytest.approx(best, rel=1e-5))


def test_a_row_is_tried_at_the_end_of_its_range_that_the_slope_points_away_from():
    rng = np.random.default_rng(37)
    X, X_val = rng.normal(size=(2, 10, 2))
    y, y_val = X @ rng.normal(size=2) + rng.normal(size=10), rng.normal(size=10)

    def loss(row, change):
        edited = X + change * np.outer(np.arange(10) == row, [1, 0])
        theta = oracles.fit("ols", edited, y, np.ones(10))
        return np.mean((X_val @ theta[:-1] + theta[-1] - y_val) ** 2)

    delta = cp.Variable(X.shape)
    ols = bl.OLS(X + delta, y)
    result = bl.Problem(cp.Maximize(ols.loss(X_val, y_val)), [ols, bl.at_most_rows(delta, 1, [3, 0])]).solve()
    assert result.value >= max(loss(row, change) for row in range(10) for change in range(-3, 4)) - 1e-9


LINKS = {
    "difference": lambda change, room: cp.abs(change) - room <= 0,
    "quotient": lambda change, room: cp.abs(change) / 1e6 <= room / 1e6,
    "squares": lambda change, room: cp.square(change) <= 1e3 * room,
    "row maximum": lambda change, room: cp.max(cp.abs(change[:, None]), axis=1) <= room,
    "row norm": lambda change, room: cp.norm(change[:, None], "inf", axis=1) <= room,
}


@pytest.mark.parametrize("link", LINKS)
def test_every_spelling_of_a_link_holds_unpicked_rows_exactly(link):
    X, y = np.split(np.random.default_rng(0).normal(size=(9, 3)), [2], axis=1)
    slopes = np.linalg.pinv(np.column_stack([X, np.ones(9)]))[0]
    delta, pick = cp.Variable(9), cp.Variable(9, boolean=True)
    ols = bl.OLS(X, y.ravel() + delta)
    limits = [LINKS[link](delta, 1e3 * pick), cp.sum(pick) <= 2]
    result = bl.Problem(cp.Minimize(cp.sum_squares(delta)), [ols, ols.coef[0] == 0, *limits]).solve()
    assert (result.status, result.method, np.count_nonzero(delta.value)) == ("optimal", "discrete", 2)
    assert result.value == pytest.approx((slopes @ y.ravel()) ** 2 / np.sort(slopes**2)[-2:].sum(), rel=1e-5)


@pytest.mark.parametrize("unit", [1e-8, 1e9])
def test_the_proof_for_response_edits_does_not_depend_on_their_unit(unit):
    def solve(unit):
        X, y = np.split(np.random.default_rng(1).normal(size=(9, 3)), [2], axis=1)
        edited = cp.Variable(9)
        ols, change = bl.OLS(X, edited), edited - unit * y.ravel()
        goals = [ols.coef >= unit, bl.at_most_rows(change, 2, 1e3 * unit)]
        return bl.Problem(cp.Minimize(cp.norm1(change) / unit), [ols, *goals]).solve()

    result = solve(unit)
    assert (result.status, result.value) == ("optimal", pytest.approx(solve(1.0).value, rel=1e-6))
