"""Small seeded data, and refits that share no code with the package."""

import cvxpy as cp
import numpy as np
from sklearn.linear_model import LogisticRegression


def classification(n=60, d=4, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, d))
    return X, np.where(X @ np.linspace(1, 2, d) + 0.3 + 1.5 * rng.normal(size=n) > 0, 1.0, -1.0)


def regression(n=40, d=3, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, d))
    return X, X @ np.linspace(1, 2, d) + 3 + rng.normal(size=n)


def logistic_refit(X, y, C=1.0, sample_weight=None):
    fit = LogisticRegression(C=C, solver="newton-cholesky", tol=1e-12).fit(X, y, sample_weight=sample_weight)
    return fit.coef_[0], fit.intercept_[0]


def svm_refit(X, y, C=1.0):
    w, b, slack = cp.Variable(X.shape[1]), cp.Variable(), cp.Variable(len(y), nonneg=True)
    margins = (y[:, None] * X) @ w + y * b
    problem = cp.Problem(cp.Minimize(cp.sum_squares(w) / 2 + C * cp.sum(slack)), [margins >= 1 - slack])
    problem.solve(solver="CLARABEL", tol_gap_abs=1e-12, tol_gap_rel=1e-12, tol_feas=1e-12)
    return w.value, b.value


def least_squares_refit(X, y):
    centred = X - X.mean(axis=0)
    size = np.linalg.norm(centred, axis=0)
    return np.linalg.lstsq(centred / size, y - y.mean(), rcond=None)[0] / size
