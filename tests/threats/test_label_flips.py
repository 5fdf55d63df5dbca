"""Flips among three classes, against scikit-learn's fit of every relabelling."""

import cvxpy as cp
import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

import bilevel as bl

NAMES = np.array(["ash", "birch", "cedar"])


def table(n, seed):
    X = np.random.default_rng(seed).normal(size=(n, 2)) + 2 * np.eye(3, 2)[np.arange(n) % 3]
    return X, NAMES[np.arange(n) % 3]


def attack(X, y, rows, **options):
    flips = bl.label_flips(X, y, rows)
    model = bl.LogisticRegression(flips.X, flips.y, sample_weight=flips.sample_weight)
    return flips, bl.Problem(cp.Maximize(model.loss(*table(30, 1))), [model, flips]).solve(**options)


def loss(X, y):
    fitted = LogisticRegression(solver="newton-cholesky", tol=1e-12).fit(X, y)
    return log_loss(table(30, 1)[1], fitted.predict_proba(table(30, 1)[0]))


def single_flips(y):
    return [np.where(np.arange(len(y)) == row, name, y) for row in range(len(y)) for name in NAMES]


def test_one_flip_is_the_best_of_all():
    X, y = table(6, 0)
    flips, result = attack(X, y, 1)
    best = max(loss(X, labels) for labels in single_flips(y))
    assert (result.status, result.value) == ("optimal", pytest.approx(best))
    assert loss(X, flips.labels) == pytest.approx(best)


def test_several_flips_keep_to_the_budget_and_beat_moving_one_class():
    X, y = table(45, 0)
    flips, result = attack(X, y, 6, max_refits=60, max_subsets=0)
    assert np.count_nonzero(flips.labels != y) == flips.flip.value.sum() == 6
    assert result.value == pytest.approx(loss(X, flips.labels))
    assert result.value > loss(X, np.where((np.arange(45) < 18) & (y == "ash"), "birch", y))


def test_mistakes_are_named():
    X, y = table(6, 0)
    with pytest.raises(bl.DataError, match="one label for each row"):
        bl.label_flips(X, y[1:], 1)
    with pytest.raises(bl.ModelError, match="Solve the problem first"):
        bl.label_flips(X, y, 1).labels  # noqa: B018
