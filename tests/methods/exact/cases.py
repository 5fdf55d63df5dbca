"""Problems that several test files share, with oracles in NumPy, SciPy and plain cvxpy."""

import itertools
from pathlib import Path

import cvxpy as cp
import numpy as np

import bilevel as bl
from bilevel.scripts import load_factory

X0 = np.random.default_rng(0).normal(size=(6, 2))
LABELS = np.array([1.0, -1.0, 1.0, 1.0, -1.0, -1.0])


def script(name, **arguments):
    return load_factory(Path(__file__).parents[3] / "problems" / f"{name}.py")(**arguments)


def named(problem):
    return {variable.name(): variable for variable in problem.variables()}


def svm_weights(X, y, C=1.0):
    w, b, slack = cp.Variable(X.shape[1]), cp.Variable(), cp.Variable(len(y), nonneg=True)
    margins = (y[:, None] * X) @ w + y * b
    cp.Problem(cp.Minimize(cp.sum_squares(w) / 2 + C * cp.sum(slack)), [margins >= 1 - slack]).solve(
        "CLARABEL", tol_gap_abs=1e-12, tol_gap_rel=1e-12
    )
    return w.value


def flip_attack():
    """Return the problem of lowering an SVM's first weight by two flips, and its optimum by brute force."""
    flip = cp.Variable(len(LABELS), boolean=True, name="flip")
    svm = bl.SVM(X0, cp.multiply(LABELS, 1 - 2 * flip))
    choices = [np.array(c) for c in itertools.product((0, 1), repeat=len(LABELS)) if sum(c) <= 2]
    best = min(svm_weights(X0, LABELS * (1 - 2 * choice))[0] for choice in choices)
    return bl.Problem(cp.Minimize(svm.coef[0]), [svm, cp.sum(flip) <= 2]), best


def hard_linear_problem(nx=10, ny=20, rows=20):
    """The two levels pull against each other, so the bound rises slowly."""
    rng = np.random.default_rng(0)
    x, y = cp.Variable(nx, bounds=[0, 10], name="x"), cp.Variable(ny, bounds=[0, 10], name="y")
    A, B = rng.normal(size=(rows, nx)), rng.normal(size=(rows, ny))
    b, cost = 5 * A.sum(axis=1) + 5 * B.sum(axis=1) + rng.uniform(1, 10, rows), rng.normal(size=ny)
    follower = bl.Argmin(cp.Minimize(cost @ y), [A @ x + B @ y <= b], variables=[y])
    return bl.Problem(cp.Minimize(rng.normal(size=nx) @ x + (rng.normal(size=ny) - cost) @ y), [follower])
