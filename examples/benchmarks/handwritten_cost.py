"""What two problems on a hand-written learner cost, in processor time, beside scikit-learn.

The first is the least change to 10,000 rows of 10 columns that makes a weight of a Huber regression negative.
The second tunes the C of a logistic regression on 300 rows of Spambase, against a grid of 30 values.
"""

import time
from collections.abc import Callable
from typing import Any

import cvxpy as cp
import numpy as np
from sklearn.linear_model import HuberRegressor, LogisticRegression

import bilevel as bl


def timed(job: Callable[[], Any]) -> tuple[Any, float]:
    """Return the job's result, and its processor time."""
    began = time.process_time()
    return job(), time.process_time() - began


def huber_attack() -> None:
    """Print the attack's cost in fits."""
    rng = np.random.default_rng(0)
    X0 = rng.normal(size=(10_000, 10))
    y = X0 @ np.linspace(0.3, -0.3, 10) + rng.standard_t(3, len(X0))
    X, w, b = cp.Variable(X0.shape), cp.Variable(10), cp.Variable()

    def attack() -> bl.Result:
        follower = bl.Argmin(cp.Minimize(cp.sum(cp.huber(X @ w + b - y))), variables=[w, b])
        return bl.Problem(cp.Minimize(cp.sum_squares(X - X0)), [follower, w[0] <= 0]).solve()

    fit = min(timed(lambda: HuberRegressor().fit(X0, y))[1] for _ in range(3))
    result, seconds = timed(attack)
    print(f"Huber: effort {result.value:.2f}, {seconds / fit:.0f} fits")


def tuning() -> None:
    """Print the held-out loss and the cost of both ways to choose C."""
    table, labels = bl.datasets.spambase()
    table = np.log1p(table)
    table = (table - table.mean(axis=0)) / table.std(axis=0)
    train, test = np.split(np.random.default_rng(0).permutation(len(labels))[:1300], [300])
    C, w, b = cp.Variable(bounds=[1e-3, 100]), cp.Variable(table.shape[1]), cp.Variable()

    def losses(rows: np.ndarray) -> cp.Expression:
        return cp.logistic(-cp.multiply(labels[rows], table[rows] @ w + b))

    def by_leader() -> float:
        follower = bl.Argmin(cp.Minimize(C * cp.sum(losses(train)) + cp.sum_squares(w) / 2), variables=[w, b])
        return bl.Problem(cp.Minimize(cp.mean(losses(test))), [follower]).solve().value

    def by_sklearn(c: float) -> float:
        model = LogisticRegression(C=c, solver="newton-cholesky", tol=1e-8).fit(table[train], labels[train])
        return np.logaddexp(0, -labels[test] * model.decision_function(table[test])).mean()

    grid, grid_seconds = timed(lambda: min(map(by_sklearn, np.geomspace(1e-3, 100, 30))))
    ours, seconds = timed(by_leader)
    print(f"C: loss {ours:.5f} against the grid's {grid:.5f}, in {seconds / grid_seconds:.2f} of its time")


if __name__ == "__main__":
    huber_attack()
    tuning()
