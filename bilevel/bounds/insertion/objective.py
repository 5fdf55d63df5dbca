"""How high inserted rows can take the learner's objective on the clean rows.

Let F = L + P be that objective, with L the sum of the losses and P(w) = l1 |w|₁ + l2 |w|²/2. The attacked fit
θ minimises F plus the new rows' losses, which are at least 0 and convex. So for any model θ',

    F(θ) + l2 |w - w'|²/2  ≤  F(θ') + the most that the new rows can lose at θ'  =:  U(θ').

The argument is that of Steinhardt, Koh and Liang (2017), with the penalty's curvature added. Since
|w|² + |w - w'|² ≥ |w'|²/2, it also gives L(θ) ≤ U(θ') - l2 |w'|²/4.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import cvxpy as cp
import numpy as np

from bilevel import solvers
from bilevel.arrays import Array
from bilevel.bounds.base import EPSILON
from bilevel.bounds.insertion.regions import RowRegion
from bilevel.followers.learners.losses import Loss

#: θ' is sought on a sample of about this many entries of X, and at least `_LEAST_ROWS` rows.
_SAMPLE, _LEAST_ROWS = 100_000, 2000


class Option(NamedTuple):
    """A place for a group's rows: with (x, shift) in the region, the loss is ℓ(w·x + b - shift, label)."""

    group: int
    region: int
    label: float


@dataclass(frozen=True, eq=False)
class Insertion:
    """Clean rows, a learner, and groups of new rows that may each take any of the group's options.

    Attributes:
        scales: What each entry of θ = (w, b) is multiplied by in the penalty.
        group_weights: The total sample weight of each group.
    """

    loss: Loss
    X: Array
    y: Array
    weights: Array
    l1: float
    l2: float
    scales: Array
    has_intercept: bool
    regions: list[RowRegion]
    options: list[Option]
    group_weights: Array

    def witnesses(self, theta: Array, seconds: float | None) -> list[Array]:
        """Return for each region the evidence of its lowest and its highest score."""
        direction = np.append(theta[:-1], -1.0)
        return [
            np.array([region.witness(side * direction, seconds) for side in (1, -1)])
            for region in self.regions
        ]

    def ceiling(self, theta: Array, witnesses: list[Array], share: float = 1.0) -> float:
        """Return at least U(θ'), with only this share of l2 in it. It may be infinite."""
        w, b, direction = theta[:-1], theta[-1] * self.has_intercept, np.append(theta[:-1], -1.0)
        ranges = [
            (region.least(direction, lowest), -region.least(-direction, highest))
            for region, (lowest, highest) in zip(self.regions, witnesses, strict=True)
        ]
        groups, places, labels = map(np.array, zip(*self.options, strict=True))
        (lower, upper), most = np.array(ranges)[places].T, np.zeros(len(self.group_weights))
        if not np.isfinite([lower, upper]).all():
            return np.inf
        np.maximum.at(
            most, groups, self._most(lower + b, upper + b, np.abs(lower) + np.abs(upper) + abs(b), labels)
        )
        scores, penalised = self.X @ w + b, self.scales * np.append(w, b)
        clean = self._most(scores, scores, np.abs(self.X) @ np.abs(w) + abs(b), self.y)
        penalty = self.l1 * np.abs(penalised).sum() + share * self.l2 * penalised @ penalised / 2
        total = np.sum(self.weights * clean) + self.group_weights @ most + penalty
        return float(total * (1 + 1e-12)) if total >= 0 else np.inf

    def best_model(self, share: float, seconds: float | None) -> Array | None:
        """Return the θ' that about minimises `ceiling`, or None if no solver can take the loss."""
        count = max(_LEAST_ROWS, _SAMPLE // self.X.shape[1])
        some = self
        if len(self.X) > count:
            rows = np.random.default_rng(0).choice(len(self.X), count, replace=False)
            some = replace(
                self, X=self.X[rows], y=self.y[rows], weights=self.weights[rows] * len(self.X) / count
            )
        theta, most = cp.Variable(len(self.scales)), cp.Variable(len(self.group_weights))
        ends, constraints = (
            cp.Variable((2, len(self.regions))),
            [] if self.has_intercept else [theta[-1] == 0],
        )
        for place, region in enumerate(self.regions):
            for end, side in zip(ends, (1, -1), strict=True):
                least, held = region.dual_bound(side * cp.hstack([theta[:-1], -np.ones(1)]))
                constraints += [side * (end[place] - theta[-1]) <= least, *held]
        groups, places, labels = map(np.array, zip(*self.options, strict=True))
        constraints += [self.loss.expression(end[places], labels) <= most[groups] for end in ends]
        objective = some.objective(theta, share) + self.group_weights @ most
        problem = cp.Problem(cp.Minimize(objective), constraints)
        if problem.is_dcp() and solvers.solve(problem, seconds=seconds, accuracy=1e-8).is_solved:
            return np.asarray(theta.value * np.append(np.ones(theta.size - 1), self.has_intercept))
        return None

    def objective(self, theta: cp.Expression, share: float = 1.0) -> cp.Expression:
        """Return F in cvxpy, with this share of l2."""
        penalised = cp.multiply(self.scales, theta)
        total = self.weights @ self.loss.expression(self.X @ theta[:-1] + theta[-1], self.y)
        total += self.l1 * cp.norm1(penalised) if self.l1 else 0.0
        return total + (share * self.l2 / 2 * cp.sum_squares(penalised) if self.l2 else 0.0)

    def _most(self, lower: Array, upper: Array, sizes: Array, labels: Array) -> Array:
        """A convex loss is greatest at an end of the range of scores, which is widened by their rounding."""
        error = (len(self.scales) + 32) * EPSILON * (sizes + np.abs(labels))
        return np.asarray(
            np.maximum(self.loss.value(lower - error, labels), self.loss.value(upper + error, labels))
        )
