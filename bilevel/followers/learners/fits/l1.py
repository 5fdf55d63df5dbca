"""Fits with an ℓ1 penalty, by proximal Newton steps on a growing working set of columns.

Each step minimises a quadratic model plus the penalty exactly, by an active-set method. For the lasso the
model is the objective, so one step a working set is enough.

With `smoothing`, |w_j| becomes Huber's function: a parabola up to |w_j| = t_j. A column outside the model
then still has a derivative, which a local method can follow.
"""

from functools import cached_property

import numpy as np

from bilevel.arrays import Array
from bilevel.followers.learners.data import Data, by_row
from bilevel.followers.learners.design import Design
from bilevel.followers.learners.fits.active_set import minimise_with_l1
from bilevel.followers.learners.fits.descent import (
    ITERATIONS,
    STALLED,
    TOLERANCE,
    Descent,
    FitIterate,
    not_converged,
)
from bilevel.followers.learners.inverse import Inverse, invert
from bilevel.followers.learners.objective import TrainingObjective
from bilevel.followers.learners.solution import Solution
from bilevel.solvers.newton import NewtonStep, damped_newton

#: The least number of columns that join the working set at a time ("wide lasso" in
#: examples/benchmarks/learners.py).
_BATCH = 64
#: A zero weight is tied with the model if its gradient is within this share of the ℓ1 weight.
_TIED = 1e-9
#: Within this share, derivatives take the piece with it in the model. On the other, a step cannot see it.
_ENTERING = 1e-4


class L1Solution(Solution):
    """A minimiser under an ℓ1 penalty. Unless it is smoothed, derivatives keep its zeros at zero.

    Attributes:
        widths: The t_j of the smoothed penalty, in the shape of `inner`; else None.
    """

    widths: Array | None = None

    @property
    def penalty_gradient(self) -> Array:
        signs = _l1_gradient(self.inner, self.widths) * _penalised(self.design, self.inner)
        return super().penalty_gradient + self.objective.penalty.l1 * signs

    @cached_property
    def inverse(self) -> Inverse:
        return self._invert_on(self._tied(_ENTERING), self.hessian_weights)

    def free_directions(self) -> Array:
        tied, weights = self._tied(_TIED), self.least_hessian_weights()
        is_same = weights is self.hessian_weights and np.array_equal(tied, self._tied(_ENTERING))
        return (self.inverse if is_same else self._invert_on(tied, weights)).null

    def _tied(self, share: float) -> Array:
        """Mark the entries of `inner` in the model, and those whose gradient is near the limit."""
        is_near = np.abs(self.design.total(self.loss_gradients)) >= self.objective.l1 * (1 - share)
        return is_near | (self.inner != 0) | ~_penalised(self.design, self.inner) | (self.widths is not None)

    def _invert_on(self, chosen: Array, weights: Array) -> Inverse:
        if not chosen.any():
            return Inverse.of_root(np.zeros((chosen.size, 0)))
        hessian = _hessian(self.objective, self.design, weights, self.inner, chosen)
        if self.widths is not None:
            is_inside = (np.abs(self.inner) <= self.widths) & _penalised(self.design, self.inner)
            hessian.flat[:: len(hessian) + 1] += (self.objective.l1 / self.widths * is_inside).ravel()
        small = invert(hessian)
        root, null = (np.zeros((chosen.size, matrix.shape[1])) for matrix in small)
        root[chosen.ravel()], null[chosen.ravel()] = small
        return Inverse(root, null)


def fit_l1(
    objective: TrainingObjective,
    data: Data,
    design: Design,
    outputs: tuple[int, ...],
    warm: Solution | None,
    smoothing: float,
) -> L1Solution:
    """Minimise the objective. The parabolas of `smoothing` τ curve 1/τ times as much as the loss does."""
    descent = _ProximalDescent(objective, data, design)
    origin = descent.origin(outputs)
    unit = warm.smoothing_unit if isinstance(warm, L1Solution) and warm.widths is not None else None
    # A smoothed fit has no zeros, so it is a slow start for an exact one.
    is_cold = warm is None or (unit is not None and not smoothing)
    inner = origin if warm is None or is_cold else design.to_inner(warm.coef.T, warm.intercept)
    if smoothing:
        # The unit is that of the first fit, so that the penalty does not move with the data.
        unit = descent.threshold_sizes(origin) if unit is None else unit
        descent.widths = smoothing * unit
    with np.errstate(over="ignore", invalid="ignore"):  # The line search rejects an overflow.
        found = descent.run(inner) or descent.run(origin)
    if found is None:
        raise not_converged()
    inner, residual = found
    if outputs and design.fit_intercept:
        inner[-1] -= design.to_outer(inner)[1].mean()
    solution = L1Solution(objective, data, design, inner, design.scores(inner), residual)
    if smoothing:
        solution.widths, solution.smoothing_unit = descent.widths, unit
    return solution


class _ProximalDescent(Descent):
    widths: Array | None = None

    def run(self, inner: Array) -> tuple[Array, float] | None:
        """Return the minimiser and its residual, or None if the steps from `inner` do not get there."""
        self._l1 = self.objective.l1 * _penalised(self.design, inner)
        self._working = (inner != 0) | (self._l1 == 0) | (inner.size <= _BATCH or self.widths is not None)
        self._found: tuple[Array, float] | None = None
        self.last_decrement = np.inf
        damped_newton(self.iterate(inner), self._propose, ITERATIONS)
        return self._found

    def threshold_sizes(self, origin: Array) -> Array:
        """Return by how much the penalty would shrink each weight if its column stood alone."""
        _, y, weights = self.data
        curvature = self.loss.curvature(y if self.loss.is_residual else self.design.scores(origin), y)
        weights = weights * curvature.reshape(len(y), -1)[:, 0]
        spreads = np.append(self.design.spreads(weights), weights.sum())[: self.design.q]
        sizes = self.objective.l1 / np.where(spreads > 0, spreads, weights.sum())
        return by_row(sizes, np.ones(origin.shape))

    def _propose(self, at: FitIterate) -> NewtonStep[FitIterate] | None:
        w, l1, gradient = at.inner, self._l1, self.gradient(at)
        excess = np.abs(gradient + l1 * _l1_gradient(w, self.widths)) - l1 * (w == 0) * (self.widths is None)
        # An intercept's gradient is measured against the terms that cancel in it, two digits more strictly.
        excess /= np.where(l1 > 0, l1, 1e-2 * np.abs(at.loss_gradients).sum() or 1.0)
        if excess.max() <= TOLERANCE:
            self._found = w, max(float(excess.max()), 0.0)
            return None
        outside = np.flatnonzero((excess > TOLERANCE) & ~self._working)
        count = max(_BATCH, self._working.sum())
        self._working.flat[outside[np.argsort(-excess.flat[outside])[:count]]] = True
        step = self._step(at, gradient)
        moves = self.design.scores(step)
        decrement = -float(np.vdot(gradient, step) + np.vdot(l1, _l1_change(w, step, self.widths)))
        size = self.relative_size(at, moves)
        has_stalled = size < STALLED and not 0 < decrement < self.last_decrement / 4
        if not outside.size and (size <= TOLERANCE or has_stalled):
            self._found = w + step, size
            return None
        if decrement <= 0:  # The columns that joined were over the limit by rounding.
            return NewtonStep(0.0, lambda _: (self.iterate(w + step), 0.0))
        return self.line(at, step, moves, decrement)

    def _step(self, at: FitIterate, gradient: Array) -> Array:
        """Return the step to the minimiser of the quadratic model plus the penalty, on the working set."""
        chosen, weights = self._working, self.hessian_weights(at)
        hessian = _hessian(self.objective, self.design, weights, at.inner, chosen)
        w, l1, gradient = at.inner[chosen], self._l1[chosen], gradient[chosen]
        # Rounding in the scores reaches a gradient through the row weights.
        sizes = np.abs(at.scores).reshape(len(weights), -1).max(axis=1) + self.unit
        rounding = by_row(sizes**2, np.abs(weights)).sum()
        slack = TOLERANCE * l1 + 1e-15 * np.sqrt(hessian.diagonal() * rounding)
        step = np.zeros(at.inner.shape)
        if self.widths is None:
            step[chosen] = minimise_with_l1(hessian, gradient, w, l1, slack) - w
            return step
        # Huber's function is the least of |u| + (w - u)²/2t. Eliminating w leaves an ℓ1 problem in u.
        widths = self.widths[chosen]
        curvature, u = self.objective.l1 / widths, w - np.clip(w, -widths, widths) * (l1 > 0)
        inverse = invert(hessian + np.diag(curvature), is_regular=True)
        reduced = curvature[:, None] * inverse(hessian)
        slope = curvature * inverse(gradient + hessian @ (u - w))
        u = minimise_with_l1((reduced + reduced.T) / 2, slope, u, l1, slack)
        step[chosen] = inverse(curvature * (u - w) - gradient)
        return step


def _penalised(design: Design, inner: Array) -> Array:
    """Mark the entries of `inner` that are weights, not intercepts."""
    marks = np.zeros(inner.shape, dtype=bool)
    marks[: design.d] = True
    return marks


def _l1_gradient(w: Array, widths: Array | None) -> Array:
    return np.sign(w) if widths is None else np.clip(w / widths, -1, 1)


def _l1_change(w: Array, step: Array, widths: Array | None) -> Array:
    """Return |w + step| - |w|, or the same of Huber's function, with the digits of a small step."""
    before, after = _l1_gradient(w, widths), _l1_gradient(w + step, widths)
    rounding = 0.0 if widths is None else widths * (before + after) / 2
    return after * step + (after - before) * (w - rounding)


def _hessian(
    objective: TrainingObjective, design: Design, weights: Array, inner: Array, chosen: Array
) -> Array:
    """Return the Hessian of the smooth terms in the `chosen` entries of `inner`."""
    K = inner[0].size
    is_used = np.any(chosen.reshape(design.q, K), axis=1)
    hessian = design.columns(np.flatnonzero(is_used[: design.d])).moments(weights)
    diagonal = np.zeros(inner.shape)
    diagonal[: design.d] = objective.penalty_curvature(design, inner)
    hessian.flat[:: len(hessian) + 1] += diagonal[is_used].ravel()
    if K > 1 and design.fit_intercept:
        # A shift common to all intercepts changes no probability, so any curvature will do for it.
        hessian[-K:, -K:] += hessian.diagonal()[-K:].mean() / K
    kept = chosen[is_used].ravel()
    return hessian if kept.all() else hessian[np.ix_(kept, kept)]
