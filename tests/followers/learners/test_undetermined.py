import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import bilevel as bl
from tests.followers.learners.cases import learner, sample


def free_entries(model):
    return np.flatnonzero(model.respond({}).undetermined().any(axis=1)).tolist()


@pytest.mark.parametrize("kind", ["ols", "unpenalised"])
def test_only_aliased_entries_are_free(kind):
    X, y, _ = sample(kind, 90)
    X[:, 1] += 2000
    one_hot = np.eye(3)[np.arange(90) % 3]
    assert free_entries(learner(kind, X, y)) == []
    assert free_entries(learner(kind, np.column_stack([X, X[:, 0] - 3 * X[:, 1]]), y)) == [0, 1, 4]
    assert free_entries(learner(kind, np.column_stack([X, one_hot]), y)) == [4, 5, 6, 7]
    assert free_entries(learner(kind, np.column_stack([X, np.full(90, 0.1)]), y)) == [4, 5]
    assert free_entries(learner(kind, np.column_stack([X, np.zeros(90)]), y)) == [4]
    assert free_entries(learner(kind, np.column_stack([X, one_hot]), y, fit_intercept=False)) == []


@pytest.mark.parametrize("kind", ["ridge", "logistic", "multinomial", "svm"])
def test_a_penalty_determines_everything(kind):
    X, y, _ = sample(kind)
    assert free_entries(learner(kind, np.column_stack([X, X]), y)) == []


def test_the_lasso_leaves_only_active_duplicates_free():
    X, _, _ = sample("lasso", 200)
    assert free_entries(bl.Lasso(np.column_stack([X, X[:, :2]]), 3 * X[:, 0], alpha=0.5)) == [0, 4]


def test_least_norm_holds_among_columns_of_any_size():
    X, y, _ = sample("ols")
    X = X * [1e6, 1e-6, 1, 1e-6]
    w = bl.OLS(X, y).fit().coef
    doubled = bl.OLS(np.column_stack([X, X[:, :2]]), y).fit().coef
    assert_allclose(doubled, np.append(w * [0.5, 0.5, 1, 1], w[:2] / 2), rtol=1e-8)


def test_the_least_norm_fit_is_what_is_differentiated():
    X, y0, step = sample("ols")
    X, y = np.column_stack([X, 5 * X[:, 0]]), cp.Variable(40)
    pushed = bl.OLS(X, y, fit_intercept=False).respond({y: y0}).push({y: step})
    assert_allclose(pushed[:-1], np.linalg.pinv(X) @ step, atol=1e-12)


def test_dropping_every_treated_row_names_the_column():
    table = pd.DataFrame({"age": np.arange(10.0) ** 2, "treated": np.arange(10) % 2})
    response = bl.OLS(table, np.arange(10), sample_weight=1 - table.treated).respond({})
    assert_array_equal(response.undetermined()[:, 0] != 0, [False, True, False])
    assert "'treated'" in response.describe_undetermined()
    assert "age" not in response.describe_undetermined()


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("case", ["complete", "one dummy", "wide", "one class of three"])
def test_separable_classes_have_no_unpenalised_fit(case, seed):
    X, y, _ = sample("logistic", *((10, 30) if case == "wide" else (200, 4)), seed)
    if case == "complete":
        y = X[:, 0] > np.median(X[:, 0])
    elif case == "one dummy":
        X[:, 3] = (y > 0) & (np.arange(200) < 12)
    elif case == "one class of three":
        y = np.where(X[:, 0] > np.quantile(X[:, 0], 0.8), 2, y)
    with pytest.raises(bl.NoResponseError, match="separable"):
        bl.LogisticRegression(X, y, C=np.inf).fit()
    assert bl.LogisticRegression(X, y, C=1e8).respond({}).residual < 1e-8


def test_one_overlapping_pair_is_enough_for_a_fit():
    x = np.append(np.linspace(-1, 1, 50), [-1e-3, 1e-3])
    y = np.append(x[:50] > 0, [True, False])
    fit = bl.LogisticRegression(x[:, None], y, C=np.inf).fit()
    errors = (1 + np.tanh(fit.decision_function(x[:, None]) / 2)) / 2 - y
    assert_allclose([errors @ x, errors.sum()], 0, atol=1e-12)


def test_aliased_columns_in_an_unpenalised_multinomial():
    X, y, _ = sample("multinomial", 200, 2)
    doubled = bl.LogisticRegression(np.column_stack([X, X[:, 0]]), y, C=np.inf)
    plain = bl.LogisticRegression(X, y, C=np.inf).fit()
    assert_allclose(doubled.fit().coef, plain.coef[:, [0, 1, 0]] * [0.5, 1, 0.5], atol=1e-8)
    assert free_entries(doubled) == [0, 2, 3, 5, 6, 8]


@pytest.mark.parametrize("kind", ["logistic", "multinomial", "svm"])
def test_a_dropped_class_has_no_fit(kind):
    X, y, _ = sample(kind)
    keep = cp.Variable(len(y))
    with pytest.raises(bl.NoResponseError, match="No row of class 1"):
        learner(kind, X, y, sample_weight=keep).respond({keep: 1.0 * (y != 1)})


@pytest.mark.parametrize(
    ("loss", "y", "is_tied"),
    [
        (bl.losses.Quantile(), [1, 2, 3, 4], True),
        (bl.losses.Quantile(), [1, 2, 2, 4], False),
        (bl.losses.Quantile(0.6), [1, 2, 3, 4], False),
        (bl.losses.Huber(0.1), [1, 2, 3, 4], True),
        (bl.losses.Huber(0.6), [1, 2, 3, 4], False),
    ],
)
def test_the_median_of_a_group_is_free_only_in_a_gap(loss, y, is_tied):
    is_treated = np.repeat([1.0, 0.0], [4, 3])[:, None]
    assert free_entries(bl.Learner(is_treated, [*y, 5, 6, 7], loss=loss)) == [0] * is_tied


def test_counts_of_zero_can_leave_no_poisson_fit():
    is_treated = np.repeat([1.0, 0.0], 3)[:, None]
    with pytest.raises(bl.NoResponseError, match="counts are 0"):
        bl.Learner(is_treated, [0, 0, 0, 1, 2, 0], loss=bl.losses.Poisson()).fit()
    with pytest.raises(bl.NoResponseError, match="Every count is 0"):
        bl.Learner(is_treated, np.zeros(6), loss=bl.losses.Poisson(), penalty=bl.penalties.L2()).fit()
