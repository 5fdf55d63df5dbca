"""Maximise a classifier's bound, which is concave in the multipliers, by a barrier method.

The barriers keep μ positive, each π within (0, τc), and L convex. By Cauchy and Schwarz it is convex if each
row's e = curvature - k|v|² is positive, and so is

    M = Σ μ ∇²f + 2τ I - q diag(ω),    where q = Σ k π² curvature / e.

Nothing here needs to be trusted: `Lagrangian.bound` checks the result.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import expit

from bilevel.arrays import Array
from bilevel.bounds.free.lagrangian import Lagrangian, Multipliers, inverse_root
from bilevel.bounds.free.newton import BarrierPoint, newton_step
from bilevel.bounds.free.parabolas import PARABOLAS, least_logistic_curvature
from bilevel.solvers.newton import NewtonStep, damped_newton


@dataclass(frozen=True)
class Barrier:
    """The search for the best bound on risk + `price` E over the attacks with E ≤ `budget`.

    In its iterates, `Multipliers.rows` are π and, for the hinge, the curvature.
    """

    lagrangian: Lagrangian
    price: float
    budget: float

    def start(self) -> BarrierPoint | None:
        """Return a point well inside the barriers."""
        lagrangian, table, goals, price = (
            self.lagrangian,
            self.lagrangian.table,
            self.lagrangian.goals,
            self.price,
        )
        omega, w = lagrangian.padded(goals.origin)
        # The weights may be 0 at the origin, so they count as long enough to give margins of about 1.
        length = np.linalg.norm(w) + 1 / (np.sqrt(np.mean(table.sample**2)) or 1.0)
        sizes = np.abs(goals.values) + np.linalg.norm(goals.slopes, axis=1) * length
        if self.budget < np.inf:
            price = 2 * price + (sizes[goals.is_risk][0] or 1.0) / (10 * self.budget)
        # As for a fit, π = τα with Σ α y = 0, and v = -τθ.
        alpha = table.caps * (0.01 + 0.98 * expit((table.loss == "hinge") - lagrangian.margins))
        totals = np.where(table.signs > 0, alpha @ (table.signs > 0), alpha @ (table.signs < 0))
        alpha *= totals.min() / totals
        spread = omega.max() * table.inverse_cost @ alpha**2 + np.max(table.inverse_cost * table.caps) * (
            omega * w @ w
        )
        tau = price / (2 * spread)
        mu = np.where(
            goals.is_risk, 1 / goals.is_risk.sum(), tau * alpha.sum() / (len(sizes) * sizes + 1e-300)
        )
        mu[1] = min(mu[1], price / (8 * lagrangian.intercept_per_effort))
        mu[0] -= min(np.linalg.eigvalsh(np.tensordot(mu, goals.hessians, 1))[0], 0)
        v = -tau * np.append(w[:-1], goals.origin[-1] * table.has_intercept)
        return self.at(
            Multipliers(price, v, tau, mu, np.array([tau * alpha, 4 * tau / table.caps])), alpha, np.inf
        )

    def resume(self, earlier: BarrierPoint, weight: float) -> BarrierPoint | None:
        """Return the iterate of a problem with fewer goals, with small weights on the new ones."""
        goals, mu = self.lagrangian.goals, earlier.multipliers.mu
        values = goals.at(earlier.theta)[0]
        excess = np.where(goals.is_risk, np.maximum(np.ptp(values[goals.is_risk]), weight), np.abs(values))
        mu = np.append(mu, 0.1 * weight / excess[len(mu) :])
        mu[goals.is_risk] /= mu[goals.is_risk].sum()
        return self.at(earlier.multipliers._replace(mu=mu), earlier.alpha, weight) or self.start()

    def centre(
        self, iterate: BarrierPoint, weight: float, stop: Callable[[BarrierPoint], bool]
    ) -> BarrierPoint:
        """Return about the maximum of the value plus `weight` times the barriers."""

        def propose(here: BarrierPoint) -> NewtonStep[BarrierPoint] | None:
            if stop(here):
                return None
            room = here.multipliers.price - self.price
            try:
                step, decrement = newton_step(
                    self.lagrangian, here, self._matrices, weight, self.budget, room
                )
            except np.linalg.LinAlgError:
                return None

            def shifted(length: float) -> Multipliers:
                pairs: Iterable[Any] = zip(here.multipliers, step, strict=False)
                return Multipliers(*(a + length * b for a, b in pairs))

            def move(length: float) -> tuple[BarrierPoint, float]:
                if (there := self.at(shifted(length), here.alpha, 1e-2 * weight)) is None:
                    return here, np.inf
                return there, here.value - there.value + weight * (here.barriers - there.barriers)

            inside = (t for t in 0.7 ** np.arange(50) if self._barriers(shifted(1.05 * t)) is not None)
            if not decrement > 0.3 * weight or (longest := next(inside, None)) is None:
                return None
            return NewtonStep(decrement, move, longest)

        return damped_newton(iterate, propose, 40)[0]

    def at(self, multipliers: Multipliers, alpha: Array, tolerance: float) -> BarrierPoint | None:
        """Minimise L by Newton's method from `alpha`; None outside the barriers."""
        lagrangian, table, c = self.lagrangian, self.lagrangian.table, self.lagrangian.table.caps
        if (inside := self._barriers(multipliers)) is None:
            return None
        for _ in range(30):
            rows = PARABOLAS[table.loss](table, multipliers.tau, *self._rows(multipliers, alpha))
            if table.loss == "logistic":
                r, x = rows.pi / (multipliers.tau * c), alpha / c
                rows = rows._replace(curvature=multipliers.tau / c * (r + x - 2 * r * x) / (x * (1 - x)) ** 2)
            expansion = lagrangian.expand(multipliers, rows)
            if (least := expansion.minimum(lagrangian.goals.basis)) is None:
                return None
            fall, delta, beta, _ = least
            if table.loss == "hinge":
                alpha = rows.alpha + beta
                break
            # A step in the margin keeps α within its range.
            step = np.clip(beta * c / (alpha * (c - alpha)), -1.5, 1.5)
            alpha = c * expit(np.clip(np.log(alpha / (c - alpha)) + step, -100, 25))
            if np.abs(step).max() < (0.5 if expansion.curvatures @ beta**2 < tolerance else 1e-6):
                break
        owed = (multipliers.price - self.price) * self.budget if self.budget < np.inf else 0.0
        return BarrierPoint(
            multipliers, lagrangian.goals.origin + delta, alpha, expansion.value - fall - owed, *inside
        )

    def certified(self, iterate: BarrierPoint) -> Multipliers:
        """Return the multipliers as `Lagrangian.bound` takes them, which needs α more exactly than we do."""
        iterate = self.at(iterate.multipliers, iterate.alpha, 0.0) or iterate
        return iterate.multipliers._replace(rows=self._rows(iterate.multipliers, iterate.alpha))

    def _rows(self, multipliers: Multipliers, alpha: Array) -> Array:
        table, pi = self.lagrangian.table, multipliers.rows[0]
        if table.loss == "hinge":
            return multipliers.rows
        rest = table.caps - alpha
        return np.array([np.log(rest / alpha), (pi - multipliers.tau * alpha) * table.caps / (alpha * rest)])

    def _barriers(self, multipliers: Multipliers) -> tuple[float, Array] | None:
        """Return `BarrierPoint.barriers` and `BarrierPoint.root`, or None outside the barriers."""
        table, (price, v, tau, mu, (pi, curvature), *_) = self.lagrangian.table, multipliers
        effort_weight, room = self.lagrangian.effort_weight(multipliers), tau * table.caps - pi
        positive = np.append(mu, price - self.price) if self.budget < np.inf else mu
        if not min(pi.min(), room.min(), positive.min(), effort_weight) > 0:
            return None
        if table.loss == "logistic":
            curvature = tau / table.caps * least_logistic_curvature(pi / (tau * table.caps))
        k, basis = table.inverse_cost / effort_weight, self.lagrangian.goals.basis
        if not (spare := curvature - k * table.inner(v[:-1], v[:-1])).min() > 0:
            return None
        factors = np.concatenate([[tau, np.sum(k * pi**2 * curvature / spare)], mu])
        if (root := inverse_root(np.tensordot(factors, self._matrices, 1), basis)) is None:
            return None
        logs = np.mean(np.log(pi) + np.log(room) + np.log(spare)) + np.mean(np.log(positive))
        return logs - 2 * np.mean(np.log(np.diag(root @ basis))), root

    @cached_property
    def _matrices(self) -> Array:
        """The derivatives of M in τ, q and μ."""
        omega, ones = self.lagrangian.padded(np.ones(len(self.lagrangian.goals.origin)))
        return np.concatenate([[np.diag(2 * ones), np.diag(-omega)], self.lagrangian.goals.hessians])
