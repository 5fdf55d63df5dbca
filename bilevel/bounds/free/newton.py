"""The Newton step of `barrier`, on the saddle point of L and the barriers.

A row's own unknowns are π, its curvature and α. They meet the others only through m, s and six numbers that
all rows share, so they are eliminated row by row, and a step takes O(nd²) time.
"""

from typing import NamedTuple

import numpy as np

from bilevel.arrays import Array
from bilevel.bounds.free.lagrangian import Lagrangian, Multipliers
from bilevel.bounds.free.parabolas import least_logistic_curvature
from bilevel.bounds.table import EditTable

#: The places, among the arguments of `_row_gradient`, of those in which a row's term is not linear.
_CURVED = [0, 1, 2, 5, 6, 7]


class BarrierPoint(NamedTuple):
    """Multipliers inside the barriers, with the minimum of L that they give.

    Attributes:
        theta, alpha: The minimiser.
        value: The minimum, less what the price owes to the budget.
        barriers: The sum of the barriers' logarithms, with each kind averaged.
        root: The `inverse_root` of M.
    """

    multipliers: Multipliers
    theta: Array
    alpha: Array
    value: float
    barriers: float
    root: Array


def newton_step(
    lagrangian: Lagrangian, here: BarrierPoint, matrices: Array, weight: float, budget: float, room: float
) -> tuple[tuple[Array, ...], float]:
    """Return the change in the price, v, τ, μ and the rows, and the slope of the barrier function along it.

    The shared unknowns are θ, v, the price, the multiplier V of the definition of q, then τ, q and μ, and
    last a multiplier that keeps the risk's weights summing to 1.

    Args:
        matrices: The derivatives of M in τ, q and μ.
        weight: That of the barriers.
        room: How far the price is above its least, if there is a budget.
    """
    table, goals, (_, _, tau, mu, rows, *_) = lagrangian.table, lagrangian.goals, here.multipliers
    size, has_budget = len(here.theta), budget < np.inf
    THETA, PRICES, (PRICE, V, TAU, Q) = slice(size), slice(size, 2 * size), range(2 * size, 2 * size + 4)
    MU, IN_M, total = slice(Q + 1, -1), slice(TAU, -1), 2 * size + len(mu) + 5
    omega, v, w, ones = lagrangian.padded(here.multipliers.v, here.theta, np.ones(size))

    # What involves no row. Each block of `upper` stands for its transpose too.
    gradient, (hessian, upper) = np.zeros(total), np.zeros((2, total, total))
    values, slopes = goals.at(here.theta)
    gradient[THETA], gradient[PRICES], gradient[TAU], gradient[MU] = (
        mu @ slopes + v + 2 * tau * w,
        w,
        w @ w,
        values,
    )
    hessian[THETA, THETA] = np.tensordot(mu, goals.hessians, 1) + np.diag(2 * tau * ones)
    upper[THETA, PRICES], upper[THETA, TAU], upper[THETA, MU] = np.diag(ones), 2 * w, slopes.T
    upper[V, Q], upper[MU, -1] = 0.5, goals.is_risk
    whitened, share = here.root @ matrices @ here.root.T, weight / len(here.root)
    gradient[IN_M] += share * np.trace(whitened, axis1=1, axis2=2)
    hessian[IN_M, IN_M] = -share * np.tensordot(whitened, whitened, ((1, 2), (1, 2)))
    variance, gradient[Q], share = -2 * gradient[Q], 0.0, weight / (len(mu) + has_budget)
    gradient[MU] += share / mu
    hessian[MU, MU] -= np.diag(share / mu**2)
    if has_budget:
        gradient[PRICE], hessian[PRICE, PRICE] = share / room - budget, -share / room**2

    # The six shared numbers, and their derivatives.
    shared = (
        tau,
        omega * v @ v,
        lagrangian.effort_weight(here.multipliers),
        omega * v @ w,
        omega * w @ w,
        variance,
    )
    jacobian = np.zeros((6, total))
    jacobian[0, TAU], jacobian[1, PRICES], jacobian[5, V] = 1, 2 * omega * v, 1
    jacobian[2, PRICE], jacobian[2, Q + 2] = 1, -lagrangian.intercept_per_effort
    jacobian[3, PRICES], jacobian[3, THETA], jacobian[4, THETA] = omega * w, omega * v, 2 * omega * w

    Z = np.column_stack([table.X, np.ones(len(table.X))]) * table.signs[:, None]
    state = np.broadcast_arrays(*rows, here.alpha, Z @ here.theta, Z @ here.multipliers.v, *shared)
    first, second = _row_derivatives(table, weight / len(Z), np.array(state))
    by_shared = first[:, 5:].sum(axis=0)
    gradient += by_shared @ jacobian
    gradient[THETA], gradient[PRICES], gradient[V] = (
        gradient[THETA] + first[:, 3] @ Z,
        gradient[PRICES] + first[:, 4] @ Z,
        0,
    )
    hessian[PRICES, PRICES] += np.diag(2 * by_shared[1] * omega)
    upper[THETA, PRICES] += np.diag(by_shared[3] * omega)
    hessian[THETA, THETA] += np.diag(2 * by_shared[4] * omega)

    # The last column of `solved` and `reduced` carries the gradient.
    solved = np.linalg.solve(second[:, :3, :3], np.dstack([second[:, :3, 3:], first[:, :3]]))
    reduced = -second[:, 3:, :3] @ solved
    reduced[:, :, :-1] += second[:, 3:, 3:]
    sums = reduced[:, 2:].sum(axis=0)
    right = gradient + sums[:, -1] @ jacobian
    hessian += jacobian.T @ sums[:, 2:-1] @ jacobian
    upper[THETA, PRICES] += (Z.T * reduced[:, 0, 1]) @ Z
    for place, part in enumerate((THETA, PRICES)):
        hessian[part, part] += (Z.T * reduced[:, place, place]) @ Z
        upper[part] += Z.T @ reduced[:, place, 2:-1] @ jacobian
        right[part] += reduced[:, place, -1] @ Z

    is_free = np.arange(total) >= size
    is_free[2 * size - 1], is_free[PRICE] = table.has_intercept, has_budget
    moves = np.hstack([np.eye(total, size) @ goals.basis, np.eye(total)[:, is_free]])
    step = moves @ _solve(moves.T @ (hessian + upper + upper.T) @ moves, -right @ moves)
    changes = solved[:, :2, 2:] @ np.append(jacobian @ step, 1)
    own = -(changes.T + solved[:, :2, 0].T * (Z @ step[THETA]) + solved[:, :2, 1].T * (Z @ step[PRICES]))
    decrement = gradient[size:] @ step[size:] + np.sum(first[:, :2].T * own)
    return (step[PRICE], step[PRICES], step[TAU], step[MU], own), float(decrement)


def _solve(matrix: Array, right: Array) -> Array:
    """Solve after equilibrating, since each unknown has its own unit."""
    scale = np.ones(len(right))
    for _ in range(6):
        scale /= np.sqrt(np.abs(matrix * scale).max(axis=1) * scale)
    return np.asarray(scale * np.linalg.solve(matrix * np.outer(scale, scale), scale * right))


def _row_derivatives(table: EditTable, weight: float, state: Array) -> tuple[Array, Array]:
    """Return each row's gradient, shape (n, 11), and its Hessian by the complex step, shape (n, 11, 11)."""
    second = np.zeros((state.shape[1], 11, 11))
    for place in _CURVED:
        shifted = _row_gradient(table, weight, *state[:place], state[place] + 1e-80j, *state[place + 1 :])
        second[:, place] = second[:, :, place] = shifted.imag.T * 1e80
    if table.loss == "logistic":
        second[:, 1, 1] = -1  # Its curvature is no unknown.
    return shifted.real.T, second


def _row_gradient(table: EditTable, weight: float, *state: Array) -> Array:
    """Return the gradient of a row's term of L, its barriers, and -V/2 times its term of q."""
    pi, curvature, alpha, m, s, tau, vv, effort_weight, vw, ww, V = state
    c, k = table.caps, table.inverse_cost / effort_weight
    if table.loss == "hinge":
        p, by_alpha = np.ones(len(c)), curvature * (alpha - c / 2) - tau
    else:
        r, p = pi / (tau * c), np.log((c - alpha) / alpha)
        by_alpha = -tau * p - (pi - tau * alpha) * c / (alpha * (c - alpha))
        curvature = tau / c * least_logistic_curvature(r)
    e, barrier = curvature - k * vv, weight / (tau * c - pi)
    by_e = weight / e + V / 2 * vv * (k * pi / e) ** 2
    by_pi = p - m - k * (alpha * vw + pi * ww + V * pi * curvature / e) + weight / pi - barrier
    by_tau = barrier * c - alpha * p
    if table.loss == "hinge":
        by_curvature = by_e + alpha * (alpha - c) / 2
    else:
        by_r, by_curvature = by_e * curvature * np.log((2 - r) / (1 + r)), np.zeros(len(c))
        by_pi, by_tau = by_pi + by_r / (tau * c), by_tau + (by_e * curvature - by_r * r) / tau
    by_alpha = by_alpha - s - k * (alpha * vv + pi * vw)
    by_vv = -k * (alpha**2 / 2 + by_e + V * k * pi**2 / (2 * e))
    by_k = -alpha * (alpha * vv / 2 + pi * vw) - pi**2 / 2 * (ww + V * (1 + 2 * k * vv / e)) - vv * by_e
    by_ww = -k * pi**2 / 2
    by_shared = by_tau, by_vv, -k * by_k / effort_weight, -k * alpha * pi, by_ww, by_ww * curvature / e
    return np.array([by_pi, by_curvature, by_alpha, -pi, -alpha, *by_shared])
