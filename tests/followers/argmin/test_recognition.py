"""A learner is read from its expression exactly, or not at all. The oracle is a plain cvxpy solve."""

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

import bilevel as bl
from tests.followers.argmin.learners import BUILT_IN, SPELLINGS, ss

N = 24
rng = np.random.default_rng(0)
X0, S = rng.normal(size=(N, 3)), rng.uniform(0.5, 2, N)
R = X0 @ [1, -0.5, 0.3] + rng.normal(size=N)
Y, COUNTS = np.sign(R), rng.poisson(np.exp(R / 2))


def hinge(f):
    return cp.pos(1 - cp.multiply(Y, f))


def logistic(f):
    return cp.logistic(-cp.multiply(Y, f))


def slack(shape=N, **attributes):
    return cp.Variable(shape, name="slack", **attributes)


def two_sided(f, w, c):
    u, v = slack(nonneg=True), slack(nonneg=True)
    return 0.7 * cp.sum(u) + 0.3 * cp.sum(v), [R - f == u - v]


# "loss, spelling": (scores, weights, the leader's scalar) -> cost, or (cost, constraints)
READ = {
    "Squared, weights": lambda f, w, c: S @ (f - R) ** 2 + c * ss(w),
    "Squared, scaled rows": lambda f, w, c: ss(cp.multiply(S, R - f)),
    "Squared, elastic net": lambda f, w, c: ss(f - R) / (2 * N) + c * (cp.norm1(w) / 9 + ss(w) / 7),
    "Squared, both factors": lambda f, w, c: c * ss(f - R) + (1 + c) * cp.quad_form(w, np.eye(3)),
    "Squared, the leader's responses": lambda f, w, c: ss(f - R - c * S) + cp.sum(cp.abs(w)),
    "Squared, the leader's weights": lambda f, w, c: (S + c) @ cp.square(f - R) + ss(w),
    "Squared, some rows": lambda f, w, c: ss((f - R)[2:]) + ss(w),
    "Huber, mean": lambda f, w, c: cp.mean(cp.huber(f - R, 0.6)),
    "Huber, scaled": lambda f, w, c: cp.sum(cp.huber((R - f) / 2, 0.3)) + ss(w) / c,
    "Quantile, maximum": lambda f, w, c: cp.sum(cp.maximum(0.7 * (R - f), -0.3 * (R - f))),
    "Quantile, scalene": lambda f, w, c: cp.sum(cp.scalene(R - f, 0.2, 0.8)) + ss(w),
    "Quantile, tilted": lambda f, w, c: cp.sum(cp.abs(R - f) / 2 + 0.2 * (R - f)),
    "Quantile, median": lambda f, w, c: cp.norm(f - R, 1) + c * cp.norm(w, 1),
    "Quantile, one slack": lambda f, w, c: (cp.sum(t := slack()), [f - R <= t, -t <= f - R]),
    "Quantile, two slacks": two_sided,
    "Poisson, entrywise": lambda f, w, c: cp.sum(cp.exp(f) - cp.multiply(COUNTS, f)),
    "Poisson, exposure": lambda f, w, c: cp.sum(cp.exp(f + np.log(S))) - COUNTS @ f + c * ss(w),
    "Poisson, the leader's counts": lambda f, w, c: cp.sum(cp.exp(f)) - (COUNTS + c) @ f,
    "Logistic, C": lambda f, w, c: c * cp.sum(logistic(f)) + ss(w) / 2,
    "Logistic, l1": lambda f, w, c: cp.mean(logistic(f)) + 0.05 * cp.norm1(w),
    "Logistic, cross-entropy": lambda f, w, c: (Y > 0) @ cp.logistic(-f) + (Y < 0) @ cp.logistic(f) + ss(w),
    "Logistic, a factor of one class": lambda f, w, c: (
        c * cp.sum(cp.logistic(-f[Y > 0])) + cp.sum(cp.logistic(f[Y < 0])) + ss(w)
    ),
    "Hinge, weights": lambda f, w, c: S @ hinge(f) + c * ss(w),
    "Hinge, minimum": lambda f, w, c: ss(w) - S @ cp.minimum(cp.multiply(Y, f), 1),
    "Hinge, class weights": lambda f, w, c: cp.sum(hinge(f)) + 0.7 * cp.sum(hinge(f)[Y > 0]) + ss(w),
    "SquaredHinge, squares": lambda f, w, c: c * ss(hinge(f)) + ss(w),
    "SquaredHinge, slacks": lambda f, w, c: (ss(t := slack()) + ss(w), [cp.multiply(Y, f) >= 1 - t]),
}
NOT_READ = {
    "a constraint": lambda f, w, c: (ss(f - R), [w >= 0]),
    "two constant floors": lambda f, w, c: (ss(f - R), [w >= -1, w >= -2]),
    "a capped slack": lambda f, w, c: (
        cp.sum(t := slack(bounds=[0, 2])) + ss(w),
        [cp.multiply(Y, f) >= 1 - t],
    ),
    "a slack that is not least": lambda f, w, c: (
        ss((t := slack(nonneg=True)) - 1) + ss(w),
        [cp.multiply(Y, f) >= 1 - t],
    ),
    "a centred penalty": lambda f, w, c: ss(f - R) + ss(w - 1),
    "an uneven penalty": lambda f, w, c: ss(f - R) + ss(w) + w[0] ** 2,
    "a norm as the penalty": lambda f, w, c: ss(f - R) + cp.norm(w),
    "a linear term": lambda f, w, c: cp.sum(logistic(f)) + ss(w) + w[0],
    "two losses": lambda f, w, c: cp.sum(hinge(f)) + ss(f - R),
    "another margin": lambda f, w, c: cp.sum(cp.pos(2 - cp.multiply(Y, f))) + ss(w),
    "a shifted logistic": lambda f, w, c: cp.sum(cp.logistic(1 - cp.multiply(Y, f))) + ss(w),
    "soft labels": lambda f, w, c: cp.sum(cp.logistic(f)) - (S / 2) @ f + ss(w),
    "a quantile for each row": lambda f, w, c: S @ cp.pos(R - f) + cp.sum(cp.pos(f - R)),
    "a dead zone": lambda f, w, c: cp.sum(cp.pos(f - R - 0.1) + cp.pos(R - f - 0.1)),
    "continuous labels": lambda f, w, c: cp.sum(cp.logistic(-cp.multiply(c * Y, f))) + ss(w),
    "two factors of the penalty": lambda f, w, c: ss(f - R) + c * ss(w) + cp.norm1(w),
}


def written(write, X, c):
    w, b = cp.Variable(3), cp.Variable()
    stated = write(X @ w + b, w, c)
    cost, constraints = stated if isinstance(stated, tuple) else (stated, [])
    slacks = [v for v in cp.Problem(cp.Minimize(cost), constraints).variables() if v.name() == "slack"]
    return cp.Minimize(cost), constraints, [w, b, *slacks]


def follower_of(write):
    X, c = cp.Variable(X0.shape), cp.Variable(nonneg=True)
    objective, constraints, variables = written(write, X, c)
    return bl.Argmin(objective, constraints, variables=variables), {X: X0, c: np.array(0.8)}


@pytest.mark.filterwarnings("ignore:.*inaccurate")
@pytest.mark.parametrize("name", READ)
def test_the_learner_has_the_solution_and_the_derivatives_of_what_was_written(name):
    follower, point = follower_of(READ[name])
    assert f"the {name.split(',')[0]} loss" in follower.notes()[0]
    objective, constraints, variables = written(READ[name], X0, 0.8)
    cp.Problem(objective, constraints).solve(cp.CLARABEL, tol_gap_abs=1e-11, tol_gap_rel=1e-11)
    here = follower.respond(point)
    assert hasattr(here, "fit")
    # An interior-point solution is good to about the square root of its gap.
    assert_allclose(here.theta[:4], np.append(variables[0].value, variables[1].value), atol=2e-5)
    direction = {v: rng.normal(size=v.shape) for v in follower.inputs}
    up, down = (follower.respond({v: point[v] + h * d for v, d in direction.items()}) for h in (1e-6, -1e-6))
    assert_allclose(here.push(direction)[:4], (up.theta - down.theta)[:4] / 2e-6, atol=1e-4, rtol=1e-4)
    cotangent = rng.normal(size=len(here.theta))
    pulled = sum(np.sum(slope * direction[v]) for v, slope in here.pull(cotangent).items())
    assert pulled == pytest.approx(cotangent @ here.push(direction))


@pytest.mark.parametrize("name", NOT_READ)
def test_what_only_looks_like_a_learner_is_not_read(name):
    assert follower_of(NOT_READ[name])[0].written_learner() is None


@pytest.mark.parametrize("spelling", [name for name in SPELLINGS if name != "svm, dual"])
def test_every_spelling_is_the_built_in_learner(spelling):
    kind, X = spelling.split(",")[0], cp.Variable(X0.shape)
    y = R if kind in ("ridge", "lasso") else Y
    follower, w = SPELLINGS[spelling](X, y)
    read = follower.written_learner()
    fit = read.learner.respond({X: X0}).values
    for variable, meaning in read.meanings.items():
        for leaf in meaning.variables():
            leaf.value = fit.get(leaf, X0)
        variable.value = meaning.value
    assert_allclose(w.value, BUILT_IN[kind](X0, y).fit().coef, atol=1e-8)


def test_sparse_data_are_read():
    A, shift, w = sp.csr_array(X0 * (X0 > 0)), cp.Variable(N), cp.Variable(3)
    follower = bl.Argmin(cp.Minimize(ss(cp.multiply(S, A @ w - R - shift))), variables=w)
    assert follower.written_learner() is not None
    oracle = np.linalg.lstsq(S[:, None] * A.toarray(), S * R)[0]
    assert_allclose(follower.solve({shift: 0}).values[w], oracle)


def test_a_parameter_is_read_again_when_it_changes():
    w, alpha, X = cp.Variable(3), cp.Parameter(nonneg=True), cp.Variable(X0.shape)
    follower = bl.Argmin(cp.Minimize(ss(X @ w - R) + alpha * ss(w)), variables=w)
    for alpha.value in (1.0, 30.0):
        oracle = np.linalg.solve(X0.T @ X0 + alpha.value * np.eye(3), X0.T @ R)
        assert_allclose(follower.solve({X: X0}).values[w], oracle)


def test_aliased_columns_leave_the_choice_to_the_leader():
    w, shift = cp.Variable(2), cp.Variable(N)
    follower = bl.Argmin(cp.Minimize(cp.sum(cp.huber(X0[:, [0, 0]] @ w - R - shift))), variables=w)
    result = bl.Problem(cp.Minimize(ss(shift) + (w[0] - 5) ** 2), [follower]).solve("scp")
    assert result.value == pytest.approx(0, abs=1e-8)
    assert "worst tie" in str(result)
