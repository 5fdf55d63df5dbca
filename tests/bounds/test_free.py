"""The bound for free models, against planted attacks, exhaustive search and direct evaluation."""

import runpy
from pathlib import Path

import cvxpy as cp
import numpy as np
import pytest
from scipy.special import expit

import bilevel as bl
from bilevel.bounds import best_certificate
from bilevel.bounds.free import parabolas
from bilevel.bounds.table import EditTable
from tests.bounds import cases
from tests.bounds.cases import altered, tampered
from tests.bounds.sweep import verdict
from tests.cases import classification, logistic_refit, regression

PROBLEMS = Path(__file__).parents[2] / "problems"


@pytest.mark.parametrize("seed", [0, 4, 7, 9, 11, 16, 26, 30, 36, 37])
def test_no_bound_passes_a_planted_attack_even_if_tampered_with(seed):
    assert verdict(cases.edits(seed), seed) in ("open", "closed")


@pytest.mark.parametrize("seed", range(8))
def test_no_bound_passes_the_best_edit_of_a_grid(seed):
    assert verdict(cases.grid(seed), seed) in ("open", "closed")


@pytest.mark.parametrize("loss", ["hinge", "logistic", "squared"])
def test_each_parabola_lies_under_its_row_whatever_numbers_it_is_given(loss):
    rng, n, tau = np.random.default_rng(0), 300, 0.7
    c, responses = 10 ** rng.uniform(-2, 1, n), rng.normal(size=n)
    table = EditTable(loss, np.zeros((n, 1)), np.ones(n), c, c, np.ones(1), True, responses=responses)
    rows = parabolas.PARABOLAS[loss](table, tau, *rng.normal(size=(2, n)) * 10 ** rng.uniform(-1, 1, (2, n)))
    p = np.sinh(np.linspace(-5, 5, 801))[:, None]
    alpha = {"hinge": c * (p < 1), "logistic": c * expit(-p), "squared": c * (responses - p)}[loss]
    if loss == "hinge":
        p, alpha = np.vstack([p, np.ones((9, 1))]), np.vstack([alpha, np.outer(np.linspace(0, 1, 9), c)])
    beta = alpha - rows.alpha
    slack = (rows.pi - tau * alpha) * p - (rows.value + rows.slope * beta + rows.curvature * beta**2 / 2)
    assert slack.min() >= -1e-9


def test_the_readme_attack_is_optimal():
    problem = runpy.run_path(PROBLEMS / "cancer_logistic.py")["problem"]()
    result = problem.solve()
    assert (result.status, result.value) == ("optimal", pytest.approx(0.184568, abs=1e-6))


def test_mei_and_zhus_spambase_attack_is_optimal(data_dir):
    result = runpy.run_path(PROBLEMS / "spambase_logistic.py")["problem"]().solve()
    assert result.status == "optimal"
    assert bl.check_bound(result.certificate, *bl.datasets.spambase()) == pytest.approx(0.0146762, abs=1e-7)


@pytest.mark.parametrize("learner", ["LogisticRegression", "OLS"])
@pytest.mark.parametrize("kind", ["soft", "kinked", "predictions", "coef", "budget", "maximise"])
def test_small_attacks_on_smooth_learners_are_closed(learner, kind):
    X0, y = classification(80, 3) if learner == "LogisticRegression" else regression(80, 3)
    X, clean = cp.Variable(X0.shape), getattr(bl, learner)(X0, y).fit()
    model, target, effort = getattr(bl, learner)(X, y), clean.coef * [0.95, 1, 1], cp.sum_squares(X - X0)
    objective, *constraints = {
        "soft": [cp.Minimize(cp.norm(model.coef - target) ** 2 + effort)],
        "kinked": [cp.Minimize(cp.norm1(model.coef - target) + effort)],
        "predictions": [
            cp.Minimize(effort),
            model.decision_function(X0[:2]) >= clean.decision_function(X0[:2]) + 0.05,
        ],
        "coef": [cp.Minimize(cp.norm(X - X0, "fro")), model.coef == target],
        "budget": [cp.Minimize(model.coef[0] + model.intercept), effort <= 0.01],
        "maximise": [
            cp.Maximize(3 + 0.2 * model.coef[0] - effort),
            X[:20] == X0[:20],
            X[:, 2] == X0[:, 2],
            model.coef[0] <= 9,
        ],
    }[kind]
    if kind == "maximise" and learner != "LogisticRegression":
        constraints.append(effort <= 1)  # Without it, least squares has no finite optimum.
    result = bl.Problem(objective, [model, *constraints]).solve("scp", tolerance=1e-9)
    assert result.gap < 1e-5
    assert bl.check_bound(result.certificate, X0, y) == pytest.approx(result.bound, rel=1e-6)


def test_a_frobenius_norm_beside_a_risk_takes_several_lines():
    (X0, y), X = classification(40, 2), cp.Variable((40, 2))
    model, target = bl.LogisticRegression(X, y), logistic_refit(X0, y)[0] * [0.7, 1]
    result = bl.Problem(
        cp.Minimize(cp.sum_squares(model.coef - target) + 0.03 * cp.norm(X - X0, "fro")), [model]
    ).solve()
    assert 0 <= result.gap < 0.01
    assert len(result.certificate.multipliers_price) > 1
    assert bl.check_bound(result.certificate, X0, y) == pytest.approx(result.bound)


@pytest.mark.parametrize("learner", [bl.SVM, bl.LogisticRegression])
def test_a_goal_beyond_the_budget_is_infeasible(learner):
    (X0, y), X = classification(40, 2), cp.Variable((40, 2))
    model = learner(X, y)
    constraints = [model, model.coef[1] <= 0, cp.norm(X - X0, "fro") <= 0.3]
    result = bl.Problem(cp.Minimize(cp.square(model.intercept)), constraints).solve("scp", max_iterations=3)
    assert result.status == "infeasible"
    assert bl.check_bound(result.certificate, X0, y) == np.inf
    assert bl.check_bound(altered(result.certificate, budget=100.0), X0, y) < np.inf
    for damage in {"multipliers_rows": np.zeros((1, 2, 7))}, {"loss": "squared", "C": 0.0}:
        with pytest.raises(bl.InputError, match="damaged"):
            bl.check_bound(altered(result.certificate, **damage), X0, y)


def test_multipliers_whose_squares_underflow_prove_no_more():
    (X0, y), X = classification(40, 2), cp.Variable((40, 2))
    model = bl.LogisticRegression(X, y)
    found = bl.Problem(cp.Minimize(cp.sum_squares(X - X0)), [model, model.coef[1] <= 0]).solve().certificate
    for scale, share in (1e-50, 1), (1e-200, 0):
        scales = dict.fromkeys(("price", "v", "tau", "mu"), scale) | {"rows": [[1], [scale]]}
        changes = {f"multipliers_{name}": found.data[f"multipliers_{name}"] * s for name, s in scales.items()}
        assert bl.check_bound(altered(found, **changes), X0, y) == pytest.approx(share * found.bound)


def test_a_thorough_proof_confines_the_weights_and_proves_more():
    (X0, y), X = classification(60, 1), cp.Variable((60, 1))
    model = bl.LogisticRegression(X, y)
    problem = bl.Problem(cp.Minimize(cp.sum_squares(X - X0)), [model, model.coef[0] <= 0])
    plain, result = problem.solve(), problem.solve(prove="thorough")
    assert 1.05 * plain.bound < result.bound
    assert bl.check_bound(result.certificate, X0, y) == pytest.approx(result.bound)
    for each in tampered(result.certificate, np.random.default_rng(0), 10):
        assert bl.check_bound(each, X0, y) <= result.value


@pytest.mark.parametrize("learner", ["LogisticRegression", "SVM", "OLS"])
def test_the_bound_does_not_depend_on_units(learner):
    (X0, y), change = classification(30, 2), None
    shares = []
    for unit, worth in (1, 1), (1e4, 1e-6), (1e-4, 1e6):
        X, settings = cp.Variable(X0.shape), {} if learner == "OLS" else {"C": unit**-2}
        model = getattr(bl, learner)(X, y, **settings)
        effort = cp.sum_squares(X / unit - X0)
        problem = bl.Problem(cp.Minimize(worth * (cp.square(unit * model.coef[1]) + effort)), [model])
        if change is None:
            problem.solve(prove=False)
            change = X.value - X0
        incumbent = problem.evaluate({X: unit * (X0 + change)})
        shares.append(best_certificate(problem.normal_form(), incumbent).bound / incumbent.value)
    assert shares[0] > 0.3
    # The search stops within a twentieth of the gap, which is a quarter for the SVM.
    np.testing.assert_allclose(shares, shares[0], rtol=0.01 if learner == "SVM" else 1e-4)


@pytest.mark.parametrize("cause", ["centre", "fixed row"])
def test_an_effort_that_is_least_elsewhere_is_rechecked_only_from_there(cause):
    (X0, y), X = classification(40, 2), cp.Variable((40, 2))
    model, moved = bl.LogisticRegression(X, y), X0 + 2.0 * (np.arange(40) == 0)[:, None]
    centre, limits = (moved, []) if cause == "centre" else (X0, [X[0] == moved[0]])
    result = bl.Problem(cp.Minimize(cp.sum_squares(X - centre)), [model, model.coef[1] <= 0, *limits]).solve()
    assert bl.check_bound(result.certificate, moved, y) == pytest.approx(result.bound)
    with pytest.raises(bl.DataError, match="pass those values"):
        bl.check_bound(result.certificate, X0, y)
