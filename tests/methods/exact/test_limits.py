"""Stopping early, and what the method refuses."""

import _thread

import cvxpy as cp
import numpy as np
import pytest

import bilevel as bl
from bilevel.methods.base import Run
from bilevel.methods.exact.global_ import scope, search
from tests.methods.exact.cases import hard_linear_problem, named, script


def assert_has_gap(problem, result, note):
    assert result.status == "feasible"
    assert any(note in line for line in result.notes)
    assert result.gap == pytest.approx((result.value - result.bound) / abs(result.value))
    assert result.gap > 1e-3
    assert problem.evaluate().value == pytest.approx(result.value)


def test_a_node_limit_leaves_a_checked_point_and_a_valid_bound():
    problem = hard_linear_problem(2, 6, 6)
    best = problem.solve("global")
    assert best.status == "optimal"
    early = problem.solve("global", node_limit=2)
    assert_has_gap(problem, early, "node limit")
    assert early.bound <= best.value <= early.value + 1e-7


def test_a_time_limit_leaves_a_checked_point_and_a_bound(monkeypatch):
    # The clock stands still, so that SCIP gets its second however slow the machine.
    monkeypatch.setattr(Run, "seconds_left", 1.0)
    problem = hard_linear_problem()
    result = problem.solve("global", time_limit=100)
    assert result.status == "feasible"
    assert bl.teaching.relaxation(problem).solve() - 1e-6 <= result.bound < result.value - 1


def test_no_time_at_all_is_not_an_error():
    result = hard_linear_problem().solve("global", time_limit=0)
    assert result.status == "feasible"
    assert "The time limit was reached." in result.notes


def test_ctrl_c_returns_the_best_point_and_the_bound(monkeypatch):
    monkeypatch.setattr(search.Search, "_report", lambda self, value: _thread.interrupt_main())
    problem = hard_linear_problem()
    assert_has_gap(problem, problem.solve("global"), "Interrupted")


def test_auto_does_not_search_for_ever(monkeypatch):
    monkeypatch.setattr(scope, "_PATIENCE", 1e4)
    result = hard_linear_problem().solve()
    assert (result.method, result.status) == ("global", "local")
    assert result.gap > 1e-3
    assert any("time_limit=" in note for note in result.notes)


def test_a_start_at_the_other_local_optimum_does_not_mislead():
    problem = script("quadratic_textbook")
    result = problem.solve("global", start={named(problem)["x"]: 5.0})
    assert (result.status, result.value) == ("optimal", pytest.approx(17))


@pytest.mark.parametrize("limit", [0, 1.5, "many"])
def test_a_bad_node_limit_is_named(limit):
    with pytest.raises(bl.MethodError, match="node_limit"):
        script("linear_textbook").solve("global", node_limit=limit)


def test_a_follower_without_a_constraint_qualification_is_refused():
    x, y = cp.Variable(nonneg=True), cp.Variable()
    problem = bl.Problem(cp.Minimize(x), [bl.Argmin(cp.Minimize(y), [y**2 <= x], variables=[y])])
    with pytest.raises(bl.MethodError, match=r"not affine in its variables.*scp"):
        problem.solve("global")


def test_a_large_attack_is_refused_with_its_size():
    X0 = np.random.default_rng(0).normal(size=(3000, 2))
    X = cp.Variable(X0.shape)
    svm = bl.SVM(X, X0[:, 0] > 0)
    with pytest.raises(bl.MethodError, match="limit is 5000"):
        bl.Problem(cp.Minimize(svm.coef[0] + cp.sum_squares(X - X0)), [svm]).solve("global")
