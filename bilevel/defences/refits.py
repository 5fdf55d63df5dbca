"""Defences that fit the learner to judge its rows."""

from typing import Any

import cvxpy as cp
import numpy as np

from bilevel.arrays import Array, Point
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
from bilevel.expressions.values import current_values
from bilevel.followers.learners import Solution, TableModel, as_learner
from bilevel.followers.learners.data import Data
from bilevel.followers.learners.response import FitResponse

_MOST_TRIMS = 100
_REJECTION_ROUNDS = 10
# A kink in the loss is rounded off by this much, since there a row's weight has no first-order effect.
_SMOOTHING = 0.1


class _Refitter:
    """Fits a learner to subsets of its rows, each time from the last fit."""

    def __init__(self, model: TableModel) -> None:
        self.data, self._point = training_data(model), current_values(model.inputs)
        self.weights = cp.Variable(len(self.data.y))
        self.model = model.reweighted(self.weights)
        self._last: FitResponse | None = None

    def point(self, keep: Array) -> Point:
        return self._point | {self.weights: self.data.weights * keep}

    def fit(self, keep: Array, smoothing: float = 0.0) -> FitResponse:
        self._last = self.model.respond(self.point(keep), warm=self._last, smoothing=smoothing)
        return self._last


class Trim(Defence):
    """TRIM (Jagielski et al. 2018): fit, keep the rows of least loss, and repeat until the choice stays.

    With equal weights no round raises the learner's objective on the kept rows: it ends at a local minimum.
    Rows far out can draw a regression through themselves, so there it also starts from the most central half.
    """

    def keep(self, model: TableModel) -> Array:
        return self._trim(model)[0]

    def constraints(
        self, model: TableModel, X: cp.Expression, y: Any, *, inserted: int = 0
    ) -> list[cp.Constraint] | None:
        fit, labels, rows = self._trim(model)[1], new_labels(model, X, y), model.training_rows
        if as_learner(model) is None:  # A kernel's scores are not linear in the row.
            return None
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

    def _trim(self, model: TableModel) -> tuple[Array, Solution]:
        refitter = _Refitter(model)
        starts = [np.ones(model.training_rows, dtype=bool)]
        if model.classes is None:
            starts.append(_central_half(refitter.data))
        ends = (self._concentrate(refitter, keep) for keep in starts)
        return min(
            ends, key=lambda end: end[1].data.weights @ end[1].loss.value(end[1].scores, end[1].data.y)
        )

    def _concentrate(self, refitter: _Refitter, keep: Array) -> tuple[Array, Solution]:
        groups, count = groups_of(refitter.model, refitter.data.y), round(self.share * len(keep))
        fit = refitter.fit(keep).solution
        for _ in range(_MOST_TRIMS):
            chosen = without_worst(_misfit(refitter.model, fit), count, groups)
            if np.array_equal(chosen, keep):
                break
            keep, fit = chosen, refitter.fit(chosen).solution
        return keep, fit


def _central_half(data: Data) -> Array:
    """Return the rows nearest to the median, with features and response in units of their deviations."""
    table = np.column_stack([data.X, data.y])
    spreads = table.std(axis=0)
    distances = np.linalg.norm((table - np.median(table, axis=0)) / np.where(spreads > 0, spreads, 1), axis=1)
    return np.asarray(distances <= np.median(distances[data.weights > 0]))


def _misfit(model: TableModel, fit: Solution) -> Array:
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

    def keep(self, model: TableModel) -> Array:
        refitter = _Refitter(model)
        _, y, weights = refitter.data
        loss, groups = refitter.model.loss(*self.trusted), groups_of(model, y)
        keep = np.ones(len(y), dtype=bool)
        for count in np.unique(np.linspace(0, self.share * len(y), _REJECTION_ROUNDS + 1).round())[1:]:
            fit = refitter.fit(keep, _SMOOTHING if model.smoothing_schedule else 0.0)
            slope = gradient_at(loss, refitter.point(keep) | fit.values)
            cotangent = np.concatenate([np.ravel(slope[variable]) for variable in fit.values])
            # A kernel's own scale may depend on the weights.
            total = fit.pull(cotangent)[refitter.weights] + slope.get(refitter.weights, 0.0)
            harm = np.where(keep, weights * total, np.inf)
            keep = without_worst(harm, int(count), groups) | (harm <= 0)
        return keep
