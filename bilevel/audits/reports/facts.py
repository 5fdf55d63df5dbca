"""What an audit found, as numbers and tables."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from bilevel.arrays import Array
from bilevel.audits.model import Estimate
from bilevel.audits.reports import rankings
from bilevel.audits.search.problems import AuditSearch, ChosenMoves
from bilevel.audits.search.threats import AuditThreat
from bilevel.result import Status


class Confirmed(NamedTuple):
    """An attacked table, the positions of its changes, and the user's own estimate on it."""

    table: pd.DataFrame
    positions: Array
    after: Estimate


class FindingFacts:
    """The attributes that `Finding` describes, with what its reports draw on.

    Attributes:
        audited, target, attacker: The model, the goal and the threat.
        moves, chosen: The moves that were open, and those made.
    """

    def __init__(
        self,
        search: AuditSearch,
        threat: AuditThreat,
        attack: ChosenMoves,
        confirmed: Confirmed | None,
        alpha: float,
    ) -> None:
        self.audited = model = search.model
        self.target, self.attacker, self.moves, self.alpha = search.goal, threat, attack.moves, alpha
        self.goal, self.threat, self.max_rows = search.goal.name, threat.name, search.budget
        self.model, self.subject = model.description, model.subject
        self.before, self.margin = model.before, search.goal.margin
        self.lower_bound, self.proof = attack.bound
        self.n_rows = len(model.used)
        self.left_out = model.source.index.delete(model.used).tolist()
        self.after = None if confirmed is None else confirmed.after
        self.attacked = None if confirmed is None else confirmed.table
        self.chosen = np.zeros(0, dtype=int) if confirmed is None or attack.chosen is None else attack.chosen
        self.count = None if confirmed is None else len(self.chosen)
        self.positions = [] if confirmed is None else confirmed.positions.tolist()
        labelled = confirmed.table if confirmed is not None and threat.name == "insert" else model.source
        self.rows = labelled.index[self.positions].tolist()
        self.groups = threat.labels[self.chosen].tolist() if threat.is_grouped else None
        self.notes: tuple[str, ...] = ()
        if self.count is None:
            self.status = Status.INFEASIBLE if self.lower_bound > self.max_rows else Status.NOT_FOUND
        else:
            is_proved = attack.is_worst if search.goal.is_open else self.count == self.lower_bound
            self.status = Status.OPTIMAL if is_proved else Status.FEASIBLE

    @cached_property
    def edited_cells(self) -> list[tuple[int, int]]:
        """The position of the row and of the column of each cell that was edited or flipped."""
        if self.attacked is None or self.threat not in ("flip", "edit"):
            return []
        source = self.audited.source
        columns = [source.columns.get_loc(name) for name in self.attacker.writable]
        old, new = (table.iloc[self.positions, columns].to_numpy(object) for table in (source, self.attacked))
        return [
            (self.positions[i], columns[j])
            for i, j in np.ndindex(old.shape)
            if pd.notna(new[i, j]) and (pd.isna(old[i, j]) or old[i, j] != new[i, j])
        ]

    @cached_property
    def changes(self) -> pd.DataFrame:
        """The cells that were edited or flipped: the row's label, the column, the old and the new value."""
        source, attacked = (
            self.audited.source,
            self.audited.source if self.attacked is None else self.attacked,
        )
        cells = [
            (source.index[i], source.columns[j], source.iat[i, j], attacked.iat[i, j])
            for i, j in self.edited_cells
        ]
        plain = [
            [cell.item() if isinstance(cell, np.number | np.bool_) else cell for cell in row] for row in cells
        ]
        return pd.DataFrame(plain, columns=["row", "column", "before", "after"], dtype=object)

    @cached_property
    def curve(self) -> pd.DataFrame:
        """The estimate, and its interval `low` to `high`, refitted after the first so many changes."""
        return rankings.curve(self.moves, self.chosen, self.before, self.after)

    @cached_property
    def row_ranking(self) -> pd.DataFrame:
        """The attack's rows or groups, then the rest, with about the `estimate` after each change alone.

        `share` is how much of the way to the goal that is.
        """
        ranking, new = rankings.rank_moves(self.moves, self.target, self.chosen), self.moves.new
        if self.threat == "insert":
            return ranking[ranking.in_attack].set_axis(pd.Index(self.rows, tupleize_cols=False))
        if self.count == 0 or (new is None and self.threat != "drop"):  # Nothing was searched for.
            return ranking.iloc[:0]
        if new is not None:  # A row may have been offered in several versions.
            ranking = ranking.set_axis(new.index[ranking.index])
            ranking = ranking[~ranking.index.duplicated()]
        return ranking.set_axis(self.attacker.labels[ranking.index])

    @cached_property
    def column_ranking(self) -> pd.Series:
        """The share of the changes' first-order effect that is lost if a column is unedited, or typical."""
        columns = self.attacker.free if self.threat == "edit" else None
        return rankings.rank_columns(self.moves, self.target, self.chosen, columns, self.attacker.consistent)
