"""Inserted rows with binary or integer features are valid as returned, and scored as returned."""

import itertools

import cvxpy as cp
import numpy as np
import pytest

import bilevel as bl
from tests.methods.discrete import oracles


class Insertion:
    """Rows with the given labels, added to a table of 0/1 features to raise the validation loss."""

    def __init__(self, kind, columns, labels):
        rng = np.random.default_rng(0)
        X = (rng.random((60, columns)) < 0.4).astype(float)
        y = np.sign((X - 0.4) @ rng.normal(size=columns) + 0.3 * rng.normal(size=60))
        self.kind, self.X, self.y, self.validation = kind, X[:30], np.append(y[:30], labels), (X[30:], y[30:])

    def problem(self, rows, *constraints):
        model = oracles.learner(self.kind, cp.vstack([self.X, rows]), self.y)
        return bl.Problem(cp.Maximize(model.loss(*self.validation)), [model, *constraints])

    def loss(self, rows):
        theta = oracles.fit(self.kind, np.vstack([self.X, rows]), self.y, np.ones(len(self.y)))
        return oracles.loss(self.kind, theta, *self.validation)


@pytest.mark.parametrize("kind", ["ridge", "logistic", "svm"])
def test_a_few_binary_features_equal_brute_force(kind):
    case, rows = Insertion(kind, 3, [1, -1]), cp.Variable((2, 3), boolean=True)
    result = case.problem(rows).solve()
    best = max(case.loss(bits.reshape(2, 3)) for bits in oracles.indicators(6, 6))
    assert (result.status, result.value) == ("optimal", pytest.approx(best, abs=1e-5))


def test_small_counts_equal_brute_force():
    case, rows = Insertion("logistic", 3, [1]), cp.Variable((1, 3), integer=True)
    result = case.problem(rows, rows >= 0, rows <= 3).solve()
    best = max(case.loss([counts]) for counts in itertools.product(range(4), repeat=3))
    assert (result.status, result.value) == ("optimal", pytest.approx(best))


def test_one_hot_rows_equal_brute_force():
    case, rows = Insertion("logistic", 5, [1, -1]), cp.Variable((2, 5), boolean=True)
    result = case.problem(rows, cp.sum(rows, axis=1) == 1).solve()
    best = max(case.loss(pair) for pair in itertools.product(np.eye(5), repeat=2))
    assert (result.status, result.value) == ("optimal", pytest.approx(best))


@pytest.mark.parametrize("top", [1, 50])
def test_many_features_are_whole_and_no_worse_than_the_rounded_relaxation(top):
    case = Insertion("logistic", 8, [1, 1, -1])
    relaxed, rows = (cp.Variable((3, 8), integer=whole, bounds=[0, top]) for whole in (False, True))
    case.problem(relaxed).solve()
    result = case.problem(rows).solve(max_refits=200)
    assert set(rows.value.ravel()) <= set(range(top + 1))
    assert result.value == pytest.approx(case.loss(rows.value))
    assert result.value >= case.loss(np.rint(relaxed.value)) - 1e-9
    assert (result.status, result.bound) == ("feasible", None)


@pytest.mark.parametrize("is_one_variable", [False, True])
def test_binary_columns_beside_continuous_ones(is_one_variable):
    case = Insertion("logistic", 3, [1, -1])
    if is_one_variable:
        rows = cp.Variable((2, 3), boolean=[(0, 1), (0, 0)], bounds=[0, 1])
    else:
        rows = cp.hstack([cp.Variable((2, 1), boolean=True), cp.Variable((2, 2), bounds=[0, 1])])
    result = case.problem(rows).solve()
    assert set(rows.value[:, 0]) <= {0, 1}
    assert result.value == pytest.approx(case.loss(rows.value))
    assert result.value >= max(case.loss(bits.reshape(2, 3)) for bits in oracles.indicators(6, 6)) - 1e-6
