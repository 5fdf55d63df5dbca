"""Each refusal names the expression, and what would work."""

import cvxpy as cp
import numpy as np
import pytest

import bilevel as bl

x, y, z = cp.Variable(name="x"), cp.Variable(name="y"), cp.Variable(2, name="z")
k = cp.Variable(name="k", integer=True)
nearest = cp.Minimize((y - x) ** 2)

REFUSED = {
    "concave": (cp.Minimize(x - y**2), [], [y], r"x - y², is not convex in y.*DCP"),
    "convex maximum": (cp.Maximize(cp.abs(y - x)), [], [y], r"\|y - x\|, is maximised but is not concave"),
    "unknown sign": (cp.Minimize(cp.Parameter(name="p") * y**2), [], [y], r"p y².*sign of p.*nonneg=True"),
    "bilinear": (cp.Minimize(z[0] * z[1] + x * z[0]), [], [z], r"z\[0\] z\[1\].*not convex in z"),
    "indefinite": (cp.Minimize(cp.quad_form(z, np.diag([1, -1]))), [], [z], "not convex in z"),
    "outside a ball": (nearest, [cp.abs(y) >= 1], [y], r"\|y\| ≥ 1 is not convex"),
    "curved equality": (nearest, [y**2 == x], [y], "y² = x is not affine"),
    "integer": (cp.Minimize((k - x) ** 2), [], [k], "k is integer.*continuous"),
    "finite set": (nearest, [cp.FiniteSet(y, [0, 1])], [y], "FiniteSet.*leader"),
    "no sense": ((y - x) ** 2, [], [y], "cp.Minimize"),
    "not a constraint": (nearest, [True], [y], "bool, not a cvxpy constraint"),
    "no variables": (nearest, [], [], "`variables` is empty"),
    "an entry": (cp.Minimize(cp.sum_squares(z)), [], [z[0]], r"z\[0\], which is not a cp.Variable"),
    "unused": (nearest, [], [y, z], "z, which is in neither"),
    "NaN": (cp.Minimize(cp.sum_squares(z - np.array([1, np.nan]))), [], [z], "NaN"),
    "column": (cp.Minimize(cp.sum_squares(z - np.ones((2, 1)))), [], [z], "broadcasts"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_is_not_a_continuous_convex_problem(name):
    objective, constraints, variables, message = REFUSED[name]
    with pytest.raises(bl.InputError, match=message):
        bl.Argmin(objective, constraints, variables=variables)


def test_a_variable_with_two_followers():
    followers = [bl.Argmin(nearest, variables=y, name=name) for name in ("first", "second")]
    with pytest.raises(bl.ModelError, match=r"first and second, both decide y.*one only"):
        bl.Problem(cp.Minimize(x + y), followers)


@pytest.mark.parametrize("attributes", [{}, {"nonneg": True}, {"bounds": [0, 9]}])
def test_a_slack_left_out_of_variables(attributes):
    slack = cp.Variable(name="slack", **attributes)
    follower = bl.Argmin(cp.Minimize(y**2 + slack), [y >= x - slack], variables=y)
    with pytest.raises(bl.ModelError, match=r"slack appears only inside.*add it to `variables`"):
        bl.Problem(cp.Minimize(x**2 + y), [follower])


def test_an_intercept_left_out_of_variables():
    X, b = cp.Variable((3, 2), name="X"), cp.Variable(name="b")
    follower = bl.Argmin(cp.Minimize(cp.sum_squares(X @ z + b - 1) + cp.sum_squares(z)), variables=z)
    with pytest.raises(bl.ModelError, match="b appears only inside"):
        bl.Problem(cp.Minimize(cp.sum_squares(z) + cp.sum_squares(X)), [follower])


def test_a_penalty_that_only_the_follower_mentions_is_the_leaders():
    penalty = cp.Variable(nonneg=True)
    follower = bl.Argmin(cp.Minimize((y - 1) ** 2 + penalty * y**2), variables=y)
    bl.Problem(cp.Minimize((y - 0.25) ** 2), [follower]).solve("scp")
    assert penalty.value == pytest.approx(3, abs=1e-2)


@pytest.mark.parametrize("method", ["closed_form", "convex", "decomposition", "discrete", "global", "big_m"])
def test_a_method_that_does_not_apply(method):
    follower = bl.Argmin(cp.Minimize(cp.lambda_max(cp.diag(z)) + cp.sum(cp.exp(-z - x))), variables=z)
    with pytest.raises(bl.MethodError, match=f"'{method}' does not apply.*Use .*'scp'"):
        bl.Problem(cp.Minimize(x**2 + z[0]), [follower]).solve(method)


def test_multipliers_belong_to_their_follower():
    rule = y >= x
    follower = bl.Argmin(cp.Minimize(y**2), [rule], variables=y)
    with pytest.raises(bl.ModelError, match="same object"):
        follower.dual(y >= x)
    with pytest.raises(bl.ModelError, match="not in the constraint list"):
        bl.Problem(cp.Minimize(follower.dual(rule)), [])


def test_solving_alone_without_an_answer():
    follower = bl.Argmin(cp.Minimize(x * y), [y >= 0, x <= 1], variables=y)
    for point, message in (({x: -1}, "unbounded"), ({x: 2}, "infeasible"), ({}, "x has no value")):
        with pytest.raises(bl.InputError, match=message):
            follower.solve(point)
    with pytest.raises(bl.DataError, match="shape"):
        follower.solve({x: [1, 2]})
