"""A follower means what was written: cvxpy's domains add nothing, and stated signs count."""

import cvxpy as cp
import numpy as np
import pytest

import bilevel as bl

# The first six follow Mitsos and Barton (2006), and Ye and Zhu (2010), as BASBLib gives them.
NOT_CONVEX = {
    "cube": lambda x, y: y**3,
    "cube and a leader's term": lambda x, y: (x - x) ** 3 + y**3,
    "square of either sign": lambda x, y: x * y**2 / 2 - y * x**3,
    "square and cube": lambda x, y: x * y**2 / 2 - y**3 / 3,
    "quartic": lambda x, y: -x * y**2 + y**4 / 2,
    "cubic": lambda x, y: y**3 - 3 * y,
    "fifth power": lambda x, y: (y - x) ** 5,
    "cube of the leader's": lambda x, y: x**3 * y**2 + y,
    "inverse square": lambda x, y: y**-2 + x * y,
    "reciprocal": lambda x, y: cp.inv_pos(y) + x * y,
    "divisor": lambda x, y: cp.quad_over_lin(x, y),
    "the leader's divisor": lambda x, y: cp.quad_over_lin(y, x),
    "xexp": lambda x, y: cp.xexp(y) + x * y,
    "square of a convex term": lambda x, y: (y**2 - x) ** 2,
}


@pytest.mark.parametrize("name", NOT_CONVEX)
@pytest.mark.parametrize("as_attributes", [True, False])
def test_a_domain_that_would_cut_the_region_is_refused(name, as_attributes):
    x, y = (cp.Variable(name=letter, bounds=[-1, 1] if as_attributes else None) for letter in "xy")
    own, limits = ([], []) if as_attributes else ([cp.abs(y) <= 1], [x >= -1, x <= 1])
    with pytest.raises(bl.ModelError, match=r"term .*y.* only where .* Add the constraint"):
        follower = bl.Argmin(cp.Minimize(NOT_CONVEX[name](x, y)), own, variables=y)
        bl.Problem(cp.Minimize(x + y), [follower, *limits])


def test_a_cube_in_a_constraint_is_refused():
    y = cp.Variable(name="y")
    with pytest.raises(bl.ModelError, match=r"y\^3"):
        bl.Argmin(cp.Minimize(y), [y >= -1, y**3 <= 1], variables=y)


@pytest.mark.parametrize("p", [2.0, 4.0, 6, 10])
def test_an_even_power_holds_on_the_whole_line(p):
    y = cp.Variable()
    # p y^(p-1) + p = 0 at y = -1, as an objective; and -1 is the least y with y^p ≤ 1.
    for cost, constraints in ((y**p + p * y, []), (y, [y**p <= 1])):
        assert bl.Argmin(cp.Minimize(cost), constraints, variables=y).solve().values[y] == pytest.approx(-1)


CONVEX = {
    "factor": lambda x, y: ((1 + x) * y**2 - 4 * y, [], [x >= 0]),
    "factor between": lambda x, y: (y * (1 + x) * y - 4 * y, [], [x >= 0]),
    "factor first": lambda x, y: (x * y * y - 2 * y, [], [2 * x >= 1]),
    "negative factor": lambda x, y: (-(x - 3) * y**2 - 4 * y, [], [x <= 2, x >= 0]),
    "divisor": lambda x, y: (y**2 / x - 2 * y, [], [x >= 0.5]),
    "cube of the leader's": lambda x, y: (x**3 * y**2 - 2 * y, [], [x >= 0.5]),
    "concave term": lambda x, y: (y - x * cp.log(y), [], [x >= 0.5]),
    "cube": lambda x, y: (y**3 - 3 * x * y, [y >= 0], [x >= 0.5]),
    "cube, by way of the leader": lambda x, y: (y**3 - 3 * x * y, [y >= x / 2], [x >= 0.5]),
    "cube of a negative": lambda x, y: (-((y - 2) ** 3) + 3 * x * y, [y <= 2], [x >= 0.5]),
    "square of a convex term": lambda x, y: ((cp.exp(y - 1) - 1) ** 2 + x * y, [y >= 1], [x >= 0]),
}


@pytest.mark.parametrize("name", CONVEX)
def test_a_sign_may_be_stated_as_a_constraint(name):
    x, y = cp.Variable(), cp.Variable()
    cost, own, limits = CONVEX[name](x, y)
    follower = bl.Argmin(cp.Minimize(cost), own, variables=y)
    # Each follower answers x = 1 with y = 1.
    assert follower.solve({x: 1}).values[y] == pytest.approx(1)
    result = bl.Problem(cp.Minimize((y - 1) ** 2 + (x - 1) ** 2), [follower, *limits]).evaluate({x: 1})
    assert result.feasible and result.value == pytest.approx(0, abs=1e-12)


@pytest.mark.parametrize("method", ["auto", "scp"])
def test_a_problem_with_a_stated_sign_is_solved(method):
    # The follower takes y = 2 / (1 + x).
    x, y = cp.Variable(), cp.Variable()
    follower = bl.Argmin(cp.Minimize(y * (1 + x) * y - 4 * y), variables=y)
    bl.Problem(cp.Minimize((y - 1) ** 2), [follower, x >= 0]).solve(method)
    assert x.value == pytest.approx(1, abs=1e-3)


def test_a_sign_that_follows_from_several_constraints():
    x, y = cp.Variable(3), cp.Variable(2)
    weights = cp.hstack([x[0] - x[2], x[0] - x[1] + 1])
    follower = bl.Argmin(cp.Minimize(y @ cp.multiply(weights, y) - cp.sum(y)), variables=y)
    problem = bl.Problem(cp.Minimize(cp.sum(y)), [follower, x[0] >= x[1], x[1] >= x[2]])
    assert problem.evaluate({x: [2, 1, 0]}).value == pytest.approx(0.5)
    assert "not convex" in problem.evaluate({x: [0, 0, 1]}).reasons[0]
    with pytest.raises(bl.ModelError, match="only where"):
        bl.Problem(cp.Minimize(cp.sum(y)), [follower, x[0] >= x[1], x[1] >= x[2] - 1e-3])
    with pytest.raises(bl.ModelError, match="only where"):
        follower.solve({x: [0, 0, 1]})


def test_a_sign_may_come_from_another_follower():
    x, z, y = cp.Variable(bounds=[0, 9]), cp.Variable(), cp.Variable()
    first = bl.Argmin(cp.Minimize((z - x) ** 2), [z >= 1], variables=z)
    second = bl.Argmin(cp.Minimize(z * y**2 - 4 * y), variables=y)
    assert bl.Problem(cp.Minimize(y), [second, first]).evaluate({x: 4}).value == pytest.approx(0.5)


def test_a_goal_does_not_give_the_follower_a_sign():
    x, y = cp.Variable(bounds=[0, 1]), cp.Variable()
    follower = bl.Argmin(cp.Minimize(y**3), [y >= x - 1], variables=y)
    with pytest.raises(bl.ModelError, match="only where"):
        bl.Problem(cp.Minimize(y), [follower, y >= 0])


@pytest.mark.parametrize("p", [3, 5, 6, 2.0])
@pytest.mark.parametrize("in_constraint", [False, True])
def test_the_leaders_powers_hold_below_zero(p, in_constraint):
    x, y = cp.Variable(bounds=[-1, 2]), cp.Variable()
    follower = bl.Argmin(cp.Minimize((y - x) ** 2), variables=y)
    objective, rules = (y, [y**p <= 1]) if in_constraint else (y**p + 10 * y, [])
    result = bl.Problem(cp.Minimize(objective), [follower, *rules]).solve()
    assert (result.status, y.value) == ("optimal", pytest.approx(-1, abs=1e-5))


def test_the_leaders_cube_stays_convex_where_its_sign_is_stated():
    x, y = cp.Variable(), cp.Variable()
    follower = bl.Argmin(cp.Minimize((y - x) ** 2), variables=y)
    result = bl.Problem(cp.Minimize(y**3 - 3 * y), [follower, y >= 0, x <= 9]).solve()
    assert (result.method, result.value) == ("convex", pytest.approx(-2))


def test_the_leaders_reciprocal_needs_a_positive_divisor():
    x = cp.Variable(name="x", bounds=[-2, -1])
    with pytest.raises(bl.ModelError, match="only for x > 0"):
        bl.Problem(cp.Minimize(cp.inv_pos(x)))


def echo(x):
    """A follower whose response is x."""
    y = cp.Variable(x.shape, name="y")
    return y, bl.Argmin(cp.Minimize(cp.sum_squares(y - x)), variables=y)


@pytest.mark.parametrize(
    ("centre", "atom", "least"),
    [
        (-1.0, cp.inv_pos, 4),
        (-1.0, lambda y: cp.quad_over_lin(1, y), 4),
        (-np.eye(2), lambda y: cp.matrix_frac(np.array([1, 0]), y), 5),
        (np.array([[0, 1.0], [0, 0]]), cp.lambda_max, 0.5),
    ],
)
def test_a_goal_does_not_hold_outside_its_atoms_domain(centre, atom, least):
    y, follower = echo(x := cp.Variable(np.shape(centre)))
    problem = bl.Problem(cp.Minimize(cp.sum_squares(x - centre)), [follower, atom(y) <= 1])
    assert not problem.evaluate({x: centre}).feasible
    assert problem.solve().value == pytest.approx(least)


@pytest.mark.parametrize("p", [1.0004, 2.0004])
def test_an_exponent_is_not_rounded_to_a_fraction(p):
    y, follower = echo(x := cp.Variable())
    result = bl.Problem(cp.Minimize(x**p), [follower, y >= 1000]).solve()
    assert (result.status, result.bound) == ("optimal", pytest.approx(1000**p))


def test_a_parameter_as_exponent_needs_the_sign_of_its_base():
    x = cp.Variable(name="x", bounds=[-1, 1])
    with pytest.raises(bl.ModelError, match="x >= 0"):
        bl.Problem(cp.Minimize(x ** cp.Parameter(value=3.0)))


#: Each gives x + c ≥ 0, and no more.
SIGNS = {
    "above abs": lambda x, t, c: x + c >= cp.abs(t),
    "a square": lambda x, t, c: x + c == t**2,
    "a parameter": lambda x, t, c: x + c >= cp.Parameter(nonneg=True, value=0.5),
    "a minimum": lambda x, t, c: cp.minimum(x + c, t) >= 0,
    "a cone": lambda x, t, c: cp.SOC(x + c, cp.hstack([t])),
    "a ball": lambda x, t, c: cp.square(x + c - 1) <= 1,
}


@pytest.mark.parametrize("name", SIGNS)
def test_a_sign_may_follow_from_a_curved_constraint(name):
    x, t, y = cp.Variable(), cp.Variable(), cp.Variable()
    follower = bl.Argmin(cp.Minimize(x * y**2 - 2 * y), variables=y)
    bl.Problem(cp.Minimize(y), [follower, SIGNS[name](x, t, 0)])
    with pytest.raises(bl.ModelError, match="sign"):
        bl.Problem(cp.Minimize(y), [follower, SIGNS[name](x, t, 0.01)])


def test_a_leader_without_variables_chooses_among_ties():
    # Franke et al. (2018), example 5.13: the ties are v₀ = v₂ = 0 with |v₁| ≤ 1.
    v = cp.Variable(3)
    follower = bl.Argmin(
        cp.Minimize(v[2]), [v[0] ** 2 <= v[2], v[0] ** 2 + v[1] ** 2 <= 1, v[2] >= 0], variables=v
    )
    result = bl.Problem(cp.Minimize(-v[1]), [follower]).solve()
    assert (result.status, result.value) == ("optimal", pytest.approx(-1)) and result.bound <= -1


def test_the_only_response_is_optimal_for_a_leader_without_variables():
    v = cp.Variable(3)
    follower = bl.Argmin(cp.Minimize(cp.sum_squares(v - 2)), [cp.norm(v) <= 1], variables=v)
    result = bl.Problem(cp.Minimize(v[1]), [follower]).solve()
    assert (result.status, result.value) == ("optimal", pytest.approx(3**-0.5))


def test_a_long_recurrence_is_refused():
    steps = y = cp.Variable()
    for _ in range(150):
        steps = 0.9999 * steps + 0.0001
    with pytest.raises(bl.ModelError, match="loop"):
        bl.Argmin(cp.Minimize(y**2), [steps >= 1], variables=y)
    with pytest.raises(bl.ModelError, match="loop"):
        bl.Problem(cp.Minimize(y**2), [steps >= 1])
