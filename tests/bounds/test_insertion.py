"""The bound for inserted rows, against exhaustive search and the min-max problem in plain cvxpy."""

import itertools

import cvxpy as cp
import numpy as np
import pytest

import bilevel as bl
from bilevel.bounds import best_certificate
from bilevel.bounds.insertion import most_training_loss
from tests.bounds.cases import tampered
from tests.cases import classification, logistic_refit, regression

X0, Y = classification(30, 2)
LABELS = np.array([1.0, -1.0, 1.0])
REGIONS = {
    "box": lambda Z: [Z >= -1, Z <= 2],
    "balls": lambda Z: [cp.norm(Z - np.outer(LABELS, [0.5, 0]), axis=1) <= 1.5],
    "slab in a box": lambda Z: [cp.abs(Z) <= 2, cp.abs(Z @ np.array([1.0, 2.0])) <= 0.5],
    "ellipse": lambda Z: [cp.sum(cp.square(Z @ np.array([[1.0, 0.5], [0, 2.0]])), axis=1) <= 2],
    "shared budget": lambda Z: [cp.norm(Z, "fro") <= 2],
    "exponential": lambda Z: [cp.sum(cp.exp(Z) + cp.exp(-Z), axis=1) <= 7],
}


def inserted(learner=bl.LogisticRegression, labels=LABELS, data=(X0, Y), **settings):
    Z = cp.Variable((labels.size, data[0].shape[1]))
    y = cp.hstack([data[1], labels]) if isinstance(labels, cp.Expression) else np.r_[data[1], labels]
    return Z, learner(cp.vstack([data[0], Z]), y, **settings)


@pytest.mark.parametrize("region", REGIONS)
def test_the_training_loss_is_bounded_in_any_convex_region(region):
    Z, model = inserted()
    limits, clean = REGIONS[region](Z), logistic_refit(X0, Y)[0]
    cp.Problem(cp.Minimize(LABELS @ Z @ clean), limits).solve("CLARABEL")
    w, b = logistic_refit(np.vstack([X0, Z.value]), np.r_[Y, LABELS])
    reached = 2 * np.logaddexp(0, -Y * (X0 @ w + b)).mean() + 1
    problem = bl.Problem(cp.Maximize(2 * model.loss(X0, Y) + 1), [model, *limits])
    certificate = best_certificate(problem.normal_form(), None)
    assert reached <= -certificate.bound <= 1.3 * reached
    assert bl.check_bound(certificate, X0, Y) == pytest.approx(-certificate.bound)
    for each in tampered(certificate, np.random.default_rng(0), 5):
        assert bl.check_bound(each, X0, Y) >= reached


@pytest.mark.parametrize(
    ("learner", "loss"),
    [(bl.LogisticRegression, lambda m: cp.logistic(-m)), (bl.SVM, lambda m: cp.pos(1 - m))],
)
def test_it_beats_the_min_max_problem_of_steinhardt_koh_and_liang(learner, loss):
    (Z, model), w, b = inserted(learner), cp.Variable(2), cp.Variable()
    worst = sum(loss(label * b + 0.5 * w[0] - 1.5 * cp.norm(w)) for label in LABELS)
    objective = cp.sum_squares(w) / 2 + cp.sum(loss((Y[:, None] * X0) @ w + Y * b)) + worst
    theirs = cp.Problem(cp.Minimize(objective)).solve("CLARABEL") / len(Y)
    problem = bl.Problem(cp.Maximize(model.loss(X0, Y)), [model, *REGIONS["balls"](Z)])
    assert 0.95 * theirs < -best_certificate(problem.normal_form(), None).bound < theirs


@pytest.mark.parametrize(
    "settings",
    [
        {"loss": bl.losses.Squared()},
        {"loss": bl.losses.Huber(0.5), "penalty": bl.penalties.L1L2(1, 2), "mean": True, "alpha": 0.01},
        {"loss": bl.losses.Quantile(0.3), "penalty": bl.penalties.L2(3), "intercept_scaling": 0.5},
        {"loss": bl.losses.Squared(), "penalty": bl.penalties.L1(3), "fit_intercept": False},
    ],
)
def test_regressions_against_a_grid_of_one_row_and_its_response(settings):
    (X, y), response = regression(8, 1), cp.Variable(1, bounds=[-6, 6])
    Z, model = inserted(bl.Learner, response, (X, y), **settings)
    grid = itertools.product(np.linspace(-3, 3, 5), (-6, 6))
    fits = [bl.Learner(np.vstack([X, [x]]), np.append(y, t), **settings).fit() for x, t in grid]
    most_loss = max(settings["loss"].value(X @ fit.coef + fit.intercept, y).mean() for fit in fits)
    for objective, most in (model.loss(X, y), most_loss), (model.coef[0], max(fit.coef[0] for fit in fits)):
        form = bl.Problem(cp.Maximize(objective), [model, cp.abs(Z) <= 3]).normal_form()
        assert most <= -best_certificate(form, None).bound < 20 * most
    x, t = cp.Variable(1), cp.Variable()
    free = most_training_loss(bl.Learner(X, y, **settings), [(t, x, [cp.abs(x) <= 3, cp.abs(t) <= 6])], 1)
    assert most_loss <= free < 20 * most_loss


def test_free_labels_cost_the_defender_at_least_as_much_as_any_fixed_ones():
    x, corners = cp.Variable(2), np.array(list(itertools.product((-2, 2), repeat=2)))
    names = np.where(Y > 0, "spam", "ham")
    bound = most_training_loss(
        bl.LogisticRegression(X0, names), [(name, x, [cp.abs(x) <= 2]) for name in ("ham", "spam")], 2
    )
    losses = []
    for rows in itertools.combinations_with_replacement(itertools.product(corners, (-1, 1)), 2):
        w, b = logistic_refit(np.vstack([X0, *(x for x, _ in rows)]), np.r_[Y, [y for _, y in rows]])
        losses.append(np.logaddexp(0, -Y * (X0 @ w + b)).mean())
    assert max(losses) <= bound <= 1.5 * max(losses)
    Z, model = inserted(labels=cp.Variable(2, bounds=[-1, 1]))
    form = bl.Problem(cp.Maximize(model.loss(X0, Y)), [model, cp.abs(Z) <= 2]).normal_form()
    assert -best_certificate(form, None).bound == pytest.approx(bound, rel=1e-6)


@pytest.mark.parametrize("learner", [bl.LogisticRegression, bl.SVM])
def test_a_goal_out_of_reach_is_infeasible(learner):
    (Z, model), level = inserted(learner), cp.Parameter(value=-1.5)
    problem = bl.Problem(cp.Minimize(0), [model, cp.abs(Z) <= 1, model.coef[1] <= level])
    assert problem.solve(max_iterations=3, restarts=0).status == "infeasible"
    level.value = learner(np.vstack([X0, -np.outer(LABELS, [0, 1])]), np.r_[Y, LABELS]).fit().coef[1]
    assert best_certificate(problem.normal_form(), None) is None


def test_no_bound_is_claimed_for_other_rows_or_an_unbounded_region():
    Z, model = inserted()
    for loss, limits in (model.loss(X0 + 1e-9, Y), [cp.abs(Z) <= 1]), (model.loss(X0, -Y), [cp.abs(Z) <= 1]):
        assert best_certificate(bl.Problem(cp.Maximize(loss), [model, *limits]).normal_form(), None) is None
    found = best_certificate(bl.Problem(cp.Maximize(model.loss(X0, Y)), [model, Z <= 1]).normal_form(), None)
    # Only w' = 0 could cope with rows that are arbitrarily far away.
    assert found is None or -found.bound > 0.6


def test_rows_in_small_balls_get_the_tighter_bound_on_edits_of_their_centres():
    Z, model = inserted()
    problem = bl.Problem(cp.Minimize(model.coef[0]), [model, cp.norm(Z - 1, axis=1) <= 0.2])
    result = problem.solve(restarts=0)
    assert result.certificate.name == "free model"
    assert bl.check_bound(result.certificate, X0, Y) == pytest.approx(result.bound)


class Counts(bl.losses.Loss):
    """The Poisson deviance with no cvxpy form, so that its labels are not in the expression's tree."""

    facts = bl.losses.Facts(is_nonnegative=True)

    def value(self, f, y):
        return np.exp(f) - y * f - y + y * np.log(y)

    def derivative(self, f, y):
        return np.exp(f) - y

    def curvature(self, f, y):
        return np.exp(f)


def test_a_loss_on_other_responses_is_not_taken_for_the_training_loss():
    counts = np.random.default_rng(0).poisson(20, len(X0)) + 1.0
    Z, model = inserted(bl.Learner, np.array([20.0]), (X0, counts), loss=Counts(), penalty=bl.penalties.L2())
    for y in counts, 5 * counts, np.nextafter(counts, np.inf):
        problem = bl.Problem(cp.Maximize(model.loss(X0, y)), [model, cp.abs(Z) <= 1])
        attack = problem.evaluate({Z: np.ones((1, 2))})
        found = best_certificate(problem.normal_form(), attack)
        assert -found.bound >= attack.value if y is counts else found is None


def test_a_loss_that_differs_only_far_from_the_data_is_not_the_training_loss():
    X, y = regression(8, 1)
    Z, model = inserted(bl.Learner, np.array([0.0]), (X, y), loss=bl.losses.Huber(1e4))
    for threshold in 1e4, 1e5:
        loss = bl.losses.Huber(threshold).mean(X, y, model.coef, model.intercept)
        found = best_certificate(bl.Problem(cp.Maximize(loss), [model, cp.abs(Z) <= 1]).normal_form(), None)
        assert (found is not None) == (threshold == 1e4)
