"""The printed conditions, their residuals and their active set."""

import operator
import re

import cvxpy as cp
import numpy as np
import pytest

import bilevel as bl
from bilevel.expressions.elementwise import NumericFunction
from bilevel.expressions.printing import Printer, text_of
from tests.followers.argmin import zoo


def textbook(x, y):
    rules = [3 * x - y >= 3, (x + y <= 7).set_label("budget")]
    follower = bl.Argmin(cp.Minimize((y - 1) ** 2 - 1.5 * x * y), rules, variables=y)
    return bl.Problem(cp.Maximize(x - y), [follower, x <= 5])


def test_a_small_problem_in_full():
    problem = textbook(cp.Variable(name="x"), cp.Variable(name="y", nonneg=True))
    assert str(problem.kkt()).splitlines() == [
        "Leader",
        "  maximise    x - y",
        "  over        x ∈ ℝ, y ∈ ℝ, and the multipliers",
        "  subject to  x ≤ 5",
        "",
        "Follower Argmin(y)",
        "  problem             min over y:  (y - 1)² - 1.5 x y",
        "  subject to          3 x - y ≥ 3",
        "                      x + y ≤ 7",
        "                      y ≥ 0",
        "  Lagrangian          L = (y - 1)² - 1.5 x y - λ1 (3 x - y - 3) - λ2 (7 - x - y) - λ3 y",
        "  stationarity        ∂L/∂y = 2 (y - 1) - 1.5 x + λ1 + λ2 - λ3 = 0",
        "  primal feasibility  3 x - y - 3 ≥ 0",
        "                      7 - x - y ≥ 0",
        "                      y ≥ 0",
        "  dual feasibility    λ1 ≥ 0",
        "                      λ2 ≥ 0",
        "                      λ3 ≥ 0",
        "  complementarity     λ1 · (3 x - y - 3) = 0",
        "                      λ2 · (7 - x - y) = 0",
        "                      λ3 · y = 0",
    ]


def test_residuals_and_active_set_follow_the_values():
    x, y = cp.Variable(name="x"), cp.Variable(name="y", nonneg=True)
    program = textbook(x, y).kkt()
    x.value = 5
    assert program.active_set() == {"3 x - y ≥ 3": False, "budget": True, "y ≥ 0": False}
    assert max(program.residuals().values()) < 1e-12
    # The answer is y = 2, with the multiplier 5.5 on the budget.
    expected = {"stationarity": 2, "primal feasibility": 1, "dual feasibility": 0, "complementarity": 5.5}
    assert program.residuals({x: 5, y: 3}) == pytest.approx(expected)


def test_unnamed_variables_get_letters():
    x, y = cp.Variable(), cp.Variable()
    text = str(textbook(x, y).kkt())
    assert "∂L/∂y = 2 (y - 1) - 1.5 x + λ1 + λ2 = 0" in text
    assert f"x = {x.name()}, y = {y.name()}" in text


def test_followers_share_constants_and_not_multipliers():
    x, y, z = (cp.Variable(3, name=name) for name in "xyz")
    followers = [bl.Argmin(cp.Minimize(x @ v), [zoo.A @ v <= 1], variables=v) for v in (y, z)]
    lines = bl.Problem(cp.Minimize(x @ (y + z)), followers).kkt().blocks["stationarity"]
    assert [line.text for line in lines] == ["∂L/∂y = x + A1ᵀ λ1 = 0", "∂L/∂z = x + A1ᵀ λ1⁽²⁾ = 0"]


def test_a_learner_shows_where_the_leader_enters():
    delta = cp.Variable(8, name="delta")
    ols = bl.OLS(zoo.A, zoo.b + delta)
    assert "yᵢ = entry i of a1 + delta" in str(bl.Problem(cp.Minimize(cp.norm1(delta)), [ols]).kkt())


def test_a_curved_constraint_comes_with_a_caution():
    assert "Slater" in str(zoo.follower("ellipsoid")[2].kkt())
    assert "Slater" not in str(zoo.follower("hinge")[2].kkt())


@pytest.mark.parametrize("name", zoo.FOLLOWERS)
def test_latex_is_well_formed(name):
    latex = zoo.follower(name)[2].kkt()._repr_latex_()
    assert latex.isascii()
    assert latex.count("{") == latex.count("}") and latex.count(r"\left") == latex.count(r"\right")


def test_printed_arithmetic_has_the_value_of_the_expression():
    rng = np.random.default_rng(0)
    x, y = cp.Variable(name="x", value=1.37), cp.Variable(name="y", value=-0.61)
    rules = [operator.add, operator.sub, cp.multiply, operator.truediv, lambda a, _: -a, lambda a, _: a**2]

    def tree(depth):
        if depth == 0:
            return [x, y, cp.Constant(1), cp.Constant(-2.5), cp.Constant(4)][rng.integers(5)]
        return rules[rng.integers(len(rules))](tree(depth - 1), tree(rng.integers(depth)))

    for expression in (tree(4) for _ in range(300)):
        with np.errstate(all="ignore"):
            value = expression.value
        text = Printer().formula(expression).text.replace("²", "**2").replace("·", "*")
        code = re.sub(r"(?<=[\w)]) (?=[\w(])", " * ", text)
        if np.isfinite(value) and "/ 0" not in text:
            assert eval(code, {"x": x.value, "y": y.value}) == pytest.approx(value, rel=1e-5, abs=1e-9), text


def test_a_numeric_function_prints_by_its_name():
    x = cp.Variable(name="x")
    assert text_of(NumericFunction("probit", np.exp, [np.exp], x).copy()) == "probit(x)"
