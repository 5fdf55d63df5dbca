"""The fit of a `RowProblem` with no unit chosen, in the form that the bounds use."""

from typing import NamedTuple

import numpy as np
from scipy.special import expit

from bilevel.arrays import Array
from bilevel.bounds.rows.absorption import Absorption, absorptions
from bilevel.bounds.rows.levels import Levels
from bilevel.bounds.rows.logistic import curvature
from bilevel.bounds.rows.quadratic import QuadraticChange
from bilevel.bounds.rows.statement import RowProblem
from bilevel.bounds.rows.subset_sums import Work
from bilevel.followers.learners.influence import Influence, RowChanges


class CleanFit(NamedTuple):
    """The objective to second order. That of least squares is halved, so its Hessian weights are the wᵢ.

    Attributes:
        theta: The coefficients that are `is_kept`, then those of any effects that were made dense.
        residuals: Minus each row's weighted ℓ′.
    """

    influence: Influence
    changes: RowChanges
    theta: Array
    is_kept: Array
    scores: Array
    residuals: Array
    levels: Levels | None = None

    def contrast(self, function: Array) -> Array:
        """Return the slope of a risk or a goal in `theta`."""
        slope = function[:-1][self.is_kept]
        return np.pad(slope, (0, len(self.theta) - len(slope)))


def clean_fit(problem: RowProblem, X: Array, y: Array, *, may_absorb: bool) -> CleanFit | None:
    """Return the fit; None if it has no parameter, or a row that may count would determine one more."""
    if may_absorb and problem.loss == "squared" and problem.only_drops:
        return _best_absorbed(problem, X, y)
    if problem.loss == "squared":
        influence = Influence(X, problem.weights, intercept=problem.intercept, ridge=problem.ridge / 2)
        fit = _squared_fit(problem, y, influence, np.ones(len(influence.basis), dtype=bool))
    else:
        fit = _logistic_fit(problem, X, y)
    if fit.influence.null.size:
        counted = _with_intercept(problem, X[np.union1d(np.flatnonzero(problem.weights), problem.rows)])
        if not fit.influence.determines(counted).all():
            return None
    return fit if fit.influence.rank else None


def _best_absorbed(problem: RowProblem, X: Array, y: Array) -> CleanFit | None:
    """Return the way to write the fit in which the most units can go before half of the curvature does."""

    def fitted(way: Absorption) -> CleanFit:
        influence = Influence(way.design, way.weights, effects=way.absorbed)
        fit = _squared_fit(problem, y, influence, way.is_kept)
        if way.shared is None:
            return fit
        return fit._replace(levels=Levels(influence, way.shared, y - fit.scores, units, problem.count))

    def reach(fit: CleanFit) -> tuple[int, float]:
        change = QuadraticChange(fit.influence, fit.changes, problem.depth, Work(0), fit.levels)
        return change.typical, np.nan_to_num(change.left(change.typical))

    is_free, units = np.count_nonzero(problem.functions[:, :-1], axis=0) == 0, problem.unit_of_row
    ways = absorptions(_with_intercept(problem, X), is_free, problem.weights, problem.effects, units)
    return max((fit for fit in map(fitted, ways) if fit.influence.rank), key=reach, default=None)


def _squared_fit(problem: RowProblem, y: Array, influence: Influence, is_kept: Array) -> CleanFit:
    (theta, residuals), weights = influence.fit(y), influence.weights[problem.rows]
    # A row with a parameter of its own has lost its weight, and so has nothing to drop.
    steps = np.maximum(problem.weight_steps, -weights)
    gradients = -steps * residuals[problem.rows] - (weights + steps) * problem.label_steps
    changes = RowChanges(problem.count, problem.units, problem.rows, gradients, steps)
    return CleanFit(influence, changes, theta, is_kept, y - residuals, influence.weights * residuals)


def _logistic_fit(problem: RowProblem, X: Array, y: Array) -> CleanFit:
    theta, weights, rows, steps = (
        np.asarray(problem.point),
        problem.weights,
        problem.rows,
        problem.weight_steps,
    )
    scores = _with_intercept(problem, X) @ theta
    curvatures, residuals = curvature(scores), (1 + y) / 2 * expit(-scores) - (1 - y) / 2 * expit(scores)
    influence = Influence(X, weights * curvatures, intercept=problem.intercept, ridge=problem.ridge)
    gradients = -steps * residuals[rows] - (weights[rows] + steps) * problem.label_steps / 2
    changes = RowChanges(problem.count, problem.units, rows, gradients, steps * curvatures[rows])
    is_kept = np.ones(len(theta), dtype=bool)
    return CleanFit(influence, changes, influence.spanned(theta), is_kept, scores, weights * residuals)


def _with_intercept(problem: RowProblem, X: Array) -> Array:
    return np.column_stack([X, np.ones(len(X))]) if problem.intercept else X
