import cvxpy as cp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import bilevel as bl
from bilevel.expressions.values import value_at
from tests.followers.learners.cases import KINDS, learner, sample, theta


def models(kind, moving, fit_intercept):
    X, y, s = sample(kind)
    given, point = {"X": X, "y": y, "sample_weight": s}, {}
    if moving == "y" and kind == "multinomial":
        moving = "X"
    variable = cp.Variable(given[moving].shape, bounds=[-20, 20])
    point[variable], given[moving] = 0.9 * given[moving], variable
    model = learner(kind, given.pop("X"), given.pop("y"), fit_intercept=fit_intercept, **given)
    start = np.random.default_rng(0).normal(size=model.coef.shape), 0.5 * fit_intercept
    return (model, model.sgd_step(start, 0.2)), point


@pytest.mark.parametrize(("moving", "fit_intercept"), [("X", True), ("y", True), ("sample_weight", False)])
@pytest.mark.parametrize("kind", KINDS)
def test_the_fit_and_nothing_near_it_meets_the_conditions(kind, moving, fit_intercept):
    followers, point = models(kind, moving, fit_intercept)
    for follower in followers:
        system, fitted = follower.kkt(), follower.respond(point).values
        assert max(system.residuals(point).values()) < 1e-9
        for variable, value in fitted.items():
            assert max(system.residuals(point | fitted | {variable: value + 1e-3}).values()) > 1e-5
        values = system.complete(point)
        for pair in system.pairs:
            for side, bound in ((pair.slack, pair.slack_bound), (pair.multiplier, pair.multiplier_bound)):
                assert bound is None or (value_at(side, values) <= bound + 1e-9).all()
        assert system._repr_latex_().isascii()


def test_the_svm_reads_like_a_textbook():
    X, y, _ = sample("svm")
    svm = bl.SVM(cp.Variable(X.shape), y, C=2)
    text = repr(svm.kkt())
    for line in ("w - Σᵢ αᵢ yᵢ xᵢ = 0", "Σᵢ αᵢ yᵢ = 0", "αᵢ · (yᵢ fᵢ - 1 + ξᵢ) = 0", "C - αᵢ ≥ 0", "C = 2"):
        assert line in text
    assert svm.kkt() is svm.kkt()


def test_flips_and_drops_keep_the_svm_conditions_affine_and_bounded():
    X, y, _ = sample("svm")
    z = cp.Variable(len(y), boolean=True)
    for svm in (bl.SVM(X, cp.multiply(y, 1 - 2 * z), C=3), bl.SVM(X, y, C=3, sample_weight=1 - z)):
        system = svm.kkt()
        assert all(equation.expression.is_affine() for equation in system.stationarity)
        for pair in system.pairs:
            assert pair.slack.is_affine() and pair.multiplier.is_affine()
            assert_allclose(pair.multiplier_bound, 3)
            assert np.isfinite(pair.slack_bound).all()


def test_the_conditions_follow_a_parameter():
    X, y, _ = sample("ridge")
    alpha = cp.Parameter(nonneg=True)
    ridge = bl.Ridge(X, y, alpha=alpha)
    for alpha.value in (1.0, 50.0):
        assert ridge.kkt().residuals({})["stationarity"] < 1e-9
        assert_allclose(theta(ridge.fit()), theta(bl.Ridge(X, y, alpha=alpha.value).fit()))


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("kind", ["ols", "ridge"])
def test_affine_constraints_give_the_fit_beside_a_timestamp(kind, fit_intercept):
    X, y, s = sample(kind)
    X[:, 0] = 1.7e9 + 1e6 * X[:, 0]
    delta = cp.Variable(len(y))
    model = learner(kind, X, y + delta, sample_weight=s, fit_intercept=fit_intercept)
    assert model.is_affine()
    cp.Problem(cp.Minimize(0), [*model.affine_constraints(), delta == s]).solve(solver="CLARABEL")
    assert_allclose(model.coef.value, model.fit().coef, rtol=1e-6)
    assert_allclose(model.intercept.value, model.fit().intercept, rtol=1e-6, atol=1e-9)


def test_affine_constraints_leave_aliased_columns_free():
    X, y, _ = sample("ols")
    ols = bl.OLS(np.column_stack([X, X[:, 0]]), y)
    cp.Problem(cp.Minimize(0), [*ols.affine_constraints(), ols.coef[4] == 7]).solve(solver="CLARABEL")
    assert ols.coef.value[0] + 7 == pytest.approx(bl.OLS(X, y).fit().coef[0])
