"""Bilevel problems with `Argmin` followers, whose optima are known by hand or by a scan with plain cvxpy."""

import cvxpy as cp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize

import bilevel as bl
from tests.followers.argmin import zoo

ss = cp.sum_squares
KINDS = ["lp", "qp", "logistic", "huber", "ball", "norm"]


def tracking(name):
    """A leader that pulls the follower's answer to a target, and the same objective by plain cvxpy."""
    x, y, follower = zoo.follower(name)
    target = follower.solve({x: zoo.POINT + np.array([0.1, 0.15, -0.1])}).values[y]

    def oracle(point):
        twin, objective, constraints = zoo.written(name, cp.Constant(point))
        cp.Problem(objective, constraints).solve(cp.CLARABEL, tol_gap_abs=1e-11, tol_gap_rel=1e-11)
        return np.sum((twin.value - target) ** 2) + 0.01 * np.sum((point - zoo.POINT) ** 2)

    return x, bl.Problem(cp.Minimize(ss(y - target) + 0.01 * ss(x - zoo.POINT)), [follower]), oracle


@pytest.mark.filterwarnings("ignore:.*inaccurate")
@pytest.mark.parametrize("name", KINDS)
def test_the_gradient_is_that_of_plain_cvxpy_by_differences(name):
    x, problem, oracle = tracking(name)
    x.value, step = zoo.POINT, 3e-3
    differences = [(oracle(zoo.POINT + e) - oracle(zoo.POINT - e)) / (2 * step) for e in step * np.eye(3)]
    # The oracle's solutions are good to about 1e-6, and the step divides that.
    assert_allclose(problem.gradient()[x], differences, atol=2e-3 * np.abs(differences).max())


@pytest.mark.filterwarnings("ignore:.*inaccurate")
@pytest.mark.parametrize("name", ["qp", "huber", "norm"])
def test_local_methods_descend_to_a_local_optimum(name):
    x, problem, oracle = tracking(name)
    best = problem.solve("scp")
    assert best.status == "local"
    assert best.value == pytest.approx(oracle(best.solution[x]), rel=1e-3)
    polished = minimize(
        lambda point: problem.evaluate({x: point}).value,
        best.solution[x],
        method="Nelder-Mead",
        options={"maxfev": 40},
    )
    assert polished.fun > best.value * (1 - 1e-4)
    clean = oracle(zoo.POINT)
    assert problem.solve("gradient", max_iterations=10).value < clean


@pytest.mark.parametrize("method", ["auto", "scp"])
def test_a_follower_that_is_infeasible_at_the_start(method):
    # Bard (1998), example 5.1.1: the follower has no answer for x < 1, and the optimum is at (4, 4).
    x, y = cp.Variable(nonneg=True), cp.Variable(nonneg=True)
    rules = [x + y >= 3, y <= 2 * x, 2 * x + y <= 12, 3 * x - 2 * y <= 4]
    problem = bl.Problem(cp.Minimize(x - 4 * y), [bl.Argmin(cp.Minimize(y), rules, variables=y)])
    assert problem.solve(method).value == pytest.approx(-12, rel=1e-6)


@pytest.mark.parametrize("method", ["scp", "gradient"])
def test_a_follower_that_is_unbounded_at_the_start(method):
    # For x > 0 the answer is y = log x.
    x, y = cp.Variable(), cp.Variable()
    follower = bl.Argmin(cp.Minimize(cp.exp(y) - x * y), variables=y)
    assert bl.Problem(cp.Minimize(y**2), [follower, x <= 2]).solve(method, start={x: -1}).value < 1e-3
    assert bl.Problem(cp.Minimize(y**2), [follower, x <= -1]).solve(method).status == "not_found"


def test_a_follower_that_is_infeasible_wherever_the_leader_may_go():
    x, y = cp.Variable(bounds=[0, 1]), cp.Variable()
    follower = bl.Argmin(cp.Minimize(cp.exp(y)), [y >= 2, y <= x], variables=y)
    assert bl.Problem(cp.Minimize(x + y), [follower]).solve("scp").status == "infeasible"


@pytest.mark.parametrize("method", ["auto", "scp", "gradient"])
@pytest.mark.parametrize("sign", [1, -1])
def test_ties_go_to_the_leader(method, sign):
    # Every split of x between the two entries is optimal for the follower.
    x, y = cp.Variable(bounds=[0, 3]), cp.Variable(2, nonneg=True)
    follower = bl.Argmin(cp.Minimize(cp.sum(y)), [cp.sum(y) >= x], variables=y)
    problem = bl.Problem(cp.Minimize((x - 1) ** 2 - sign * (y[0] - y[1])), [follower])
    assert problem.evaluate({x: 1}).value == pytest.approx(-1, abs=1e-6)
    result = problem.solve(method)
    assert result.value == pytest.approx(-1.25, abs=1e-2 if method == "gradient" else 1e-5)


@pytest.mark.parametrize("method", ["auto", "scp"])
def test_a_tie_helps_to_meet_a_goal(method):
    x, y = cp.Variable(bounds=[0, 3]), cp.Variable(2, nonneg=True)
    follower = bl.Argmin(cp.Minimize(cp.sum(y)), [cp.sum(y) >= x], variables=y)
    assert bl.Problem(cp.Minimize(x), [follower, y[0] >= 1]).solve(method).value == pytest.approx(1, abs=1e-5)


def test_a_proposed_response_counts_only_if_it_is_optimal():
    x, y = cp.Variable(bounds=[0, 3]), cp.Variable(2, nonneg=True)
    follower = bl.Argmin(cp.Minimize(cp.sum(y)), [cp.sum(y) >= x], variables=y)
    problem = bl.Problem(cp.Maximize(x + y[0]), [follower])
    assert problem.evaluate({x: 1, y: [0.25, 0.75]}).value == pytest.approx(1.25)
    assert problem.evaluate({x: 1, y: [5, 0]}).value == pytest.approx(2)


@pytest.mark.parametrize("method", ["auto", "scp"])
@pytest.mark.parametrize("sense", [1, -1])
def test_the_leader_uses_a_multiplier(method, sense):
    # The price is 2 (4 - x), so the revenue peaks at x = 2.
    x, y = cp.Variable(bounds=[0.5, 5]), cp.Variable()
    capacity = y <= x
    cost = cp.Minimize((y - 4) ** 2) if sense == 1 else cp.Maximize(-((y - 4) ** 2))
    follower = bl.Argmin(cost, [capacity], variables=y)
    price = follower.dual(capacity)
    result = bl.Problem(cp.Maximize(price * x), [follower]).solve(method)
    assert result.value == pytest.approx(8, abs=1e-5)
    assert price.value == pytest.approx(4, abs=1e-2)


def test_the_leader_chooses_among_multipliers():
    x, y = cp.Variable(bounds=[0, 1]), cp.Variable()
    first, second = y <= x, y <= x
    follower = bl.Argmin(cp.Maximize(y), [first, second], variables=y)
    problem = bl.Problem(cp.Maximize(follower.dual(first) + x), [follower])
    assert problem.solve().value == pytest.approx(2, abs=1e-6)
    assert max(problem.kkt().residuals().values()) < 1e-6


@pytest.mark.parametrize("method", ["auto", "scp"])
def test_one_follower_feeds_another(method):
    # y = max(x, 1) and z = y / 2.
    x, y, z = cp.Variable(bounds=[-5, 9]), cp.Variable(), cp.Variable()
    first = bl.Argmin(cp.Minimize((y - x) ** 2), [y >= 1], variables=y)
    second = bl.Argmin(cp.Minimize(z**2 - y * z), variables=z)
    result = bl.Problem(cp.Minimize((z - 3) ** 2 + (x - 2) ** 2), [second, first]).solve(method)
    assert_allclose([result.value, x.value], [3.2, 2.8], atol=1e-3)


def test_followers_that_answer_each_other_reach_an_equilibrium():
    # Two Cournot firms under a tax t each make (9 - t) / 3, so the revenue peaks at t = 4.5.
    tax, p, q = cp.Variable(bounds=[0, 9]), cp.Variable(nonneg=True), cp.Variable(nonneg=True)
    firms = [bl.Argmin(cp.Maximize((9 - tax - a - b) * a), variables=a) for a, b in ((p, q), (q, p))]
    result = bl.Problem(cp.Maximize(tax * (p + q)), firms).solve()
    assert (result.status, result.value) == ("optimal", pytest.approx(13.5, abs=1e-4))


@pytest.mark.parametrize("method", ["auto", "scp"])
def test_a_quad_form_over_both_players(method):
    # The matrix is indefinite, but its y block is positive: y = -Bx.
    x, y, B = cp.Variable(2), cp.Variable(2), np.array([[1.0, 2], [0, -1]])
    Q = np.block([[-np.eye(2), B.T], [B, np.eye(2)]])
    follower = bl.Argmin(cp.Minimize(cp.quad_form(cp.hstack([x, y]), Q)), [y <= 9], variables=y)
    bl.Problem(cp.Minimize(ss(y - 1) + ss(x)), [follower]).solve(method)
    assert_allclose(x.value, np.linalg.solve(B.T @ B + np.eye(2), -B.T @ np.ones(2)), atol=1e-4)


@pytest.mark.parametrize("method", ["auto", "scp"])
def test_a_matrix_follower_with_a_parameter(method):
    # Y = max(X, floor), so each entry goes half way to its target, or to the floor.
    X, Y, floor = cp.Variable((2, 2)), cp.Variable((2, 2)), cp.Parameter()
    target = np.array([[4.0, -2], [-3, 6]])
    problem = bl.Problem(
        cp.Minimize(ss(Y - target) + ss(X)), [bl.Argmin(cp.Minimize(ss(Y - X)), [floor <= Y], variables=Y)]
    )
    for floor.value in (-0.5, -9):
        best = np.maximum(target / 2, floor.value)
        assert problem.solve(method).value == pytest.approx(np.sum((best - target) ** 2 + best**2), rel=1e-5)


def test_an_unconstrained_quadratic_follower_gives_a_convex_program():
    delta, w = cp.Variable(8), cp.Variable(3)
    follower = bl.Argmin(cp.Minimize(ss(zoo.A @ w - zoo.b - delta)), variables=w)
    result = bl.Problem(cp.Minimize(ss(delta)), [follower, w[0] >= 5]).solve()
    row = np.linalg.pinv(zoo.A)[0]
    assert (result.method, result.status) == ("convex", "optimal")
    assert result.value == pytest.approx((5 - row @ zoo.b) ** 2 / (row @ row))


@pytest.mark.parametrize("unit", [1e-9, 1e12])
def test_scp_says_infeasible_only_where_it_is_so_in_any_unit(unit):
    X, Y = cp.Variable(), cp.Variable()
    x, y = X / unit, Y / unit
    rules = [x + y >= 3, y <= 2 * x, 2 * x + y <= 12, 3 * x - 2 * y <= 4, y >= 0]
    follower = bl.Argmin(cp.Minimize(y), rules, variables=[Y])
    # (x, y) = (4, 4) meets the rules, and none of their points has x above 4.
    assert bl.Problem(cp.Minimize(x - 4 * y), [follower, x >= 0]).solve("scp").status != "infeasible"
    assert bl.Problem(cp.Minimize(x - 4 * y), [follower, x >= 5]).solve("scp").status == "infeasible"
