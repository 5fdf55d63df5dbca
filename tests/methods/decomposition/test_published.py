"""Mei and Zhu's wine and Spambase cases, by default settings and an independent refit."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import bilevel as bl
from tests.methods.decomposition.oracles import refit

pytestmark = pytest.mark.usefixtures("data_dir")


def solved(script, **arguments):
    problem = runpy.run_path(Path(__file__).parents[3] / "problems" / script)["problem"](**arguments)
    result = problem.solve()
    assert result.method == "decomposition"
    return result, problem.leader_variables()[0].value


@pytest.fixture(scope="module")
def wine(data_dir):
    X0, y = bl.datasets.wine_quality()
    is_strong = X0[:, bl.datasets.WINE_FEATURES.index("alcohol")] > 0
    return X0, np.where(y > 0, 1.0, -1.0), refit("hinge", X0, np.where(is_strong, 1.0, -1.0))


def test_wine_pinned(wine):
    (X0, y, target), (result, X) = wine, solved("wine_pinned.py")
    np.testing.assert_allclose(refit("hinge", X, y, gap=1e-13), target, atol=1e-5)
    assert result.value == pytest.approx(np.sum((X - X0) ** 2))
    assert 0.995 * result.value <= bl.check_bound(result.certificate, X0, y) <= result.value <= 247.2


def test_wine_with_a_free_intercept(wine):
    (X0, y, target), (result, X) = wine, solved("wine_pinned.py", pin_intercept=False)
    np.testing.assert_allclose(refit("hinge", X, y, gap=1e-13)[:-1], target[:-1], atol=1e-5)
    # An attack with the intercept at 2 is known to cost 190.49.
    assert np.sum((X - X0) ** 2) <= 190.49
    assert 0.8 * result.value <= result.bound


def test_wine_soft_goal(wine):
    (X0, y, target), (result, X) = wine, solved("wine_svm.py")
    value = np.sum((refit("hinge", X, y) - target)[:-1] ** 2) / 2 + 0.05 * np.sum((X - X0) ** 2)
    assert result.value == pytest.approx(value, rel=1e-5)
    assert 0.98 * value <= bl.check_bound(result.certificate, X0, y) <= value <= 7.28


def test_spambase_pinned():
    (X0, y), (result, X) = bl.datasets.spambase(), solved("spambase_pinned.py")
    without_word = X0 * (np.array(bl.datasets.SPAMBASE_FEATURES) != "word_freq_credit")
    target = refit("logistic", without_word, y, C=0.01)
    np.testing.assert_allclose(refit("logistic", X, y, C=0.01), target, atol=1e-8)
    assert np.sum((X - X0) ** 2) == pytest.approx(6.51114, abs=5e-6)
    assert result.status == "optimal"
    assert bl.check_bound(result.certificate, X0, y) == pytest.approx(result.value, rel=1e-7)
