import cvxpy as cp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import bilevel as bl
from tests.followers.argmin import zoo


@pytest.mark.filterwarnings("ignore:.*(approximated|inaccurate|backend|sparse CVXPY)")
@pytest.mark.parametrize("name", zoo.FOLLOWERS)
def test_solution_and_duals_are_those_of_cvxpy(name):
    twin, objective, constraints = zoo.written(name, cp.Constant(zoo.POINT))
    value = cp.Problem(objective, constraints).solve(cp.CLARABEL, tol_gap_abs=1e-10, tol_gap_rel=1e-10)
    x, y, follower = zoo.follower(name)
    found = follower.solve({x: zoo.POINT})
    assert found.value == pytest.approx(value, abs=1e-7)
    # An interior-point solution is good to about the square root of its gap.
    assert_allclose(found.values[y], twin.value.toarray() if name == "diagonal" else twin.value, atol=1e-4)
    for ours, theirs in zip(follower.constraints, constraints, strict=True):
        parts = found.duals[ours] if isinstance(ours, cp.SOC) else [found.duals[ours]]
        for part, oracle in zip(parts, theirs.dual_variables, strict=True):
            assert_allclose(part.ravel(), np.ravel(oracle.value), atol=1e-3)
    assert x.value is None and y.value is None
    assert max(follower.kkt().residuals({x: zoo.POINT}).values()) < 1e-9


@pytest.mark.parametrize("smoothing", [0.0, 1e-2])
@pytest.mark.parametrize("name", zoo.FOLLOWERS)
def test_derivatives_match_finite_differences(name, smoothing):
    x, _, follower = zoo.follower(name)
    for constraint in follower.constraints:
        follower.dual(constraint)
    rng, step = np.random.default_rng(1), 1e-5
    here = follower.respond({x: zoo.POINT}, smoothing=smoothing)

    def at(point):
        return follower.respond({x: point}, warm=here, smoothing=smoothing).theta

    jacobian = np.array([at(zoo.POINT + e) - at(zoo.POINT - e) for e in step * np.eye(3)]).T / (2 * step)
    direction, cotangent, weights = rng.normal(size=3), rng.normal(size=len(jacobian)), rng.uniform(size=3)
    close = {"atol": 1e-6, "rtol": 1e-6}
    assert_allclose(here.push({x: direction}), jacobian @ direction, **close)
    assert_allclose(here.pull(cotangent)[x], cotangent @ jacobian, **close)
    assert_allclose(here.gram({x: weights}), jacobian * weights @ jacobian.T, **close)


@pytest.mark.filterwarnings("ignore:.*inaccurate")
@pytest.mark.parametrize("seed", [*range(20), 25, 48, 146, 156, 180, 279])
def test_degenerate_programs_in_odd_units(seed):
    # Small whole numbers make ties, rays and empty sets common. The last seeds have rays easily missed.
    rng = np.random.default_rng(seed)
    n, m = rng.integers(1, 5), rng.integers(1, 7)
    A, b, q = rng.integers(-2, 3, (m, n)), rng.integers(-1, 4, m), rng.integers(-2, 3, n)
    R, has_equality = rng.integers(-1, 2, (rng.integers(1, n + 1), n)) * (seed % 2), rng.integers(2)

    def written(x, rows, columns, cost):
        y = cp.Variable(n)
        u = cp.multiply(columns, y)
        excess = cp.multiply(rows, A @ u - b - x)
        return (
            y,
            cp.Minimize(cost * (q @ u + cp.sum_squares(R @ u))),
            [excess <= 0, *[excess[0] == 0] * has_equality],
        )

    _, objective, constraints = written(0, 1, 1, 1)
    is_feasible = cp.Problem(cp.Minimize(0), constraints).solve(cp.CLARABEL) == 0
    value = cp.Problem(objective, constraints).solve(cp.CLARABEL)
    x, rows = cp.Variable(), 10.0 ** rng.integers(-6, 7, m)
    for columns, cost in ((1, 1), (10.0 ** rng.integers(-6, 7, n), 10.0 ** rng.integers(-6, 7))):
        y, objective, constraints = written(x, rows, columns, cost)
        follower = bl.Argmin(objective, constraints, variables=y)
        if np.isfinite(value):
            assert follower.solve({x: 0}).value / cost == pytest.approx(value, abs=1e-6)
        else:
            with pytest.raises(bl.NoResponseError, match="unbounded" if is_feasible else "infeasible"):
                follower.solve({x: 0})


def test_a_cost_that_cancels_is_a_tie_and_not_a_ray():
    x, y = cp.Variable(2), cp.Variable()
    follower = bl.Argmin(cp.Minimize((x[0] + x[1] - 0.3) * y), [y <= 1], variables=y)
    assert follower.solve({x: [0.1, 0.2]}).value == pytest.approx(0)
    with pytest.raises(bl.NoResponseError, match="unbounded"):
        follower.solve({x: [0.1, 0.20001]})


def test_squares_written_as_products():
    X, s, w = cp.Variable((8, 3)), cp.Variable(8, nonneg=True), cp.Variable(3)
    weights, errors = np.linspace(1, 2, 8), X @ w - zoo.b
    for objective, root in (
        ((X @ w - zoo.b).T @ (X @ w - zoo.b), np.ones(8)),
        (s @ cp.multiply(errors, errors), np.sqrt(weights)),
        (errors @ cp.diag(s) @ errors, np.sqrt(weights)),
    ):
        found = bl.Argmin(cp.Minimize(objective), variables=w).solve({X: zoo.A, s: weights})
        assert_allclose(found.values[w], np.linalg.lstsq(root[:, None] * zoo.A, root * zoo.b)[0])
