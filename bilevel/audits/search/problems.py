"""Pose an audit as bilevel problems, and solve them with `method="discrete"`."""

from dataclasses import dataclass, replace
from math import comb
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np

from bilevel.arrays import Array
from bilevel.audits.model import AuditedModel, CountBound
from bilevel.audits.question import AuditGoal
from bilevel.audits.search.moves import CandidateMoves, SlackFollower
from bilevel.errors import NoResponseError
from bilevel.methods.base import Run
from bilevel.problem import Problem
from bilevel.result import Result, Status

#: Far below the margin, so that the margin decides whether a goal is met.
_TOLERANCE = 1e-10
#: The cells that one search's refits may pass over, and the fewest and most refits that this may come to.
#: They are set by the million rows and the counts of examples/benchmarks/audit_regressions.py.
_WORK, _REFITS = 2e8, (8, 2048)
#: The most refits in one round of a search that offers new rows.
_ROUND_REFITS = 40


class ChosenMoves(NamedTuple):
    """The moves that reach the goal, the weightiest first, or None; and the fewest that could.

    `is_worst` says, for an open goal, that no moves within the budget do more damage.
    """

    moves: CandidateMoves
    chosen: Array | None
    bound: CountBound = CountBound()
    is_worst: bool = False

    def with_bound(self, bound: CountBound) -> "ChosenMoves":
        """Return the attack with the higher of the two bounds."""
        return self._replace(bound=self.bound.raised(bound))


@dataclass(frozen=True)
class AuditSearch:
    """One goal's search, for at most `budget` moves. `run` has the seed and the deadline."""

    model: AuditedModel
    goal: AuditGoal
    budget: int
    effort: float
    run: Run

    def among(self, moves: CandidateMoves, units: Array | None = None) -> ChosenMoves:
        """Search moves that include every one worth making, so that their bound is the audit's.

        If they drop rows, `units` has each row's move.
        """
        if self.goal.is_open:
            chosen, result = self.solve(
                moves, self.budget, max_refits=self._refits(moves), max_subsets=self._subsets(moves)
            )
            return self.if_reached(ChosenMoves(moves, chosen, is_worst=result.status == Status.OPTIMAL))
        if self._suits_learner(moves) and not self.goal.width_sign:
            return self._bounded(moves, *self.solve(moves))
        # Refitting every small set costs most, so it comes last, and only if it can raise the bound.
        attack = self._bounded(moves, *self.solve(moves, max_refits=self._refits(moves), max_subsets=0))
        if units is not None and (most := self._unproved(attack)):
            try:
                bound = self.model.fewest_drops(self.goal, units, most, lambda: self.run.expired)
                attack = attack.with_bound(bound)
            except KeyboardInterrupt:
                self.run.time_limit = 0.0
        must_cross = self.goal.width_sign > 0 and self.goal.slack(self.model.before) > 0
        if must_cross and self._unproved(attack) and self._suits_learner(moves):
            weaker = replace(self, goal=replace(self.goal, name="sign")).among(moves).bound
            attack = attack.with_bound(weaker._replace(proof=f"the sign must flip first: {weaker.proof}"))
        subsets = self._subsets(moves)
        if (
            self._unproved(attack)
            and comb(moves.size, min(attack.bound.least, moves.size // 2, 40)) <= subsets
        ):
            chosen, result = self.solve(moves, start=attack.chosen, max_refits=0, max_subsets=subsets)
            attack = self._bounded(moves, attack.chosen if chosen is None else chosen, result).with_bound(
                attack.bound
            )
        return attack

    def _bounded(self, moves: CandidateMoves, chosen: Array | None, result: Result) -> ChosenMoves:
        least = self.budget + 1 if result.status == Status.INFEASIBLE else np.ceil((result.bound or 1) - 1e-9)
        proof = result.certificate and result.certificate.proof
        return ChosenMoves(moves, chosen).with_bound(CountBound(int(least), proof or "the limits alone"))

    def by_sorting(self, moves: CandidateMoves) -> ChosenMoves:
        """Take the best of moves whose effects on the value add up exactly."""
        clean = CandidateMoves.dropping(self.model).respond(self.goal)
        assert moves.new is not None
        gains = clean.gains(moves.new, damped=False) + clean.gains(self.model.table, -1.0, damped=False)
        if not np.isfinite(gains).all():
            return self.among(moves)
        order = np.argsort(-gains, kind="stable")[: self.budget]
        count = 1 + int(np.argmax(np.r_[gains[order].cumsum() >= clean.slack, True]))
        bound = CountBound(count, "sorting the rows by their largest effects, which add up")
        return ChosenMoves(moves, order[:count] if count <= len(order) else None, bound)

    def _unproved(self, attack: ChosenMoves) -> int:
        """Return the most moves that are not known to suffice, or 0 if it is known not to or time is up."""
        most = self.budget if attack.chosen is None else len(attack.chosen) - 1
        return most if most >= attack.bound.least and not self.run.expired else 0

    def if_reached(self, attack: ChosenMoves) -> ChosenMoves:
        """Return the attack, without its moves unless they reach the goal."""
        try:
            if (
                attack.chosen is not None
                and attack.moves.respond(self.goal, attack.chosen).slack <= _TOLERANCE
            ):
                return attack
        except NoResponseError:
            pass
        return attack._replace(chosen=None)

    def _suits_learner(self, moves: CandidateMoves) -> bool:
        """Whether the model has a learner, and the moves only drop or only relabel rows."""
        model, new = self.model, moves.new
        if not model.has_learner:
            return False
        if new is None:
            return True
        others = [name for name in new.columns if name not in model.response]
        is_in_place = moves.matrix.nnz > moves.size and new.index.equals(model.table.index)
        return is_in_place and new[others].equals(model.table[others]) and model.outcomes(new) is not None

    def solve(
        self,
        moves: CandidateMoves,
        damage_within: int | None = None,
        start: Array | None = None,
        **rations: Any,
    ) -> tuple[Array | None, Result]:
        """Find the fewest moves that reach the goal, or the `damage_within` moves that go furthest.

        `rations` are options of "discrete". They are for the user's model; a learner has its own defaults.
        """
        model, goal = self.model, self.goal
        pick = cp.Variable(moves.size, boolean=True, name="pick")
        if self._suits_learner(moves) and not goal.width_sign:
            if moves.new is None:
                moved = -pick if moves.size == len(moves.base) else moves.matrix @ pick
                follower, value = model.learner(None, 1 + moved)
            else:
                old, new = (np.asarray(model.outcomes(rows)) for rows in (model.table, moves.new))
                follower, value = model.learner(old + cp.multiply(new - old, pick), None)
            slack, rations = goal.slack(value), {}
        else:
            follower = SlackFollower(moves, goal, pick)
            slack = follower.slack
        constraints = [follower, *moves.exclusions(pick)]
        if damage_within is not None:
            problem = Problem(cp.Minimize(slack), [*constraints, cp.sum(pick) <= damage_within])
        else:
            limit = [cp.sum(pick) <= self.budget] if self.budget < moves.size else []
            problem = Problem(cp.Minimize(cp.sum(pick)), [*constraints, slack <= 0, *limit])
        result = problem.solve(
            "discrete",
            start=None if start is None or not len(start) else {pick: moves.indicator(start)},
            time_limit=self.run.seconds_left,
            seed=self.run.seed,
            feasibility_tolerance=_TOLERANCE,
            **rations,
        )
        if result.interrupted:
            self.run.time_limit = 0.0
        if pick not in result.solution:
            return None, result
        chosen = np.flatnonzero(result.solution[pick] > 0.5)
        order = np.asarray(
            result.certificate.order.get(pick, chosen) if result.certificate else chosen, dtype=int
        )
        return (order if np.array_equal(np.sort(order), chosen) else chosen), result

    def improve(self, moves: CandidateMoves, damage_within: int | None, start: Array) -> Array | None:
        """Like `solve`, with the few refits of one round among many."""
        refits = max(8, min(self._refits(moves) // 8, int(_ROUND_REFITS * self.effort)))
        return self.solve(moves, damage_within, start, max_refits=refits, max_subsets=0)[0]

    def _refits(self, moves: CandidateMoves) -> int:
        """Ration refits by their cost, not by the clock, so that an audit gives the same rows every time."""
        cells = len(moves.pool) * self.model.width + self.model.refit_overhead
        return int(self.effort * np.clip(_WORK / cells, *_REFITS)) + 1

    def _subsets(self, moves: CandidateMoves) -> int:
        """Return how many sets may be refitted for a proof: all, if that is at all affordable."""
        refits = self._refits(moves)
        return 2**moves.size if moves.size <= np.log2(8 * refits) else 3 * refits
