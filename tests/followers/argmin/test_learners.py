"""A learner written by hand is attacked as well as the built-in one."""

import cvxpy as cp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import Lasso, LogisticRegression

import bilevel as bl
from tests.followers.argmin.learners import SPELLINGS, attacks, margins, ss

rng = np.random.default_rng(3)
X0 = rng.normal(size=(40, 3))
y = np.sign(X0 @ [2, -1, 0.5] + 0.5 + rng.normal(size=40))
TARGET, WEIGHTS = np.array([0.5, -0.6, 0.4]), rng.uniform(0.5, 2, 40)


@pytest.mark.parametrize(
    "spelling", ["ridge, residuals", "lasso, norm", "logistic, one vector", "svm, slacks", "svm, by class"]
)
def test_a_spelling_gives_the_built_in_attack(spelling):
    ours, theirs = (problem.solve(prove=False) for problem in attacks(spelling, 40, 3))
    assert (ours.method, ours.value) == (theirs.method, pytest.approx(theirs.value, rel=1e-3))


def test_a_learner_that_is_not_read_is_attacked_through_its_kkt_system():
    written, built_in = attacks("ridge, squares", 40, 3)
    (follower,) = written.followers
    capped = bl.Argmin(follower.objective, [follower.decisions[0] <= 99], variables=follower.decisions)
    result = bl.Problem(written.objective, [capped]).solve("scp")
    assert capped.written_learner() is None
    assert result.value == pytest.approx(built_in.solve(prove=False).value, rel=1e-4)


def hinge(X, w, b):
    return cp.pos(1 - margins(X, y, w, b))


VARIANTS = {
    "minus b": (lambda X, w, b: 0.3 * cp.sum(hinge(X, w, -b)), {"C": 0.3}),
    "weights": (lambda X, w, b: WEIGHTS @ hinge(X, w, b), {"sample_weight": WEIGHTS}),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_an_svm_gets_decomposition_and_its_bound(name):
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
    assert ours.method == "decomposition"
    assert_allclose([ours.value, ours.bound], [theirs.value, theirs.bound], rtol=1e-2)


def test_no_bound_carries_over_where_the_leader_may_choose_the_intercept():
    X, w, b = cp.Variable(X0.shape), cp.Variable(3), cp.Variable()
    written = bl.Argmin(cp.Minimize(cp.sum(hinge(X, w, b)) + ss(w) / 2), variables=[w, b])
    for goals, is_shared in (([w == TARGET], True), ([w == TARGET, b <= 0], False)):
        assert bl.Problem(cp.Minimize(ss(X - X0)), [written, *goals]).normal_form().shares_proofs == is_shared


def test_flips_against_a_hand_written_classifier_are_those_of_brute_force():
    rows, flip, w, b = slice(10), cp.Variable(10, boolean=True), cp.Variable(3), cp.Variable()
    labels = cp.multiply(y[rows], 1 - 2 * flip)
    loss = cp.sum(cp.logistic(-cp.multiply(labels, X0[rows] @ w + b)))
    follower = bl.Argmin(cp.Minimize(loss + ss(w) / 2), variables=[w, b])
    result = bl.Problem(cp.Minimize(w[0]), [follower, cp.sum(flip) <= 1]).solve()
    oracle = LogisticRegression(solver="newton-cholesky", tol=1e-10)
    least = min(oracle.fit(X0[rows], y[rows] * signs).coef_[0, 0] for signs in 1 - 2 * np.eye(10))
    assert (result.status, result.value) == ("optimal", pytest.approx(least, abs=1e-6))


def test_dropping_every_row_is_an_attack_on_an_argmin():
    # A learner has no fit without rows, and so no attack here. The follower as written has w = 0.
    keep, w = cp.Variable(4, boolean=True), cp.Variable(1)
    follower = bl.Argmin(cp.Minimize(keep @ cp.square(np.ones((4, 1)) @ w - 1) + ss(w)), variables=w)
    assert bl.Problem(cp.Maximize(cp.sum(keep)), [follower, w <= 0.1]).solve().status == "optimal"
    assert not keep.value.any()


def test_the_leader_tunes_a_hand_written_C():
    C, w, b = cp.Variable(bounds=[1e-3, 100]), cp.Variable(3), cp.Variable()
    train, test = (cp.sum(cp.logistic(-margins(X0[k::2], y[k::2], w, b))) for k in (0, 1))
    follower = bl.Argmin(cp.Minimize(C * train + ss(w) / 2), variables=[w, b])
    result = bl.Problem(cp.Minimize(test), [follower]).solve("scp")
    fits = (LogisticRegression(C=c, tol=1e-8).fit(X0[::2], y[::2]) for c in np.geomspace(1e-3, 100, 10))
    assert result.value <= min(np.logaddexp(0, -y[1::2] * m.decision_function(X0[1::2])).sum() for m in fits)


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
        bl.Problem(cp.Minimize(ss(coef - TARGET)), [follower]).solve(
            "scp", start={new: -np.eye(3)}, prove=False
        )
        for follower, coef in ((written, w), (svm, svm.coef))
    )
    assert "the Hinge loss" in str(ours)
    assert ours.value == pytest.approx(theirs.value, rel=1e-2)


@pytest.mark.parametrize("seed", [1, 3])
def test_an_svm_on_badly_scaled_columns(seed):
    rng = np.random.default_rng(seed)
    Z = rng.normal(size=(400, 5))
    labels = np.sign(Z @ rng.normal(size=5) + rng.normal(size=400) - 1)
    data, X = Z * [1e-3, 1, 10, 1e3, 1] + [0, 0, 0, 0, 2000], cp.Variable(Z.shape)
    follower, w = SPELLINGS["svm, slacks"](X, labels)
    assert_allclose(follower.solve({X: data}).values[w], bl.SVM(data, labels).fit().coef, rtol=1e-7)
