"""Leaders and KKT systems that are not convex: attacks by spatial branching, pricing, and atoms."""

import itertools

import cvxpy as cp
import numpy as np
import pytest
from scipy.optimize import brute, minimize

import bilevel as bl
from bilevel.methods.exact.global_ import search
from bilevel.solvers.branching import tree
from tests.methods.exact.cases import LABELS, X0, flip_attack, svm_weights

RESPONSES = X0 @ [1.0, -1.0] + 0.3 * np.random.default_rng(1).normal(size=6)
TARGET = np.array([1.0, 1.0])


def ridge_weights(X, alpha=1.0):
    centred = X - X.mean(axis=0)
    return np.linalg.solve(centred.T @ centred + alpha * np.eye(2), centred.T @ RESPONSES)


def logistic_weights(X):
    def loss(theta):
        margins = LABELS * (X @ theta[:2] + theta[2])
        loss_gradients = -LABELS / (1 + np.exp(margins))
        slope = np.append(theta[:2] + loss_gradients @ X, loss_gradients.sum())
        return theta[:2] @ theta[:2] / 2 + np.logaddexp(0, -margins).sum(), slope

    return minimize(loss, np.zeros(3), jac=True, tol=1e-10).x[:2]


def row_attack(learner, y, reach):
    """Move the first row by at most `reach` in each feature."""
    delta = cp.Variable((1, 2), bounds=[-reach, reach])
    model = learner(cp.vstack([X0[:1] + delta, X0[1:]]), y)
    return bl.Problem(
        cp.Minimize(cp.sum_squares(model.coef - TARGET) + 0.01 * cp.sum_squares(delta)), [model]
    ), delta


def attack_value(fit, delta):
    return np.sum((fit(np.vstack([X0[0] + delta, X0[1:]])) - TARGET) ** 2) + 0.01 * delta @ delta


@pytest.mark.parametrize(
    ("learner", "y", "fit", "points"),
    [
        (bl.Ridge, RESPONSES, ridge_weights, 41),
        (bl.SVM, LABELS, lambda X: svm_weights(X, LABELS), 7),
    ],
    ids=["ridge", "svm"],
)
def test_no_point_of_a_grid_beats_a_proved_attack(learner, y, fit, points):
    problem, delta = row_attack(learner, y, 4.0)
    result = problem.solve("global")
    assert result.status == "optimal"
    assert result.value == pytest.approx(attack_value(fit, delta.value[0]), rel=1e-5)
    on_grid = brute(lambda d: attack_value(fit, d), [(-4, 4)] * 2, Ns=points, finish=None, full_output=True)[
        1
    ]
    assert result.bound <= result.value <= on_grid + 1e-7


def test_scip_proves_an_attack_that_the_tree_has_no_time_for(monkeypatch):
    monkeypatch.setattr(search, "_FIRST_SOLVES", 1)
    monkeypatch.setattr(tree, "_MAX_CHALLENGE", 1)
    problem, delta = row_attack(bl.SVM, LABELS, 4.0)
    result = problem.solve("global")
    assert (result.status, result.solver) == ("optimal", "SCIP")
    assert result.value == pytest.approx(
        attack_value(lambda X: svm_weights(X, LABELS), delta.value[0]), rel=1e-5
    )


def test_a_logistic_attack_gets_a_valid_bound():
    result = row_attack(bl.LogisticRegression, LABELS, 1.0)[0].solve("global", gap_tolerance=0.05)
    grid = itertools.product(np.linspace(-1, 1, 5), repeat=2)
    assert result.status == "optimal"
    assert (
        result.bound <= result.value <= min(attack_value(logistic_weights, np.array(d)) for d in grid) + 1e-7
    )


def test_label_flips_equal_brute_force():
    problem, best = flip_attack()
    result = problem.solve("global")
    assert (result.status, result.value) == ("optimal", pytest.approx(best, abs=1e-6))


@pytest.mark.parametrize("seed", range(3))
def test_unbounded_tolls_on_parallel_roads(seed):
    """Each group has a tolled road and a free one. The best toll makes one of the groups indifferent."""
    rng = np.random.default_rng(seed)
    saving, drivers = rng.uniform(1, 9, 12), rng.uniform(1, 5, 12)
    toll, flow = cp.Variable(nonneg=True), cp.Variable((12, 2), nonneg=True)
    cost = toll * cp.sum(flow[:, 0]) + saving @ flow[:, 1]
    traffic = bl.Argmin(cp.Minimize(cost), [cp.sum(flow, axis=1) == drivers], variables=[flow])
    result = bl.Problem(cp.Maximize(toll * cp.sum(flow[:, 0])), [traffic]).solve()
    assert result.status == "optimal"
    assert result.value == pytest.approx(max(s * drivers[saving >= s].sum() for s in saving))


def test_a_monopolist_sets_the_textbook_price():
    """Demand is a - p, so the price is midway between a and the unit cost."""
    worth, price, bought = np.array([5.0, 7.0, 0.5]), cp.Variable(3), cp.Variable(3, nonneg=True)
    buyer = bl.Argmin(cp.Maximize((worth - price) @ bought - cp.sum_squares(bought) / 2), variables=[bought])
    result = bl.Problem(cp.Maximize((price - 1) @ bought), [buyer]).solve()
    assert (result.status, result.value) == ("optimal", pytest.approx(4 + 9))
    np.testing.assert_allclose(price.value[:2], [3, 4], atol=1e-6)


def test_a_generator_withholds_capacity_hour_by_hour():
    """It earns the clearing price, a multiplier. Each hour, it chooses which rival sets that."""
    demand = np.random.default_rng(1).uniform(55, 90, 24)
    offer, own = cp.Variable(24, bounds=[0, 70]), cp.Variable(24, nonneg=True)
    cheap, dear = cp.Variable(24, bounds=[0, 50]), cp.Variable(24, bounds=[0, 100])
    balance = own + cheap + dear == demand
    cost = cp.sum(20 * cheap + 60 * dear)
    market = bl.Argmin(cp.Minimize(cost), [own <= offer, balance], variables=[own, cheap, dear])
    result = bl.Problem(cp.Maximize(-market.dual(balance) @ own), [market]).solve()
    best = np.maximum(60 * (demand - 50), 20 * np.minimum(demand, 70)).sum()
    assert (result.status, result.value, result.method) == ("optimal", pytest.approx(best), "global")


def test_an_integer_leader_can_be_unbounded():
    count, y = cp.Variable(integer=True), cp.Variable()
    follower = bl.Argmin(cp.Minimize(y), [y >= 0.3 * count, y >= 0], variables=[y])
    assert bl.Problem(cp.Maximize(y), [follower]).solve("global").status == "unbounded"


def test_a_loss_of_ones_own_gets_no_other_losses_bound():
    """The logistic loss's bound on |w| would cut off the optimum."""

    class OwnSquaredHinge(bl.losses.SquaredHinge):
        pass

    y, x = np.array([1.0, -1, 1, -1]), np.array([0.55, -0.45, 0.4, -0.35])
    flip = cp.Variable((4, 1), boolean=True)
    model = bl.Learner(
        cp.multiply(x[:, None], 1 - 2 * flip),
        y,
        loss=OwnSquaredHinge(),
        penalty=bl.penalties.L2(1.0),
        fit_intercept=False,
    )
    result = bl.Problem(cp.Maximize(model.coef[0]), [model]).solve("global")
    # With no flip every margin is below 1, so stationarity is w = 2 Σ |x| (1 - |x| w).
    assert (result.status, result.value) == ("optimal", pytest.approx(2 * x @ y / (1 + 2 * x @ x)))


def test_an_offset_does_not_make_a_gap_count_as_zero():
    now, x, y = 1.7e9, cp.Variable(), cp.Variable()
    follower = bl.Argmin(cp.Minimize((y - x) ** 2), [y >= now - 5], variables=[y])
    limits = [follower, x >= now - 1, x <= now + 1]
    result = bl.Problem(cp.Minimize(cp.maximum(y - now - 1.05, now + 1.05 - y)), limits).solve("global")
    assert result.status != "optimal" or result.value == pytest.approx(0.05, abs=1e-5)


def test_a_point_beyond_scips_infinity_is_not_called_infeasible():
    x, y = cp.Variable(), cp.Variable()
    follower = bl.Argmin(cp.Minimize((y - x) ** 2), variables=[y])
    assert bl.Problem(cp.Minimize(x), [follower, cp.log(y) >= 50]).solve("global").status != "infeasible"


def test_rounding_errors_in_centred_columns_do_not_choose_the_units():
    change, centred = cp.Variable(bounds=[-1, 1]), (X0 + 1) - (X0 + 1).mean(axis=0)
    ridge = bl.Ridge(centred, RESPONSES + change * np.eye(6)[2], 2.0)
    result = bl.Problem(cp.Minimize(ridge.decision_function([1, 0.3])), [ridge]).solve("global")
    weights = centred @ np.linalg.solve(centred.T @ centred + 2 * np.eye(2), [1, 0.3]) + 1 / 6
    assert (result.status, result.value) == ("optimal", pytest.approx(weights @ RESPONSES - abs(weights[2])))


def test_rounding_errors_in_centred_columns_do_not_leave_a_gap():
    rng, change = np.random.default_rng(1), cp.Variable(bounds=[-1, 1])
    X = rng.normal(size=(7, 2)) * [1, 2] + [0, 1]
    lasso = bl.Lasso(X - X.mean(axis=0), X @ [1, -0.2] + rng.normal(size=7) + change * np.eye(7)[2], 0.1)
    problem = bl.Problem(cp.Minimize(lasso.decision_function([1, 0.3])), [lasso])
    best = min(problem.evaluate({change: np.array(t)}).value for t in np.linspace(-1, 1, 9))
    result = problem.solve("global")
    assert (result.status, result.value) == ("optimal", pytest.approx(best))


def test_a_toll_with_no_way_round_is_unbounded():
    toll, flow = cp.Variable(nonneg=True), cp.Variable()
    drivers = bl.Argmin(cp.Minimize((1 + toll) * flow), [flow >= 2], variables=[flow])
    assert bl.Problem(cp.Maximize(toll * flow), [drivers]).solve().status == "unbounded"


@pytest.mark.parametrize(
    "cost",
    [
        lambda x, y: -cp.abs(x - 3 * y),
        lambda x, y: cp.multiply(x, y) - cp.square(x - 0.5),
        lambda x, y: cp.exp(x) - 4 * y,
        lambda x, y: cp.minimum(x, 1 - y) - cp.maximum(y, 0.3 * x),
        lambda x, y: cp.norm(cp.vstack([x + 1, y - 2]), axis=0),
        lambda x, y: cp.huber(x - 3, 0.5) + 2 * y,
        lambda x, y: x / (1 + y) - cp.sqrt(y + 1),
    ],
)
def test_other_leader_objectives_match_a_fine_grid(cost):
    x, y = cp.Variable(bounds=[-2, 2]), cp.Variable()
    follower = bl.Argmin(cp.Minimize(cp.square(y - x)), [y >= 0, y <= 1], variables=[y])
    result = bl.Problem(cp.Minimize(cost(x, y)), [follower]).solve()
    grid = np.linspace(-2, 2, 4001)
    values = cost(cp.Constant(grid), cp.Constant(grid.clip(0, 1))).value
    assert (result.status, result.value) == ("optimal", pytest.approx(values.min(), abs=1e-6))


def test_cvxpy_inferred_bounds_do_not_leak_in():
    """cvxpy 1.10 takes multiply(y, X @ w) to be 0 for a free w, and passes that to solvers as a bound."""
    x, w = cp.Variable(bounds=[0, 1]), cp.Variable(2)
    follower = bl.Argmin(cp.Minimize(cp.sum_squares(w - np.array([3, -1]) * x)), [w <= 2], variables=[w])
    X = np.array([[1.0, 0.0], [0.0, 1.0], [1.0, 1.0], [2.0, 0.0]])
    y = np.array([1.0, -1.0, 1.0, -1.0])
    problem = bl.Problem(
        cp.Minimize(cp.sum(cp.pos(1 - cp.multiply(y, X @ w))) + cp.abs(y @ (X @ w) + 2)), [follower]
    )
    grid = np.minimum(np.outer(np.linspace(0, 1, 6001), [3, -1]), 2) @ X.T * y
    best = np.min(np.maximum(1 - grid, 0).sum(axis=1) + np.abs(grid.sum(axis=1) + 2))
    values = problem.solve().value, problem.solve("big_m").value, problem.to_cvxpy().solve("HIGHS")
    np.testing.assert_allclose(values, best, atol=1e-6)
