"""Attacks by edited or new rows, which are too many to list: offer some, solve, and offer more at that fit.

The offers are not all that an attacker could write, so no bound on them is a bound for the audit.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bilevel.arrays import Array
from bilevel.audits.search.edits import affordable_rows, rewrite
from bilevel.audits.search.moves import CandidateMoves, SlackResponse
from bilevel.audits.search.problems import AuditSearch, ChosenMoves

#: The rows that are rewritten in full at each round, and that are offered, unless more are wanted.
_SHORTLIST, _OFFERS = 64, 16
#: Of a longer table, only so many rows are looked at again after the first round, unless more are wanted.
_LONGLIST = 2000
#: Up to this many edits, each weighs enough for a row to be offered in several versions.
_FEW, _VERSIONS = 12, 3
#: The rounds that may pass without progress.
_PATIENCE = 3


class _Progress(NamedTuple):
    """Some of the moves, and the refit after them."""

    moves: CandidateMoves
    chosen: Array
    response: SlackResponse

    @property
    def slack(self) -> float:
        return self.response.slack


@dataclass(frozen=True, eq=False)
class Rewriting:
    """The search for one threat.

    Attributes:
        values: The values to try in each column that may be written.
        consistent: Brings the columns that follow from those into line.
    """

    search: AuditSearch
    values: Mapping[Any, Any]
    consistent: Callable[[pd.DataFrame], pd.DataFrame]
    is_edit: bool

    def attack(self) -> ChosenMoves:
        """Add moves until the goal is reached, and then try to do with fewer."""
        state = self._grow()
        while state.slack <= 0 and not self.search.goal.is_open and (fewer := self._shrink(state)):
            state = fewer
        return self.search.if_reached(ChosenMoves(state.moves, state.chosen))

    def _at(self, moves: CandidateMoves, chosen: Array) -> _Progress:
        return _Progress(moves, chosen, moves.respond(self.search.goal, chosen))

    @cached_property
    def _unchanged(self) -> _Progress:
        return self._at(CandidateMoves.dropping(self.search.model), np.zeros(0, dtype=int))

    def _grow(self) -> _Progress:
        search, is_open = self.search, self.search.goal.is_open
        state = self._unchanged
        first, k, stalls = state.slack, 0, 0
        while stalls < _PATIENCE and not search.run.expired and (is_open or state.slack > 0):
            # Go at most half the way that the pace so far suggests, and at most double.
            pace = (first - state.slack) / max(len(state.chosen), 1)
            ahead = int(state.slack / pace / 2) if pace > 0 and not is_open else k
            is_full, k = k == search.budget, min(search.budget, k + int(np.clip(ahead, 1, max(k, 1))))
            before, state = state.slack, self._round(state, k)
            stalls = stalls + 1 if is_full or state.slack > before - 1e-4 * abs(before) else 0
        return state

    def _shrink(self, state: _Progress) -> _Progress | None:
        """Return fewer moves that reach the goal, if some are found."""
        if len(state.chosen) < 2 or self.search.run.expired:
            return None
        needed = self.search.improve(state.moves, None, state.chosen)
        if needed is not None and len(needed) < len(state.chosen):
            return self._at(state.moves, needed)
        k = len(state.chosen) - 1
        if k > _FEW or (start := self.search.improve(state.moves, k, state.chosen[:k])) is None:
            return None
        state = self._at(state.moves, start)
        for _ in range(_PATIENCE):
            if state.slack <= 0:
                break
            before, state = state.slack, self._round(state, k)
            if state.slack > 0.9 * before:
                break
        return state if state.slack <= 0 else None

    def _round(self, state: _Progress, k: int) -> _Progress:
        """Keep the best k of the moves made and of new ones that suit the present fit."""
        model = self.search.model
        made = model.table.iloc[:0] if state.moves.new is None else state.moves.new.iloc[state.chosen]
        offers = self._offers(state.response, made, max(2 * (k - len(made)), _OFFERS), k <= _FEW)
        moves = CandidateMoves.adding(model, self.consistent(pd.concat([made, offers])), self.is_edit)
        found = self.search.improve(moves, k, start := np.arange(len(made)))
        return self._at(moves, start if found is None else found)

    def _offers(self, now: SlackResponse, made: pd.DataFrame, wanted: int, is_few: bool) -> pd.DataFrame:
        """Return promising rows, each labelled by the row of the table that it is made from."""
        table = self.search.model.table
        if len(table) > (most := max(_LONGLIST, 4 * (wanted + len(made)))):
            table = table.loc[self._first_promise.nlargest(most).index]
        free = table.drop(index=made.index, errors="ignore") if self.is_edit else self._writable(table)
        if free.empty:
            return free
        most = max(wanted, min(affordable_rows(free, self.values), int(_SHORTLIST * self.search.effort)))
        if len(free) > most:
            free = free.loc[self._promise(now, free).nlargest(most).index]
        rows, gain = rewrite(free, self.values, lambda rows: now.gains(self.consistent(rows)))
        ranked = rows.iloc[np.argsort(-gain, kind="stable")]
        if not self.is_edit:
            return ranked.iloc[np.r_[np.zeros(wanted // 2, dtype=int), 1 : min(wanted, len(ranked))]]
        # An ascent from a row's own cells can end at a poor corner, so each row tries the best results.
        patterns = ranked.drop_duplicates(list(self.values)).iloc[:_VERSIONS].pipe(self._writable)
        versions = pd.concat([rows, self._stamped(rows, patterns)])
        promise = now.gains(self.consistent(versions)) + np.tile(now.gains(free, -1.0), 1 + len(patterns))
        versions = versions.iloc[np.argsort(-promise, kind="stable")]
        best = versions[~versions.index.duplicated()].iloc[:wanted]
        if not is_few:
            return best
        # Which version is best depends on the row that it replaces, and only a refit tells.
        rivals = self._stamped(pd.concat([made, best.iloc[: _OFFERS // 4]]), patterns)
        moves = pd.concat([made, best, rivals])
        is_repeat = pd.util.hash_pandas_object(moves, index=True).duplicated().to_numpy()
        return moves[~is_repeat].iloc[len(made) :]

    def _promise(self, now: SlackResponse, rows: pd.DataFrame) -> pd.Series:
        """Screen the rows by what a new response alone would do."""
        own = {name: self.values[name] for name in self.search.model.response[:1] if name in self.values}
        entering = rewrite(rows, own, now.gains)[1] if own else abs(now.gains(rows))
        return pd.Series(entering + (now.gains(rows, -1.0) if self.is_edit else 0.0), rows.index)

    @cached_property
    def _first_promise(self) -> pd.Series:
        return self._promise(self._unchanged.response, self.search.model.table)

    def _writable(self, rows: pd.DataFrame) -> pd.DataFrame:
        """A row may keep a cell that is missing or outside a stated range, but no other row may copy it."""
        rows = rows.copy()
        for name, options in self.values.items():
            column = rows[name].mask(rows[name].isna(), options[0])
            rows[name] = column.clip(min(options), max(options)) if column.dtype.kind in "iuf" else column
        return rows

    def _stamped(self, rows: pd.DataFrame, patterns: pd.DataFrame) -> pd.DataFrame:
        """Return a copy of `rows` for each pattern, with that pattern's cells in the writable columns."""
        copies = rows.iloc[np.tile(np.arange(len(rows)), len(patterns))].copy()
        for name in self.values:
            copies[name] = patterns[name].repeat(len(rows)).set_axis(copies.index)
        return copies
