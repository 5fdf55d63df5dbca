from functools import partial

import cvxpy as cp
import numpy as np
import pytest

import bilevel as bl
from bilevel.followers.learners.losses import Facts
from tests.followers.learners.own import Exponential, LogCosh, Quartic

losses, L1, L2, L1L2 = bl.losses, bl.penalties.L1, bl.penalties.L2, bl.penalties.L1L2


def made(loss, penalty=None, **options):
    return partial(bl.Learner, loss=loss, penalty=penalty, **options)


def three_classes(**options):
    return bl.LogisticRegression(np.eye(3), [0, 1, 2], **options)


LEARNERS = {
    "ols": bl.OLS,
    "ridge": bl.Ridge,
    "lasso": partial(bl.Lasso, alpha=0.2),
    "elastic net": partial(bl.ElasticNet, alpha=0.3),
    "logistic": bl.LogisticRegression,
    "unpenalised logistic": partial(bl.LogisticRegression, C=np.inf),
    "l1 logistic": partial(bl.LogisticRegression, C=0.2, l1_ratio=1),
    "elastic-net logistic": partial(bl.LogisticRegression, C=0.2, l1_ratio=0.5),
    "multinomial": three_classes(),
    "l1 multinomial": three_classes(C=0.4, l1_ratio=1),
    "scaled multinomial": three_classes(standardise=True, l1_ratio=0.5, fit_intercept=False),
    "svm": bl.SVM,
    "l1 svm": made(losses.Hinge(), L1(), C=0.2),
    "squared hinge": made(losses.SquaredHinge(), L2(), C=2),
    "liblinear": partial(bl.LogisticRegression, intercept_scaling=2),
    "liblinear l1": made(losses.SquaredHinge(), L1(), C=0.1, intercept_scaling=1, standardise=True),
    "liblinear hinge": partial(bl.SVM, intercept_scaling=1),
    "scaled svm": partial(bl.SVM, standardise=True),
    "scaled lasso": partial(bl.Lasso, alpha=0.2, standardise=True, fit_intercept=False),
    "poisson": made(losses.Poisson()),
    "penalised poisson": made(losses.Poisson(), L1L2(1, 1), alpha=0.1, mean=True),
    "probit": made(losses.Probit()),
    "huber": made(losses.Huber(0.5)),
    "l1 huber": made(losses.Huber(0.5), L1(5)),
    "quantile": made(losses.Quantile(0.7)),
    "l1 quantile": made(losses.Quantile(0.3), L1(), alpha=0.05, mean=True),
    "ridge quantile": made(losses.Quantile(), L2(20), fit_intercept=False),
    "own margin loss": made(Exponential(), L2()),
    "own residual loss and penalty": made(LogCosh(), Quartic()),
}


@pytest.mark.parametrize("name", LEARNERS)
def test_every_learner_passes(name):
    bl.testing.check_learner(LEARNERS[name])


@pytest.mark.parametrize(
    ("mistake", "named"),
    [
        ({"phi_derivative": lambda _, u: np.exp(-u)}, "derivative"),
        ({"phi_curvature": lambda _, u: 2 * np.exp(-u)}, "curvature"),
        ({"phi_expression": lambda _, u: cp.exp(u)}, "cvxpy form"),
        ({"phi_derivative_expression": lambda _, u: cp.exp(-u)}, "cvxpy form of Wrong's derivative"),
        ({"facts": Facts(self_concordance=0.9)}, "self_concordance"),
        ({"facts": Facts(decrease_share=0.3)}, "decrease_share"),
        ({"facts": Facts(is_least_at_label=True)}, "is_least_at_label"),
        ({"facts": Facts("logistic")}, "name"),
    ],
)
def test_a_mistake_is_named(mistake, named):
    wrong = type("Wrong", (Exponential,), mistake)
    with pytest.raises(AssertionError, match=named):
        bl.testing.check_learner(made(wrong(), L2()))


def test_a_kink_is_named_and_gives_no_false_fit():
    class Absolute(bl.losses.ResidualLoss):
        phi, phi_derivative, phi_curvature = map(staticmethod, (np.abs, np.sign, np.zeros_like))

    with pytest.raises(AssertionError, match="jumps"):
        bl.testing.check_learner(made(Absolute()))
    rng = np.random.default_rng(0)
    with pytest.raises(bl.SolverError, match="continuous derivative"):
        bl.Learner(rng.normal(size=(30, 3)), rng.normal(size=30), loss=Absolute()).fit()


def test_only_a_learner_is_checked():
    with pytest.raises(bl.InputError, match="Exponential"):
        bl.testing.check_learner(Exponential())
