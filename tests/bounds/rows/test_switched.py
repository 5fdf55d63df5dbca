"""The bound on changed rows as `Problem.solve` gives it, and as `check_bound` rechecks it."""

from dataclasses import replace
from functools import cache

import cvxpy as cp
import numpy as np
import pytest

import bilevel as bl
from bilevel.bounds import best_certificate
from tests.methods.discrete import oracles

ROWS, UNITS = 300, 6
THREATS = {
    "drop": lambda y, hit, _: (y, 1 - hit),
    "flip": lambda y, hit, _: (y - 2 * (np.diag(y) @ hit), np.ones(ROWS)),
    "add": lambda y, hit, in_pool: (y, 1 - in_pool + hit),
    "halve": lambda y, hit, _: (y, 1 - hit / 2),
}


@cache
def solved(kind, threat, group=1, sign=1):
    """Lower sign · coef[0] by two of a few units. Return the data, the result and the best value."""
    X, y = oracles.table(kind, ROWS, 2, 0)
    members = 1.0 * (np.arange(ROWS)[:, None] // group == np.arange(UNITS))

    def data(chosen):
        return THREATS[threat](y, members @ chosen, members.sum(axis=1))

    chosen = cp.Variable(UNITS, boolean=True)
    model = oracles.learner(kind, X, *data(chosen))
    problem = bl.Problem(cp.Minimize(sign * model.coef[0]), [model, cp.sum(chosen) <= 2])
    values = [sign * oracles.fit(kind, X, *data(z))[0] for z in oracles.indicators(UNITS, 2)]
    return X, y, problem.solve(max_refits=0, max_subsets=0), min(values), values[0]


@pytest.mark.parametrize(
    "case",
    [
        ("ols", "drop", 3),
        ("ols", "add", 1, -1),
        ("ridge", "drop"),
        ("ridge", "halve", 3, -1),
        ("logistic", "drop", 3),
        ("logistic", "flip", 1, -1),
    ],
    ids=str,
)
def test_the_bound_holds_is_close_and_rechecks(case):
    X, y, result, best, clean = solved(*case)
    assert best - (clean - best) < result.bound <= best
    assert "leverages" in result.certificate.proof
    labels = np.where(y > 0, "yes", "no") if case[0] == "logistic" else y
    assert bl.check_bound(result.certificate, X, labels) == pytest.approx(result.bound, rel=1e-9)


def test_soft_labels_are_rechecked_as_they_are():
    (X, y), flip = oracles.table("logistic", ROWS, 2, 0), cp.Variable(ROWS, boolean=True)
    model = bl.LogisticRegression(X, cp.multiply(0.6 * y, 1 - 2 * flip))
    problem = bl.Problem(cp.Minimize(model.coef[0]), [model, cp.sum(flip) <= 2])
    found = best_certificate(problem.normal_form(), None)
    assert bl.check_bound(found, X, 0.6 * y) == pytest.approx(found.bound)


@pytest.mark.parametrize("case", [("ols", "drop", 3), ("logistic", "drop", 3)], ids=str)
def test_no_tampering_gives_more_than_the_truth(case):
    X, y, result, best, _ = solved(*case)
    certificate, rng = result.certificate, np.random.default_rng(0)
    points = [certificate.point + size * rng.normal(size=3) for size in np.geomspace(1e-4, 1e3, 15)]
    for change in (
        {"depth": 0},
        {"depth": UNITS},
        {"pairs": 0},
        {"loss": "hinge"},
        *({"point": p} for p in points),
    ):
        tampered = replace(certificate, bound=np.inf, data={**certificate.data, **change})
        assert bl.check_bound(tampered, X, y) <= best, change


def test_a_damaged_certificate_or_other_data_are_refused():
    X, y, result, *_ = solved("logistic", "drop", 3)
    certificate = result.certificate
    for change in ({"point": None}, {"rows": certificate.rows + ROWS}, {"depth": -1}, {"pairs": np.nan}):
        with pytest.raises(bl.InputError, match="do not fit together"):
            bl.check_bound(replace(certificate, data={**certificate.data, **change}), X, y)
    with pytest.raises(bl.DataError, match="unattacked data"):
        bl.check_bound(certificate, X[1:], y[1:])
    with pytest.raises(bl.DataError, match="y differs"):
        bl.check_bound(certificate, X, y[::-1])
    with pytest.raises(bl.DataError, match="3 classes"):
        bl.check_bound(certificate, X, np.arange(ROWS) % 3)


def test_the_bound_needs_no_method_and_can_be_skipped():
    X, y = oracles.table("ols", 40, 2, 0)
    drop = cp.Variable(40, boolean=True)
    ols = bl.OLS(X, y, sample_weight=1 - drop)
    problem = bl.Problem(cp.Minimize(cp.sum(drop)), [ols, ols.coef[0] <= -100, cp.sum(drop) <= 2])
    certificate = bl.bounds.best_certificate(problem.normal_form(), None)
    assert certificate.bound == bl.check_bound(certificate, X, y) == np.inf
    assert bl.bounds.best_certificate(problem.normal_form(), None, prove=False) is None
