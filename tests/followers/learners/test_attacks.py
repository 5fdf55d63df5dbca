"""Attacks on each learner, judged by scikit-learn's refit or by brute force."""

import itertools

import cvxpy as cp
import numpy as np
import pytest
from sklearn import clone
from sklearn import linear_model as lm
from sklearn.kernel_ridge import KernelRidge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, LinearSVC

import bilevel as bl
from bilevel.expressions.regions import Box
from tests.followers.learners.own import Exponential

rng = np.random.default_rng(0)
N = 15
X0 = rng.normal(size=(N, 2)) * [1, 3] + [0, 1]
SIGNAL = X0 @ [1.0, -0.2] + rng.normal(size=N)
RESPONSES, LABELS, COUNTS = SIGNAL, np.sign(SIGNAL), np.floor(np.exp(SIGNAL / 2))
TARGET = np.array([[1.5, 0.0]])
TIGHT = {"tol": 1e-10, "max_iter": 100_000}
ESTIMATORS = {
    "elastic net": (lm.ElasticNet(alpha=0.1, **TIGHT), RESPONSES),
    "elastic-net logistic": (lm.LogisticRegression(l1_ratio=0.5, solver="saga", **TIGHT), LABELS),
    "liblinear": (lm.LogisticRegression(solver="liblinear", l1_ratio=1, **TIGHT), LABELS),
    "squared hinge": (LinearSVC(**TIGHT), LABELS),
    "poisson": (lm.PoissonRegressor(alpha=0.1, solver="newton-cholesky", tol=1e-12), COUNTS),
    "quantile": (lm.QuantileRegressor(quantile=0.7, alpha=0.01), RESPONSES),
    "scaled ridge": (make_pipeline(StandardScaler(), lm.Ridge(5)), RESPONSES),
    "scaled, weighted": (make_pipeline(StandardScaler(), LinearSVC(class_weight={1: 3}, **TIGHT)), LABELS),
    "rbf svm": (SVC(tol=1e-9), LABELS),
    "kernel ridge": (KernelRidge(kernel="poly", degree=2), RESPONSES),
}


def their_score(estimator, X, y):
    fitted = clone(estimator).fit(X, y)
    score = getattr(fitted, "decision_function", fitted.predict)(TARGET)[0]
    return np.log(score) if isinstance(estimator, lm.PoissonRegressor) else score


@pytest.mark.parametrize("threat", ["edit", "insert", "flip", "drop"])
@pytest.mark.parametrize("name", ESTIMATORS)
def test_the_reported_value_is_that_of_scikit_learns_refit(name, threat):
    estimator, y0 = ESTIMATORS[name]
    if threat == "flip" and (y0 is not LABELS or "weighted" in name):
        threat = "relabel" if y0 is not LABELS else "drop"
    change, row = cp.Variable(X0.shape, bounds=[-0.3, 0.3]), cp.Variable((1, 2), bounds=[-3, 3])
    chosen, shift = cp.Variable(N, boolean=True), cp.Variable(N, bounds=[0, 0.5])
    X, y, keep = {
        "edit": (X0 + change, y0, None),
        "insert": (cp.vstack([X0, row]), np.append(y0, y0.min()), None),
        "flip": (X0, cp.multiply(y0, 1 - 2 * chosen), None),
        "relabel": (X0, y0 + shift - 0.25 * (y0 > 0.25), None),
        "drop": (X0, y0, 1 - chosen),
    }[threat]
    model = bl.from_sklearn(estimator, X, y, sample_weight=keep)
    is_discrete = threat in ("flip", "drop")
    problem = bl.Problem(
        cp.Minimize(model.decision_function(TARGET)[0]), [model, *[cp.sum(chosen) <= 1] * is_discrete]
    )
    result = (
        problem.solve("discrete")
        if is_discrete
        else problem.solve("scp", max_iterations=8, restarts=0, prove=False)
    )
    X, y = (part.value if isinstance(part, cp.Expression) else part for part in (X, y))
    kept = np.ones(len(y), dtype=bool) if keep is None else keep.value > 0.5
    # LIBSVM keeps its kernel in single precision.
    assert result.value == pytest.approx(their_score(estimator, X[kept], y[kept]), abs=1e-4)
    assert result.value < their_score(estimator, X0, y0) - 1e-3


@pytest.mark.parametrize("loss", [Exponential(), bl.losses.SquaredHinge(), bl.losses.Probit()])
def test_no_claim_about_a_new_loss_is_false(loss):
    """The logistic loss's bound on |w| would cut off the best of these sign changes."""
    y, sizes = np.array([1.0, -1, 1, -1]), np.array([[0.57], [-0.44], [-0.36], [0.36]])
    flip = cp.Variable((4, 1), boolean=True)
    model = bl.Learner(
        cp.multiply(sizes, 1 - 2 * flip), y, loss=loss, penalty=bl.penalties.L2(), fit_intercept=False
    )
    problem = bl.Problem(cp.Maximize(model.coef[0]), [model])
    best = max(
        problem.evaluate({flip: np.array(bits, dtype=float)[:, None]}).value
        for bits in itertools.product((0, 1), repeat=4)
    )
    methods = ["auto", "global"] if isinstance(loss, bl.losses.SquaredHinge) else ["auto"]
    for method in methods:
        result = problem.solve(method)
        assert (result.status, result.value) == ("optimal", pytest.approx(best))
    reached = bl.Problem(cp.Minimize(cp.sum(flip)), [model, model.coef[0] >= best - 1e-3]).solve(methods[-1])
    assert (reached.status, reached.value) == ("optimal", 2)


def test_a_loss_with_no_cvxpy_form_is_refused_by_a_solver():
    change = cp.Variable(X0.shape, bounds=[-1, 1])
    model = bl.Learner(X0 + change, LABELS, loss=bl.losses.Probit())
    with pytest.raises(bl.MethodError, match=r"Probit|NumericFunction"):
        bl.Problem(cp.Minimize(model.coef[0]), [model]).solve("global")


def test_a_loss_without_facts_gets_no_box():
    assert not bl.Learner(X0, LABELS, loss=Exponential(), penalty=bl.penalties.L2()).solution_boxes(
        lambda expression: Box(np.ravel(expression.value), np.ravel(expression.value))
    )


@pytest.mark.parametrize(
    ("make", "theirs"),
    [
        (bl.LogisticRegression, lambda C: lm.LogisticRegression(C=C, solver="newton-cholesky", tol=1e-10)),
        (bl.Lasso, lambda alpha: lm.Lasso(alpha=alpha, **TIGHT)),
    ],
)
def test_a_tuned_strength_is_as_good_as_a_grid(make, theirs):
    rng = np.random.default_rng(1)
    X = rng.normal(size=(140, 12))
    y = np.sign(X[:, 0] - X[:, 1] + rng.normal(size=140))
    strength = cp.Variable(bounds=[1e-2, 10 if make is bl.LogisticRegression else 0.3])
    model = make(X[:40], y[:40], strength)
    result = bl.Problem(cp.Minimize(model.loss(X[40:], y[40:])), [model]).solve("scp", restarts=0)

    def refit(value):
        fitted = theirs(value).fit(X[:40], y[:40])
        return model.row_loss.value(X[40:] @ fitted.coef_.ravel() + fitted.intercept_, y[40:]).mean()

    assert result.value == pytest.approx(refit(float(strength.value)), rel=1e-7)
    assert result.value <= min(map(refit, np.geomspace(*strength.bounds, 12))) + 1e-9
