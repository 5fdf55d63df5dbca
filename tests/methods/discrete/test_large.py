"""Tables past enumeration: published minima, greedy removal as the rival, and the bounds."""

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest

import bilevel as bl
from bilevel.methods.discrete.search import ExchangeSearch
from bilevel.modelling.switches.outputs import Outputs
from tests.methods.discrete import oracles

#: Freund and Hopkins (2023), "Towards Practical Robustness Auditing for Linear Regression".
MINIMA = {
    "bosnia": 13,
    "ethiopia": 1,
    "india": 6,
    "mexico": 1,
    "mongolia": 15,
    "morocco": 11,
    "philippines": 9,
}


def fewest_drops(X, y, **options):
    """Return the result of flipping the sign of coef[0], after checking the flip with the oracle."""
    sign, keep = np.sign(oracles.fit("ols", X, y, np.ones(len(y)))[0]), cp.Variable(len(y), boolean=True)
    ols = bl.OLS(X, y, sample_weight=keep)
    result = bl.Problem(cp.Minimize(len(y) - cp.sum(keep)), [ols, sign * ols.coef[0] <= 0]).solve(**options)
    assert sign * oracles.fit("ols", X, y, keep.value)[0] < 0
    assert np.count_nonzero(keep.value == 0) == result.value
    return result


@pytest.mark.parametrize("country", MINIMA)
def test_microcredit_minima_are_reached_and_proved(data_dir, country):
    trial = pd.read_csv(data_dir / "microcredit.csv").query("country == @country")
    result = fewest_drops(trial[["treatment"]].to_numpy(), trial.profit.to_numpy())
    assert (result.status, result.value, result.bound) == ("optimal", MINIMA[country], MINIMA[country])


def test_card_and_krueger_need_ten_stores(data_dir):
    stores = pd.read_csv(data_dir / "card_krueger.csv")
    result = fewest_drops(stores[["nj"]].to_numpy(), (stores.fte_after - stores.fte_before).to_numpy())
    assert (result.status, result.value) == ("optimal", 10)


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("arms", [2, 3])
def test_saturated_regressions_are_exact_without_search_or_enumeration(arms, is_weighted):
    rng = np.random.default_rng(arms)
    X, y = np.eye(arms)[np.arange(10) % arms, 1:], rng.standard_t(3, 10)
    attack = oracles.Attack("ols", "drop", X, y, weights=rng.uniform(1, 5, 10) if is_weighted else None)
    for budget in (1, 3):
        problem = bl.Problem(
            cp.Minimize(attack.model.coef[0]), [attack.model, cp.sum(attack.change) <= budget]
        )
        result = problem.solve(max_refits=0, max_subsets=0)
        assert (result.status, result.value) == ("optimal", pytest.approx(attack.least(first_coef, budget)))


def first_coef(theta):
    return theta[0]


def test_never_more_rows_than_greedy_removal():
    saved = []
    for seed in range(4):
        X, y = oracles.panel(300, 10, 30, seed, effect=0.5)
        greedy = min(oracles.greedy_drops(X, y, exact=exact) for exact in (False, True))
        result = fewest_drops(X, y, max_refits=12, max_subsets=0)
        assert 1 < result.bound <= result.value <= greedy
        saved.append(greedy - result.value)
    assert max(saved) > 0


@pytest.mark.parametrize(("kind", "threat"), [("logistic", "flip"), ("svm", "flip"), ("lasso", "drop")])
def test_the_search_is_no_worse_than_one_shot_influence(kind, threat):
    attack = oracles.Attack(kind, threat, *oracles.table(kind, 60, 3, 1))
    one_shot = np.argsort([attack.theta([row])[0] for row in range(60)])[:6]
    problem = bl.Problem(cp.Minimize(attack.model.coef[0]), [attack.model, cp.sum(attack.change) <= 6])
    result = problem.solve(max_refits=40, max_subsets=0)
    assert result.value == pytest.approx(attack.theta(attack.chosen())[0], abs=1e-5)
    assert result.value <= attack.theta(one_shot)[0] + 1e-5


def test_the_relaxation_moves_a_lasso_that_greedy_steps_do_not(monkeypatch):
    X, y = oracles.table("lasso", 200, 4, 5)
    attack = oracles.Attack("lasso", "drop", X[:100], y[:100])
    problem = bl.Problem(cp.Minimize(cp.sum(attack.change)), [attack.model, attack.model.coef[0] <= -1e-3])
    count = problem.solve(max_refits=60, max_subsets=0).value
    assert attack.theta(attack.chosen())[0] <= -1e-3
    monkeypatch.setattr(ExchangeSearch, "_relax", lambda *arguments: None)
    assert count < (problem.solve(max_refits=60, max_subsets=0).value or np.inf)


def test_a_perturbation_leaves_a_choice_that_no_exchange_improves(monkeypatch):
    X, y = oracles.table("ols", 400, 5, 2)
    attack = oracles.Attack("ols", "drop", X[:200], y[:200])
    loss = attack.model.loss(X[200:], y[200:])
    problem = bl.Problem(cp.Maximize(loss), [attack.model, cp.sum(attack.change) <= 15])
    value = problem.solve(max_subsets=0).value
    assert value == pytest.approx(oracles.loss("ols", attack.theta(attack.chosen()), X[200:], y[200:]))
    monkeypatch.setattr(ExchangeSearch, "_perturb", lambda *arguments: None)
    assert value > problem.solve(max_subsets=0).value


def test_order_scale_and_sign_do_not_change_the_count():
    X, y = oracles.panel(150, 3, 5, 0, effect=0.3)
    order, stretched = np.random.default_rng(0).permutation(150), X * np.geomspace(1e-6, 1e6, X.shape[1])
    stretched[:, 1] = 1.7e9 + 1e7 * X[:, 1]
    tables = (X, y), (X[order], y[order]), (X, -y), (stretched, y)
    counts = set()
    for features, response in tables:
        keep = cp.Variable(150, boolean=True)
        ols, sign = bl.OLS(features, response, sample_weight=keep), -1 if response[0] == -y[0] else 1
        problem = bl.Problem(cp.Minimize(cp.sum(1 - keep)), [ols, sign * ols.coef[0] <= 0])
        counts.add(problem.solve(max_refits=12, max_subsets=0).value)
    assert len(counts) == 1
    assert None not in counts


def test_a_loss_on_many_rows_is_not_evaluated_for_every_planned_exchange(monkeypatch):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2400, 4))
    y = np.sign(X.sum(axis=1) + rng.normal(size=2400))
    flip = cp.Variable(400, boolean=True)
    model = bl.LogisticRegression(X[:400], cp.multiply(y[:400], 1 - 2 * flip))
    batches, of_models = [], Outputs.of_models
    monkeypatch.setattr(Outputs, "of_models", lambda *arguments: batches.append(1) or of_models(*arguments))
    result = bl.Problem(cp.Maximize(model.loss(X[400:], y[400:])), [model, cp.sum(flip) <= 30]).solve(
        max_refits=120
    )
    assert result.status == "feasible"
    assert len(batches) < 300
