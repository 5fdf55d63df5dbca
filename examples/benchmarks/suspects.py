"""How much of an attack an analyst catches by inspecting the top rows of `bl.suspects`.

The analyst solves one attack: the least squared edit that takes a weight to 0. The real attacker works alone,
with another effort, threat or goal. `change` is the share of its squared change that lies in the inspected
rows. `effect` is the share of its weight's movement that is undone once those rows are put right.
"""

from typing import Any

import cvxpy as cp
import numpy as np
import pandas as pd
from sklearn.datasets import load_breast_cancer
from sklearn.preprocessing import scale

import bilevel as bl

#: The data, the learner, the column that the analyst fears for, and another.
SETTINGS = {
    "breast cancer, logistic": (lambda: load_breast_cancer(return_X_y=True), bl.LogisticRegression, 20, 10),
    "red wine, SVM": (bl.datasets.wine_quality, bl.SVM, 9, 6),
    "Spambase, logistic": (bl.datasets.spambase, bl.LogisticRegression, 19, 15),
}
EFFORTS = {
    "squared": cp.sum_squares,
    "ℓ1": lambda change: cp.sum(cp.abs(change)),
    "by row": lambda change: cp.sum(cp.norm(change, axis=1)),
}


def attack(learner: Any, X0: Any, y0: Any, column: int, kind: str, share: float = 1.0) -> tuple[Any, ...]:
    """Take `share` of a weight away. Return the problem, its result, and the attacked X and y."""
    flips, X = cp.Variable(len(y0), boolean=True), cp.Variable(X0.shape)
    model = learner(X0, cp.multiply(y0, 1 - 2 * flips)) if kind == "flips" else learner(X, y0)
    effort = cp.sum(flips) if kind == "flips" else EFFORTS[kind](X - X0)
    goal = model.coef[column] / learner(X0, y0).fit().coef[column] <= 1 - share
    problem = bl.Problem(cp.Minimize(effort), [model, goal])
    result = problem.solve(prove=False)
    return problem, result, *model.data(result.solution)[:2]


def measure(setting: str) -> pd.DataFrame:
    """Return a row for each real attacker."""
    load, learner, feared, other = SETTINGS[setting]
    X0, y0 = load()
    X0, y0 = scale(X0), np.where(y0 > 0, 1.0, -1.0)
    found, clean = bl.suspects(*attack(learner, X0, y0, feared, "squared")[:2]), learner(X0, y0).fit().coef
    attackers = {
        "the same attack, half as far": (feared, "squared", 0.5),
        "ℓ1 effort": (feared, "ℓ1"),
        "effort by row": (feared, "by row"),
        "flipped labels": (feared, "flips"),
        "another column": (other, "squared"),
    }
    table: dict[str, dict[str, float]] = {name: {} for name in attackers}
    for name, (column, *how) in attackers.items():
        X, y = attack(learner, X0, y0, column, *how)[2:]
        squares = np.sum((X - X0) ** 2, axis=1) + (y != y0)
        moved = learner(X, y).fit().coef[column] - clean[column]
        for share in (0.01, 0.05):
            seen = np.isin(np.arange(len(y)), found.top(share))
            repaired = learner(np.where(seen[:, None], X0, X), np.where(seen, y0, y)).fit().coef
            table[name][f"change, top {share:.0%}"] = squares[seen].sum() / squares.sum()
            table[name][f"effect, top {share:.0%}"] = 1 - (repaired[column] - clean[column]) / moved
    return pd.DataFrame(table).T


if __name__ == "__main__":
    for setting in SETTINGS:
        print(f"\n{setting}\n{measure(setting).to_string(float_format='{:.0%}'.format)}", flush=True)
