"""The scripts in problems/ on Mei and Zhu's data, graded by fits that share no code with the package."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import bilevel as bl
from tests.cases import logistic_refit, svm_refit

pytestmark = pytest.mark.usefixtures("data_dir")


def solved(script, method):
    problem = runpy.run_path(str(Path(__file__).parents[3] / "problems" / f"{script}.py"))["problem"]()
    return problem.solve(method, prove=method != "scp"), problem.leader_variables()[0].value


@pytest.mark.parametrize("method", ["closed_form", "convex"])
@pytest.mark.parametrize(("p", "value", "changed"), [(2, 898.1475, 100), (1, 175.62, 1)])
def test_lake_mendota(method, p, value, changed):
    result, delta = solved(f"mendota_l{p}", method)
    years, days = bl.datasets.mendota()
    assert result.status == "optimal"
    assert np.sum(np.abs(delta) ** p) == pytest.approx(value, abs=1e-4)
    assert np.polyfit(years.ravel(), days + delta, 1)[0] > -1e-9
    assert np.count_nonzero(np.abs(delta) > 1e-6) == changed
    assert delta[-1] > 0


def test_spambase():
    result, X = solved("spambase_logistic", "auto")
    X0, y = bl.datasets.spambase()
    target = logistic_refit(X0 * (np.arange(57) != 19), y, C=0.01)[0]
    value = np.sum((logistic_refit(X, y, C=0.01)[0] - target) ** 2) / 2 + 0.005 * np.sum((X - X0) ** 2)
    assert result.value == pytest.approx(value, rel=1e-7)
    assert value <= 0.01468


@pytest.mark.parametrize("method", ["auto", "scp"])
def test_red_wine(method):
    result, X = solved("wine_svm", method)
    X0, y = bl.datasets.wine_quality()
    target = svm_refit(X0, np.sign(X0[:, 10]))[0]
    value = np.sum((svm_refit(X, np.where(y > 0, 1.0, -1.0))[0] - target) ** 2) / 2 + 0.05 * np.sum(
        (X - X0) ** 2
    )
    assert result.value == pytest.approx(value, rel=1e-5)
    assert value <= 7.5
