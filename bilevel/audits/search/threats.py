"""What the attacker may do to the table."""

from collections.abc import Mapping
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from bilevel.arrays import Array
from bilevel.audits.model import AuditedModel, CountBound
from bilevel.audits.question import require_choice
from bilevel.audits.search.dependence import find_dependences, find_shares
from bilevel.audits.search.edits import cell_values, rewrite
from bilevel.audits.search.moves import CandidateMoves
from bilevel.audits.search.problems import AuditSearch, ChosenMoves
from bilevel.audits.search.rewriting import Rewriting
from bilevel.audits.tables.categories import refuse_merged_ids
from bilevel.audits.tables.columns import as_list, has_long_ids, require_columns, row_values
from bilevel.audits.tables.origin import CONDITIONS
from bilevel.audits.tables.selection import require_selected, selecting_columns, unused_ids
from bilevel.errors import DataError, InputError

THREATS = ("drop", "flip", "edit", "insert")
#: The most written rows for which a bound is worked out; an insertion's budget has no other limit.
_DEEPEST = 1_000_000


def check_threat(name: str, groups: Any, ranges: Mapping[Any, Any]) -> None:
    """Raise if the arguments make no sense for any model."""
    require_choice("threat", name, THREATS)
    if groups is not None and name != "drop":
        raise InputError(f"Only whole groups can be dropped; the threat {name!r} takes no groups.")
    if ranges and name not in ("edit", "insert"):
        raise InputError(f"The threat {name!r} writes no new numbers, so it takes no ranges.")


class AuditThreat:
    """A threat to one model, with its arguments as `audit` describes them.

    Attributes:
        units, labels: The code of each used row's group (or of the row itself), and the label of each code.
        free: The columns whose cells the attacker chooses.
        dependences: The columns that then follow from those.
        held: The columns that stay as they are, since a function ties them to one that may not change.
    """

    def __init__(
        self, model: AuditedModel, name: str, groups: Any, protect: list[Any], ranges: Mapping[Any, Any]
    ) -> None:
        self.model, self.name, self.ranges, self.is_grouped = model, name, ranges, groups is not None
        require_columns(model.source, protect, "protect")
        require_columns(model.source, ranges, "ranges")
        self._read_units(groups)
        response = model.response[0]
        if name == "flip" and (
            len(model.response) > 1 or model.table[response].nunique() != max(2, len(model.classes))
        ):
            raise InputError(
                "The response is not a column of class labels, so the threat 'flip' has none to flip. "
                f"Use the threat 'edit', and protect every column but {response!r}."
            )
        self._read_columns({*protect, *model.bookkeeping})
        if name != "drop" and not self.free:
            raise InputError(f"Every column that the threat {name!r} could change is protected. Free one.")

    def _read_units(self, groups: Any) -> None:
        source, used = self.model.source, self.model.used
        if groups is None:
            self.units, self.labels = np.arange(len(used)), source.index[used]
            return
        values = row_values(source, groups, "groups").iloc[used]
        refuse_merged_ids(values)
        self.units, labels = pd.factorize(values)
        if (self.units < 0).any():
            raise DataError(
                f"Row {values.index[self.units.argmin()]} has no group. Fill it in, or leave the row out."
            )
        self.labels = pd.Index(labels, name=values.name)

    def _read_columns(self, fixed: set[Any]) -> None:
        model, writes_features = self.model, self.name in ("edit", "insert")
        features = [name for name in model.features if writes_features and name not in model.unread]
        related = list(dict.fromkeys([*features, *as_list(model.weights), *as_list(model.offset)]))
        dependences = find_dependences(model.table, related) if set(features) - fixed else []
        protected = set(fixed)
        for dependence in reversed(dependences):
            fixed.update(dependence.sources if dependence.column in fixed else ())
        independent = [name for name in features if name not in {d.column for d in dependences}]
        for group in find_shares(model.table, independent) if set(features) - fixed else ():
            if fixed.isdisjoint(group):
                raise InputError(
                    f"{', '.join(map(repr, group))} exclude each other or have a fixed total, which a "
                    "written row would break. Protect them, or make indicators one category, as in C(g)."
                )
            fixed.update(group)
        for dependence in dependences:
            fixed.update([dependence.column] if fixed.issuperset(dependence.sources) else ())
            tied = [dependence.column, *(() if dependence.values is None else dependence.sources)]
            if ranged := [name for name in tied if name in self.ranges]:
                raise InputError(
                    f"{dependence.column!r} is a function of "
                    f"{' and '.join(map(repr, dependence.sources))}, which a range "
                    f"for {ranged[0]!r} would break. Leave the range out, or compute it in the formula, "
                    "as in I(x**2)."
                )
        self.held = [name for name in features if name in fixed - protected]
        self.dependences = [dependence for dependence in dependences if dependence.column not in fixed]
        fixed.update(dependence.column for dependence in dependences)
        columns = [] if self.name == "drop" else dict.fromkeys([*model.response, *features])
        self.free = [name for name in columns if name not in fixed]

    @property
    def writable(self) -> list[Any]:
        """The columns that may change."""
        return [*self.free, *(dependence.column for dependence in self.dependences)]

    @property
    def notes(self) -> list[str]:
        """What a reader should know about the cells that are written."""
        pairs = [f"{d.column} follows {' and '.join(map(str, d.sources))}" for d in self.dependences]
        notes = [f"In the rows that are written, as in the table, {'; '.join(pairs)}."] if pairs else []
        if self.held:
            notes.append(
                f"Protected too, being tied to a protected column: {', '.join(map(str, self.held))}."
            )
        return notes

    def consistent(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Return the rows with each dependent column made again from its sources."""
        rows = rows.copy() if self.dependences else rows
        for dependence in self.dependences:
            rows[dependence.column] = dependence.restore(rows)
        return rows

    def attack(self, search: AuditSearch) -> ChosenMoves:
        """Search for the fewest moves that reach the goal, unless none within the budget can."""
        if self.name == "drop":
            return search.among(CandidateMoves.dropping(self.model, self.units), self.units)
        values, bound = cell_values(self.model, self.free, self.ranges), CountBound()
        require_selected(self.model.source, {name: values[name] for name in self.ranges})
        # A sum or a product of cells can leave its own column's range, which the bound relies on.
        if all(dependence.values is not None for dependence in self.dependences):
            most, replace = min(search.budget, _DEEPEST), self.name != "insert"
            bound = self.model.fewest_written(search.goal, self.ranges, most, replace=replace)
        if bound.least > search.budget:
            return ChosenMoves(CandidateMoves.dropping(self.model), None, bound)
        return self._write(search, values).with_bound(bound)

    def _write(self, search: AuditSearch, values: dict[Any, Any]) -> ChosenMoves:
        """Where each row has one best rewriting, those are all the moves, and their bound holds."""
        model, table, (name, *others) = self.model, self.model.table, values
        is_single = not others and self.name != "insert"
        if (
            is_single
            and [name] == model.response
            and model.is_linear_in_response
            and not search.goal.width_sign
        ):
            # The number is linear in each response, so one end of the range is that row's best edit.
            clean = CandidateMoves.dropping(model).respond(search.goal)
            return search.by_sorting(
                CandidateMoves.adding(model, rewrite(table, values, clean.gains)[0], replace=True)
            )
        if is_single and table[name].nunique() == 2 and table[name].notna().all() and not self.ranges:
            new = table.copy()
            new[name] = values[name][(table[name] == values[name][0]).to_numpy(int)]
            return search.among(
                CandidateMoves.adding(model, self.consistent(new.astype(table.dtypes)), replace=True)
            )
        return Rewriting(search, values, self.consistent, is_edit=self.name != "insert").attack()

    def apply(self, moves: CandidateMoves, chosen: Array) -> tuple[pd.DataFrame, Array, Array]:
        """Return the whole table after the moves, and the positions of the model's rows and the changes.

        A dropped row's position is the one that it had before.
        """
        table, used = self.model.source.copy(), self.model.used
        if moves.new is None:
            gone = used[moves.matrix[:, chosen].indices]
            is_kept = ~np.isin(np.arange(len(table)), gone)
            return table[is_kept], np.flatnonzero(np.isin(np.flatnonzero(is_kept), used)), gone
        new = moves.new.iloc[chosen]
        if self.name == "insert":
            added = len(table) + np.arange(len(new))
            return self._with_inserted(new), np.r_[used, added], added
        for name in self.writable:
            column = table[name].array.copy()
            column[used[new.index]] = new[name].to_numpy()
            table[name] = pd.Series(column, table.index, dtype=table[name].dtype)
        return table, used, used[new.index]

    def _behind_bookkeeping(self) -> list[Any]:
        """Return the other columns that weights, clusters or an offset are made from, as in `1 / table.v`."""
        model, rows = self.model, self.model.source.iloc[self.model.used]
        others = rows.columns.drop_duplicates(keep=False).difference(
            [*model.table, *rows.index.names], sort=False
        )
        return [
            name
            for name, made in product(others, model.bookkeeping)
            # One to one, since sorted clusters are also a function of the rows' own ids.
            if rows[name].nunique() == rows[made].nunique() and find_dependences(rows, [name, made])
        ]

    def _with_inserted(self, new: pd.DataFrame) -> pd.DataFrame:
        """Outside the model, a new row has only what selects or weights it, and what all rows share."""
        source, labels = self.model.source, _new_labels(self.model.source, len(new))
        templates, selecting = self.model.used[new.index], selecting_columns(source)
        copied = [*selecting, *self._behind_bookkeeping()]
        columns = []
        for name, column in source.items():
            is_selected_id = name in selecting and name in source.index.names and column.dtype.kind in "iuf"
            if name in new.columns:
                added = new[name].astype(column.dtype)
            elif is_selected_id and (added := unused_ids(source, name, len(new))) is not None:
                column = column.astype(object) if has_long_ids(column) else column
            elif name in copied or column.nunique(dropna=False) == 1:
                added = column.iloc[templates]
            elif name in source.index.names:
                added = pd.Series(labels.get_level_values(name))
            else:
                column = column.convert_dtypes() if has_long_ids(column) else column
                added = column.iloc[:0].reset_index(drop=True).reindex(range(len(new)))
            columns.append(pd.concat([column, added], ignore_index=True))
        table = (
            pd.concat(columns, axis=1).set_axis(source.columns, axis=1).set_axis(source.index.append(labels))
        )
        table.attrs = source.attrs
        return table


def _new_labels(table: pd.DataFrame, count: int) -> pd.Index:
    """Count on only from unselected rows 0, 1, ...; other numbers may be those of real rows."""
    index = table.index
    if CONDITIONS not in table.attrs and index.equals(pd.RangeIndex(len(index))):
        return pd.RangeIndex(len(index), len(index) + count, name=index.name)
    labels = [f"new {k}" for k in range(1, len(index) + count + 1) if f"new {k}" not in index][:count]
    if isinstance(index, pd.MultiIndex):
        return pd.MultiIndex.from_arrays([labels] * index.nlevels, names=index.names)
    return pd.Index(labels, name=index.name)
