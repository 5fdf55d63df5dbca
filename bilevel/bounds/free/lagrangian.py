"""The bound that any multipliers give.

An attack moves each row z by some u, at an effort E = Σ |u|²/2κ. With α = -c ℓ'(p), it obeys three facts:

    ρw = Σ α (z + u) and 0 = Σ α y    stationarity                priced by (v, v_b)
    ρ|w|² = Σ α p                     its product with θ          priced by τ
    p = w·(z + u) + b y               each row's margin           priced by π

Add them, and the goals with weights μ, to risk + λE. The best u is k (αv + πw), where k = κ/λ, which leaves

    L(θ, α) = Σ μ f(θ) + ρ (v·w + τ|w|²) + Σ [ (π - τα) p - α s - π m - k |αv + πw|²/2 ]

with m = w·z + b y and s = v·z + v_b y. With a parabola under each (π - τα) p, this is a quadratic in (θ, α).
If it is convex, its minimum is a lower bound on risk + λE for every attack that meets the goals.
Column costs weight the products of v and w in the last term by ω.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.linalg import LinAlgError, cholesky, solve_triangular

from bilevel.arrays import Array
from bilevel.bounds.base import EPSILON
from bilevel.bounds.free.goals import Quadratics
from bilevel.bounds.free.parabolas import PARABOLAS, Parabolas
from bilevel.bounds.table import EditTable

#: Just above the greatest α p / c of a row: 1 for the hinge, and Lambert's W(1/e) for the logistic loss.
_MOST_SUPPORT = {"hinge": 1.000001, "logistic": 0.278465}
#: Squares of multipliers are divided by λ. With a smaller one, what they lose to underflow could matter.
_LEAST_PRICE = 1e-100


class Multipliers(NamedTuple):
    """Any values are allowed; poor ones give a weak bound, or none.

    Attributes:
        price: The weight of the effort in the sum that is bounded.
        v, tau: (v, v_b) and τ.
        mu: The weights of `Lagrangian.goals`.
        rows: Two numbers for each row, shape (2, n); see `parabolas`.
        gamma: For least squares only; see `squares`.
        reach: The bound is claimed for the attacks with at most this effort; see `squares` and `slabs`.
    """

    price: float
    v: Array
    tau: float
    mu: Array
    rows: Array
    gamma: float = 0.0
    reach: float = np.inf


class Expansion(NamedTuple):
    """value + gradient·δ + δᵀ hessian δ/2 + Σ β (slopes + curvatures β/2 - couplings @ directions @ δ).

    Here δ = θ - origin, and β is α less the point at which the parabolas touch.
    """

    value: float
    gradient: Array
    hessian: Array
    slopes: Array
    curvatures: Array
    couplings: Array
    directions: Array

    def minimum(self, basis: Array) -> tuple[float, Array, Array, Array] | None:
        """Return how far the minimum is below `value`, its δ and β, and an `inverse_root`; or None."""
        if not np.all(self.curvatures > 0):
            return None
        ratios = self.couplings / self.curvatures[:, None]
        hessian = self.hessian - self.directions.T @ (ratios.T @ self.couplings) @ self.directions
        if (root := inverse_root(hessian, basis)) is None:
            return None
        whitened = root @ (self.gradient + self.slopes @ ratios @ self.directions)
        delta, steps = -whitened @ root, self.slopes / self.curvatures
        fall = (steps @ self.slopes + whitened @ whitened) / 2
        return float(fall), delta, ratios @ (self.directions @ delta) - steps, root


class Lagrangian:
    """L for one problem.

    Attributes:
        table: The rows of positive weight.
        goals: For a classifier, two limits that every fit obeys, and then the problem's own quadratics.
            The limits are |w|² ≤ `most_support` and b² ≤ `most_intercept` + `intercept_per_effort` E.
        margins: Each row's m at the origin.
    """

    def __init__(self, table: EditTable, goals: Quadratics) -> None:
        self.table = table = table if np.all(table.caps > 0) else table.take(table.caps > 0)
        self.goals, self.margins = goals, table.margins(goals.origin)
        self._is_weight = np.append(np.ones(table.X.shape[1]), 0.0)
        self._largest = np.maximum(table.X.max(axis=0), -table.X.min(axis=0))
        self.intercept_per_effort = 0.0
        if table.loss in _MOST_SUPPORT:
            self.most_support, self.most_intercept, self.intercept_per_effort = _limits_of_any_fit(table)
            theta, parts = goals.origin, np.array([self._is_weight, 1 - self._is_weight])
            values = parts @ theta**2 - [self.most_support, self.most_intercept]
            limits = values, 2 * parts * theta, 2 * parts[:, None] * np.eye(len(theta)), [False, False]
            self.goals = Quadratics(*goals[:2], *map(np.concatenate, zip(limits, goals[2:], strict=True)))

    def effort_weight(self, multipliers: Multipliers) -> float:
        """Return λ: the price, less the part that pays for the limit on the intercept, rounded down."""
        return float(
            (1 - 4 * EPSILON) * multipliers.price - self.intercept_per_effort * np.sum(multipliers.mu[1:2])
        )

    def padded(self, *vectors: Array) -> list[Array]:
        """Return ω, then each vector, all with d + 1 entries of which the last is 0."""
        return [np.append(self.table.inverse_column_cost, 0.0), *(each * self._is_weight for each in vectors)]

    def expand(self, multipliers: Multipliers, rows: Parabolas) -> Expansion:
        """Return L as a quadratic around the origin."""
        table, goals, tau, mu = self.table, self.goals, multipliers.tau, multipliers.mu
        pi, alpha, k = rows.pi, rows.alpha, table.inverse_cost / self.effort_weight(multipliers)
        omega, v, w = self.padded(multipliers.v, goals.origin)
        vv, vw, ww = omega * v @ v, omega * v @ w, omega * w @ w
        scores, spread = table.margins(multipliers.v), k @ pi**2
        moves = k * (alpha * (alpha * vv / 2 + pi * vw) + pi**2 * ww / 2)
        terms = rows.value - alpha * scores - pi * self.margins - moves
        pulled = np.append(table.total(pi)[:-1], math.fsum(pi * table.signs))
        pulled += omega * (k @ (alpha * pi) * v + spread * w)
        own = 2 * tau * table.ridge * self._is_weight - spread * omega
        return Expansion(
            value=mu @ goals.values + table.ridge * (v + tau * w) @ w + np.sum(terms),
            gradient=mu @ goals.slopes + table.ridge * (v + 2 * tau * w) - pulled,
            hessian=np.tensordot(mu, goals.hessians, 1) + np.diag(own),
            slopes=rows.slope - scores - k * (alpha * vv + pi * vw),
            curvatures=rows.curvature - k * vv,
            couplings=(k * pi)[:, None],
            directions=(omega * v)[None],
        )

    def rounding(self, multipliers: Multipliers, rows: Parabolas) -> Expansion:
        """Bound the errors of `expand`: so many epsilons of each of its sums, with every term made positive.

        A sum over the rows that goes through BLAS, in any order, is allowed n more. Only the diagonal of the
        Hessian is returned, large enough to cover the rest.
        """
        table, goals, tau, mu = self.table, self.goals, multipliers.tau, multipliers.mu
        alpha, k = np.abs(rows.alpha), table.inverse_cost / self.effort_weight(multipliers)
        pi, (n, d) = np.abs(rows.pi) + tau * alpha, table.X.shape
        omega, v, w = self.padded(np.abs(multipliers.v), np.abs(goals.origin))
        vv, vw, ww = omega * v @ v, omega * v @ w, omega * w @ w
        margins, scores = table.margin_sizes(np.column_stack([goals.origin, multipliers.v])).T
        slopes, spread = rows.size + scores + k * (alpha * vv + pi * vw), k @ pi**2
        own = table.ridge * (v + 2 * tau * w)
        value = mu @ np.abs(goals.values) + own @ w + alpha @ slopes + pi @ margins + spread * ww
        pulled = np.append(pi.sum() * self._largest, 0.0) + omega * (k @ (alpha * pi) * v + spread * w)
        diagonal = mu @ np.abs(goals.hessians).sum(axis=2) + 2 * tau * table.ridge * self._is_weight
        unit = (d + len(mu) + 64) * EPSILON
        summed = unit + n * EPSILON
        # Σ π y is summed exactly, which leaves the rounding of π itself.
        gradient = unit * (mu @ np.abs(goals.slopes) + own) + summed * pulled + 16 * EPSILON * pi.sum()
        hessian = np.diag((d + 1) * summed * (diagonal + spread * omega))
        return Expansion(unit * value, gradient, hessian, unit * slopes, summed * rows.curvature, pi, v)

    def bound(self, multipliers: Multipliers) -> float:
        """Return a lower bound on risk + price E over all attacks that meet the goals; it may be -inf."""
        mu, v = np.maximum(multipliers.mu, 0.0), np.array(multipliers.v, dtype=float)
        mu[self.goals.is_risk] /= mu[self.goals.is_risk].sum()
        v[-1] *= self.table.has_intercept
        multipliers = multipliers._replace(mu=mu, v=v)
        is_priced = _LEAST_PRICE < self.effort_weight(multipliers) < np.inf
        if not (multipliers.tau > 0 and is_priced and self.goals.is_risk.any()):
            return -np.inf
        rows = PARABOLAS[self.table.loss](self.table, multipliers.tau, *multipliers.rows)
        if not np.isfinite(rows.pi @ rows.pi):
            return -np.inf
        if (found := self.expand(multipliers, rows)).minimum(self.goals.basis) is None:
            return -np.inf
        errors = self.rounding(multipliers, rows)
        found = found._replace(
            hessian=found.hessian - errors.hessian, curvatures=found.curvatures - errors.curvatures
        )
        if (least := found.minimum(self.goals.basis)) is None:
            return -np.inf
        # The fall is half the square of a norm of the gradient, which errors lengthen by their own norm.
        fall, _, _, root = least
        steps = errors.slopes / found.curvatures
        in_theta = errors.gradient + steps @ np.abs(found.couplings) @ np.abs(found.directions)
        error = math.sqrt(steps @ errors.slopes) + in_theta @ np.linalg.norm(root, axis=0)
        bound = found.value - errors.value - (1 + 1e-9) * (math.sqrt(2 * fall) + error) ** 2 / 2
        return float(bound) if np.isfinite(bound) else -np.inf


def inverse_root(hessian: Array, basis: Array) -> Array | None:
    """Return R with RᵀR the inverse of `hessian` within the basis, or None unless it is positive definite."""
    try:
        factor = cholesky(basis.T @ hessian @ basis, lower=True)
    except (LinAlgError, ValueError):
        return None
    return np.asarray(solve_triangular(factor, basis.T, lower=True, check_finite=False))


def _limits_of_any_fit(table: EditTable) -> tuple[float, float, float]:
    """Return (W, B, K) such that a classifier has |w|² ≤ W and b² ≤ B + K E after any attack.

    |w|² = Σ α p, to which a row can add only so much. For b, let c' be the lighter class's Σ c, and set aside
    the longest rows, of weight c'/5. If |b| passed |w·x| in all the others by log(8 Σc / c') + 1, one class
    would have Σ α ≥ 2c'/5 and the other less, although Σ α y = 0.
    """
    support = _MOST_SUPPORT[table.loss] * table.caps.sum()
    share = min(table.caps[table.signs == sign].sum() for sign in (-1, 1)) / table.caps.sum()
    squares = np.einsum("ij,ij->i", table.X, table.X)
    longest = np.quantile(squares, 1 - share / 5, weights=table.caps, method="inverted_cdf")
    intercept = math.sqrt(support * longest) + np.log(8 / share) + 1
    return support, 2 * intercept**2, 4 * support * table.inverse_cost.max() * table.inverse_column_cost.max()
