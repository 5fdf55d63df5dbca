"""Seeded data, and each learner with the settings at which the tests try it."""

import numpy as np

import bilevel as bl

KINDS = ("ols", "ridge", "lasso", "logistic", "unpenalised", "multinomial", "svm")


def sample(kind, n=40, d=4, seed=0):
    """Return X, y and weights; binary labels are ±1."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, d)) + rng.normal(size=d)
    signal = (X - X.mean(axis=0)) @ rng.normal(size=d) / np.sqrt(d) + rng.normal(size=n)
    if kind == "multinomial":
        y = np.digitize(signal, np.quantile(signal, [0.3, 0.7]))
    else:
        y = signal if kind in KINDS[:3] else np.where(signal > np.quantile(signal, 0.4), 1.0, -1.0)
    return X, y, rng.uniform(0.5, 2, n)


def learner(kind, X, y, **options):
    make, settings = {
        "ols": (bl.OLS, {}),
        "ridge": (bl.Ridge, {"alpha": 3.0}),
        "lasso": (bl.Lasso, {"alpha": 0.15}),
        "logistic": (bl.LogisticRegression, {"C": 0.7}),
        "unpenalised": (bl.LogisticRegression, {"C": np.inf}),
        "multinomial": (bl.LogisticRegression, {"C": 0.7}),
        "svm": (bl.SVM, {"C": 0.7}),
    }[kind]
    return make(X, y, **settings | options)


def svm_multipliers(solution):
    """Return the α with w = Σ α_i y_i x_i."""
    return -solution.data.y * solution.loss_gradients / solution.objective.ridge


def theta(fit):
    return np.append(fit.coef, fit.intercept)
