"""The classic problems in problems/, against published optima and independent calculations."""

import itertools

import numpy as np
import pytest
from scipy.optimize import minimize_scalar
from scipy.sparse.csgraph import csgraph_from_dense, shortest_path
from sklearn.linear_model import Ridge

from tests.methods.exact.cases import script


@pytest.mark.parametrize(
    ("name", "arguments", "optimum"),
    [
        ("linear_textbook", {}, -12),
        ("quadratic_textbook", {}, 17),
        ("indifferent_follower", {}, 1),
        ("infeasible_coupling", {"cap_binds_follower": True}, 0),
        ("machine_teaching", {}, 2 * (5 + np.sqrt(30))),
    ],
)
def test_known_optima(name, arguments, optimum):
    result = script(name, **arguments).solve()
    assert (result.status, result.value) == ("optimal", pytest.approx(optimum, abs=1e-6))


@pytest.mark.parametrize("method", ["auto", "big_m"])
def test_a_coupling_constraint_can_make_a_problem_infeasible(method):
    assert script("infeasible_coupling").solve(method).status == "infeasible"


def test_toll_pricing_equals_a_search_over_whole_tolls():
    roads = [
        (1, 2, 2),
        (3, 4, 2),
        (0, 1, 2),
        (2, 3, 0),
        (4, 5, 1),
        (0, 2, 9),
        (2, 4, 6),
        (1, 4, 15),
        (0, 5, 15),
    ]
    tails, heads, costs = np.array(roads).T

    def travel(tolls):
        lengths = np.full((6, 6), np.inf)
        lengths[tails, heads] = costs + np.pad(tolls, (0, 7))
        distances = shortest_path(csgraph_from_dense(lengths, null_value=np.inf))
        return 10 * distances[0, 5] + 4 * distances[1, 4]

    # A small discount breaks ties the leader's way, and saves the drivers that share of the revenue.
    grid = (np.array(tolls, dtype=float) for tolls in itertools.product(range(12), repeat=2))
    best = max((travel(tolls) - travel(0.999 * tolls)) / 0.001 for tolls in grid)
    result = script("toll_pricing").solve()
    assert (result.status, result.value) == ("optimal", pytest.approx(best))


def test_ridge_tuning_equals_a_search_with_scikit_learn():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(24, 4))
    y = X @ rng.normal(size=4) + 2 * rng.normal(size=24)

    def error(log_alpha):
        model = Ridge(np.exp(log_alpha), fit_intercept=False).fit(X[:12], y[:12])
        return np.mean((model.predict(X[12:]) - y[12:]) ** 2)

    result = script("ridge_tuning").solve()
    assert result.status == "optimal"
    assert result.value == pytest.approx(minimize_scalar(error, bounds=np.log([0.01, 100])).fun)
