import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

from bilevel.expressions.affine import AffineMap
from bilevel.expressions.derivatives import gradient_at
from bilevel.expressions.values import value_at

RNG = np.random.default_rng(0)
X, v, b = cp.Variable((4, 3)), cp.Variable(3), cp.Variable()
A, c = RNG.normal(size=(4, 3)), RNG.normal(size=4)
POINT = {X: RNG.uniform(0.5, 2, (4, 3)), v: RNG.uniform(0.5, 2, 3), b: np.array(0.7)}

AFFINE = {
    "shift": A - X / 2 + X,
    "matmul": A @ v + b,
    "sparse": sp.csr_array(A) @ v,
    "vector first": c @ X,
    "broadcast row": X + v,
    "broadcast column": X + cp.sum(X, axis=1)[:, None],
    "slice": X[1:, ::2],
    "fancy": X[[0, 0, 3]],
    "mask": X[A > 0],
    "vstack": cp.vstack([A, X, v]),
    "hstack": cp.hstack([c, v, b]),
    "hstack 2d": cp.hstack([X, A, X[:, :1]]),
    "concatenate": cp.concatenate([X, A], axis=1),
    "reshape": cp.reshape(X, (2, 6), order="F").T,
    "diag": cp.diag(v) @ A.T,
    "cumsum": cp.cumsum(v + 1),
    "outer": cp.outer(c, v),
    "kron": cp.kron(A, X + 1),
}
NONLINEAR = {
    "bilinear": X @ v,
    "quotient": v / b,
    "squares": cp.sum_squares(X - A),
    "squares by row": cp.sum_squares(X, axis=1),
    "frobenius": cp.norm(X, "fro") ** 2,
    "group": cp.mixed_norm(X - A, 2, 1),
    "p-norm": cp.pnorm(v - 1, 3),
    "operator": cp.norm(X) + cp.norm(X - A, 1),
    "infinity": cp.norm_inf(X - A),
    "hinge": cp.pos(1 - A @ v),
    "extremes": cp.max(X, axis=0) - cp.min(X) + cp.minimum(v, 1),
    "logistic": cp.logistic(A @ v),
    "softmax": cp.log_sum_exp(X, axis=1),
    "quadratic form": cp.quad_form(v, A.T @ A),
    "other atoms": cp.huber(v - 1, 0.3) + cp.log(v) + cp.exp(v) + cp.sqrt(v) + cp.abs(v - 1),
}


def by_cvxpy(expression, point):
    for variable, value in point.items():
        variable.value = value
    return np.array(expression.value)


@pytest.mark.parametrize("name", [*AFFINE, *NONLINEAR])
def test_value_and_gradient_match_cvxpy_and_finite_differences(name):
    expression, rng = (AFFINE | NONLINEAR)[name], np.random.default_rng(1)
    assert_allclose(value_at(expression, POINT), by_cvxpy(expression, POINT), atol=1e-12)
    seed = rng.normal(size=expression.shape)
    direction = {variable: rng.normal(size=variable.shape) for variable in POINT}
    ahead, behind = (
        by_cvxpy(expression, {u: POINT[u] + h * direction[u] for u in POINT}) for h in (1e-6, -1e-6)
    )
    slope = sum(np.sum(g * direction[u]) for u, g in gradient_at(expression, POINT, seed).items())
    # Central differences at 1e-6 are good to about 1e-9 times the values.
    assert slope == pytest.approx(np.sum(seed * (ahead - behind)) / 2e-6, abs=1e-6)


@pytest.mark.parametrize("name", AFFINE)
def test_push_is_the_linear_part(name):
    expression = AFFINE[name]
    origin = by_cvxpy(expression, {u: np.zeros(u.shape) for u in POINT})
    assert_allclose(AffineMap(expression).push(POINT), by_cvxpy(expression, POINT) - origin, atol=1e-12)


@pytest.mark.parametrize(
    "expression", [X + X[::-1], cp.vstack([X, X]), cp.sum(X, axis=0), X - X[:, [1, 2, 0]]]
)
def test_mixing_or_repeating_entries_is_not_entrywise(expression):
    assert AffineMap(expression).entrywise is None


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_the_sum_of_a_fraction_of_the_largest_has_a_subgradient_at_ties(axis):
    x, rng = cp.Variable((3, 4)), np.random.default_rng(0)
    total = cp.sum(cp.sum_largest(x, 1.5, axis=axis))
    for point in np.zeros(x.shape), *rng.integers(0, 2, (3, *x.shape)) * 1.0:
        value, slope = value_at(total, {x: point}), gradient_at(total, {x: point})[x]
        for step in rng.normal(size=(10, *x.shape)):
            assert value_at(total, {x: point + step}) >= value + np.sum(slope * step) - 1e-12
