"""The bound for free models, column by column: how often it closes, and how much it proves otherwise.

A soft goal is the logistic fit without one column, at an effort weight of 0.1/2. A sign goal takes one weight
to 0 by the least squared change.
"""

import argparse
import time

import cvxpy as cp
import numpy as np
import pandas as pd
from sklearn.datasets import load_breast_cancer
from sklearn.preprocessing import scale

import bilevel as bl


def table(name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return standardised features and labels."""
    if name != "cancer":
        return bl.datasets.wine_quality(name)
    X, y = load_breast_cancer(return_X_y=True)
    return scale(X), y


def attack(X0: np.ndarray, y: np.ndarray, column: int, goal: str) -> bl.Problem:
    """Return the soft or the sign attack on one column."""
    X = cp.Variable(X0.shape)
    model, effort = bl.LogisticRegression(X, y), cp.sum_squares(X - X0)
    if goal == "soft":
        target = bl.LogisticRegression(X0 * (np.arange(X0.shape[1]) != column), y).fit().coef
        return bl.Problem(cp.Minimize(cp.sum_squares(model.coef - target) / 2 + 0.05 * effort), [model])
    sign = np.sign(bl.LogisticRegression(X0, y).fit().coef[column])
    return bl.Problem(cp.Minimize(effort), [model, sign * model.coef[column] <= 0])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", default=["cancer", "red", "white"])
    parser.add_argument("--goals", nargs="+", default=["soft", "sign"])
    parser.add_argument("--columns", nargs="+", type=int)
    parser.add_argument("--thorough", action="store_true")
    arguments, runs = parser.parse_args(), []
    for name in arguments.tables:
        X0, y = table(name)
        for goal in arguments.goals:
            for column in arguments.columns or range(X0.shape[1]):
                problem, began = attack(X0, y, column, goal), time.process_time()
                result = problem.solve(prove="thorough" if arguments.thorough else True)
                share, seconds = (result.bound or 0.0) / result.value, time.process_time() - began
                runs.append((goal, name, result.status == "optimal", share, seconds))
    groups = pd.DataFrame(runs, columns=["goal", "table", "optimal", "share", "seconds"]).groupby(
        ["goal", "table"]
    )
    summary = groups.agg(
        cases=("optimal", "size"),
        optimal=("optimal", "sum"),
        above_half=("share", lambda shares: np.sum(shares > 0.5)),
        least_share=("share", "min"),
        median_share=("share", "median"),
        median_seconds=("seconds", "median"),
    )
    print(summary.to_string(float_format="{:.3f}".format))
