"""The race between starts, and the test of the claim that an answer is a local optimum."""

import cvxpy as cp
import numpy as np
import pytest
from sklearn.linear_model import Ridge
from sklearn.metrics import hinge_loss

import bilevel as bl
from tests.cases import classification, least_squares_refit, regression, svm_refit


@pytest.mark.parametrize("method", ["scp", "gradient"])
def test_rows_that_start_without_influence_are_on_a_plateau(method):
    y = np.resize([1.0, -1.0], 20)
    X = np.outer(y, [3, 0]) + 0.5 * np.random.default_rng(0).normal(size=(20, 2))
    new, centres = cp.Variable((2, 2)), np.outer(y[:2], [5, 0])
    svm = bl.SVM(cp.vstack([X, new]), np.append(y, y[:2]))
    problem = bl.Problem(cp.Maximize(svm.loss(X, y)), [svm, cp.norm(new - centres, axis=1) <= 8])

    def harm(rows):
        coef, intercept = svm_refit(np.vstack([X, rows]), np.append(y, y[:2]))
        return hinge_loss(y, X @ coef + intercept)

    options = {"prove": False} | ({"smoothing": False} if method == "scp" else {})
    stuck = problem.solve(method, restarts=0, **options)
    assert (stuck.status, stuck.value) == ("feasible", pytest.approx(harm(centres), abs=1e-6))
    assert method == "gradient" or "plateau" in stuck.notes[0]
    assert problem.solve(method, restarts=1, prove=False).value == pytest.approx(harm(new.value), abs=1e-6)
    coef = svm_refit(X, y)[0]
    least_margin = centres - 8 * np.outer(y[:2], coef / np.linalg.norm(coef))
    assert harm(new.value) >= harm(least_margin) - 1e-6 > harm(centres)


@pytest.mark.parametrize("seed", range(3))
def test_inserted_rows_do_as_well_as_the_best_repeated_corner(seed):
    rng = np.random.default_rng(0)
    X = rng.uniform(size=(40, 2))
    y = X @ [0.5, 0.2] + 0.05 * rng.normal(size=40)
    rows, responses = cp.Variable((8, 2), bounds=[0, 1]), cp.Variable(8, bounds=[0, 1])
    ridge = bl.Ridge(cp.vstack([X, rows]), cp.hstack([y, responses]), alpha=0.1)
    value = bl.Problem(cp.Maximize(ridge.loss(X, y)), [ridge]).solve(seed=seed, prove=False).value
    for *row, response in np.ndindex(2, 2, 2):
        fit = Ridge(alpha=0.1).fit(np.vstack([X, [row] * 8]), np.append(y, [response] * 8))
        assert value >= np.mean((fit.predict(X) - y) ** 2) - 1e-9


def test_a_goal_that_only_far_rows_meet_is_found():
    # The row starts at the mean of x with the mean of y, where it has no pull on the slope.
    X, y = np.array([[-1.0], [0.0], [1.0]]), np.array([-1.0, 0.0, 1.0])
    row = cp.Variable((1, 1), bounds=[-2, 2])
    ols = bl.OLS(cp.vstack([X, row]), np.append(y, 0))
    result = bl.Problem(cp.Minimize(cp.sum(cp.abs(row))), [ols, ols.coef[0] <= 0.5]).solve("scp")
    # The slope is 2 / (2 + 3 row² / 4).
    assert result.value == pytest.approx(np.sqrt(8 / 3), rel=1e-5)


@pytest.mark.parametrize(("method", "own_start"), [("scp", False), ("scp", True), ("gradient", False)])
def test_a_saddle_is_never_called_local(method, own_start):
    X, y = regression(12, 2)
    change = cp.Variable(X.shape, bounds=[-0.3, 0.3])
    ols = bl.OLS(X + change, y)
    distance = cp.sum_squares(ols.coef - least_squares_refit(X, y)[:2])
    problem = bl.Problem(cp.Minimize(0.01 * cp.sum_squares(change) - distance), [ols])
    result = problem.solve(method, start={change: 0} if own_start else None, prove=False)
    assert result.value < -0.01 if method == "scp" else result.status == "feasible"


@pytest.mark.parametrize("aim", ["target", "goal", "away"])
@pytest.mark.parametrize("effort", [cp.sum_squares, lambda D: cp.sum(cp.abs(D)), cp.norm_inf])
def test_the_answer_is_the_same_in_any_units(effort, aim):
    X, y = regression(12, 2)
    clean, values = least_squares_refit(X, y)[:2], []
    for cost, unit in ((1.0, 1.0), (1e-10, 1e-6), (1e10, 1e6)):
        change = cp.Variable(X.shape, bounds=[-0.3 * unit, 0.3 * unit])
        ols = bl.OLS(unit * X + change, y)
        shift = unit * ols.coef - clean
        risk = {"target": cp.sum_squares(shift - 0.1), "goal": 0, "away": -cp.square(shift[0])}[aim]
        goals = [shift[0] >= 0.1] * (aim == "goal")
        problem = bl.Problem(cp.Minimize(cost * (risk + 0.01 * effort(change / unit))), [ols, *goals])
        result = problem.solve("scp", restarts=0, prove=False)
        assert result.status == "local"
        values.append(result.value / cost)
    assert values == pytest.approx([values[0]] * 3, rel=1e-4)


@pytest.mark.parametrize("method", ["scp", "gradient"])
def test_with_no_time_no_further_start_is_tried(method):
    X, y = classification()
    new = cp.Variable((2, 4), bounds=[-3, 3])
    model = bl.LogisticRegression(cp.vstack([X, new]), np.append(y, [1, -1]))
    problem = bl.Problem(cp.Maximize(model.loss(X, y)), [model])
    outside = bl.Problem(problem.objective, [model, new @ np.tri(4, 2) >= 8])
    assert outside.solve(method, time_limit=0, prove=False).status == "not_found"
    result = problem.solve(method, restarts=10**6, time_limit=0, prove=False)
    assert (result.status, len(result.history)) == ("feasible", 1)
    with pytest.raises(bl.MethodError, match="restarts"):
        problem.solve(method, restarts=-1)


def test_a_start_at_which_a_limit_overflows_is_passed_over():
    X, y = classification(30, 2)
    new = cp.Variable((1, 2))
    model = bl.LogisticRegression(cp.vstack([X, new]), np.append(y, 1))
    problem = bl.Problem(cp.Maximize(model.loss(X, y)), [model, cp.sum(cp.exp(new) + cp.exp(-new)) <= 7])
    assert problem.solve(restarts=1, max_iterations=3, prove=False).solution
    assert np.sum(2 * np.cosh(new.value)) <= 7 + 1e-5
