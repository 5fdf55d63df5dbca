"""Each kind of loss and penalty works in each defence."""

from functools import partial

import cvxpy as cp
import numpy as np
import pytest

import bilevel as bl
from bilevel.defences import Distance, RejectOnNegativeImpact, Trim
from tests.defences.tables import sample

L1, L2 = bl.penalties.L1(), bl.penalties.L2()
SETTINGS = {
    "squared hinge": {"loss": bl.losses.SquaredHinge(), "penalty": L2, "intercept_scaling": 1.0},
    "probit": {"loss": bl.losses.Probit(), "penalty": L2},
    "scaled ℓ1 logistic": {"loss": bl.losses.Logistic(), "penalty": L1, "standardise": True},
    "elastic net": {"loss": bl.losses.Squared(), "penalty": bl.penalties.L1L2(1.0, 1.0)},
    "huber": {"loss": bl.losses.Huber(1.0)},
    "quantile": {"loss": bl.losses.Quantile(0.7)},
    "poisson": {"loss": bl.losses.Poisson(), "penalty": L2},
}


def table(kind, n, seed=0):
    if kind != "poisson":
        return sample("logistic" if SETTINGS[kind]["loss"].is_classification else "ridge", n, seed)
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, 4))
    return X, rng.poisson(np.exp(1 + X[:, 0] / 2)).astype(float)


@pytest.mark.parametrize("kind", SETTINGS)
def test_gross_poison_is_caught(kind):
    X, y = table(kind, 100)
    wrong = np.full(2, "ham" if y.dtype.kind == "U" else 60.0)
    model = bl.Learner(np.vstack([X, [[-3.0, 6, 0, 0]] * 2]), np.concatenate([y, wrong]), **SETTINGS[kind])
    for rule in (Distance(0.1), Trim(0.1), RejectOnNegativeImpact(0.1, trusted=table(kind, 100, seed=1))):
        assert not rule.keep(model)[100:].any(), rule


@pytest.mark.parametrize("kind", SETTINGS)
def test_trims_constraints_accept_just_the_rows_that_it_keeps(kind, monkeypatch):
    monkeypatch.setattr("bilevel.defences.base.MARGIN", 1e-6)
    X, y = table(kind, 40)
    model = bl.Learner(X, y, **SETTINGS[kind])
    (limit,) = Trim(0.1).constraints(model, cp.Variable(X.shape, value=X), y)
    assert np.array_equal(limit.residual == 0, Trim(0.1).keep(model))


@pytest.mark.parametrize("learner", [bl.KernelSVM, bl.KernelRidge])
def test_a_kernel_learner_finds_the_wrong_label_inside_a_ring(learner):
    X, trusted = np.random.default_rng(0).uniform(-2, 2, size=(2, 80, 2))
    X[0] = 0
    y, y_trusted = (np.sign(np.linalg.norm(rows, axis=1) - 1.5) for rows in (X, trusted))
    y[0] *= -1
    for rule in (Trim(0.025), RejectOnNegativeImpact(0.1, trusted=(trusted, y_trusted))):
        assert not rule.keep(learner(X, y))[0], rule


def test_a_kernel_learner_is_scored():
    train = sample("ridge", 20)
    scores = bl.defences.score({"d": Trim(0.1)}, bl.KernelRidge, train, train, poison=1)
    assert scores["none", "naive"].loss > scores["none", "clean"].loss and not scores.guarantees


def test_the_attackers_raise_a_poisson_loss():
    kind = "poisson"
    train = table(kind, 30)
    scores = bl.defences.score(
        {"d": Trim(0.1)}, partial(bl.Learner, **SETTINGS[kind]), train, train, poison=1
    )
    assert scores["none", "naive"].loss > 1.05 * scores["none", "clean"].loss
    assert scores["d", "informed"].loss >= scores["d", "naive"].loss
