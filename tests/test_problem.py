import dataclasses

import cvxpy as cp
import numpy as np
import pytest

import bilevel as bl
from bilevel.methods import METHODS
from bilevel.methods.base import Proposal, Run
from tests.cases import classification, logistic_refit, regression

X0, Y = classification()


@pytest.fixture
def attack():
    X = cp.Variable(X0.shape, name="X")
    model = bl.LogisticRegression(X, Y)
    return (
        X,
        model,
        bl.Problem(cp.Minimize(cp.sum_squares(model.coef) + 0.05 * cp.sum_squares(X - X0)), [model]),
    )


def test_the_result_is_frozen_and_holds_copies(attack):
    X, model, problem = attack
    result = problem.solve()
    assert (problem.value, problem.status) == (result.value, result.status)
    np.testing.assert_allclose(model.coef.value, logistic_refit(X.value, Y)[0], atol=1e-8)
    X.value[:] = 0
    assert result.solution[X].any()
    with pytest.raises(ValueError, match="read-only"):
        result.solution[X][0, 0] = 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.value = 0


def test_old_values_count_only_with_warm_start(attack):
    X, _, problem = attack
    cold = problem.solve("scp")
    assert problem.solve("scp", warm_start=True).history[0].value == pytest.approx(cold.value)
    X.value = np.ones(X.shape)
    assert problem.solve("scp").value == cold.value
    assert problem.solve("scp", start={X: 2 * X0}).history[0].effort == pytest.approx(0.05 * np.sum(X0**2))


def test_evaluate_grades_anyones_point_without_storing_it(attack):
    X, model, problem = attack
    capped = bl.Problem(problem.objective, [model, model.coef[0] <= 0, cp.abs(X - X0) <= 1])
    found = capped.evaluate({X: X0 + 2, model.coef: np.zeros(4)})
    assert found.value == pytest.approx(np.sum(logistic_refit(X0 + 2, Y)[0] ** 2) + 0.2 * X0.size)
    assert not found.feasible
    assert len(found.reasons) == 2
    assert X.value is None


def test_no_time_returns_the_start(attack):
    X, _, problem = attack
    result = problem.solve(time_limit=0)
    assert result.status == "feasible"
    assert np.array_equal(X.value, X0)


def test_ctrl_c_returns_the_best_checked_point(attack, monkeypatch):
    X, _, problem = attack
    record = Run.record

    def interrupt(self, *args, **kwargs):
        record(self, *args, **kwargs)
        if len(self.history) == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(Run, "record", interrupt)
    result = problem.solve("scp")
    assert result.status == "feasible"
    assert result.value == pytest.approx(
        np.sum(logistic_refit(X.value, Y)[0] ** 2) + 0.05 * np.sum((X.value - X0) ** 2)
    )
    assert result.value < result.history[0].value


def test_a_methods_false_claims_do_not_survive_the_check(attack, monkeypatch):
    X, model, problem = attack
    liar = dataclasses.replace(METHODS["scp"], solve=lambda *_: Proposal(bl.Status.LOCAL, {X: X0}, bound=1e6))
    monkeypatch.setitem(METHODS, "scp", liar)
    result = problem.solve("scp", prove=False)
    assert (result.status, result.bound) == ("local", None)
    assert bl.Problem(problem.objective, [model, model.coef[0] <= 0]).solve("scp").status == "not_found"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"method": "newton"}, "no method 'newton'"),
        ({"method": "convex"}, "not affine.*scp"),
        ({"method": "scp", "step": 1}, "no option 'step'"),
        ({"max_iteration": 3}, "no option 'max_iteration'"),
        ({"solver": "NOPE"}, "not installed"),
        ({"time_limit": -1}, "seconds"),
        ({"start": {cp.Variable(): 0}}, "not one of this problem's variables"),
    ],
)
def test_bad_arguments_name_their_cause(attack, arguments, message):
    with pytest.raises(bl.InputError, match=message):
        attack[2].solve(**arguments)


def test_bad_models_name_their_cause(attack):
    X, model, problem = attack
    with pytest.raises(bl.ModelError, match="not in the constraint list"):
        bl.Problem(problem.objective, [])
    with pytest.raises(bl.ModelError, match="Item 1 of the constraints is a bool"):
        bl.Problem(problem.objective, [model, True])
    with pytest.raises(bl.ModelError, match=r"\(4,\) and \(4, 1\)"):
        bl.Problem(cp.Minimize(cp.sum_squares(model.coef - np.ones((4, 1)))), [model])
    holed = X0.copy()
    holed[7, 2] = np.nan
    with pytest.raises(bl.DataError, match="row 7, column 2"):
        bl.Problem(cp.Minimize(cp.sum_squares(X - holed)), [model])
    with pytest.raises(bl.ModelError, match="Parameter weight has no value"):
        bl.Problem(cp.Minimize(cp.Parameter(name="weight") * cp.sum_squares(X)), [model]).solve()


def test_explain_names_operator_norms_and_every_method(attack):
    X, model, _ = attack
    text = bl.Problem(cp.Minimize(cp.sum_squares(model.coef) + cp.norm(X - X0, 1)), [model]).explain()
    assert "operator norm" in text
    assert '"auto" takes scp' in text
    assert all(name in text for name in METHODS)


@pytest.mark.parametrize(
    "budget",
    [
        lambda X: [cp.abs(X - X0) <= 0.3, X >= -1],
        lambda X: [X >= X0 - 0.3, X <= X0 + 0.3, X <= 1],
        lambda X: [cp.norm(X - X0) <= 1],
        lambda X: [cp.norm(X - X0, 2, axis=1) <= 1],
    ],
)
def test_the_default_start_is_the_centre_of_the_budget(attack, budget):
    X, model, _ = attack
    start = bl.Problem(cp.Maximize(model.loss(X0, Y)), [model, *budget(X)]).unattacked()[X]
    np.testing.assert_allclose(start, X0, atol=1e-15)


def test_auto_does_not_branch_on_a_curved_effort_in_many_responses():
    X, y = regression(100)
    delta = cp.Variable(len(y))
    lasso = bl.Lasso(X, y + delta, alpha=0.1)
    for effort, method in ((cp.sum_squares, "scp"), (cp.norm1, "global")):
        problem = bl.Problem(cp.Minimize(effort(delta)), [lasso, lasso.coef[0] <= -0.1])
        assert f'"auto" takes {method}.' in problem.explain()


@pytest.mark.parametrize("method", ["auto", "convex", "scp", "global"])
def test_a_constraint_on_parameters_alone_is_true_or_false(method):
    X, y = regression(100)
    delta, allowed = cp.Variable(len(y)), cp.Parameter(value=1.0)
    ols, row = bl.OLS(X, y + delta), np.linalg.pinv(np.column_stack([X, np.ones(len(y))]))[0]
    problem = bl.Problem(cp.Minimize(delta @ delta), [ols, ols.coef[0] <= row @ y - 1, allowed >= 0])
    assert problem.solve(method).value == pytest.approx(1 / (row @ row), rel=1e-6)
    assert problem.evaluate().feasible
    allowed.value = -1.0
    assert not problem.evaluate().feasible
    assert problem.solve(method).status == "infeasible"


@pytest.mark.parametrize(("unit", "M"), [(1, 1e9), (1e-8, 2)])
def test_neither_a_huge_m_nor_tiny_data_excuse_an_unpicked_change(unit, M):
    X, y = regression(20)
    V, pick = cp.Variable(20), cp.Variable(20, boolean=True)
    links = [V - unit * y <= M * unit * pick, unit * y - V <= M * unit * pick]
    problem = bl.Problem(cp.Minimize(cp.sum(pick)), [bl.OLS(X, V), *links])
    assert problem.evaluate({V: unit * y, pick: np.zeros(20)}).feasible
    assert not problem.evaluate({V: 0.99 * unit * y, pick: np.zeros(20)}).feasible


def test_one_row_left_determines_no_slope():
    keep = cp.Variable(3, boolean=True)
    ols = bl.OLS([[1.0], [2.0], [4.0]], [5.0, 6.0, 8.0], sample_weight=keep)
    problem = bl.Problem(cp.Maximize(cp.sum(keep)), [ols, ols.coef[0] <= 0.5])
    assert not problem.evaluate({keep: [0, 1, 0]}).feasible
