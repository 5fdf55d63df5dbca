"""The big-M method, and the same program as a plain cvxpy problem."""

import cvxpy as cp
import numpy as np
import pytest

import bilevel as bl
from tests.methods.exact.cases import LABELS, X0, flip_attack, named, script

SOLVERS = ["HIGHS", "SCIP", "SCIPY"]


def steep_problem():
    """The follower takes y = max(0, 100 (x - 1)), with a multiplier of 100. The optimum is 102, at x = 2."""
    x, y = cp.Variable(bounds=[0, 2]), cp.Variable(nonneg=True)
    row = x - 0.01 * y <= 1
    return bl.Problem(cp.Maximize(x + y), [bl.Argmin(cp.Minimize(y), [row], variables=[y])]), row


def open_problem():
    """The follower takes y = max(x, 0) for any x, so neither side has a bound. The optimum is 0.5."""
    x, y = cp.Variable(name="x"), cp.Variable(name="y")
    row = y >= 0
    follower = bl.Argmin(cp.Minimize(cp.square(y - x)), [row], variables=[y])
    return bl.Problem(cp.Minimize(cp.abs(y - 3) + cp.abs(x - 2) / 2), [follower]), row


@pytest.mark.parametrize("solver", SOLVERS)
def test_derived_bounds_prove_the_optimum(solver):
    result = steep_problem()[0].solve("big_m", solver=solver, time_limit=100)
    assert (result.status, result.value, result.solver) == ("optimal", pytest.approx(102), solver)
    assert result.bound >= 102 - 1e-9


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_low_guess_misses_the_optimum_and_claims_nothing(solver):
    problem, row = steep_problem()
    result = problem.solve("big_m", solver=solver, dual_bound={row: 50})
    assert (result.status, result.value, result.bound) == ("feasible", pytest.approx(1), None)
    assert "not proved" in result.notes[0]


@pytest.mark.parametrize("guess", [10, 1e7])
@pytest.mark.parametrize("solver", SOLVERS)
def test_a_good_guess_is_still_no_proof(solver, guess):
    problem, row = open_problem()
    result = problem.solve("big_m", solver=solver, slack_bound={row: guess}, dual_bound=guess)
    assert (result.status, result.value, result.bound) == ("feasible", pytest.approx(0.5), None)


def test_guesses_that_leave_no_point_do_not_prove_infeasibility():
    problem, _ = open_problem()
    problem = bl.Problem(problem.objective, [*problem.constraints, named(problem)["y"] >= 5])
    assert problem.solve("big_m", slack_bound=1, dual_bound=1).status in ("not_found", "feasible")


def test_degenerate_constraints_need_no_bound_from_the_user():
    """At x = 1 the follower has one feasible point, and its multipliers form a ray."""
    result = script("linear_textbook").solve("big_m")
    assert (result.status, result.value) == ("optimal", pytest.approx(-12))


@pytest.mark.parametrize("solver", SOLVERS)
def test_an_svm_needs_no_bound_from_the_user(solver):
    problem, best = flip_attack()
    result = problem.solve("big_m", solver=solver)
    assert (result.status, result.value) == ("optimal", pytest.approx(best, abs=1e-6))


def test_a_quadratic_leader_goes_to_a_solver_that_takes_it():
    result = script("quadratic_textbook").solve("big_m")
    assert (result.status, result.value, result.solver) == ("optimal", pytest.approx(17), "SCIP")


@pytest.mark.parametrize("solver", ["HIGHS", "CLARABEL"])
def test_a_solver_that_cannot_take_the_program_is_named(solver):
    with pytest.raises(bl.MethodError, match=solver):
        script("quadratic_textbook").solve("big_m", solver=solver)


def test_a_missing_bound_names_the_constraint_and_the_remedies():
    with pytest.raises(bl.MethodError, match=r"slack of 'y ≥ 0'.*slack_bound= and dual_bound=.*'global'"):
        open_problem()[0].solve("big_m")


@pytest.mark.parametrize("bound", [-1, np.nan, np.inf, "big", [1, 2], {"no such row": 1}])
def test_a_bad_bound_is_named(bound):
    with pytest.raises(bl.MethodError, match="dual_bound"):
        steep_problem()[0].solve("big_m", dual_bound=bound)


@pytest.mark.parametrize("solver", SOLVERS)
def test_to_cvxpy_keeps_the_users_variables_and_sense(solver):
    problem, _ = steep_problem()
    plain = problem.to_cvxpy()
    assert plain.is_mixed_integer()
    assert plain.solve(solver) == pytest.approx(102)
    assert [variable.value for variable in problem.variables()] == pytest.approx([2, 100])


def test_to_cvxpy_takes_bounds_and_asks_for_missing_ones():
    problem, _ = open_problem()
    assert problem.to_cvxpy(slack_bound=10, dual_bound=10).solve("HIGHS") == pytest.approx(0.5)
    with pytest.raises(bl.MethodError, match="dual_bound="):
        problem.to_cvxpy(slack_bound=10)
    with pytest.raises(bl.MethodError, match="no option 'M'"):
        problem.to_cvxpy(M=10)


def test_to_cvxpy_is_convex_for_least_squares_and_follows_parameters():
    delta, goal = cp.Variable(6), cp.Parameter(value=1.0)
    ols = bl.OLS(X0, LABELS + delta)
    plain = bl.Problem(cp.Minimize(cp.sum_squares(delta)), [ols, ols.coef[0] == goal]).to_cvxpy()
    row = np.linalg.pinv(np.column_stack([X0, np.ones(6)]))[0]
    assert not plain.is_mixed_integer()
    for goal.value in (1.0, -2.0):
        assert plain.solve("CLARABEL") == pytest.approx((goal.value - row @ LABELS) ** 2 / (row @ row))


def test_bounds_are_derived_afresh_when_a_parameter_changes():
    x, y, slope = cp.Variable(bounds=[0, 2]), cp.Variable(nonneg=True), cp.Parameter(nonneg=True)
    problem = bl.Problem(cp.Maximize(x + y), [bl.Argmin(cp.Minimize(y), [x - slope * y <= 1], variables=[y])])
    for slope.value in (1.0, 0.01):
        assert problem.solve("big_m").value == pytest.approx(2 + 1 / slope.value)
        assert problem.solve("global").value == pytest.approx(2 + 1 / slope.value)


@pytest.mark.parametrize(("name", "term"), [("ridge_tuning", "penalty"), ("toll_pricing", "toll")])
def test_to_cvxpy_names_the_term_in_its_way(name, term):
    with pytest.raises(bl.ModelError, match=term):
        script(name).to_cvxpy()
