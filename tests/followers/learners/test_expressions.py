"""`.loss`, `.decision_function` and `.sgd_step`."""

import cvxpy as cp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit, softmax
from sklearn import linear_model, metrics

import bilevel as bl
from tests.followers.learners.cases import learner, sample, theta

LOSSES = ("ridge", "logistic", "multinomial", "svm")


def scikit_learn_loss(kind, y, scores):
    if kind == "ridge":
        return metrics.mean_squared_error(y, scores)
    if kind == "svm":
        return metrics.hinge_loss(y, scores)
    return metrics.log_loss(y, expit(scores) if kind == "logistic" else softmax(scores, axis=1))


@pytest.mark.parametrize("kind", LOSSES)
def test_loss_and_scores_equal_scikit_learn(kind):
    model, (X, y, _) = learner(kind, *sample(kind)[:2]), sample(kind, 25, seed=1)
    fit, loss = model.fit(), model.loss(X, y)
    model.coef.value, model.intercept.value = fit.coef, fit.intercept
    scores = X @ fit.coef.T + fit.intercept
    assert loss.is_convex() and loss.is_nonneg() and model.decision_function(X).is_affine()
    assert loss.value == pytest.approx(scikit_learn_loss(kind, y, scores))
    assert np.mean([model.loss(X[i], y[i]).value for i in range(25)]) == pytest.approx(loss.value)
    assert_allclose(model.decision_function(X).value, scores)
    assert_allclose(model.decision_function(X[0]).value, scores[0])


@pytest.mark.parametrize("kind", LOSSES[1:])
def test_minimising_the_loss_in_cvxpy_gives_the_fit(kind):
    X, y, _ = sample(kind)
    model = learner(kind, X, y)
    objective = cp.sum_squares(model.coef) / 2 + model.C * len(y) * model.loss(X, y)
    cp.Problem(cp.Minimize(objective)).solve(solver="CLARABEL")
    assert_allclose(model.coef.value, model.fit().coef, atol=1e-4)


@pytest.mark.filterwarnings("ignore:invalid value")
def test_the_hinge_loss_is_safe_from_inferred_bounds():
    X, y = np.array([[1.0, 0], [0, 1], [-1, 0.5], [0.3, -1]]), [1, 1, -1, -1]
    svm = bl.SVM(X, y, C=0.5)
    problem = cp.Problem(cp.Minimize(cp.sum_squares(svm.coef) / 2 + 2 * svm.loss(X, y)))
    assert problem.solve(solver="HIGHS") == pytest.approx(problem.solve(solver="CLARABEL"), abs=1e-6)


@pytest.mark.parametrize("kind", LOSSES)
def test_a_step_descends_the_mean_unpenalised_loss(kind):
    X, y, _ = sample(kind)
    model = learner(kind, X, y)
    start = learner(kind, *sample(kind, seed=1)[:2]).fit()

    def loss(flat):
        coef, intercept = np.split(flat, [start.coef.size])
        return scikit_learn_loss(kind, y, X @ coef.reshape(start.coef.shape).T + intercept)

    here = theta(start)
    gradient = np.array([loss(here + h) - loss(here - h) for h in 1e-6 * np.eye(len(here))]) / 2e-6
    assert_allclose(theta(model.sgd_step(start, 0.3).fit()), here - 0.3 * gradient, atol=1e-8)


def test_a_step_on_one_row_equals_scikit_learn():
    X, y, _ = sample("logistic")
    sgd = linear_model.SGDClassifier("log_loss", penalty=None, learning_rate="constant", eta0=0.1)
    sgd.partial_fit(X[1:], y[1:], classes=[-1, 1])
    step = bl.LogisticRegression(X[:1], y[:1], classes=[-1, 1]).sgd_step(sgd, 0.1)
    sgd.partial_fit(X[:1], y[:1])
    assert_allclose(theta(step.fit()), np.append(sgd.coef_, sgd.intercept_))


def test_a_step_reads_its_parameters_each_time():
    x, label = cp.Variable((1, 784)), cp.Parameter(1)
    coef, intercept, rate = cp.Parameter((10, 784)), cp.Parameter(10), cp.Parameter()
    step = bl.LogisticRegression(x, label, classes=range(10)).sgd_step((coef, intercept), rate)
    rng = np.random.default_rng(0)
    for digit in (6, 9):
        x.value, label.value, rate.value = rng.random((1, 784)), [digit], digit / 100
        coef.value, intercept.value = rng.normal(size=(10, 784)) / 30, rng.normal(size=10)
        error = softmax(coef.value @ x.value[0] + intercept.value) - np.eye(10)[digit]
        assert_allclose(step.fit().coef, coef.value - rate.value * np.outer(error, x.value), atol=1e-14)


@pytest.mark.parametrize(
    ("start", "rate", "message"),
    [
        ((np.zeros(3), 0), 0.1, r"shape \(3,\)"),
        ((np.zeros(4), np.nan), 0.1, "nan"),
        ((cp.Variable(4), 0), 0.1, "variable"),
        (np.zeros(4), 0.1, "pair"),
        ((np.zeros(4), 0), -1, "rate is -1"),
        (bl.Fit(np.zeros(4), 0, np.array(["a", "b"])), 0.1, "classes"),
    ],
)
def test_a_bad_step_is_named(start, rate, message):
    with pytest.raises(bl.InputError, match=message):
        bl.SVM(*sample("svm")[:2]).sgd_step(start, rate)
