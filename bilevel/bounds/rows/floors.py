"""From a `RowProblem` and its data, a lower bound on the objective for each number of units."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bilevel.arrays import Array
from bilevel.bounds.rows.clean_fit import CleanFit, clean_fit
from bilevel.bounds.rows.logistic import LogisticChange
from bilevel.bounds.rows.quadratic import ByCount, QuadraticChange
from bilevel.bounds.rows.saturated import Saturated, find_cells
from bilevel.bounds.rows.standard_errors import classical, sandwich
from bilevel.bounds.rows.statement import RowProblem
from bilevel.bounds.rows.subset_sums import Work

#: The allowances for rounding: as a share of the terms of the clean value, and of a bound on its change.
_VALUE_ROUNDING, _CHANGE_ROUNDING = 16 * np.finfo(float).eps, 1e-9


class Floors(NamedTuple):
    """`values[k]` bounds the objective with k units; it is infinite where no k units meet the goals.

    Attributes:
        proof: What that rests on.
        sets: For each goal and risk, the units that lower it most where `values` is least, if they are known.
    """

    values: Array
    proof: str = "the limits alone"
    sets: tuple[Array, ...] = ()


def floors(problem: RowProblem, X: Array, y: Array, is_expired: Callable[[], bool] = lambda: False) -> Floors:
    """Bound the problem on these data; `y` lies in [-1, 1] for the logistic loss.

    A bound for at most k units serves every smaller k, so the lowest value is raised by bisection.
    """
    values = np.where(problem.costs < np.inf, problem.least_risk, 0.0) + problem.costs
    if not (len(problem.functions) and len(problem.rows) and problem.is_covered) or is_expired():
        return Floors(values)
    cells = find_cells(problem, X)
    if (fit := clean_fit(problem, X, y, may_absorb=cells is None)) is None:
        return Floors(values)
    bounds = _Bounds(problem, y, fit, cells, Work(problem.pairs, is_expired))
    goals = [bounds.lowest(goal, problem.multiples) for goal in problem.goals]
    risks = [bounds.lowest(risk, None) for risk in problem.risks]
    examined, lowest = [problem.depth + 1], 0
    while values.min() < np.inf and not is_expired():
        lowest = int(np.flatnonzero(values == values.min())[-1])
        if (above := min((k for k in examined if k >= lowest), default=lowest)) == lowest:
            break
        examined.append(k := min((lowest + above) // 2, 2 * lowest))
        if any(goal(k) > 0 for goal in goals):
            values[: k + 1] = np.inf
        for risk in risks:
            values[: k + 1] = np.fmax(values[: k + 1], problem.costs[: k + 1] + risk(k))
    if not bounds.exact:
        return Floors(values, "the rows' influences, leverages and residuals")
    sets = tuple(exact.dropped(lowest) for exact in bounds.exact if lowest <= exact.horizon)
    return Floors(
        values, "the most extreme rows of each cell, which is exact for a saturated regression", sets
    )


class _Bounds:
    """Gives each goal and risk the bound that suits the learner."""

    def __init__(self, problem: RowProblem, y: Array, fit: CleanFit, cells: Array | None, work: Work) -> None:
        self._problem, self._y, self._fit, self._work = problem, y, fit, work
        self._cells = cells if cells is not None and cells.max() + 1 == fit.influence.rank else None
        self.exact: list[Saturated] = []

    def lowest(self, function: Array, multiples: Array | None) -> ByCount:
        """Bound a goal or a risk from below."""
        fit, influence, weights = self._fit, self._fit.influence, self._problem.weights
        if not influence.determines(contrast := fit.contrast(function)):
            return lambda k: np.nan
        size = np.linalg.norm(contrast @ influence.basis) * np.sqrt(weights @ (self._y**2 + fit.scores**2))
        terms = abs(function[-1]) + np.abs(contrast) @ np.abs(fit.theta) + influence.condition * size
        value, fall = function[-1] + contrast @ fit.theta - _VALUE_ROUNDING * terms, self._fall(contrast)
        width = (lambda k: 0.0) if multiples is None else self._width(contrast, multiples)

        def bound(k: int) -> float:
            parts = np.array([-fall(k), width(k)])
            return value + np.sum(parts - _CHANGE_ROUNDING * np.abs(parts))

        return bound

    def _fall(self, contrast: Array) -> ByCount:
        if self._cells is None:
            return (self._logistic or self._quadratic).fall(contrast)
        exact = Saturated(self._fit.influence, self._y, self._cells, self._problem.unit_of_row, contrast)
        self.exact.append(exact)
        return lambda k: exact.fall(k) if k <= exact.horizon else np.nan

    def _width(self, contrast: Array, multiples: Array) -> ByCount:
        """Bound the multiple of the standard error from below."""
        given, clusters = (
            (self._quadratic, contrast, self._fit.residuals, self._logistic),
            self._problem.clusters,
        )
        error = classical(*given) if clusters is None else sandwich(*given, clusters)
        least = np.minimum.accumulate(multiples)
        return lambda k: least[k] * (np.fmax(error(k).low, 0) if least[k] >= 0 else error(k).high)

    @cached_property
    def _quadratic(self) -> QuadraticChange:
        fit = self._fit
        return QuadraticChange(fit.influence, fit.changes, self._problem.depth, self._work, fit.levels)

    @cached_property
    def _logistic(self) -> LogisticChange | None:
        problem, fit, influence = self._problem, self._fit, self._fit.influence
        if problem.loss != "logistic":
            return None
        d = len(fit.theta) - problem.intercept
        gradient = problem.ridge * fit.theta[:d] @ influence.basis[:d] - fit.residuals @ influence.rows
        return LogisticChange(self._quadratic, fit.scores, problem.weights, gradient)
