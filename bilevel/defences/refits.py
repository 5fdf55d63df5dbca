"""Defences that fit the learner to judge its rows."""

from typing import Any

import cvxpy as cp
import numpy as np

from bilevel.arrays import Array
from bilevel.defences.base import (
    Defence,
    groups_of,
    new_labels,
    read_pair,
    threshold,
    training_data,
    without_worst,
)
from bilevel.expressions.derivatives import gradient_at
from bilevel.followers.learners import Learner, Solution
from bilevel.followers.learners.data import Data

_MOST_TRIMS = 100
_REJECTION_ROUNDS = 10
# A kink in the loss is rounded off by this much, since there a row's weight has no first-order effect.
_SMOOTHING = 0.1


class Trim(Defence):
    """TRIM (Jagielski et al. 2018): fit, keep the rows of least loss, and repeat until the choice stays.

    With equal weights no round raises the learner's objective on the kept rows: it ends at a local minimum.
    Rows far out can draw a regression through themselves, so there it also starts from the most central half.
    """

    def keep(self, model: Learner) -> Array:
        return self._trim(model, training_data(model))[0]

    def constraints(
        self, model: Learner, X: cp.Expression, y: Any, *, inserted: int = 0
    ) -> list[cp.Constraint] | None:
        data, labels = training_data(model), new_labels(model, X, y)
        _, fit = self._trim(model, data)
        rows = len(data.y)
        limit = threshold(_misfit(model, fit)[: rows - inserted], round(self.share * rows))
        scores = X @ fit.coef.T + np.broadcast_to(fit.intercept, (X.shape[0], *fit.intercept.shape))
        if model.classes is not None and len(model.classes) == 2:
            return [-cp.multiply(labels, scores) <= limit]
        if model.row_loss.is_residual:
            scores, labels = scores - labels, np.zeros(labels.shape)
        if isinstance(labels, cp.Expression):
            return None
        passes = model.row_loss.expression(scores, labels) <= limit
        return [passes] if passes.is_dcp() else None

    def _trim(self, model: Learner, data: Data) -> tuple[Array, Solution]:
        starts = [np.ones(len(data.y), dtype=bool)]
        if model.classes is None:
            starts.append(_central_half(data))
        ends = (self._concentrate(model, data, keep) for keep in starts)
        return min(ends, key=lambda end: end[1].data.weights @ end[1].loss.value(end[1].scores, data.y))

    def _concentrate(self, model: Learner, data: Data, keep: Array) -> tuple[Array, Solution]:
        groups, count = groups_of(model, data.y), round(self.share * len(data.y))
        fit = model.fit_arrays(data.X, data.y, data.weights * keep)
        for _ in range(_MOST_TRIMS):
            chosen = without_worst(_misfit(model, fit), count, groups)
            if np.array_equal(chosen, keep):
                break
            keep, fit = chosen, model.fit_arrays(data.X, data.y, data.weights * chosen, warm=fit)
        return keep, fit


def _central_half(data: Data) -> Array:
    """Return the rows nearest to the median, with features and response in units of their deviations."""
    table = np.column_stack([data.X, data.y])
    spreads = table.std(axis=0)
    distances = np.linalg.norm((table - np.median(table, axis=0)) / np.where(spreads > 0, spreads, 1), axis=1)
    return np.asarray(distances <= np.median(distances[data.weights > 0]))


def _misfit(model: Learner, fit: Solution) -> Array:
    """Rank rows as their losses do. The margin also orders those whose hinge loss is 0."""
    is_binary = model.classes is not None and len(model.classes) == 2
    return -fit.data.y * fit.scores if is_binary else fit.loss.value(fit.scores, fit.data.y)


class RejectOnNegativeImpact(Defence):
    """RONI (Nelson et al. 2008): remove the rows that raise the loss on `trusted = (X, y)` the most.

    A row's impact is the derivative of that loss in its weight, which costs one fit for all rows where
    leaving each out would cost one fit a row. Rows go in ten rounds, with a refit between, so that poison
    which other poison hides is found too. A row that lowers the loss is never removed.
    """

    def __init__(self, share: float = 0.05, *, trusted: tuple[Any, Any]) -> None:
        super().__init__(share)
        self.trusted = read_pair(trusted, "trusted")

    def keep(self, model: Learner) -> Array:
        X, y, weights = training_data(model)
        loss, groups = model.loss(*self.trusted), groups_of(model, y)
        smoothing = _SMOOTHING if model.smoothing_schedule else 0.0
        keep, fit = np.ones(len(y), dtype=bool), None
        for count in np.unique(np.linspace(0, self.share * len(y), _REJECTION_ROUNDS + 1).round())[1:]:
            fit = model.fit_arrays(X, y, weights * keep, warm=fit, smoothing=smoothing)
            slope = gradient_at(loss, {model.coef: fit.coef, model.intercept: fit.intercept})
            cotangent = np.concatenate([np.ravel(slope[variable]) for variable in model.variables])
            harm = np.where(keep, weights * fit.sensitivity.pull(cotangent, X=False, y=False).weights, np.inf)
            keep = without_worst(harm, int(count), groups) | (harm <= 0)
        return keep
