"""Attacks that do not count, mistakes in the model, and solves that are cut short."""

import cvxpy as cp
import numpy as np
import pytest

import bilevel as bl
from bilevel.methods.base import Run
from tests.methods.discrete import oracles


def fewest(model, change, *goals):
    return bl.Problem(cp.Minimize(cp.sum(change)), [model, *goals])


@pytest.mark.parametrize("controls", [0, 1], ids=["saturated", "with a control"])
def test_dropping_every_treated_row_does_not_count(controls):
    rng = np.random.default_rng(0)
    treated = np.arange(40) < 2
    X, y = np.column_stack([treated, rng.normal(size=(40, controls))]), 50.0 * treated + rng.normal(size=40)
    drop = cp.Variable(40, boolean=True)
    ols = bl.OLS(X, y, sample_weight=1 - drop)
    assert fewest(ols, drop, ols.coef[0] <= 0, cp.sum(drop) <= 3).solve().status == "infeasible"
    assert drop.value is None
    damage = bl.Problem(cp.Minimize(cp.abs(ols.coef[0])), [ols, cp.sum(drop) <= 3]).solve()
    assert damage.value > 40
    assert drop.value[treated].sum() < 2


@pytest.mark.parametrize("threat", ["drop", "flip"])
@pytest.mark.parametrize("kind", oracles.CLASSIFIERS)
def test_removing_a_whole_class_does_not_count(kind, threat):
    X = np.append(np.linspace(-2, 0, 8), 3.0)[:, None]
    attack = oracles.Attack(kind, threat, X, np.sign(X[:, 0] - 1))
    only_the_small_class = attack.change[:8] == 0
    problem = fewest(attack.model, attack.change, attack.model.coef[0] <= 1e-3, only_the_small_class)
    assert problem.solve().status == "infeasible"


def test_a_group_may_take_its_own_fixed_effect_with_it():
    X, y = oracles.table("ols", 24, 1, 0)
    groups = np.arange(24) % 6
    attack = oracles.Attack("ols", "drop", np.column_stack([X, np.eye(6)[groups]]), y, groups)
    problem = bl.Problem(cp.Minimize(attack.model.coef[0]), [attack.model, cp.sum(attack.change) <= 2])
    result = problem.solve()
    assert (result.status, result.value) == (
        "optimal",
        pytest.approx(attack.least(lambda theta: theta[0], 2)),
    )


def test_a_goal_that_the_clean_data_leave_open_is_an_error():
    X, y = oracles.table("ols", 20, 1, 0)
    attack = oracles.Attack("ols", "drop", np.hstack([X, 2 * X]), y)
    with pytest.raises(bl.DataError, match="columns 0, 1 are aliased"):
        fewest(attack.model, attack.change, attack.model.coef[0] <= -1).solve()


def test_the_flip_recipe_on_zeros_and_ones_is_an_error():
    X, y = oracles.table("svm", 10, 2, 0)
    attack = oracles.Attack("svm", "flip", X, (y + 1) / 2)
    with pytest.raises(bl.ModelError, match="2 \\* y0 - 1"):
        fewest(attack.model, attack.change, attack.model.coef[0] <= 0).solve()


def test_a_goal_that_already_holds_changes_nothing():
    attack = oracles.Attack("ols", "drop", *oracles.table("ols", 50, 2, 0))
    result = fewest(attack.model, attack.change, attack.model.coef[0] >= 0).solve()
    assert (result.status, result.value, attack.chosen()) == ("optimal", 0, [])
    assert "already holds" in result.notes[0]


def test_a_search_that_fails_without_a_proof_is_not_found():
    attack = oracles.Attack("svm", "flip", *oracles.table("svm", 40, 2, 0))
    result = fewest(attack.model, attack.change, attack.model.coef[0] <= -100).solve(
        "discrete", max_refits=20, max_subsets=50
    )
    assert (result.status, result.value, result.bound) == ("not_found", None, 2)


def test_a_budget_that_nothing_meets_is_infeasible():
    attack = oracles.Attack("ols", "drop", *oracles.table("ols", 50, 2, 0))
    problem = bl.Problem(cp.Minimize(attack.model.coef[0]), [attack.model, cp.sum(attack.change) >= 51])
    assert problem.solve().status == "infeasible"


@pytest.mark.parametrize("options", [{"max_refits": -1}, {"max_subsets": 1.5}, {"solver": "SCS"}])
def test_a_bad_option_is_named(options):
    attack = oracles.Attack("ols", "drop", *oracles.table("ols", 10, 2, 0))
    with pytest.raises(bl.MethodError, match=next(iter(options))):
        fewest(attack.model, attack.change, attack.model.coef[0] <= 0).solve("discrete", **options)


def damage(threat):
    X, y = oracles.table("logistic", 60, 2, 0)
    if threat == "flip":
        attack = oracles.Attack("logistic", "flip", X, y)
        model, limits = attack.model, [cp.sum(attack.change) <= 8]
    elif threat == "edit":
        delta = cp.Variable(X.shape)
        model, limits = bl.LogisticRegression(X + delta, y), bl.at_most_rows(delta, 8, 1.0)
    else:
        rows = cp.Variable((4, 2), integer=True, bounds=[-50, 50])
        model, limits = bl.LogisticRegression(cp.vstack([X, rows]), np.append(y, [1, 1, -1, -1])), []
    return bl.Problem(cp.Minimize(model.coef[0]), [model, *limits])


@pytest.mark.parametrize("threat", ["flip", "edit", "insert"])
def test_no_time_at_all_returns_a_checked_point(threat):
    problem = damage(threat)
    result = problem.solve(time_limit=0)
    assert result.status == "feasible"
    assert result.value == problem.evaluate().value
    assert "The time limit was reached." in result.notes


@pytest.mark.parametrize("threat", ["flip", "edit", "insert"])
def test_ctrl_c_returns_the_best_point_so_far(threat, monkeypatch):
    record = Run.record

    def interrupting(run, *arguments, **keywords):
        record(run, *arguments, **keywords)
        if run.label == "discrete" and len(run.history) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(Run, "record", interrupting)
    result = damage(threat).solve()
    assert result.status == "feasible"
    assert result.value == pytest.approx(min(step.value for step in result.history))
    assert len(result.history) == 2


def test_a_start_is_never_made_worse():
    attack = oracles.Attack("logistic", "flip", *oracles.table("logistic", 60, 2, 0))
    problem = bl.Problem(cp.Minimize(attack.model.coef[0]), [attack.model, cp.sum(attack.change) <= 8])
    first = problem.solve(max_refits=40, max_subsets=0)
    assert problem.solve(warm_start=True, max_refits=0, max_subsets=0).value == pytest.approx(first.value)


@pytest.mark.parametrize("kind", ["ols", "logistic"])
def test_a_prohibitive_cost_on_one_row_does_not_loosen_the_budget(kind):
    attack = oracles.Attack(kind, "flip", *oracles.table(kind, 10, 2, 0))
    costs = np.append(1e12, np.ones(9))
    result = bl.Problem(cp.Minimize(attack.model.coef[0]), [attack.model, costs @ attack.change <= 1]).solve()
    best = min(attack.theta([row])[0] for row in range(1, 10))
    assert (result.status, result.value) == ("optimal", pytest.approx(best))


def test_an_integer_without_bounds_keeps_to_a_quadratic_limit():
    x, y = cp.Variable(integer=True), cp.Variable()
    result = bl.Problem(cp.Maximize(x + y), [x**2 + y**2 <= 10]).solve("discrete")
    assert result.value == pytest.approx(2 + np.sqrt(6))


def test_labels_that_are_the_variable_may_be_counted_by_a_linear_function():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(30, 2))
    labels = np.sign(X @ [0.5, 1] + rng.normal(size=30))
    flip, positive = cp.Variable(30, boolean=True), cp.Variable(30, boolean=True)
    flipped, chosen = (
        bl.LogisticRegression(X, y) for y in (cp.multiply(labels, 1 - 2 * flip), 2 * positive - 1)
    )
    expected = fewest(flipped, flip, flipped.coef[0] <= 0).solve()
    result = fewest(chosen, (1 - cp.multiply(labels, 2 * positive - 1)) / 2, chosen.coef[0] <= 0).solve()
    assert (result.status, result.value) == ("optimal", expected.value)
