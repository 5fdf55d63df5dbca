"""The fewest units of rows whose removal can overturn a regression's estimate or its significance."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from bilevel.arrays import Array
from bilevel.bounds.base import Certificate, checksums
from bilevel.bounds.rows.certificate import PAIRS, as_certificate
from bilevel.bounds.rows.floors import floors
from bilevel.bounds.rows.statement import RowProblem
from bilevel.followers.learners.fixed_effects import Effect


class ErrorRule(NamedTuple):
    """Adds a multiple of the estimate's standard error, without its small-sample factor, to the estimate.

    Attributes:
        multiples: For k = 0, ..., `most`, a lower bound on that multiple with k units dropped: the critical
            value times the factor's root. It is negative if a wider interval helps the attacker.
        clusters: Each row's cluster from 0, for the root of the sum of the clusters' squared scores. None is
            √(cᵀH⁻¹c), for least squares times the root of the residual sum of squares.
    """

    multiples: Array
    clusters: Array | None = None


class DropGoal(NamedTuple):
    """Make `contrast @ coef`, plus what `errors` adds, at most `threshold`. X holds any constant column.

    Attributes:
        effects: Absorbed fixed effects, for least squares.
        units: Each row's unit from 0, or -1 if it must stay; by default each row is a unit.
        coef: The clean coefficients, which the logistic loss needs. Its labels are 0 and 1, or -1 and 1.
    """

    contrast: Array
    threshold: float = 0.0
    weights: Array | None = None
    effects: Sequence[Effect] = ()
    units: Array | None = None
    loss: Literal["squared", "logistic"] = "squared"
    coef: Array | None = None
    errors: ErrorRule | None = None


def fewest_drops(
    X: Array, y: Array, goal: DropGoal, most: int, is_expired: Callable[[], bool] = lambda: False
) -> Certificate:
    """Return a certificate whose bound is a number of units, up to `most` + 1, that the goal needs."""
    weights = np.ones(len(X)) if goal.weights is None else goal.weights
    units = np.arange(len(X)) if goal.units is None else goal.units
    rows = np.argsort(units, kind="stable")[np.count_nonzero(units < 0) :]
    columns = [np.zeros((len(X), 0)) if effect.columns is None else effect.values for effect in goal.effects]
    labels = 2.0 * (y > 0) - 1 if goal.loss == "logistic" else y
    problem = RowProblem(
        loss=goal.loss,
        weights=weights,
        units=units[rows],
        rows=rows,
        label_steps=np.zeros(len(rows)),
        weight_steps=-weights[rows],
        costs=np.arange(units.max() + 2.0),
        goals=np.append(goal.contrast, -goal.threshold)[None],
        risks=np.zeros((0, len(goal.contrast) + 1)),
        depth=int(min(most, units.max() + 1)),
        pairs=PAIRS,
        point=goal.coef,
        effect_codes=np.array([effect.codes for effect in goal.effects], dtype=int).reshape(-1, len(X)),
        effect_columns=np.hstack([np.zeros((len(X), 0)), *columns]),
        effect_widths=np.array([own.shape[1] for own in columns], dtype=int),
        checksums=checksums(X, labels),
        **({} if goal.errors is None else goal.errors._asdict()),
    )
    return as_certificate(problem, floors(problem, X, labels, is_expired))
