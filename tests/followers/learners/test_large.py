import tracemalloc

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from sklearn import linear_model as lm

import bilevel as bl
from tests.followers.learners.test_derivatives import check_products


def text(n, d, words=8):
    rng = np.random.default_rng(0)
    places = np.repeat(np.arange(n), words), (d * rng.random(n * words) ** 3).astype(np.int32)
    X = sp.csr_array((np.ones(n * words), places), shape=(n, d))
    X.indices, X.indptr = X.indices.astype(np.int32), X.indptr.astype(np.int32)
    return X, np.sign(X @ rng.normal(size=d) + rng.normal(size=n))


@pytest.mark.parametrize(
    "estimator",
    [
        lm.LogisticRegression(solver="newton-cg", tol=1e-11),
        lm.LogisticRegression(solver="liblinear", tol=1e-11),
        lm.Ridge(solver="lsqr", tol=1e-13),
        lm.Lasso(alpha=0.003, tol=1e-12),
    ],
)
def test_a_sparse_fit_is_scikit_learns(estimator):
    X, y = text(900, 1200)
    fit = bl.from_sklearn(estimator, X, y).fit()
    estimator.fit(X, y)
    assert_allclose(fit.decision_function(X), X @ estimator.coef_.ravel() + estimator.intercept_, atol=1e-5)


def test_rows_beside_a_sparse_block_cost_no_dense_copy():
    X0, y = text(3000, 20_000)
    Z = cp.Variable((2, 20_000))
    tracemalloc.start()
    model = bl.LogisticRegression(cp.vstack([X0, Z]), np.append(y, [1, -1]))
    model.loss(X0, y)
    check_products(model, model.unattacked({}, np.random.default_rng(0)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 3000 * 20_000 / 20


def test_an_approximate_fit_is_near_the_fit():
    X, y = text(900, 1200)
    model = bl.LogisticRegression(X, y)
    errors = [
        np.abs(model.approximate({}, accuracy=a).theta - model.respond({}).theta).max() for a in (1e-2, 1e-6)
    ]
    assert 1e-8 < errors[0] < 1e-2 and errors[1] < 1e-6


@pytest.mark.parametrize("make", [bl.LogisticRegression, bl.SVM, bl.Lasso])
def test_a_fit_gives_up_when_its_time_is_over(make):
    with pytest.raises(bl.SolverError, match="time limit"):
        make(*text(50, 5)).approximate({}, accuracy=0, seconds=-1)


def test_a_missing_entry_of_a_sparse_matrix_is_located():
    X, y = text(900, 1200)
    X.data[X.indptr[7]] = np.nan
    with pytest.raises(bl.DataError, match=f"row 7, column {X.indices[X.indptr[7]]}"):
        bl.LogisticRegression(X, y)
