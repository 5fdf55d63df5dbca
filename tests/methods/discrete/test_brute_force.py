"""Flips and drops on small tables equal brute force, however the problem is spelt."""

from functools import cache
from typing import NamedTuple

import cvxpy as cp
import numpy as np
import pytest

import bilevel as bl
from tests.methods.discrete import oracles

ROWS = 7
COSTS = np.array([1.0, 2.5, 0.7, 1.6, 3.0, 0.9, 1.2])
FIRST = np.arange(ROWS) < 3


class Everything(NamedTuple):
    """Each set that has a fit, as a 0/1 row, with coef[0] and the validation loss of that fit."""

    attack: oracles.Attack
    sets: np.ndarray
    slopes: np.ndarray
    losses: np.ndarray
    validation: tuple


@cache
def everything(kind, threat, seed):
    """Seeds take turns: plain rows; weighted groups of rows; a binary column and a repeated row."""
    rng, style = np.random.default_rng(seed), seed % 3
    X, y = oracles.table(kind, ROWS + 5 * (style == 1), 2, seed)
    groups = weights = None
    if style == 1:
        groups = np.append(np.arange(ROWS), rng.integers(0, ROWS, 5))
        weights = rng.integers(1, 4, len(y)).astype(float)
    if style == 2:
        X[:, 1] = np.arange(ROWS) % 2
        X[-1], y[-1] = X[0], y[0]
    attack, validation = oracles.Attack(kind, threat, X, y, groups, weights), oracles.table(kind, 20, 2, 99)
    chosen, thetas = zip(*attack.sets(range(ROWS + 1)), strict=True)
    sets = np.array([np.isin(np.arange(ROWS), rows) for rows in chosen], dtype=float)
    losses = np.array([oracles.loss(kind, theta, *validation) for theta in thetas])
    return Everything(attack, sets, np.array(thetas)[:, 0], losses, validation)


def questions(known):
    """Return, by name: the objective and constraints, and each set's value and whether it is allowed."""
    attack, Z, slopes, losses, validation = known
    z, slope, loss = attack.change, attack.model.coef[0], attack.model.loss(*validation)
    count, sizes, spread = cp.sum(z), Z.sum(axis=1), np.std(slopes)
    target = slopes[0] - 0.8 * spread
    goal, is_met = slope <= target, slopes <= target
    return {
        "budget": (cp.Minimize(slope), [count <= 2], slopes, sizes <= 2),
        "maximise": (cp.Maximize(slope), [cp.norm1(z) <= 3], slopes, sizes <= 3),
        "exact budget": (cp.Minimize(slope), [count == 3], slopes, sizes == 3),
        "loss": (cp.Maximize(loss), [count <= 2], losses, sizes <= 2),
        "knapsack": (
            cp.Minimize(cp.square(slope - target)),
            [COSTS @ z <= 3.05],
            (slopes - target) ** 2,
            Z @ COSTS <= 3.05,
        ),
        "price": (cp.Minimize(slope + 0.3 * spread * count), [], slopes + 0.3 * spread * sizes, sizes >= 0),
        "forced": (
            cp.Minimize(slope),
            [count <= 3, z[0] == 1, z[1] <= z[2]],
            slopes,
            (sizes <= 3) & (Z[:, 0] == 1) & (Z[:, 1] <= Z[:, 2]),
        ),
        "fewest": (cp.Minimize(count), [goal], sizes, is_met),
        "most left": (cp.Maximize(cp.sum(1 - z)), [goal], ROWS - sizes, is_met),
        "cheapest": (cp.Minimize(COSTS @ z), [goal], Z @ COSTS, is_met),
        "quota": (
            cp.Minimize(cp.sum_squares(z)),
            [goal, cp.sum(z[FIRST]) <= 1, z[-1] == 0],
            sizes,
            is_met & (Z[:, FIRST].sum(axis=1) <= 1) & (Z[:, -1] == 0),
        ),
        "band": (
            cp.Minimize(count),
            [cp.abs(slope - target) <= 0.1 * spread],
            sizes,
            np.abs(slopes - target) <= 0.1 * spread,
        ),
        "out of reach": (cp.Minimize(count), [slope <= slopes.min() - 0.01], sizes, sizes < 0),
    }


CASES = [
    (kind, threat, seed)
    for seed, (kind, threat) in enumerate((k, t) for k in oracles.KINDS for t in ("drop", "flip"))
]


@pytest.mark.parametrize(("kind", "threat", "seed"), CASES)
def test_every_question_gets_the_brute_force_answer_with_a_proof(kind, threat, seed):
    known = everything(kind, threat, seed)
    for name, (objective, constraints, values, is_allowed) in questions(known).items():
        result = bl.Problem(objective, [known.attack.model, *constraints]).solve()
        if not is_allowed.any():
            assert result.status == "infeasible", name
            continue
        best = (np.min if isinstance(objective, cp.Minimize) else np.max)(values[is_allowed])
        (returned,) = np.flatnonzero((known.sets == known.attack.change.value).all(axis=1))
        assert result.status == "optimal", name
        assert is_allowed[returned], name
        # The oracle's SVM is accurate to about 1e-6.
        assert [result.value, values[returned]] == pytest.approx([best, best], abs=1e-5), name


@pytest.mark.parametrize(("kind", "threat", "seed"), CASES)
def test_no_bound_is_violated_when_the_search_is_starved(kind, threat, seed):
    known = everything(kind, threat, seed)
    for name, (objective, constraints, values, is_allowed) in questions(known).items():
        problem = bl.Problem(objective, [known.attack.model, *constraints])
        result = problem.solve("discrete", max_refits=0, max_subsets=0)
        sense = 1 if isinstance(objective, cp.Minimize) else -1
        assert result.status != "infeasible" or not is_allowed.any(), name
        assert not any("withdrawn" in note for note in result.notes), name
        if result.bound is not None:
            assert sense * result.bound <= np.min(sense * values[is_allowed], initial=np.inf) + 1e-6, name


@pytest.mark.parametrize("kind", oracles.KINDS)
def test_fourteen_rows_are_solved_exactly(kind):
    attack = oracles.Attack(
        kind, "flip" if kind in oracles.CLASSIFIERS else "drop", *oracles.table(kind, 14, 2, 3)
    )
    least = attack.least(lambda theta: theta[0], 2)
    count, slope = cp.sum(attack.change), attack.model.coef[0]
    damage = bl.Problem(cp.Minimize(slope), [attack.model, count <= 2]).solve()
    fewest = bl.Problem(cp.Minimize(count), [attack.model, slope <= least - 1e-3]).solve()
    assert (damage.status, damage.value) == ("optimal", pytest.approx(least, abs=1e-5))
    assert (fewest.status, fewest.value) == ("optimal", 3)
    assert attack.theta(attack.chosen())[0] <= least - 1e-3


@pytest.mark.parametrize(
    "declare",
    [{"boolean": True}, {"integer": True, "bounds": [0, 1]}],
    ids=["boolean", "integer"],
)
@pytest.mark.parametrize("spread", [lambda keep, g: keep[g], lambda keep, g: np.eye(ROWS)[g] @ keep])
def test_keep_with_survey_weights_and_groups(declare, spread):
    known = everything("ols", "drop", 1)
    attack, keep = known.attack, cp.Variable(ROWS, **declare)
    ols = bl.OLS(attack.X, attack.y, sample_weight=cp.multiply(attack.weights, spread(keep, attack.groups)))
    result = bl.Problem(cp.Minimize(ols.coef[0]), [ols, cp.sum(keep) >= ROWS - 2]).solve()
    assert result.status == "optimal"
    assert result.value == pytest.approx(known.slopes[known.sets.sum(axis=1) <= 2].min())


@pytest.mark.parametrize("kind", ["ols", "logistic"])
def test_flips_and_drops_share_a_budget(kind):
    X, y = oracles.table(kind, 6, 1, 4)
    flip, drop = cp.Variable(6, boolean=True), cp.Variable(6, boolean=True)
    model = oracles.learner(kind, X, cp.multiply(y, 1 - 2 * flip), 1 - drop)
    result = bl.Problem(cp.Minimize(model.coef[0]), [model, 2 * cp.sum(flip) + cp.sum(drop) <= 3]).solve()
    fits = [
        oracles.fit(kind, X, y * (1 - 2 * f), 1 - d)
        for f in oracles.indicators(6, 1)
        for d in oracles.indicators(6, 3 - 2 * int(f.sum()))
    ]
    assert result.status == "optimal"
    assert result.value == pytest.approx(min(theta[0] for theta in fits if theta is not None))


def test_rows_are_chosen_from_a_pool_of_candidates():
    X, y = oracles.table("ridge", 60, 2, 5)
    added = cp.Variable(30, boolean=True)
    ridge = bl.Ridge(X, y, sample_weight=cp.hstack([np.ones(30), added]))
    result = bl.Problem(cp.Minimize(ridge.coef[0]), [ridge, cp.sum(added) <= 1]).solve()
    best = min(oracles.fit("ridge", X, y, np.append(np.ones(30), z))[0] for z in oracles.indicators(30, 1))
    assert (result.status, result.value) == ("optimal", pytest.approx(best))
    assert result.certificate.order[added].tolist() == np.flatnonzero(added.value).tolist()


def test_drops_against_three_classes():
    rng = np.random.default_rng(0)
    X, y, keep = rng.normal(size=(9, 2)), np.arange(9) % 3, cp.Variable(9, boolean=True)
    model = bl.LogisticRegression(X, y, sample_weight=keep)
    result = bl.Problem(cp.Minimize(model.coef[0, 0]), [model, cp.sum(keep) >= 7]).solve()
    best = min(oracles.fit("logistic", X, y, 1 - z)[0] for z in oracles.indicators(9, 2))
    assert (result.status, result.value) == ("optimal", pytest.approx(best))


def test_a_learner_written_by_hand_gets_the_same_flips():
    X, y = oracles.table("ridge", 7, 2, 0)
    flip, w, b = cp.Variable(7, boolean=True), cp.Variable(2), cp.Variable()
    loss = cp.sum_squares(X @ w + b - cp.multiply(y, 1 - 2 * flip)) + cp.sum_squares(w)
    ridge = bl.Argmin(cp.Minimize(loss), variables=[w, b])
    result = bl.Problem(cp.Minimize(w[0]), [ridge, cp.sum(flip) <= 2]).solve("discrete")
    best = oracles.Attack("ridge", "flip", X, y).least(lambda theta: theta[0], 2)
    assert (result.status, result.value) == ("optimal", pytest.approx(best, abs=1e-6))
