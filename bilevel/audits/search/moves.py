"""Every threat as a choice among moves, each of which takes rows out of a pool or puts rows in."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import cvxpy as cp
import numpy as np
import pandas as pd
import scipy.sparse as sp

from bilevel.arrays import Array, Point
from bilevel.audits.model import AuditedModel, PoolFit, Refit, WeightSlopes
from bilevel.audits.question import AuditGoal
from bilevel.errors import ModelError, NoResponseError, SolverError
from bilevel.followers.base import Follower, OwnedVariable, Response
from bilevel.followers.kkt import KKTSystem

#: A predicted variance keeps at least this share of the present one.
_LEAST_VARIANCE = 0.01


@dataclass(frozen=True, eq=False)
class CandidateMoves:
    """The moves open to the attacker. With `pick` boolean, the pool's weights are `base + matrix @ pick`.

    Attributes:
        pool: The model's rows and the new ones, in the order in which an attacked table holds them.
        new: The row that each move puts in, labelled by the row that it is made from; None for drops.
    """

    model: AuditedModel
    pool: pd.DataFrame
    base: Array
    matrix: sp.csc_array
    new: pd.DataFrame | None = None

    @classmethod
    def dropping(cls, model: AuditedModel, units: Array | None = None) -> "CandidateMoves":
        """Move j drops the rows whose entry in `units` is j; by default, row j."""
        rows = np.arange(len(model.table))
        matrix = sp.csc_array((-np.ones(len(rows)), (rows, rows if units is None else units)))
        return cls(model, model.table, np.ones(len(rows)), matrix)

    @classmethod
    def adding(cls, model: AuditedModel, new: pd.DataFrame, replace: bool) -> "CandidateMoves":
        """Move j appends row j of `new`, or puts it in the place of the row that labels it."""
        n, m = len(model.table), len(new)
        matrix = sp.eye_array(n + m, m, k=-n, format="csr")
        if replace:
            matrix -= sp.csr_array((np.ones(m), (new.index, np.arange(m))), shape=matrix.shape)
        order = np.argsort(np.r_[np.arange(n), new.index if replace else np.full(m, n)], kind="stable")
        pool = pd.concat([model.table, new], ignore_index=True).iloc[order].reset_index(drop=True)
        return cls(model, pool, (order < n).astype(float), matrix[order].tocsc(), new)

    @property
    def size(self) -> int:
        """The number of moves."""
        return int(self.matrix.shape[1])

    def indicator(self, chosen: Any) -> Array:
        """Return the `pick` that makes these moves."""
        pick = np.zeros(self.size)
        pick[np.asarray(chosen, dtype=int)] = 1.0
        return pick

    def exclusions(self, pick: cp.Variable) -> list[cp.Constraint]:
        """Return constraints by which no row is replaced twice."""
        taken = sp.csr_array(-self.matrix.minimum(0))
        contested = taken[np.flatnonzero(taken.sum(axis=1) > 1)]
        return [contested @ pick <= 1] if contested.shape[0] else []

    def fit(self, pick: Array, warm: PoolFit | None = None) -> PoolFit:
        """Refit after the moves."""
        return self._refit(self.base + self.matrix @ pick, warm)

    def respond(self, goal: AuditGoal, chosen: Any = ()) -> "SlackResponse":
        """Refit after the moves `chosen`, and measure the goal."""
        follower = SlackFollower(self, goal, cp.Variable(self.size))
        return follower.respond({follower.pick: self.indicator(chosen)})

    @cached_property
    def _refit(self) -> Refit:
        return self.model.over(self.pool)


class SlackFollower(Follower):
    """The user's model on the attacked table, as a follower whose one variable is the slack of the goal."""

    name = "the audited model"

    def __init__(self, moves: CandidateMoves, goal: AuditGoal, pick: cp.Variable) -> None:
        self.moves, self.goal, self.pick = moves, goal, pick
        self.slack = OwnedVariable(name="slack", owner=self)

    @property
    def variables(self) -> tuple[cp.Variable, ...]:
        return (self.slack,)

    @property
    def inputs(self) -> tuple[cp.Variable, ...]:
        return (self.pick,)

    def respond(
        self, point: Mapping[cp.Variable, Array], *, warm: Response | None = None, smoothing: float = 0.0
    ) -> "SlackResponse":
        pick = np.asarray(point[self.pick], dtype=float)
        return SlackResponse(
            self, pick, self.moves.fit(pick, warm.fit if isinstance(warm, SlackResponse) else None)
        )

    def unattacked(self, known: Mapping[cp.Variable, Array], rng: np.random.Generator) -> Point:
        return {self.pick: np.zeros(self.moves.size)}

    def kkt(self) -> KKTSystem:
        raise ModelError(
            "An audited model is refitted as a whole and has no KKT system. Use bl.from_sklearn."
        )


class SlackResponse(Response):
    """The slack after some moves, and about what further moves would do to it."""

    residual = 0.0
    toggles_are_exact = False

    def __init__(self, follower: SlackFollower, pick: Array, fit: PoolFit) -> None:
        self.follower, self.goal, self.pick, self.fit = follower, follower.goal, pick, fit
        self.variance, self.critical = fit.spread() if self.goal.width_sign else (0.0, 0.0)
        self._proxy = None if self.goal.is_open else fit.proxy()
        self.slack = float(self._slack_after(0.0, 0.0))
        self.values = {follower.slack: np.array(self.slack)}

    def _slack_after(self, shift: Any, widening: Any) -> Any:
        variance = np.maximum(self.variance + widening, _LEAST_VARIANCE * self.variance)
        slack = self.goal.slack(self.fit.value + shift, self.critical * np.sqrt(variance))
        if self._proxy is None:
            return slack
        # Short of the goal, add a positive term by which the search sees progress along a plateau.
        return slack + (slack > 0) * np.logaddexp(0, self.goal.slack(self._proxy + shift))

    @cached_property
    def _slopes(self) -> WeightSlopes:
        try:
            return self.fit.slopes(None, self.critical > 0)
        except NoResponseError:  # Say, an absent row has a category that the refitted encoder does not know.
            return WeightSlopes(np.zeros(len(self.follower.moves.base)))

    @cached_property
    def _gradient(self) -> Array:
        goal, slopes = self.goal, self._slopes
        rate = goal.width_sign * self.critical / (2 * np.sqrt(self.variance)) if self.variance > 0 else 0.0
        by_row = goal.direction(self.fit.value) * slopes.value + rate * slopes.variance
        return self.follower.moves.matrix.T @ by_row / goal.scale

    def push(self, direction: Mapping[cp.Variable, Array]) -> Array:
        return np.array([np.sum(self._gradient * direction.get(self.follower.pick, 0.0))])

    def pull(self, cotangent: Array) -> Point:
        return {self.follower.pick: cotangent[0] * self._gradient}

    @cached_property
    def effects(self) -> Array:
        """About how the value and its variance change if each move alone is toggled, shape (2, m)."""
        moves = self.follower.moves
        steps = np.where(moves.base + moves.matrix @ self.pick >= 0.5, -1.0, 1.0)
        return self.fit.move_effects(self._slopes, abs(moves.matrix), steps)

    def toggled(self, variable: cp.Variable) -> Array:
        """Return about the slack after making or undoing each move alone, shape (moves, 1)."""
        return self._slack_after(*self.effects)[:, None]

    def gains(self, rows: pd.DataFrame, step: float = 1.0, damped: bool = True) -> Array:
        """Return about how far the slack falls when each row alone is put in (1) or taken out (-1)."""
        try:
            slopes = self.fit.slopes(rows, self.critical > 0)
        except (NoResponseError, SolverError):
            return np.full(len(rows), -np.inf)
        shift, widening = (slopes if damped else slopes._replace(leverage=0.0)).stepped(step)
        gain = (
            self.slack
            - self._slack_after(0.0, widening)
            - self.goal.direction(self.fit.value) * shift / self.goal.scale
        )
        return np.nan_to_num(gain, nan=-np.inf, posinf=-np.inf)
