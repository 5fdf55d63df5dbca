"""Ridge, SVM and logistic regression as users write them, and one feature attack on each."""

from functools import partial

import cvxpy as cp
import numpy as np

import bilevel as bl

ss = cp.sum_squares
BUILT_IN = {
    "ridge": bl.Ridge,
    "svm": bl.SVM,
    "logistic": bl.LogisticRegression,
    "lasso": partial(bl.Lasso, alpha=0.1),
}


def margins(X, y, w, b):
    return cp.multiply(y, X @ w + b)


def unconstrained(objective, sense=cp.Minimize):
    def write(X, y):
        w, b = cp.Variable(X.shape[1], name="w"), cp.Variable(name="b")
        return bl.Argmin(sense(objective(X, y, w, b)), variables=[w, b]), w

    return write


def with_slack(objective, constraints, **attributes):
    def write(X, y):
        w, b, s = cp.Variable(X.shape[1]), cp.Variable(), cp.Variable(len(y), **attributes)
        return bl.Argmin(cp.Minimize(objective(w, s)), constraints(X, y, w, b, s), variables=[s, b, w]), w

    return write


def one_vector(loss):
    def write(X, y):
        theta = cp.Variable(X.shape[1] + 1)
        scores = cp.hstack([X, np.ones((len(y), 1))]) @ theta
        return bl.Argmin(cp.Minimize(loss(scores, y) + ss(theta[:-1]) / 2), variables=[theta]), theta[:-1]

    return write


def in_columns(X, y):
    w, b = cp.Variable((X.shape[1], 1)), cp.Variable(1)
    loss = cp.sum(cp.pos(1 - cp.multiply(y[:, None], X @ w + b)))
    return bl.Argmin(cp.Minimize(loss + ss(w) / 2), variables=[w, b]), w[:, 0]


def by_class(X, y, w, b):
    return cp.sum(cp.pos(1 - X[y > 0] @ w - b)) + cp.sum(cp.pos(1 + X[y < 0] @ w + b)) + ss(w) / 2


def row_by_row(X, y, w, b, s):
    return [y[i] * (X[i] @ w + b) >= 1 - s[i] for i in range(len(y))]


def with_scores(X, y):
    w, b, f = cp.Variable(X.shape[1]), cp.Variable(), cp.Variable(len(y))
    objective = cp.Minimize(cp.sum(cp.pos(1 - cp.multiply(y, f))) + ss(w) / 2)
    return bl.Argmin(objective, [f == X @ w + b], variables=[w, b, f]), w


def dual_svm(X, y):
    w, alpha = cp.Variable(X.shape[1]), cp.Variable(len(y), bounds=[0, 1])
    rules = [w == X.T @ cp.multiply(alpha, y), alpha @ y == 0]
    return bl.Argmin(cp.Maximize(cp.sum(alpha) - ss(w) / 2), rules, variables=[w, alpha]), w


def svm_cost(w, s):
    return ss(w) / 2 + cp.sum(s)


# "kind, spelling": (X, y) -> (follower, weights)
SPELLINGS = {
    "ridge, squares": unconstrained(lambda X, y, w, b: ss(X @ w + b - y) + ss(w)),
    "ridge, norms": unconstrained(lambda X, y, w, b: cp.norm(y - X @ w - b) ** 2 + cp.norm(w) ** 2),
    "ridge, mean": unconstrained(lambda X, y, w, b: cp.mean((X @ w + b - y) ** 2) + w @ w / len(y)),
    "ridge, residuals": with_slack(lambda w, s: ss(s) + ss(w), lambda X, y, w, b, s: [s == X @ w + b - y]),
    "ridge, one vector": one_vector(lambda f, y: ss(f - y) / 2),
    "ridge, row by row": unconstrained(
        lambda X, y, w, b: sum((X[i] @ w + b - y[i]) ** 2 for i in range(len(y))) + ss(w)
    ),
    "logistic, row by row": unconstrained(
        lambda X, y, w, b: sum(cp.logistic(-y[i] * (X[i] @ w + b)) for i in range(len(y))) + ss(w) / 2
    ),
    "lasso, norm": unconstrained(lambda X, y, w, b: ss(X @ w + b - y) / (2 * len(y)) + 0.1 * cp.norm1(w)),
    "logistic, margins": unconstrained(
        lambda X, y, w, b: cp.sum(cp.logistic(-margins(X, y, w, b))) + ss(w) / 2
    ),
    "logistic, likelihood": unconstrained(
        lambda X, y, w, b: (y > 0) @ (X @ w + b) - cp.sum(cp.logistic(X @ w + b)) - ss(w) / 2, cp.Maximize
    ),
    "logistic, log_sum_exp": unconstrained(
        lambda X, y, w, b: (
            cp.sum(cp.log_sum_exp(cp.vstack([0 * y, -margins(X, y, w, b)]), axis=0)) + ss(w) / 2
        )
    ),
    "logistic, epigraph": with_slack(
        svm_cost, lambda X, y, w, b, s: [cp.logistic(-margins(X, y, w, b)) <= s]
    ),
    "logistic, one vector": one_vector(lambda f, y: cp.sum(cp.logistic(-cp.multiply(y, f)))),
    "svm, hinge": unconstrained(lambda X, y, w, b: cp.sum(cp.pos(1 - margins(X, y, w, b))) + ss(w) / 2),
    "svm, mean": unconstrained(
        lambda X, y, w, b: cp.mean(cp.maximum(0, 1 - np.diag(y) @ X @ w - y * b)) + ss(w) / (2 * len(y))
    ),
    "svm, abs": unconstrained(
        lambda X, y, w, b: cp.norm1(1 - margins(X, y, w, b)) + cp.sum(1 - margins(X, y, w, b)) + ss(w)
    ),
    "svm, split": unconstrained(
        lambda X, y, w, b: (
            cp.sum(cp.pos(1 - cp.multiply(y, np.ones(X.shape) @ w + (X - 1) @ w + b))) + ss(w) / 2
        )
    ),
    "svm, by class": unconstrained(by_class),
    "svm, slacks": with_slack(svm_cost, lambda X, y, w, b, s: [margins(X, y, w, b) >= 1 - s], nonneg=True),
    "svm, row by row": with_slack(svm_cost, row_by_row, nonneg=True),
    "svm, one vector": one_vector(lambda f, y: cp.sum(cp.pos(1 - cp.multiply(y, f)))),
    "svm, columns": in_columns,
    "svm, scores": with_scores,
    "svm, dual": dual_svm,
}


def attacks(spelling, n, d=5, seed=0):
    """Return one attack twice: on the hand-written learner, and on the built-in one."""
    kind, rng = spelling.split(",")[0], np.random.default_rng(seed)
    X0 = rng.normal(size=(n, d))
    y = X0 @ rng.normal(size=d) + rng.normal(size=n)
    y = y if kind in ("ridge", "lasso") else np.sign(y)
    target = np.array(BUILT_IN[kind](X0, y).fit().coef)
    target[np.argmax(np.abs(target))] = 0
    X = cp.Variable((n, d), name="X")
    built_in = BUILT_IN[kind](X, y)
    return [
        bl.Problem(cp.Minimize(ss(w - target) / 2 + 0.05 * ss(X - X0)), [learner])
        for learner, w in (SPELLINGS[spelling](X, y), (built_in, built_in.coef))
    ]
