"""Saved solutions and certificates."""

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest

import bilevel as bl
from tests.cases import classification, regression
from tests.disk import full_after

X0, SIGNS = classification(30, 2)
Y = pd.Series(np.where(SIGNS > 0, "spam", "ham"), dtype=object)


def attack(kind, name="X"):
    """Return a problem, and its clean data."""
    X, Z = cp.Variable(X0.shape, name=name), cp.Variable((2, 2), bounds=[-1, 1])
    model, effort = bl.LogisticRegression(X, Y), cp.Minimize(cp.sum_squares(X - X0))
    if kind == "inserted":
        model = bl.LogisticRegression(cp.vstack([X0, Z]), [*Y, "ham", "spam"])
        return bl.Problem(cp.Maximize(model.loss(X0, Y)), [model]), X0, Y
    goals = {
        "free": [model.coef[1] <= bl.LogisticRegression(X0, Y).fit().coef[1] - 0.05],
        "pinned": [model.coef == [0.5, 1], model.intercept == 0],
        "unreachable": [model.coef == [30, 0]],
    }
    return bl.Problem(effort, [model, *goals[kind]]), X0, Y


@pytest.mark.parametrize("kind", ["free", "pinned", "unreachable", "inserted"])
def test_a_saved_certificate_is_rechecked_from_the_clean_data(kind, tmp_path):
    problem, X, y = attack(kind)
    result = problem.solve()
    bl.save_solution(problem, result, tmp_path / "a.npz")
    loaded = bl.load_certificate(tmp_path / "a.npz")
    assert (loaded.proof, loaded.data.keys()) == (result.certificate.proof, result.certificate.data.keys())
    expected = np.inf if kind == "unreachable" else result.bound
    assert bl.check_bound(loaded, X, y) == pytest.approx(expected, rel=1e-5)
    rounded = np.asfortranarray(np.nextafter(X, np.inf))
    assert bl.check_bound(loaded, rounded, y) == pytest.approx(expected, rel=1e-5)
    for other in (X + 1e-8 * np.eye(*X.shape), y), (X[::-1], y[::-1]), (X, np.roll(y, 1)):
        with pytest.raises(bl.DataError, match="other data"):
            bl.check_bound(loaded, *other)


def test_files_without_a_certificate_say_so(tmp_path):
    np.savez(tmp_path / "old.npz", X=X0, format_version=1, certificate=X0)
    np.savez(tmp_path / "new.npz", format_version=3)
    (tmp_path / "cut.npz").write_bytes((tmp_path / "old.npz").read_bytes()[:200])
    for name, message in ("old", "no certificate"), ("new", "Upgrade"), ("cut", "not a whole"):
        with pytest.raises(bl.InputError, match=message):
            bl.load_certificate(tmp_path / f"{name}.npz")


@pytest.mark.parametrize("name", ["train_X", "format_version", "certificate", "file"])
def test_no_name_of_a_variable_loses_anything(name, tmp_path):
    problem, *_ = attack("free", name)
    bl.save_solution(problem, problem.solve(), tmp_path / "a.npz")
    with np.load(tmp_path / "a.npz") as saved:
        np.testing.assert_array_equal(saved[name if name == "file" else f"{name}_2"], saved["train_X"])
        assert (saved["format_version"], saved["train_y"].tolist()) == (2, Y.tolist())


def test_a_table_has_each_column_once_and_is_written_whole_or_not_at_all(tmp_path):
    (X, y), delta = regression(200, 3), cp.Variable(200)
    ols = bl.OLS(pd.DataFrame(X, columns=["y", "=a", "y_2"]), y + delta)
    problem = bl.Problem(cp.Minimize(cp.sum_squares(delta)), [ols, ols.coef[0] <= 0])
    result = problem.solve()
    with full_after(1000), pytest.raises(OSError, match="Nothing was saved"):
        bl.save_solution(problem, result, tmp_path / "a.csv")
    assert not list(tmp_path.iterdir())
    bl.save_solution(problem, result, tmp_path / "a.csv")
    table = pd.read_csv(tmp_path / "a.csv")
    assert table.columns.tolist() == ["y_2", "'=a", "y_2_2", "y"]
    np.testing.assert_allclose(table, np.column_stack([X, y + delta.value]))
