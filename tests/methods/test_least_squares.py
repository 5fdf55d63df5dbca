"""Response edits: `closed_form` and `convex`."""

import cvxpy as cp
import numpy as np
import pytest

import bilevel as bl
from tests.cases import least_squares_refit, regression

METHODS = ["closed_form", "convex"]
EFFORTS = {"l2": cp.sum_squares, "l1": cp.norm1, "norm": cp.norm}


def flatten_slope(X, y, effort, column=0, sign=1):
    delta = cp.Variable(len(y), name="delta")
    ols = bl.OLS(X, y + delta)
    return delta, bl.Problem(cp.Minimize(effort(delta)), [ols, sign * ols.coef[column] <= 0])


def plain_cvxpy(X, y, effort, column=0):
    delta, row = cp.Variable(len(y)), np.linalg.pinv(np.column_stack([X, np.ones(len(y))]))[column]
    return cp.Problem(cp.Minimize(effort(delta)), [row @ (y + delta) <= 0]).solve(solver="CLARABEL")


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("effort", EFFORTS)
@pytest.mark.parametrize("seed", range(2))
def test_matches_a_plain_cvxpy_solve(method, effort, seed):
    X, y = regression(seed=seed)
    delta, problem = flatten_slope(X, y, EFFORTS[effort])
    result = problem.solve(method)
    assert result.status == "optimal"
    assert result.value == pytest.approx(plain_cvxpy(X, y, EFFORTS[effort]), rel=1e-6)
    assert result.bound <= result.value
    assert least_squares_refit(X, y + delta.value)[0] <= 1e-8


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("effort", "value"), [(cp.sum_squares, 898.1475), (cp.norm1, 175.62)])
def test_lake_mendota(data_dir, method, effort, value):
    delta, problem = flatten_slope(*bl.datasets.mendota(), effort, sign=-1)
    result = problem.solve(method)
    assert (result.status, round(result.value, 4)) == ("optimal", value)
    assert effort is cp.sum_squares or np.flatnonzero(delta.value).tolist() == [100]


@pytest.mark.parametrize("solver", ["CLARABEL", "OSQP", "SCS", "HIGHS"])
def test_an_l1_tie_goes_to_the_last_row_with_any_solver(solver):
    years = np.arange(1990.0, 2011)[:, None]
    delta, problem = flatten_slope(years, np.sin(years[:, 0]) + years[:, 0] / 5, cp.norm1)
    result = problem.solve(solver=solver)
    assert (result.method, result.solver, result.status) == ("convex", solver, "optimal")
    assert np.flatnonzero(delta.value).tolist() == [20]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("effort", ["l2", "l1"])
@pytest.mark.parametrize(("x_unit", "x_origin", "y_unit"), [(1e7, 1.7e9, 1), (1e-6, 0, 1e6), (1e6, 0, 1e-3)])
def test_units_do_not_matter(method, effort, x_unit, x_origin, y_unit):
    X, y = regression()
    expected = plain_cvxpy(X, y, EFFORTS[effort]) * y_unit ** (2 if effort == "l2" else 1)
    X[:, 0] = X[:, 0] * x_unit + x_origin
    result = flatten_slope(X, y * y_unit, EFFORTS[effort])[1].solve(method)
    assert result.status == "optimal"
    assert result.value == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("method", ["auto", *METHODS, "scp"])
def test_a_goal_that_holds_changes_nothing(method):
    delta, problem = flatten_slope(*regression(), cp.sum_squares, sign=-1)
    result = problem.solve(method)
    assert (result.status, result.value, result.gap) == ("optimal", 0, 0)
    assert not delta.value.any()
    assert "already holds" in " ".join(result.notes)


def test_an_unreachable_goal_is_infeasible_and_clears_old_values():
    X, y = regression()
    delta, room = cp.Variable(len(y)), cp.Parameter(nonneg=True, value=5.0)
    ols = bl.OLS(X, y + delta)
    problem = bl.Problem(cp.Minimize(cp.norm1(delta)), [ols, ols.coef[0] <= 0, cp.abs(delta) <= room])
    assert problem.solve().status == "optimal"
    assert np.abs(delta.value).max() <= 5
    room.value = 0.01
    assert problem.solve().status == problem.status == "infeasible"
    assert delta.value is None
    assert ols.coef.value is None
    assert problem.solve("scp").status == "not_found"


@pytest.mark.parametrize("method", METHODS)
def test_a_row_with_no_leverage_cannot_move_the_slope(method):
    x, change = np.linspace(0.1, 2.3, 11)[:, None], cp.Variable()
    ols = bl.OLS(x, 2 * x[:, 0] + change * np.eye(11)[5])
    assert (
        bl.Problem(cp.Minimize(cp.square(change)), [ols, ols.coef[0] <= 0]).solve(method).status
        == "infeasible"
    )


def test_a_linear_risk_with_no_budget_is_unbounded():
    X, y = regression()
    ols = bl.OLS(X, y + cp.Variable(len(y)))
    result = bl.Problem(cp.Maximize(ols.coef[0]), [ols]).solve()
    assert (result.status, result.value) == ("unbounded", np.inf)


@pytest.mark.parametrize("method", [*METHODS, "scp"])
def test_an_aliased_goal_is_refused_and_an_estimable_one_is_solved(method):
    X, y = regression()
    doubled = np.column_stack([X, 2 * X[:, 2]])
    value = flatten_slope(doubled, y, cp.sum_squares)[1].solve(method).value
    assert value == pytest.approx(plain_cvxpy(X, y, cp.sum_squares), rel=1e-6)
    with pytest.raises(bl.DataError, match="do not determine"):
        flatten_slope(doubled, y, cp.sum_squares, column=3)[1].solve(method)


def test_ridge_with_a_soft_goal_matches_its_hat_matrix_and_its_export():
    X, y = regression()
    delta = cp.Variable(len(y))
    ridge = bl.Ridge(X, y + delta, alpha=3.0, fit_intercept=False)
    hat, limits = np.linalg.solve(X.T @ X + 3 * np.eye(3), X.T), [cp.norm(delta) <= 4]

    def cost(coef):
        return cp.Minimize(cp.norm(coef - 1) + 0.01 * cp.norm1(delta))

    expected = cp.Problem(cost(hat @ (y + delta)), limits).solve(solver="CLARABEL")
    problem = bl.Problem(cost(ridge.coef), [ridge, *limits])
    result = problem.solve()
    assert (result.method, result.status) == ("convex", "optimal")
    assert result.value == pytest.approx(expected, rel=1e-6)
    assert problem.to_cvxpy().solve(solver="CLARABEL") == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("method", ["convex", "scp"])
def test_osqp_finishes_a_sparse_attack(method):
    X, y = regression()
    result = flatten_slope(X, y, cp.norm1)[1].solve(method, solver="OSQP")
    assert result.status in ("optimal", "local")
    assert result.value == pytest.approx(plain_cvxpy(X, y, cp.norm1), rel=1e-6)


def test_a_learner_on_constant_data_is_solved_alone():
    X, y = regression()
    model = bl.LogisticRegression(np.repeat(X, 10, axis=0), np.repeat(y > 3, 10))
    result = bl.Problem(cp.Maximize(model.coef[0]), [model]).solve()
    assert result.status == "optimal" and result.value == pytest.approx(model.fit().coef[0])
    assert bl.Problem(cp.Minimize(0), [model, model.coef[0] <= 0]).solve().status == "infeasible"
