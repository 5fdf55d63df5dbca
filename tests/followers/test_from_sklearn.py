import cvxpy as cp
import numpy as np
import pytest
from sklearn import linear_model as lm
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from sklearn.svm import SVC, LinearSVC
from sklearn.tree import DecisionTreeClassifier

import bilevel as bl

rng = np.random.default_rng(0)
X = rng.normal(size=(60, 3))
response = X @ [1.0, -0.5, 0.0] + 0.7 + rng.normal(size=60)
labels = np.where(response > 0, "yes", "no")
three = np.digitize(response, [0, 1.5])
weights = rng.uniform(0.2, 3, 60)
TIGHT = {"tol": 1e-10, "max_iter": 100_000}


def spelt(*rest, **settings):
    """Return a logistic case, which is skipped if this scikit-learn has no such setting."""
    if settings.keys() <= lm.LogisticRegression().get_params().keys():
        return lm.LogisticRegression(**settings), *rest
    return pytest.param(None, *rest, marks=pytest.mark.skip(reason="a setting of another scikit-learn"))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("sample_weight", [None, weights])
@pytest.mark.parametrize(
    ("estimator", "y"),
    [
        (lm.LinearRegression(fit_intercept=False), response),
        (lm.Ridge(alpha=7), response),
        (lm.Lasso(alpha=0.2, **TIGHT), response),
        (lm.ElasticNet(alpha=0.2, l1_ratio=1, **TIGHT), response),
        (lm.LogisticRegression(C=0.3, **TIGHT), labels),
        (lm.LogisticRegression(C=np.inf, **TIGHT), labels),
        spelt(labels, penalty=None, **TIGHT),
        spelt(labels, alpha=4.0, **TIGHT),
        spelt(labels, alpha=0.0, **TIGHT),
        (lm.LogisticRegression(**TIGHT), labels),
        (lm.LogisticRegression(class_weight="balanced", **TIGHT), three),
        (lm.LogisticRegression(class_weight={"no": 4}, **TIGHT), labels),
        (lm.LogisticRegression(solver="liblinear", fit_intercept=False, **TIGHT), labels),
        (lm.LogisticRegression(l1_ratio=1, solver="saga", C=0.3, **TIGHT), three),
        spelt(labels, penalty="l1", l1_ratio=1, solver="saga", C=0.2, **TIGHT),
        (LinearSVC(penalty="l1", C=0.1, intercept_scaling=3, **TIGHT), labels),
        (SVC(kernel="linear", C=0.5, class_weight="balanced", tol=1e-8), labels),
        (LinearSVC(loss="hinge", fit_intercept=False, class_weight="balanced", **TIGHT), labels),
    ],
)
def test_the_learner_fits_what_the_estimator_fits(estimator, y, sample_weight):
    fit = bl.from_sklearn(estimator, X, y, sample_weight=sample_weight).fit()
    estimator.fit(X, y, sample_weight=sample_weight)
    # libsvm works in single precision.
    assert np.ravel(fit.coef) == pytest.approx(np.ravel(estimator.coef_), abs=1e-4)
    assert np.ravel(fit.intercept) == pytest.approx(np.ravel(estimator.intercept_), abs=1e-4)


@pytest.mark.parametrize(
    ("estimator", "y", "named"),
    [
        (lm.LogisticRegression(solver="liblinear"), three, "multiclass"),
        (lm.LogisticRegression(solver="liblinear"), cp.Parameter(60, value=three), "multiclass"),
        (LinearSVC(penalty="L1"), labels, "'penalty'"),
        (lm.Ridge(alpha=cp.Variable()), response, "alpha holds"),
        (SVC(C=cp.Variable()), labels, "'C'.*bl.Learner"),
        (SVC(class_weight={"maybe": 2}), labels, "class_weight"),
        (lm.HuberRegressor(), response, "losses.Huber"),
        (lm.LogisticRegressionCV(), labels, "LogisticRegressionCV"),
        (lm.Ridge(positive=True), response, "positive"),
        (SVC(kernel="sigmoid"), labels, "sigmoid"),
        (SVC(kernel="linear"), three, "multiclass"),
        (DecisionTreeClassifier(), labels, "DecisionTreeClassifier"),
        (make_pipeline(MinMaxScaler(), lm.Ridge()), response, "MinMaxScaler"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_named(estimator, y, named):
    with pytest.raises(bl.ModelError, match=named):
        bl.from_sklearn(estimator, X, y)


@pytest.mark.parametrize("last", [lm.LogisticRegression(**TIGHT), SVC(tol=1e-9)])
@pytest.mark.parametrize("column", [np.full(60, 0.1), np.where(response > 0, 0.1 + 0.2, 0.3)])
def test_a_column_that_is_constant_but_for_rounding_is_not_scaled(last, column):
    rows, pipeline = np.column_stack([X, column]), make_pipeline(StandardScaler(), last)
    expected = pipeline.fit(rows, labels).decision_function(rows + 0.5)
    for given in (rows, cp.Variable(rows.shape, value=rows)):
        fit = bl.from_sklearn(pipeline, given, labels).fit()
        assert fit.decision_function(rows + 0.5) == pytest.approx(expected, abs=1e-4)


def test_balanced_weights_are_not_frozen_under_an_attack():
    estimator = lm.LogisticRegression(class_weight="balanced")
    with pytest.raises(bl.ModelError, match="class_weight"):
        bl.from_sklearn(estimator, X, labels, sample_weight=cp.Variable(60, boolean=True))
