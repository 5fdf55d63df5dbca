"""Iterative fits that take each step for a whole batch of small problems.

They only screen sets for a refit. The table "Every set" of examples/benchmarks/discrete.py needs them: with
one fit at a time, its cases take far longer or are not proved.
"""

import numpy as np

from bilevel.arrays import Array
from bilevel.expressions.values import dense
from bilevel.followers.learners.influence import Influence, solve_batch
from bilevel.modelling.switches.learner_rows import SwitchedRows
from bilevel.modelling.switches.switches import incidence

#: A fit is given up after this many steps.
_MOST_STEPS = 60
#: Newton's method stops at a step that moves no score by more than this.
_LAST_MOVE = 1e-6
#: The interior-point method stops at this gap and residual, for unit weights; a smaller gap is a breakdown.
_GAP, _RESIDUAL, _LEAST_GAP = 1e-12, 1e-8, 1e-15
#: Each of its steps aims at this share of the gap, and goes this share of the way to the boundary.
_CENTRING, _TO_BOUNDARY = 0.05, 0.95


class BatchedFits:
    """Each method takes B sets of switches to the changes in θ, shape (B, p); NaN where a fit has failed."""

    def __init__(self, rows: SwitchedRows, influence: Influence) -> None:
        self._rows, self._base, self._U, self._basis = rows, rows.base, influence.rows, influence.basis
        self._penalty = influence.penalty
        self._slope = rows.learner.ridge * rows.base.coef @ influence.basis[: len(rows.base.coef)]
        self._products = (self._U[:, :, None] * self._U[:, None, :]).reshape(len(self._U), -1)

    @np.errstate(all="ignore")
    def newton(self, sets: Array) -> Array:
        """A step that moves a score by δ is cut to log(1 + δ), under which a self-concordant loss falls."""
        (y, weights), base, U = self._data(sets), self._base, self._U
        phi, going = np.zeros((len(sets), U.shape[1])), np.arange(len(sets))
        for _ in range(_MOST_STEPS):
            scores, labels = (base.scores + phi[going] @ U.T).ravel(), y[going].ravel()
            gradients, curvatures = (
                weights[going] * part(scores, labels).reshape(len(going), -1)
                for part in (base.loss.derivative, base.loss.curvature)
            )
            step = -solve_batch(self._hessians(curvatures), self._gradients(phi[going], gradients))
            moved = np.abs(step @ U.T).max(axis=1) + np.finfo(float).tiny
            phi[going] += step * (np.log1p(moved) / moved)[:, None]
            if not (going := going[moved > _LAST_MOVE]).size:
                break
        phi[going] = np.nan
        return phi @ self._basis.T

    @np.errstate(all="ignore")
    def svm(self, sets: Array) -> Array:
        """A primal-dual interior-point method for w, then the middle of the interval of best intercepts."""
        (y, weights), scores, U = self._data(sets), self._base.scores, self._U
        # A dropped row becomes one that is far beyond the margin and that φ does not move.
        sign, lead = y * (weights > 0), np.where(weights > 0, y * scores - 1, 1.0)
        unit, phi = weights.max(), np.zeros((len(y), U.shape[1]))
        alpha = beta = np.where(weights > 0, weights, unit) / 2
        hinge = np.maximum(-lead, 0) + 1
        slack, going, done = lead + hinge, np.arange(len(y)), np.full(phi.shape, np.nan)
        for _ in range(_MOST_STEPS):
            gap = np.mean(alpha * slack + beta * hinge, axis=1, keepdims=True)
            residual = self._gradients(phi, -alpha * sign)
            is_done = (gap[:, 0] < _GAP * unit) & (np.abs(residual).max(axis=1) < _RESIDUAL * np.sqrt(unit))
            done[going[is_done]] = phi[is_done]
            if not (goes_on := ~is_done & (gap[:, 0] > _LEAST_GAP * unit)).any():
                break
            state = going, phi, alpha, beta, hinge, slack, sign, lead, gap, residual
            going, phi, alpha, beta, hinge, slack, sign, lead, gap, residual = (
                part[goes_on] for part in state
            )
            target, curvatures = _CENTRING * gap, 1 / (slack / alpha + hinge / beta)
            misfit = target / alpha - target / beta - lead - sign * (phi @ U.T)
            step = solve_batch(
                self._hessians(curvatures * sign**2), curvatures * misfit * sign @ U - residual, 0.0
            )
            change = curvatures * (misfit - sign * (step @ U.T))
            pairs = (
                (alpha, change),
                (beta, -change),
                (hinge, (target + hinge * change) / beta - hinge),
                (slack, (target - slack * change) / alpha - slack),
            )
            fastest = np.max([(-delta / value).max(axis=1) for value, delta in pairs], axis=0)
            length = 1 / np.maximum(1.0, fastest / _TO_BOUNDARY)[:, None]
            phi = phi + length * step
            alpha, beta, hinge, slack = (value + length * delta for value, delta in pairs)
        steps = done @ self._basis.T
        if self._rows.learner.fit_intercept:
            steps[:, -1] += _middle_intercepts(y - scores - done @ U.T, y, weights)
        steps[((np.abs(y) != 1) & (weights > 0)).any(axis=1)] = np.nan
        return steps

    def _data(self, sets: Array) -> tuple[Array, Array]:
        """Return each set's labels and weights, shape (B, n)."""
        rows, chosen = self._rows, incidence(sets, self._rows.count)
        _, y, weights = self._base.data
        return y + dense(chosen @ rows.labels.T), weights + dense(chosen @ rows.weights.T)

    def _gradients(self, phi: Array, of_rows: Array) -> Array:
        return of_rows @ self._U + phi @ self._penalty + self._slope

    def _hessians(self, of_rows: Array) -> Array:
        return (of_rows @ self._products).reshape(-1, *self._penalty.shape) + self._penalty


def _middle_intercepts(kinks: Array, y: Array, weights: Array) -> Array:
    """Return the middle of the shifts that minimise the hinge loss, whose rows have these kinks."""
    order = np.argsort(kinks, axis=1)
    # The slope starts at minus the positive rows' weight, and each row's kink adds its own.
    positive = np.sum(weights * (y > 0), axis=1, keepdims=True)
    slopes = np.cumsum(np.take_along_axis(weights, order, 1), axis=1) - positive
    ends = np.stack([np.argmax(slopes > side * _GAP * weights.max(), axis=1) for side in (-1, 1)], axis=1)
    return np.take_along_axis(kinks, np.take_along_axis(order, ends, 1), 1).mean(axis=1)
