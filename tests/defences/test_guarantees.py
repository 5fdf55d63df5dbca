"""The bound behind a fixed filter, against a grid of attacks that scikit-learn refits."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss, mean_squared_error

import bilevel as bl
from bilevel.defences import Distance, Slab, Trim
from bilevel.defences.attackers import Game, Rows
from bilevel.defences.guarantees import guarantee

RNG = np.random.default_rng(0)
LABELS = np.resize([0, 1], 40)
X = RNG.normal(size=(40, 1)) + 2 * LABELS[:, None]
RESPONSES = X[:, 0] + RNG.normal(size=40)
BOX = np.array([-9.0]), np.array([9.0])


def game(learner, y, classes):
    return Game(learner, Rows(X, y), Rows(X, y), classes, 3, BOX, seed=0)


def passing(rows, keep):
    """With one feature, a ball and a slab are the same interval."""
    centre = X[rows].mean()
    return centre + np.abs(X[rows & keep] - centre).max() * np.linspace(-1, 1, 5)


@pytest.mark.parametrize("rule", [Distance(0.1), Slab(0.1)], ids=repr)
def test_no_attack_on_a_classifier_passes_the_bound(rule):
    keep = rule.keep(bl.LogisticRegression(X, LABELS))

    def loss(x, label, count=3):
        fit = LogisticRegression(tol=1e-10).fit([*X[keep], *[[x]] * count], [*LABELS[keep], *[label] * count])
        return log_loss(LABELS[keep], fit.predict_proba(X[keep]))

    worst = max(loss(x, label) for label in (0, 1) for x in passing(label == LABELS, keep))
    posed = game(bl.LogisticRegression, LABELS, np.array([0, 1]))
    clean, most = guarantee(posed, rule)
    assert clean == pytest.approx(loss(0, 0, count=0), rel=1e-6)
    assert clean < worst <= most < guarantee(posed, None).most


def test_no_attack_on_a_regression_passes_the_bound():
    keep = Distance(0.1).keep(bl.Ridge(X, RESPONSES))
    fits = (
        Ridge().fit([*X[keep], *[[x]] * 3], [*RESPONSES[keep], *[y] * 3])
        for x in passing(np.ones(40, bool), keep)
        for y in (RESPONSES.min(), RESPONSES.max())
    )
    worst = max(mean_squared_error(RESPONSES[keep], fit.predict(X[keep])) for fit in fits)
    clean, most = guarantee(game(bl.Ridge, RESPONSES, None), Distance(0.1))
    assert clean < worst <= most < 3 * worst


def test_nothing_is_claimed_where_the_proof_does_not_hold():
    def balanced(X, y):
        return bl.from_sklearn(LogisticRegression(class_weight="balanced"), X, y)

    assert guarantee(game(balanced, LABELS, np.array([0, 1])), Distance()) is None
    assert guarantee(game(bl.LogisticRegression, LABELS, np.array([0, 1])), Trim()) is None
