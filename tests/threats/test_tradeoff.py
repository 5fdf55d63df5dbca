"""Sweeps of a weight, a budget or a goal."""

import cvxpy as cp
import numpy as np
import pytest

import bilevel as bl
from tests.methods.decomposition.oracles import blobs

X0, Y = blobs(0, 40, 2)


def test_a_weight_sweep_reports_unweighted_effort():
    X, y = X0, X0 @ [1.0, 2.0] + Y
    delta, weight = cp.Variable(len(y)), cp.Parameter(nonneg=True, value=7.0)
    ols = bl.OLS(X, y + delta)
    problem = bl.Problem(cp.Minimize(cp.square(ols.coef[0]) + weight * cp.sum_squares(delta)), [ols])
    weights = np.array([1, 0.1, 0.01])
    curve = bl.tradeoff(problem, weight, weights)
    a = np.linalg.pinv(np.column_stack([X, np.ones(len(y))]))[0]
    np.testing.assert_allclose(curve.effort, (a @ y) ** 2 * (a @ a) / (weights + a @ a) ** 2, rtol=1e-5)
    np.testing.assert_allclose(curve.risk, ((a @ y) * weights / (weights + a @ a)) ** 2, rtol=1e-5)
    assert weight.value == 7
    np.testing.assert_allclose(bl.plots.tradeoff_curve(curve).lines[0].get_xdata(), curve.effort)


def test_a_budget_sweep_starts_from_the_last_answer():
    X, radius = cp.Variable(X0.shape), cp.Parameter(nonneg=True)
    model = bl.LogisticRegression(X, Y)
    problem = bl.Problem(cp.Maximize(model.loss(X0, Y)), [model, cp.norm(X - X0, "fro") <= radius])
    curve = bl.tradeoff(problem, radius, [0.5, 1, 2])
    assert curve.effort.tolist() == [0.5, 1, 2]
    assert np.all(np.diff(curve.risk) > 0)
    assert curve.results[2].history[0].value == pytest.approx(curve.risk[1])


def response_edits():
    delta = cp.Variable(len(Y))
    return delta, bl.OLS(X0, Y + delta)


def test_a_sweep_of_a_goal_marks_the_levels_out_of_reach():
    (delta, ols), level = response_edits(), cp.Parameter(name="level")
    problem = bl.Problem(cp.Minimize(cp.sum_squares(delta)), [ols, ols.coef[0] >= level, cp.abs(delta) <= 5])
    curve = bl.tradeoff(problem, level, [1, 100, 1.2])
    a = np.linalg.pinv(np.column_stack([X0, np.ones(len(Y))]))[0]
    np.testing.assert_allclose(curve.effort, (np.array([1, np.nan, 1.2]) - a @ Y) ** 2 / (a @ a), rtol=1e-6)
    np.testing.assert_array_equal(curve.risk, [1, np.nan, 1.2])
    assert "infeasible" in str(curve)
    assert len(bl.plots.tradeoff_curve(curve).lines[0].get_xdata()) == 2


def test_a_sweep_unweights_a_convex_combination_and_takes_other_measures():
    (delta, ols), share = response_edits(), cp.Parameter(bounds=[0, 1])
    problem = bl.Problem(cp.Minimize((1 - share) * ols.coef[0] ** 2 + share * cp.sum_squares(delta)), [ols])
    curve = bl.tradeoff(problem, share, [0.1])
    assert (curve.effort[0], curve.risk[0]) == pytest.approx(
        (delta.value @ delta.value, ols.coef.value[0] ** 2)
    )
    curve = bl.tradeoff(problem, share, [0.1], effort=cp.norm1(delta), risk=ols.coef[0])
    assert (curve.effort[0], curve.risk[0]) == pytest.approx((np.abs(delta.value).sum(), ols.coef.value[0]))


def test_a_warm_sweep_by_decomposition_is_as_good_as_cold_solves():
    X1, y = blobs(1, 800, 3)
    X, weight = cp.Variable(X1.shape), cp.Parameter(nonneg=True)
    svm = bl.SVM(X, y)
    problem = bl.Problem(
        cp.Minimize(cp.sum_squares(svm.coef - [2, 0, 0]) + weight * cp.sum_squares(X - X1)), [svm]
    )
    curve = bl.tradeoff(problem, weight, [0.03, 0.01, 0.003])
    for weight.value, warm in zip(curve.values, curve.results, strict=True):
        assert warm.method == "decomposition"
        assert warm.value == pytest.approx(problem.solve().value, rel=1e-3)


def test_ctrl_c_ends_a_sweep(monkeypatch):
    def interrupt(*args, **options):
        raise KeyboardInterrupt

    X, radius = cp.Variable(X0.shape), cp.Parameter(nonneg=True)
    model = bl.LogisticRegression(X, Y)
    problem = bl.Problem(cp.Maximize(model.loss(X0, Y)), [model, cp.norm(X - X0, "fro") <= radius])
    monkeypatch.setattr("bilevel.methods.base.Run.record", interrupt)
    assert bl.tradeoff(problem, radius, [1, 2, 3]).values.tolist() == [1]


@pytest.mark.parametrize(
    "change", [{"parameter": 0.5}, {"values": []}, {"values": [1, np.nan]}, {"values": [1, -1]}, {"risk": 3}]
)
def test_a_sweep_refuses_bad_input_before_any_solve(change):
    (delta, ols), weight = response_edits(), cp.Parameter(nonneg=True)
    problem = bl.Problem(cp.Minimize(ols.coef[0] + weight * cp.sum_squares(delta)), [ols])
    with pytest.raises(bl.InputError):
        bl.tradeoff(problem, **{"parameter": weight, "values": [1], **change})
    assert problem.status is None


def test_a_sweep_counts_dropped_rows_as_effort_when_kept_rows_are_maximised():
    keep, level = cp.Variable(len(Y), boolean=True), cp.Parameter()
    ols = bl.OLS(X0, Y, sample_weight=keep)
    clean = bl.OLS(X0, Y).fit().coef[0]
    problem = bl.Problem(cp.Maximize(cp.sum(keep)), [ols, ols.coef[0] <= level])
    curve = bl.tradeoff(problem, level, [clean + 1, clean - 0.05])
    assert curve.effort.tolist() == [0, np.count_nonzero(keep.value == 0)]
