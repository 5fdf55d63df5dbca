"""Every kind of learner gets flips and drops, against its fit of each table with the rows changed."""

import cvxpy as cp
import numpy as np
import pytest

import bilevel as bl
from tests.methods.discrete import oracles

L1, L2, losses = bl.penalties.L1, bl.penalties.L2, bl.losses
LEARNERS = {
    "poisson": {"loss": losses.Poisson()},
    "huber": {"loss": losses.Huber(0.5), "fit_intercept": False},
    "quantile": {"loss": losses.Quantile(0.3), "penalty": L2(0.5), "fit_intercept": False},
    "scaled ridge": {"loss": losses.Squared(), "penalty": L2(9.0), "standardise": True},
    "mean ridge": {"loss": losses.Squared(), "penalty": L2(2.0), "mean": True},
    "probit": {"loss": losses.Probit(), "penalty": L2()},
    "squared hinge": {"loss": losses.SquaredHinge(), "penalty": L2()},
    "l1 logistic": {"loss": losses.Logistic(), "penalty": L1(0.3)},
    "liblinear": {"loss": losses.Logistic(), "penalty": L2(), "intercept_scaling": 1.0},
}


@pytest.mark.parametrize("name", LEARNERS)
def test_the_best_pair_is_found_and_proved(name):
    settings = LEARNERS[name]
    is_flip = settings["loss"].is_classification
    X, y = oracles.table("svm" if is_flip else "ols", 9, 2, 1)
    y = np.rint(np.exp(y / 2)) if name == "poisson" else y
    tables = [(X, y * (1 - 2 * z)) if is_flip else (X[z == 0], y[z == 0]) for z in oracles.indicators(9, 2)]
    best = min(bl.Learner(*table, **settings).fit().coef[0] for table in tables)
    z = cp.Variable(9, boolean=True)
    model = bl.Learner(
        X, cp.multiply(y, 1 - 2 * z) if is_flip else y, sample_weight=None if is_flip else 1 - z, **settings
    )
    result = bl.Problem(cp.Minimize(model.coef[0]), [model, cp.sum(z) <= 2]).solve(max_refits=10)
    assert (result.status, result.value) == ("optimal", pytest.approx(best, abs=1e-7))
