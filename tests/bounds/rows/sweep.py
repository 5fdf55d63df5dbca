"""Seeded regressions on which the bound on changed rows is held against trying every set.

    python -m tests.bounds.rows.sweep FIRST_SEED END_SEED

Each goal is one that the best set of k units just reaches, so a bound above k is false. The fits here are
dense, and share no code with the package.
"""

import sys
from collections import Counter
from collections.abc import Iterator
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from bilevel.bounds.rows.dropping import DropGoal, ErrorRule, fewest_drops
from bilevel.bounds.rows.floors import floors
from bilevel.bounds.rows.statement import RowProblem
from bilevel.followers.learners.fixed_effects import Effect

MOST = 3


class Case(NamedTuple):
    """`X` and `goal.effects` span what `dense` does, whose first column is the audited one."""

    X: np.ndarray
    y: np.ndarray
    dense: np.ndarray
    goal: DropGoal
    clusters: np.ndarray | None
    multiple: float


def pick(rng, *options):
    return options[rng.integers(len(options))]


def draw(seed):
    rng = np.random.default_rng(seed)
    is_logit = seed % 5 == 0
    n = pick(rng, 150, 400) if is_logit else pick(rng, 14, 30, 80)
    X = pick(rng, rng.normal(size=(n, 3)), rng.standard_t(3, (n, 3)), rng.integers(0, 2, (n, 3)) * 1.0)
    X = X[:, : rng.integers(1, 4)]
    # The first rows, which are the ones that may go, fill small levels.
    small = np.repeat(np.arange(4), rng.integers(1, 5, 4))[:n]
    level, period = np.append(small, rng.integers(3, 6, n - len(small))), rng.integers(0, 3, n)
    trend = Effect(level // 3, np.column_stack([np.ones(n), rng.normal(size=n)]))
    effects = pick(rng, [], [Effect(level)], [Effect(level)], [Effect(level), Effect(period)], [trend])
    effects = [] if is_logit else effects
    score = X @ rng.normal(size=X.shape[1]) / 2 + rng.normal(size=6)[level] * bool(effects)
    noise = pick(rng, rng.normal(size=n), rng.standard_t(2, n), rng.integers(-1, 2, n))
    y = (score + rng.logistic(size=n) > 0) * 1.0 if is_logit else score + noise
    dense = np.hstack([X, np.ones((n, 1)), *(effect.matrix().toarray() for effect in effects)])
    X, effects = pick(
        rng, (X if effects else dense, effects), (dense[:, : dense.shape[1] - bool(effects)], [])
    )
    dense = dense if effects else X
    units = pick(rng, np.arange(n), np.arange(n), np.arange(n) // 2, level, np.arange(n) % 20)
    weights = pick(rng, np.ones(n), np.exp(rng.normal(size=n)), rng.integers(0, 4, n) * 1.0)
    contrast = pick(rng, 1.0, -1.0) * np.eye(X.shape[1])[0]
    goal = DropGoal(contrast, 0.0, weights, effects, np.where(units < 9, units, -1))
    clusters = pick(rng, None, np.arange(n), level, period, units)
    multiple = pick(rng, 0.0, 0.0, 2.0, -2.0, 1e3, -1e3)
    return Case(X, y, dense, goal._replace(loss="logistic" if is_logit else "squared"), clusters, multiple)


def refits(case, weights):
    """Return the coefficients and the first one's raw error for each row of `weights` that determines it."""
    Z, y, is_logit = case.dense, case.y, case.goal.loss == "logistic"
    rooted = Z * np.sqrt(weights)[..., None]
    weights = weights[np.linalg.matrix_rank(rooted) > np.linalg.matrix_rank(rooted[..., 1:])]
    theta = np.zeros((len(weights), Z.shape[1]))
    for _ in range(9 if is_logit else 2):
        mean = expit(theta @ Z.T) if is_logit else theta @ Z.T
        curvatures, residuals = weights * (mean * (1 - mean) if is_logit else 1.0), weights * (y - mean)
        inverse = np.linalg.pinv((Z.T * curvatures[:, None]) @ Z, rtol=1e-13, hermitian=True)
        theta += (step := np.einsum("bpq,bq->bp", inverse, residuals @ Z))
    if case.clusters is None:
        variances = inverse[:, 0, 0] * (1.0 if is_logit else np.sum(residuals * (y - mean), axis=1))
    else:
        members = case.clusters[:, None] == np.unique(case.clusters)
        variances = np.sum((inverse[:, 0] @ Z.T * residuals @ members) ** 2, axis=1)
    has_converged = np.abs(step).max(axis=1, initial=0) < 1e-9
    return theta[has_converged], np.sqrt(variances[has_converged])


def just_reached(case) -> Iterator[tuple[int, DropGoal]]:
    """Yield each k up to `MOST` with which more can be done, and the goal that k units just reach."""
    errors = ErrorRule(np.full(MOST + 1, case.multiple), case.clusters) if case.multiple else None
    goal, least = case.goal._replace(errors=errors), np.inf
    for k in range(min(MOST, goal.units.max()) + 1):
        kept = np.array([~np.isin(goal.units, s) for s in combinations(range(goal.units.max() + 1), k)])
        theta, error = refits(case, goal.weights * kept)
        if k == 0 and not len(theta):
            return
        goal = goal._replace(coef=theta[0]) if k == 0 else goal
        if (
            value := np.min(goal.contrast[0] * theta[:, 0] + case.multiple * error, initial=np.inf)
        ) < least - 1e-6:
            least = value
            # The refits are accurate to about 1e-9.
            yield k, goal._replace(threshold=least + 1e-8 * (1 + abs(case.multiple)))


def other_changes(seed) -> Iterator[tuple[int, float]]:
    """Yield each k and its bound, for a penalised fit whose rows are dropped, relabelled or reweighted."""
    rng, is_logit = np.random.default_rng(seed), seed % 2 == 0
    n, ridge, size = pick(rng, 20, 60, 200), pick(rng, 0.1, 10.0), pick(rng, 1, 1, 3)
    Z = np.column_stack([rng.standard_t(4, (n, 2)), np.ones(n)])
    y = Z[:, 0] + rng.logistic(size=n)
    y, rows = np.sign(y) if is_logit else y, np.arange(6 * size)
    weight_steps = rng.choice([-1.0, -0.5, 0.0] + [2.0] * (not is_logit), len(rows))
    label_steps = -2 * y[rows] * (weight_steps > -1) * rng.integers(0, 2, len(rows))
    chosen = np.array([np.isin(rows // size, s) for k in range(MOST + 1) for s in combinations(range(6), k)])
    labels, weights = (
        base + np.pad(chosen * steps, ((0, 0), (0, n - len(rows))))
        for base, steps in ((y, label_steps), (1.0, weight_steps))
    )
    theta, penalty = np.zeros((len(chosen), 3)), np.diag([ridge, ridge, 0])
    for _ in range(15):
        mean = expit(theta @ Z.T)
        slopes = mean - (1 + labels) / 2 if is_logit else 2 * (theta @ Z.T - labels)
        hessians = (Z.T * (weights * (mean * (1 - mean) if is_logit else 2))[:, None]) @ Z + penalty
        theta -= np.linalg.solve(hessians, ((weights * slopes) @ Z + theta @ penalty)[..., None])[..., 0]
    contrast, point = rng.normal(size=3), theta[0] + pick(rng, 0, 0, 0.05) * rng.normal(size=3)
    for k in range(1, MOST + 1):
        goal = np.append(contrast, -np.min(theta[chosen.sum(axis=1) <= k * size] @ contrast) - 1e-9)
        changes = rows // size, rows, label_steps, weight_steps, np.arange(7.0)
        loss, settings = (
            "logistic" if is_logit else "squared",
            {"ridge": ridge, "point": point, "intercept": True},
        )
        problem = RowProblem(loss, np.ones(n), *changes, goal[None], np.zeros((0, 4)), MOST, 1e6, **settings)
        yield k, floors(problem, Z[:, :2], y).values.min()


def dropped(seed) -> Iterator[tuple[int, float]]:
    """Yield each k and its bound, for drops from a fit without a penalty."""
    case = draw(seed)
    return ((k, fewest_drops(case.X, case.y, goal, MOST).bound) for k, goal in just_reached(case))


def outcomes(seeds):
    """Count the goals with k > 0 by how their bound compares with k, and list the seeds of false bounds."""
    counts, false = Counter(), []
    for seed in seeds:
        for k, bound in other_changes(seed // 4) if seed % 4 == 3 else dropped(seed):
            false += [seed] if bound > k else []
            counts["exact" if bound == k else "below" if bound < k else "false"] += int(k > 0 or bound > k)
    return counts, false


if __name__ == "__main__":
    counts, false = outcomes(range(*map(int, sys.argv[1:])))
    print(dict(counts), "false at the seeds", false)
    sys.exit(bool(false))
