"""Brute force over flips and drops, with fits that share no code with the package."""

import itertools
import warnings
from dataclasses import dataclass, field

import clarabel
import cvxpy as cp
import numpy as np
import scipy.sparse as sp
from sklearn import linear_model

import bilevel as bl

CLASSIFIERS = ("logistic", "svm")
KINDS = ("ols", "ridge", "lasso", *CLASSIFIERS)


def svm(X, y, weights):
    """Solve the primal with Clarabel, and take the middle of the best intercepts."""
    n, d = X.shape
    margins = np.hstack([y[:, None] * X, y[:, None], np.eye(n)])
    rows = sp.csc_matrix(-np.vstack([margins, np.eye(n, d + 1 + n, d + 1)]))
    settings = clarabel.DefaultSettings()
    settings.verbose = False
    settings.tol_gap_abs = settings.tol_gap_rel = settings.tol_feas = 1e-12
    square, linear = (
        sp.csc_matrix(np.diag(np.arange(d + 1 + n) < d) * 1.0),
        np.append(np.zeros(d + 1), weights),
    )
    ends, cones = np.append(-np.ones(n), np.zeros(n)), [clarabel.NonnegativeConeT(2 * n)]
    w = np.array(clarabel.DefaultSolver(square, linear, rows, ends, cones, settings).solve().x[:d])
    kinks = y - X @ w
    losses = np.maximum(0, 1 - y * (X @ w + kinks[:, None])) @ weights
    best = kinks[losses <= losses.min() + 1e-7]
    return np.append(w, (best.min() + best.max()) / 2)


def fit(kind, X, y, weights):
    """Return (coef, intercept) as one vector, or None if the rows that are left do not determine coef[0]."""
    X, y, weights = X[weights > 0], y[weights > 0], weights[weights > 0]
    if not len(y) or (kind in CLASSIFIERS and len(set(y)) < 2):
        return None
    if kind == "svm":
        return svm(X, y, weights)
    if kind == "ols":
        design = np.sqrt(weights)[:, None] * np.column_stack([X, np.ones(len(y))])
        if np.linalg.matrix_rank(design[:, 1:]) == np.linalg.matrix_rank(design):
            return None
        return np.linalg.lstsq(design, np.sqrt(weights) * y)[0]
    model = {
        "ridge": linear_model.Ridge(alpha=1.0),
        "lasso": linear_model.Lasso(alpha=0.05, tol=1e-12, max_iter=100_000),
        "logistic": linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-12),
    }[kind]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model.fit(X, y, sample_weight=weights)
    return np.append(model.coef_, model.intercept_)


def loss(kind, theta, X, y):
    scores = X @ theta[:-1] + theta[-1]
    if kind == "logistic":
        return np.mean(np.logaddexp(0, -y * scores))
    return np.mean(np.maximum(0, 1 - y * scores) if kind == "svm" else (scores - y) ** 2)


def indicators(count, most):
    """Yield every 0/1 vector of this length with at most so many ones."""
    for size in range(most + 1):
        for chosen in itertools.combinations(range(count), size):
            yield np.isin(np.arange(count), chosen).astype(float)


def learner(kind, X, y, weights=None):
    if kind == "lasso":
        return bl.Lasso(X, y, alpha=0.05, sample_weight=weights)
    build = {"ols": bl.OLS, "ridge": bl.Ridge, "logistic": bl.LogisticRegression, "svm": bl.SVM}[kind]
    return build(X, y, sample_weight=weights)


def table(kind, n, d, seed, effect=0.6):
    """Return heavy-tailed data on which coef[0] tends to be positive."""
    rng = np.random.default_rng(seed)
    X = rng.standard_t(4, size=(n, d))
    y = effect * X[:, 0] + 0.5 * X[:, 1:].sum(axis=1) + rng.standard_t(4, size=n) * 0.8
    return X, np.where(y > np.median(y), 1.0, -1.0) if kind in CLASSIFIERS else y


@dataclass
class Attack:
    """Flips or drops of some groups of rows, as a problem's parts and by brute force."""

    kind: str
    threat: str
    X: np.ndarray
    y: np.ndarray
    groups: np.ndarray | None = None
    weights: np.ndarray | None = None
    _fits: dict = field(default_factory=dict)

    def __post_init__(self):
        n = len(self.y)
        self.weights = np.ones(n) if self.weights is None else self.weights
        self.count = n if self.groups is None else self.groups.max() + 1
        self.change = cp.Variable(self.count, boolean=True, name="change")
        touched = self.change if self.groups is None else self.change[self.groups]
        if self.threat == "flip":
            self.model = learner(self.kind, self.X, cp.multiply(self.y, 1 - 2 * touched), self.weights)
        else:
            self.model = learner(self.kind, self.X, self.y, cp.multiply(self.weights, 1 - touched))

    def theta(self, chosen):
        if (chosen := tuple(chosen)) not in self._fits:
            hit = np.isin(np.arange(len(self.y)) if self.groups is None else self.groups, chosen)
            y, weights = (
                (self.y * (1 - 2 * hit), self.weights)
                if self.threat == "flip"
                else (self.y, self.weights * ~hit)
            )
            self._fits[chosen] = fit(self.kind, self.X, y, weights)
        return self._fits[chosen]

    def sets(self, sizes):
        """Yield each set of these sizes that has a fit, with the fit."""
        for size in sizes:
            for chosen in itertools.combinations(range(self.count), size):
                if (theta := self.theta(chosen)) is not None:
                    yield list(chosen), theta

    def least(self, risk, budget):
        return min(risk(theta) for _, theta in self.sets(range(budget + 1)))

    def chosen(self):
        return np.flatnonzero(self.change.value).tolist()


def panel(n, controls, units, seed, effect):
    """Return a regression with heavy tails and fixed effects, whose coef[0] is `effect` deviations."""
    rng = np.random.default_rng(seed)
    unit, others = rng.integers(0, units, n), rng.standard_t(4, size=(n, controls))
    treatment = (rng.random(n) < 0.3) * 1.0 if seed % 2 else rng.standard_t(3, n) + others[:, 0]
    y = others @ rng.normal(size=controls) + rng.normal(size=units)[unit] + rng.standard_t(3, n)
    X = np.column_stack([treatment, others, np.eye(units)[unit][:, 1:]])
    return X, y + (effect / treatment.std() - fit("ols", X, y, np.ones(n))[0]) * treatment


def greedy_drops(X, y, *, exact):
    """Return how many rows refitting greedy removal needs to make the OLS coef[0] negative."""
    design, count = np.column_stack([X, np.ones(len(y))]), 0
    while (theta := (inverse := np.linalg.pinv(design)) @ y)[0] > 0:
        left = 1 - np.einsum("ij,ji->i", design, inverse)
        effects = inverse[0] * (y - design @ theta) / (np.maximum(left, 1e-9) if exact else 1)
        worst = np.argmax(np.where(left > 1e-9, effects, -np.inf))
        design, y, count = np.delete(design, worst, 0), np.delete(y, worst), count + 1
    return count
