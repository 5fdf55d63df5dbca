import cvxpy as cp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import clone
from sklearn.kernel_ridge import KernelRidge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import bilevel as bl
from bilevel.expressions.regions import Box
from tests.followers.learners.cases import sample
from tests.followers.learners.test_derivatives import check_products

ESTIMATORS = {
    "rbf svm": SVC(C=2, tol=1e-9),
    "poly svm": SVC(kernel="poly", gamma=0.3, coef0=1, tol=1e-9),
    "scaled svm": make_pipeline(StandardScaler(), SVC(tol=1e-9)),
    "rbf ridge": KernelRidge(alpha=0.3, kernel="rbf"),
    "poly ridge": KernelRidge(kernel="poly", degree=2),
}


def data(name):
    return sample("svm" if "svm" in name else "ridge", 25, 3)


def scores(estimator, X):
    return getattr(estimator, "decision_function", estimator.predict)(X)


@pytest.mark.parametrize("name", ESTIMATORS)
def test_the_fit_after_edits_and_drops_is_scikit_learns(name):
    X0, y, _ = data(name)
    kept = np.arange(25) % 5 > 0
    X, keep = cp.Variable(X0.shape, value=X0), cp.Variable(25, value=1.0 * kept)
    model = bl.from_sklearn(ESTIMATORS[name], X, y, sample_weight=keep)
    theirs = clone(ESTIMATORS[name]).fit(X0[kept], y[kept])
    # libsvm keeps its kernel in single precision.
    assert_allclose(model.fit().decision_function(X0 + 0.1), scores(theirs, X0 + 0.1), atol=1e-4)
    assert max(model.kkt().residuals().values()) < 1e-8


@pytest.mark.parametrize(
    ("make", "name", "settings", "strength", "smoothing"),
    [
        (bl.KernelSVM, "svm", {"standardise": True}, 2.0, 0),
        (bl.KernelSVM, "svm", {"kernel": "poly", "coef0": 1}, 2.0, 0.1),
        (bl.KernelRidge, "ridge", {"gamma": "scale", "fit_intercept": True}, 0.3, 0),
    ],
)
def test_products_match_finite_differences(make, name, settings, strength, smoothing):
    X0, y0, s0 = data(name)
    X, y, s, c = cp.Variable(X0.shape), cp.Variable(25), cp.Variable(25), cp.Variable()
    point = {X: X0, y: 0.9 * y0, s: s0, c: np.array(strength)}
    check_products(make(X, y, c, sample_weight=s, **settings), point, smoothing)


def test_the_middle_of_an_interval_of_intercepts_is_differentiated():
    X0 = np.random.default_rng(0).normal(size=(10, 3))
    X = cp.Variable(X0.shape)
    response = check_products(bl.KernelSVM(X, np.arange(10) % 2, C=1e-2), {X: X0})
    assert_allclose(np.abs(response.theta[:-1]), 1e-2)


@pytest.mark.parametrize(("make", "name"), [(bl.KernelSVM, "svm"), (bl.KernelRidge, "ridge")])
def test_the_boxes_hold_every_fit(make, name):
    (X, y0, _), rng = data(name), np.random.default_rng(0)
    y, weights = cp.Variable(25, bounds=[-1, 1]), cp.Variable(25, bounds=[0, 2])
    model = make(X, y, 0.3, gamma=2.0, sample_weight=weights, fit_intercept=True)
    boxes = model.solution_boxes(lambda given: Box(*(np.full(25, end) for end in given.bounds)))
    assert len(boxes) == 2
    for _ in range(10):
        values = model.respond({y: rng.permutation(np.sign(y0)), weights: rng.choice([0.0, 2.0], 25)}).values
        for variable, (lower, upper) in boxes.items():
            assert np.all((lower - 1e-9 <= values[variable]) & (values[variable] <= upper + 1e-9))


def test_unix_times_change_no_rbf_score():
    X, y, _ = data("ridge")
    X = np.round(4 * X)
    late, early = (bl.KernelRidge(X + t, y, gamma=0.02).fit().predict(X[:3] + t) for t in (1.7e9, 0))
    assert_allclose(late, early, atol=1e-10)


@pytest.mark.parametrize(
    ("settings", "named"),
    [({"kernel": "tanh"}, "tanh"), ({"kernel": "poly", "degree": 1.5}, "degree"), ({"gamma": -1}, "gamma")],
)
def test_a_bad_kernel_is_named(settings, named):
    with pytest.raises(bl.InputError, match=named):
        bl.KernelSVM(*data("svm")[:2], **settings)


def test_too_many_rows_are_refused():
    with pytest.raises(bl.TooLargeError, match="2000"):
        bl.KernelRidge(np.ones((2001, 1)), np.ones(2001))
