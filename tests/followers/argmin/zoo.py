"""Followers of every kind, each written once for any `x`: a leader variable, or an array for the oracle."""

import cvxpy as cp
import numpy as np

import bilevel as bl

rng = np.random.default_rng(0)
A, B, C = rng.normal(size=(8, 3)), rng.normal(size=(3, 3)), rng.normal(size=(2, 3))
b, LABELS = rng.normal(size=8), np.array([1.0, -1, 1, 1, -1, -1, 1, -1])
P = B @ B.T + np.eye(3)
POINT = np.array([0.9, 0.35, 1.4])
ss = cp.sum_squares


def data(x):
    return A + cp.outer(b, x) / 3


def margins(x, y):
    return cp.multiply(LABELS, data(x) @ y)


def matrix(x):
    return cp.outer(x, np.array([1.0, -2, 0.5])) + B


# name: (x, y) -> (objective, constraints), for y of shape (3,) unless VARIABLES says otherwise.
FOLLOWERS = {
    "lp": lambda x, y: (cp.Minimize(P[0] @ y), [A @ y <= 1 + np.abs(A) @ x, y >= -4, y <= 4]),
    "lp, leader in the matrix": lambda x, y: (
        cp.Maximize(x @ y),
        [data(x) @ y <= 1, cp.NonNeg(y + 3), y <= 5],
    ),
    "qp": lambda x, y: (cp.Minimize(cp.quad_form(y, P) + 9 * x @ B @ y), [A @ y <= 1, cp.sum(y) == x[0]]),
    "maximise": lambda x, y: (cp.Maximize(x @ y - ss(y)), [cp.Constant(1) == y[0] + y[1], y[2] <= x[1]]),
    "zero": lambda x, y: (cp.Minimize(ss(y - x)), [cp.Zero(C @ y - 1)]),
    "penalty": lambda x, y: (cp.Minimize(ss(A @ y - b) + x[0] * ss(y) + cp.exp(x[1]) * cp.norm1(y)), []),
    "weights": lambda x, y: (cp.Minimize(x @ cp.square(y - P[0]) + ss(y) / x[2]), []),
    "ridge": lambda x, y: (cp.Minimize(cp.norm(data(x) @ y - b) ** 2 + ss(y)), []),
    "hinge": lambda x, y: (cp.Minimize(cp.sum(cp.pos(1 - margins(x, y))) + ss(y) / 2), []),
    "squared hinge": lambda x, y: (cp.Minimize(ss(cp.pos(1 - margins(x, y))) + ss(y)), []),
    "logistic": lambda x, y: (cp.Minimize(cp.sum(cp.logistic(-margins(x, y))) + ss(y) / 2), []),
    "logistic, l1": lambda x, y: (cp.Minimize(cp.sum(cp.logistic(-margins(x, y))) + cp.norm1(y) / 2), []),
    "huber": lambda x, y: (cp.Minimize(cp.mean(cp.huber(data(x) @ y - b, 0.4))), []),
    "median": lambda x, y: (cp.Minimize(cp.sum(cp.abs(data(x) @ y - b))), []),
    "chebyshev": lambda x, y: (cp.Minimize(cp.norm_inf(data(x) @ y - b)), []),
    "max and min": lambda x, y: (
        cp.Maximize(cp.min(y - x) - cp.max(A @ y) - ss(y)),
        [cp.minimum(y[0], y[1]) >= 0.1],
    ),
    "largest": lambda x, y: (cp.Minimize(cp.sum_largest(data(x) @ y - b, 2.5) + ss(y)), []),
    "smallest": lambda x, y: (cp.Maximize(cp.sum_smallest(A @ y - b, 3) - ss(y - x)), []),
    "variation": lambda x, y: (cp.Minimize(ss(cp.cumsum(y) - x) + 0.1 * cp.tv(y)), [cp.abs(y) <= 0.8]),
    "norm": lambda x, y: (cp.Minimize(cp.norm(data(x) @ y - b) + 0.2 * cp.norm(y)), []),
    "norm at its kink": lambda x, y: (cp.Minimize(ss(y - x) + 5 * cp.norm(y[:2])), []),
    "ball": lambda x, y: (cp.Maximize(x @ y), [cp.norm(B @ y) <= x[0], cp.norm(y) <= 50]),
    "cone": lambda x, y: (cp.Minimize(ss(y - x)), [cp.SOC(y[1], y[::2])]),
    "ellipsoid": lambda x, y: (cp.Maximize(x @ y), [cp.quad_form(y, P) <= x[2]]),
    "3-norm": lambda x, y: (cp.Minimize(cp.pnorm(A @ y - b, 3) + ss(y - x)), []),
    "entropy": lambda x, y: (cp.Maximize(cp.sum(cp.entr(y)) + x @ y), [cp.sum(y) == 1]),
    "utility": lambda x, y: (cp.Maximize(cp.log(y[0]) + cp.sqrt(y[1]) + 3 * cp.log1p(y[2])), [x @ y <= 4]),
    "geometric mean": lambda x, y: (cp.Maximize(cp.geo_mean(y, [1, 2, 1])), [x @ y <= 4]),
    "divergence": lambda x, y: (cp.Minimize(cp.sum(cp.kl_div(y, x) + cp.rel_entr(x, y) + cp.inv_pos(y))), []),
    "powers": lambda x, y: (cp.Minimize(cp.sum(y**1.5 + y**4 + cp.exp(y)) - (3 * x - 1.5) @ y), []),
    "perspective": lambda x, y: (cp.Minimize(cp.quad_over_lin(y[:2] - 1, y[2]) + ss(y - x)), []),
    "sorted": lambda x, y: (
        cp.Minimize(cp.dotsort(y, [0.1, 0.3]) + cp.sum(cp.cummax(y)) / 9 + ss(y - x)),
        [],
    ),
    "loop": lambda x, y: (
        cp.Minimize(
            sum(
                cp.huber(A[i % 8] @ y + x[i % 3] - i / 9, 0.5) + y[i % 3] ** (2 + i // 25 * 2)
                for i in range(50)
            )
        ),
        [],
    ),
    "eigenvalue": lambda x, Y: (cp.Minimize(ss(Y - matrix(x)) + cp.lambda_max(Y + Y.T)), []),
    "singular values": lambda x, Y: (cp.Minimize(ss(Y - matrix(x)) + cp.normNuc(Y[:2]) + cp.norm(Y[1:])), []),
    "determinant": lambda x, Y: (cp.Minimize(cp.trace((P + cp.diag(x)) @ Y) - cp.log_det(Y)), []),
    "nonneg": lambda x, y: (cp.Minimize(ss(B @ y - x)), []),
    "bounds": lambda x, y: (cp.Minimize(ss(y - x) + ss(cp.diff(y))), [y <= np.array([np.inf, 0.5, 9])]),
    "matrix": lambda x, Y: (
        cp.Minimize(ss(Y @ P - matrix(x)) + cp.trace(Y)),
        [cp.sum(Y, axis=0) == x, Y[0] >= 0],
    ),
    "broadcast": lambda x, Y: (
        cp.Minimize(ss(Y - matrix(x)) + ss(A + Y[0]) + ss(cp.diag(Y) - 1)),
        [x >= Y.T],
    ),
    "groups": lambda x, Y: (
        cp.Minimize(ss(Y - matrix(x)) + 3 * cp.sum(cp.norm(Y, axis=0))),
        [cp.norm(Y, axis=1) <= 1.2],
    ),
    "operator norm": lambda x, Y: (
        cp.Minimize(ss(Y - matrix(x)) + cp.norm(Y, 1) + cp.sum(cp.min(Y, axis=1)) * -0.3),
        [],
    ),
    "softmax": lambda x, Y: (cp.Minimize(cp.sum(cp.log_sum_exp(data(x) @ Y, axis=1)) + ss(Y - B)), []),
    "symmetric": lambda x, Y: (cp.Minimize(ss(Y - matrix(x))), [Y[0, 1] >= 1]),
    "nsd": lambda x, Y: (cp.Minimize(ss(Y - matrix(x))), []),
    "diagonal": lambda x, Y: (cp.Minimize(ss(Y @ P - matrix(x))), []),
    "sparse": lambda x, Y: (cp.Minimize(ss(Y @ P - matrix(x))), []),
    "nonpos": lambda x, y: (cp.Minimize(ss(B @ y - x)), []),
    "psd": lambda x, Y: (cp.Minimize(ss(Y - matrix(x))), []),
    "semidefinite": lambda x, Y: (cp.Minimize(ss(Y - matrix(x))), [Y >> cp.diag(x) / 4]),
}
VARIABLES = {
    "nonneg": {"nonneg": True},
    "bounds": {"bounds": [np.array([-np.inf, 0, 1.3]), np.array([0.6, np.inf, 2])]},
    **{name: {"shape": (3, 3)} for name in ("matrix", "broadcast", "groups", "operator norm", "softmax")},
    **{name: {"shape": (3, 3)} for name in ("eigenvalue", "singular values")},
    **{name: {"shape": (3, 3), "symmetric": True} for name in ("symmetric", "semidefinite", "determinant")},
    "nsd": {"shape": (3, 3), "NSD": True},
    "diagonal": {"shape": (3, 3), "diag": True},
    "sparse": {"shape": (3, 3), "sparsity": ([0, 1, 2], [1, 1, 0])},
    "nonpos": {"nonpos": True},
    "psd": {"shape": (3, 3), "PSD": True},
}


def written(name, x):
    y = cp.Variable(**{"shape": 3, "name": "y"} | VARIABLES.get(name, {}))
    return y, *FOLLOWERS[name](x, y)


def follower(name):
    x = cp.Variable(3, name="x", nonneg=True)
    y, objective, constraints = written(name, x)
    return x, y, bl.Argmin(objective, constraints, variables=[y])
