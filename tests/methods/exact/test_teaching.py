"""The relaxation, the pessimistic value and the picture."""

import cvxpy as cp
import matplotlib.pyplot as plt
import numpy as np
import pytest

import bilevel as bl
from tests.methods.exact.cases import LABELS, X0, named, script


@pytest.mark.parametrize(
    ("name", "value"), [("linear_textbook", -21), ("quadratic_textbook", 2), ("indifferent_follower", 1.5)]
)
def test_the_relaxation_lets_the_leader_choose_for_both(name, value):
    assert bl.teaching.relaxation(script(name)).solve() == pytest.approx(value, abs=1e-6)


@pytest.mark.parametrize(("at", "best", "worst"), [(0.0, 1.0, -1.0), (-0.25, 0.75, 0.75), (0.5, -0.5, -0.5)])
def test_optimist_and_pessimist_differ_only_at_a_tie(at, best, worst):
    problem = script("indifferent_follower")
    x = named(problem)["x"]
    assert problem.evaluate({x: at}).value == pytest.approx(best)
    assert bl.teaching.pessimistic(problem, {x: at}).value == pytest.approx(worst)
    assert x.value is None


def test_the_worst_of_a_convex_cost_is_at_the_far_vertex():
    x, y = cp.Variable(bounds=[0, 5]), cp.Variable(3, nonneg=True)
    follower = bl.Argmin(cp.Minimize(y[2]), [cp.sum(y) == x], variables=[y])
    broken, kept = y[0] <= 1, y[2] <= 1
    problem = bl.Problem(cp.Minimize(cp.sum_squares(y - np.array([1.5, 0.5, 0]))), [follower, broken, kept])
    worst = bl.teaching.pessimistic(problem, {x: 2})
    assert worst.value == pytest.approx(4.5)
    np.testing.assert_allclose(worst.solution[y], [0, 2, 0], atol=1e-6)
    assert [item is broken for item in worst.violated] == [True]


def test_ties_without_limit_have_no_worst():
    x, y = cp.Variable(), cp.Variable(2, nonneg=True)
    problem = bl.Problem(cp.Minimize(x + y[1]), [bl.Argmin(cp.Minimize(cp.square(y[0] - x)), variables=[y])])
    assert bl.teaching.pessimistic(problem, {x: 1}).value == np.inf


def test_a_learner_has_no_ties_to_break():
    delta = cp.Variable(6)
    ridge = bl.Ridge(X0, LABELS + delta)
    problem = bl.Problem(cp.Minimize(ridge.coef[0] + cp.sum_squares(delta)), [ridge])
    assert problem.solve().value == pytest.approx(bl.teaching.pessimistic(problem).value)


def test_a_point_outside_the_bounds_is_refused():
    problem = script("indifferent_follower")
    with pytest.raises(bl.DataError, match="bounds or type of x"):
        bl.teaching.pessimistic(problem, {named(problem)["x"]: 3})


def drawn(problem):
    ax = bl.plots.reaction(problem)
    plt.close(ax.figure)
    return {line.get_label(): line.get_xydata() for line in ax.lines}


def test_the_picture_shows_the_reaction_and_both_optima():
    problem = script("linear_textbook")
    lines = drawn(problem)
    x, y = lines["follower's reaction"][np.isfinite(lines["follower's reaction"][:, 1])].T
    assert (x.min(), x.max()) == pytest.approx((1, 4), abs=0.02)
    np.testing.assert_allclose(y, np.maximum(3 - x, 1.5 * x - 2), atol=1e-6)
    np.testing.assert_allclose(lines["bilevel optimum: -12"], [[4, 4]], atol=1e-6)
    np.testing.assert_allclose(lines["without the follower's\nobjective: -21"], [[3, 6]], atol=1e-6)
    assert problem.status is None and named(problem)["x"].value is None


def test_an_integer_leader_is_drawn_at_whole_values():
    x, y = cp.Variable(integer=True, bounds=[0, 3]), cp.Variable(bounds=[0, 2.5])
    lines = drawn(bl.Problem(cp.Maximize(y - x / 4), [bl.Argmin(cp.Minimize((y - x) ** 2), variables=[y])]))
    np.testing.assert_allclose(lines["follower's reaction"], [[0, 0], [1, 1], [2, 2], [3, 2.5]], atol=1e-6)


def test_the_picture_needs_two_scalars():
    with pytest.raises(bl.ModelError, match="one scalar leader"):
        bl.plots.reaction(script("toll_pricing"))


def test_an_open_parabola_is_framed_by_its_optima():
    x, y = cp.Variable(), cp.Variable()
    follower = bl.Argmin(cp.Minimize((y - 3) ** 2), [y**2 <= x], variables=[y])
    problem = bl.Problem(cp.Minimize((x - 4) ** 2 + (y - 1) ** 2), [follower])
    assert np.ptp(bl.plots.reaction(problem, xlim=(3, 4)).get_ylim()) < 10
