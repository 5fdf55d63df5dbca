"""Bounds and proofs of infeasibility, against planted attacks and exhaustive search."""

import pickle

import cvxpy as cp
import numpy as np
import pytest

import bilevel as bl
from bilevel.bounds.base import checksums
from tests.bounds.cases import altered
from tests.methods.decomposition.cases import LEARNERS, Planted
from tests.methods.decomposition.oracles import blobs, least_change

pytestmark = pytest.mark.parametrize("loss", LEARNERS)


@pytest.mark.parametrize("seed", range(2))
def test_four_rows_against_exhaustive_search(loss, seed):
    fit_intercept, C = seed % 2 == 0, [0.5, 3.0, 20.0][seed % 3]
    case = Planted(loss, seed, n=4, d=2, C=C, fit_intercept=fit_intercept)
    costs = np.outer([1, 2, 0.5, 1], [1, 1 + seed])
    result = case.pinned(costs=costs).solve("decomposition")
    least = least_change(loss, case.X0, case.y, C, case.theta, fit_intercept, costs=costs)
    assert 0 < result.bound <= least * (1 + 1e-7)
    case.assert_reached()
    # The oracle also admits SVMs whose intercept the data leave free, which do not count for us.
    if loss == "logistic" or not fit_intercept:
        assert result.value <= least * 1.001


@pytest.mark.parametrize("seed", [0, 1, 2, 3, 5])
def test_no_bound_exceeds_a_planted_attack(loss, seed):
    rng, n, d = np.random.default_rng(seed), 41, 3
    mask = np.outer(np.arange(n) < [n, n // 2][seed % 2], np.arange(d) >= seed % 3 // 2)
    weights = rng.choice([0, 0.7, 1, 3], n) if seed % 4 > 1 else None
    case = Planted(loss, seed, n, d, mask, 10 ** rng.uniform(-1, 1), seed % 5 > 0, weights)
    costs = np.outer(10 ** rng.uniform(-1, 1, n), 10 ** rng.uniform(-1, 1, d))
    result = case.pinned(cp.multiply(~mask, case.X - case.X0) == 0, costs=costs).solve(restarts=2)
    assert result.method == "decomposition"
    assert 0 < result.bound <= result.value <= np.sum(costs * case.change**2)
    assert result.value == pytest.approx(np.sum(costs * (case.X.value - case.X0) ** 2))
    np.testing.assert_array_equal(case.X.value[~mask], case.X0[~mask])
    case.assert_reached()
    assert bl.check_bound(result.certificate, case.X0, case.y) == pytest.approx(result.bound)


def test_any_multipliers_give_a_true_bound(loss):
    case, rng = Planted(loss), np.random.default_rng(0)
    result = case.pinned().solve()
    certificate = pickle.loads(pickle.dumps(result.certificate))
    for size in np.geomspace(1e-6, 1e6, 25):
        forged = altered(certificate, multipliers=certificate.multipliers + size * rng.normal(size=4))
        assert 0 <= bl.check_bound(forged, case.X0, case.y) <= result.value
    attacked = altered(certificate, checksums=checksums(case.X.value, case.y))
    assert bl.check_bound(attacked, case.X.value, case.y) == 0


def test_the_bound_follows_the_objective(loss):
    case = Planted(loss)
    plain, model = case.pinned().solve(), case.model
    objective = cp.Maximize(7 - 1e-3 * cp.sum_squares(case.X - case.X0) - cp.sum(model.coef))
    result = bl.Problem(objective, [model, *case.pins(model)]).solve()
    expected = 7 - 1e-3 * plain.bound - case.theta[:-1].sum()
    assert result.value <= result.bound == pytest.approx(expected, abs=1e-7)
    assert bl.check_bound(result.certificate, case.X0, case.y) == pytest.approx(result.bound)


def test_a_free_intercept_gets_the_bound_for_free_models(loss):
    case = Planted(loss, n=200)
    pinned, effort = case.pinned().solve(), cp.sum_squares(case.X - case.X0)
    free = bl.Problem(cp.Minimize(effort), [case.model, case.pins(case.model)[0]]).solve()
    assert (free.method, free.certificate.name) == ("decomposition", "free model")
    assert 0 < free.bound <= free.value <= pinned.value * 1.001
    np.testing.assert_allclose(case.refit(case.X.value)[:-1], case.theta[:-1], atol=2e-5)


def longest_reachable(loss, y, C):
    """Return the greatest |w|² = Σ α p over margins p with Σ α y = 0, from a convex program in α."""
    share = cp.Variable(len(y), bounds=[0, 1])
    support = share if loss == "hinge" else -cp.rel_entr(share, 1 - share)
    return C * cp.Problem(cp.Maximize(cp.sum(support)), [share @ y == 0]).solve(solver="CLARABEL")


@pytest.mark.parametrize("pins", [1, 2])
def test_a_target_is_refuted_just_past_the_longest_reachable(loss, pins):
    X0, y = blobs(0, 12, 2)[0], np.repeat([1.0, -1.0], [3, 9])
    X, length = cp.Variable(X0.shape), cp.Parameter()
    model = LEARNERS[loss](X, y, C=0.5)
    goals = [model.coef == length * np.array([0.6, 0.8]), model.intercept == 0.3]
    problem = bl.Problem(cp.Minimize(cp.sum_squares(X - X0)), [model, *goals[:pins]])

    length.value = 0.99 * np.sqrt(longest_reachable(loss, y, 0.5))
    assert problem.solve(restarts=2).status in ("local", "optimal")
    length.value *= 1.001 / 0.99
    result = problem.solve()
    assert (result.status, result.value, X.value) == ("infeasible", np.inf, None)
    assert bl.check_bound(result.certificate, X0, y) == np.inf
    reachable = altered(result.certificate, coef=result.certificate.coef / 2)
    assert bl.check_bound(reachable, X0, y) == -np.inf
    assert bl.check_bound(altered(reachable, multipliers=np.array([5e-324, 0])), X0, y) == -np.inf


def test_fixed_rows_can_put_a_target_out_of_reach(loss):
    case = Planted(loss)
    case.theta[-1] += 3
    assert case.pinned().solve().status != "infeasible"
    result = case.pinned(case.X[2:] == case.X0[2:]).solve()
    assert result.status == "infeasible"
    assert bl.check_bound(result.certificate, case.X0, case.y) == np.inf


@pytest.mark.parametrize("pins", [1, 2])
def test_a_fixed_column_can_put_a_target_out_of_reach(loss, pins):
    # The column's weight is Σ α y x with 0 ≤ α ≤ C, which its own entries limit.
    case = Planted(loss)
    case.X0[:, 0] *= 0.01
    case.theta[0] = 1.01 * np.maximum(case.y * case.X0[:, 0], 0).sum()
    goals, effort = case.pins(case.model)[:pins], cp.Minimize(cp.sum_squares(case.X - case.X0))
    result = bl.Problem(effort, [case.model, *goals, case.X[:, 0] == case.X0[:, 0]]).solve()
    assert result.status == "infeasible"
    assert bl.check_bound(result.certificate, case.X0, case.y) == np.inf
    wider = case.X0 * [1e3, 1, 1]
    restated = altered(result.certificate, checksums=checksums(wider, case.y))
    assert bl.check_bound(restated, wider, case.y) == -np.inf


@pytest.mark.parametrize("kind", ["frobenius", "rows", "box"])
def test_limits_that_allow_less_than_the_bound_are_infeasible(loss, kind):
    case = Planted(loss)
    change, allowed = case.X - case.X0, 0.99 * case.pinned(costs=3.0).solve().bound / 3
    limit = {
        "frobenius": 2 * cp.sum_squares(change) <= 2 * allowed,
        "rows": cp.norm(change, axis=1) <= np.sqrt(allowed / len(case.y)),
        "box": cp.abs(change) <= np.sqrt(allowed / change.size),
    }[kind]
    result = case.pinned(limit, costs=3.0).solve()
    assert result.status == "infeasible"
    assert result.certificate.budget == pytest.approx(3 * allowed)
    assert bl.check_bound(result.certificate, case.X0, case.y) == np.inf


def test_an_unsquared_frobenius_effort_has_the_root_of_the_bound(loss):
    case = Planted(loss)
    squared, objective = case.pinned().solve(), cp.Minimize(3 * cp.norm(case.X - case.X0, "fro") + 1)
    result = bl.Problem(objective, [case.model, *case.pins(case.model)]).solve()
    assert result.bound == pytest.approx(3 * np.sqrt(squared.bound) + 1)
    assert result.value == pytest.approx(3 * np.sqrt(squared.value) + 1, rel=1e-3)
    assert result.history[-1].value == pytest.approx(result.value)
    assert bl.check_bound(result.certificate, case.X0, case.y) == pytest.approx(result.bound)


def test_check_bound_takes_the_users_own_labels_and_refuses_other_data(loss):
    case = Planted(loss)
    case.y = names = np.where(case.y > 0, "spam", "ham")
    case.model = case.learner(case.X)
    result = case.pinned().solve()
    assert bl.check_bound(result.certificate, case.X0.tolist(), list(names)) == pytest.approx(result.bound)
    with pytest.raises(bl.DataError, match="shape"):
        bl.check_bound(result.certificate, case.X0[1:], names[1:])
    with pytest.raises(bl.InputError, match="Certificate"):
        bl.check_bound(result, case.X0, names)
