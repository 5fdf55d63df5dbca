"""A learner written by hand is attacked as well as the built-in one."""

from functools import cache

import cvxpy as cp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import Lasso

import bilevel as bl
from tests.followers.argmin.learners import SPELLINGS, attacks, margins, ss

rng = np.random.default_rng(3)
X0 = rng.normal(size=(40, 3))
y = np.sign(X0 @ [2, -1, 0.5] + 0.5 + rng.normal(size=40))
TARGET, WEIGHTS = np.array([0.5, -0.6, 0.4]), rng.uniform(0.5, 2, 40)


@cache
def built_in_value(kind):
    return attacks(next(name for name in SPELLINGS if name.startswith(kind)), 40, 3)[1].solve("scp").value


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_built_in_attack(spelling):
    result = attacks(spelling, 40, 3)[0].solve("scp")
    assert result.value == pytest.approx(built_in_value(spelling.split(",")[0]), rel=1e-2)


def hinge(X, w, b):
    return cp.pos(1 - margins(X, y, w, b))


VARIANTS = {
    "C": (lambda X, w, b: 0.3 * cp.sum(hinge(X, w, b)), {"C": 0.3}),
    "minus b": (lambda X, w, b: cp.sum(hinge(X, w, -b)), {}),
    "no intercept": (lambda X, w, b: cp.sum(hinge(X, w, 0)) + b**2, {"fit_intercept": False}),
    "weights": (lambda X, w, b: WEIGHTS @ hinge(X, w, b), {"sample_weight": WEIGHTS}),
    "class weights": (
        lambda X, w, b: cp.sum(hinge(X, w, b)) + cp.sum(hinge(X, w, b)[y > 0]),
        {"sample_weight": 1.0 + (y > 0)},
    ),
    "loop": (lambda X, w, b: sum(cp.pos(1 - y[i] * (w @ X[i, :] + b)) for i in range(len(y))), {}),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_variants_of_the_svm_get_decomposition(name):
    loss, settings = VARIANTS[name]
    delta, w, b = cp.Variable((3, 40)), cp.Variable(3), cp.Variable()
    X = X0 + delta.T
    svm, written = (
        bl.SVM(X, y, **settings),
        bl.Argmin(cp.Minimize(loss(X, w, b) + ss(w) / 2), variables=[w, b]),
    )
    ours, theirs = (
        bl.Problem(cp.Minimize(ss(delta)), [follower, coef == TARGET]).solve()
        for follower, coef in ((written, w), (svm, svm.coef))
    )
    assert (ours.method, ours.bound) == ("decomposition", None)
    assert ours.value == pytest.approx(theirs.value, rel=1e-2)


def test_a_likeness_that_ends_near_the_target_is_not_trusted():
    # The cap binds at no trial point, so the follower passes for an SVM until the attack needs more.
    X, w, b = cp.Variable(X0.shape), cp.Variable(3), cp.Variable()
    capped = bl.Argmin(cp.Minimize(cp.sum(hinge(X, w, b)) + ss(w) / 2), [w[1] <= 0.5], variables=[w, b])
    problem = bl.Problem(cp.Minimize(10 * (w[1] - 1.5) ** 2 + 0.05 * ss(X - X0)), [capped])
    assert "scp took over" in problem.solve().notes[-1]
    assert w.value[1] == pytest.approx(0.5, abs=0.02)


def test_another_loss_is_not_taken_for_an_svm():
    X, w, b = cp.Variable(X0.shape), cp.Variable(3), cp.Variable()
    squared = bl.Argmin(cp.Minimize(ss(hinge(X, w, b)) + ss(w) / 2), variables=[w, b])
    with pytest.raises(bl.MethodError, match="does not apply"):
        bl.Problem(cp.Minimize(ss(w - TARGET) + ss(X - X0)), [squared]).solve("decomposition")


def test_lasso_by_hand_has_the_fit_of_sklearn_and_the_gradient_of_the_built_in():
    written, built_in = attacks("lasso, norm", 40, 3)
    (X,) = written.leader_variables()
    assert_allclose(written.gradient()[X], built_in.gradient()[X], atol=1e-9)
    follower, w = SPELLINGS["lasso, norm"](X, y)
    oracle = Lasso(alpha=0.1, tol=1e-12).fit(X0, y)
    assert_allclose(follower.solve({X: X0}).values[w], oracle.coef_, atol=1e-8)


def test_inserted_rows_with_a_loss_term_of_their_own():
    new, w, b = cp.Variable((3, 3), bounds=[-2, 2]), cp.Variable(3), cp.Variable()
    loss = cp.sum(hinge(X0, w, b)) + cp.sum(cp.pos(1 - new @ w - b))
    written = bl.Argmin(cp.Minimize(loss + ss(w) / 2), variables=[w, b])
    svm = bl.SVM(cp.vstack([X0, new]), np.append(y, [1, 1, 1]))
    ours, theirs = (
        bl.Problem(cp.Minimize(ss(coef - TARGET)), [follower]).solve("scp", start={new: -np.eye(3)})
        for follower, coef in ((written, w), (svm, svm.coef))
    )
    assert "behaves as bl.SVM" in ours.notes[0]
    assert ours.value == pytest.approx(theirs.value, rel=1e-2)


def test_an_svm_on_badly_scaled_columns_is_solved_exactly():
    rng = np.random.default_rng(1)
    Z = rng.normal(size=(400, 5))
    labels = np.sign(Z @ rng.normal(size=5) + rng.normal(size=400) - 1)
    data, X = Z * [1e-3, 1, 10, 1e3, 1] + [0, 0, 0, 0, 2000], cp.Variable(Z.shape)
    follower, w = SPELLINGS["svm, hinge"](X, labels)
    assert_allclose(follower.solve({X: data}).values[w], bl.SVM(data, labels).fit().coef, rtol=1e-7)
