"""Stopping early, and what the method refuses."""

import _thread

import cvxpy as cp
import numpy as np
import pytest

import bilevel as bl
from bilevel.expressions.regions import Box
from bilevel.methods.base import Run
from bilevel.methods.exact.global_ import scope, search
from bilevel.solvers.branching import tree
from bilevel.solvers.branching.runs import Claim, Stop
from bilevel.solvers.branching.scip import run_scip
from tests.methods.exact.cases import hard_linear_problem, named, script


@pytest.fixture(autouse=True)
def short_first_tree(monkeypatch):
    """Small problems then reach SCIP."""
    monkeypatch.setattr(search, "_FIRST_SOLVES", 20)


@pytest.fixture
def no_long_searches(monkeypatch):
    monkeypatch.setattr(search.Incumbent, "improve", lambda *_, **__: None)
    monkeypatch.setattr(tree, "_MAX_CHALLENGE", 1)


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


def test_a_time_limit_leaves_a_checked_point_and_a_bound(monkeypatch, no_long_searches):
    # The time runs out in SCIP, however slow the machine.
    def run_out(program, limits, *rest):
        monkeypatch.setattr(Run, "seconds_left", 0.0)
        return run_scip(program, limits._replace(seconds=0.1), *rest)

    monkeypatch.setattr(search, "run_scip", run_out)
    problem = hard_linear_problem(7, 14, 14)
    result = problem.solve("global", time_limit=np.inf)
    assert_has_gap(problem, result, "time limit")
    assert bl.teaching.relaxation(problem).solve() - 1e-6 <= result.bound


def test_under_auto_a_time_limit_leaves_no_worse_point_than_scp_finds(monkeypatch):
    def run_out(*_):
        monkeypatch.setattr(Run, "seconds_left", 0.0)
        return ()

    problem = hard_linear_problem(3, 8, 8)
    local = problem.solve("scp")
    monkeypatch.setattr(search, "_HEAD_START", 0.0)
    monkeypatch.setattr(search.Search, "_rescale", run_out)
    result = problem.solve(time_limit=1e3)
    assert result.method == "global"
    assert result.value <= local.value + 1e-9 * abs(local.value)


def test_pricing_finds_a_good_point_before_branching_does(no_long_searches):
    """The optimum is below 3.6. Branching alone is above 26 after 500 nodes."""
    assert hard_linear_problem(7, 14, 14).solve("global", node_limit=21).value < 6


def test_no_time_at_all_is_not_an_error():
    result = hard_linear_problem().solve("global", time_limit=0)
    assert result.status == "feasible"
    assert "The time limit was reached." in result.notes


def test_ctrl_c_returns_the_best_point_and_the_bound(monkeypatch, no_long_searches):
    monkeypatch.setattr(search.Search, "_report", lambda self, value: _thread.interrupt_main())
    problem = hard_linear_problem(7, 14, 14)
    assert_has_gap(problem, problem.solve("global"), "Interrupted")


def test_auto_stops_after_the_same_work_on_any_machine(monkeypatch):
    monkeypatch.setattr(scope, "_PATIENCE", 1e4)
    monkeypatch.setattr(tree, "_CHALLENGE_SOLVES", 10)
    problem = hard_linear_problem(4, 8, 8)
    result = problem.solve()
    assert result.method == "global"
    assert result.gap > 1e-3
    assert any("time_limit=" in note for note in result.notes)
    monkeypatch.setattr(Run, "elapsed", 1e6)
    slow = problem.solve()
    assert (slow.status, slow.value, slow.bound) == (result.status, result.value, result.bound)


def test_a_false_claim_of_scip_is_overruled(monkeypatch):
    problem = hard_linear_problem(2, 6, 6)
    best = problem.solve("global")
    monkeypatch.setattr(search, "run_scip", lambda *_: Claim(Stop.FINISHED, (), np.inf, 1))
    monkeypatch.setattr(search, "_FIRST_SOLVES", 1)
    result = problem.solve("global")
    assert (result.status, result.value) == ("optimal", pytest.approx(best.value))


def test_a_proof_that_the_tree_cannot_finish_is_credited_to_scip(no_long_searches):
    result = hard_linear_problem(4, 8, 8).solve("global")
    assert (result.status, result.notes) == ("optimal", (tree.unchecked_note("SCIP"),))


def test_a_bound_from_a_wrong_reformulation_is_withdrawn(monkeypatch):
    x, y = cp.Variable(bounds=[0, 2]), cp.Variable()
    follower = bl.Argmin(cp.Minimize(cp.square(y - x)), [y >= 0], variables=[y])
    monkeypatch.setattr(follower, "solution_boxes", lambda _: {y: Box(0.0, 1.0)})
    result = bl.Problem(cp.Maximize(y), [follower]).solve("global")
    assert (result.status, result.bound) == ("feasible", None)
    assert "withdrawn" in result.notes[0]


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
