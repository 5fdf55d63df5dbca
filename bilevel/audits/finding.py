"""What an audit found, and the files that it can be saved as."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bilevel.audits.export import (
    FORMAT,
    VERSION,
    as_text,
    require_csv_name,
    require_replaceable,
    require_writable,
    write_csv,
)
from bilevel.audits.model import Estimate
from bilevel.audits.reports import page, wording
from bilevel.audits.reports.facts import Confirmed, FindingFacts
from bilevel.audits.search.problems import AuditSearch, ChosenMoves
from bilevel.audits.search.threats import AuditThreat
from bilevel.audits.tables.columns import as_list
from bilevel.audits.tables.origin import SourceFile
from bilevel.errors import InputError
from bilevel.files import atomic_write

#: The attributes that `to_dict` copies.
_FIELDS = (
    *("status", "verdict", "model", "subject", "goal", "threat", "max_rows", "n_rows", "left_out", "count"),
    *("lower_bound", "proof", "rows", "positions", "groups", "before", "after", "margin", "notes"),
)


class Finding(FindingFacts):
    """The result of `audit`: `count` rows suffice, and at least `lower_bound` are needed.

    Attributes:
        status: "optimal" if the two are equal, else "feasible"; "infeasible" if it is proved that no attack
            within `max_rows` exists; "not_found" if none was found and nothing says that there is none.
            Where the worst loss is sought, "optimal" means that nothing within `max_rows` is worse.
        rows: The index labels of the rows dropped, changed or inserted, those that matter most first.
        positions: Their positions, for a table whose labels repeat.
        groups: The labels of the groups dropped, or None if rows go singly.
        count: The number of rows, or of groups; None without an attack.
        lower_bound, proof: The proved least count, and what the proof rests on.
        before, after: The audited number on the table and on `attacked`, by the user's own model.
        margin: By how much the goal had to be passed, in that number's units.
        notes: What else a reader should know, such as an estimator that does not converge.
        attacked: The whole table after the attack, with the response as a column.
        left_out: The labels of the rows that the model does not use, for a missing value or a weight of 0.
    """

    def __init__(
        self,
        search: AuditSearch,
        threat: AuditThreat,
        attack: ChosenMoves,
        confirmed: Confirmed | None,
        notes: list[str],
        alpha: float,
        call: tuple[str, Mapping[str, Any]],
    ) -> None:
        super().__init__(search, threat, attack, confirmed, alpha)
        self._call = call
        if self.left_out:
            notes = [wording.left_out(self.audited), *notes]
        if not self.audited.source.index.is_unique:
            notes = [*notes, "Some row labels repeat; `positions` tells the rows apart."]
        self.notes = tuple(notes)

    @property
    def verdict(self) -> str:
        """The finding in plain words."""
        return wording.verdict(self)

    def to_dict(self) -> dict[str, Any]:
        """Return the finding in plain types, as `--json` prints it."""
        content = {"format": FORMAT, "version": VERSION, **{name: getattr(self, name) for name in _FIELDS}}
        content["changes"] = self.changes.to_dict("records")
        content["curve"] = self.curve.reset_index().to_dict("records")
        content["row_ranking"] = [[label, share] for label, share in self.row_ranking.share.head(20).items()]
        content["column_ranking"] = list(self.column_ranking.items())
        return dict(_plain(content))

    def save(self, path: str | Path, *, overwrite: bool = False, show: Iterable[Any] = ()) -> None:
        """Write the report (`.html`), `to_dict()` (`.json`) or the attacked table (`.csv`).

        An earlier report is replaced. Any other file may be the audited data, and needs `overwrite`.
        A file is written whole or not at all. The report has the model's columns, and those in `show`.
        """
        path = Path(path)
        if (kind := path.suffix.lower()) not in (".html", ".htm", ".json", ".csv"):
            raise InputError(f"Cannot tell what to write to {path}. End the name in .html, .json or .csv.")
        require_writable(path, ())
        if not overwrite:
            require_replaceable(path, "overwrite=True")
        if kind == ".csv":
            self.export(path, overwrite=True)
        else:
            atomic_write(
                path, json.dumps(self.to_dict(), indent=1) if kind == ".json" else self.to_html(show=show)
            )

    def export(self, path: str | Path, *, overwrite: bool = False) -> None:
        """Write the attacked table as CSV. Each untouched cell is as it was typed."""
        if not overwrite:
            require_replaceable(path, "overwrite=True")
        if self.attacked is None:
            raise InputError("No attack was found, so there is no attacked table. Save the report instead.")
        require_csv_name(path)
        source = self.audited.source
        text, spell = as_text(source), SourceFile.of(source).spell
        if self.threat == "drop":
            text = text.iloc[np.delete(np.arange(len(text)), self.positions)]
        elif self.threat == "insert":
            added = self.attacked.iloc[len(source) :]
            cells = np.vstack([text, np.column_stack([spell(column) for _, column in added.items()])])
            text = pd.DataFrame(cells, self.attacked.index, text.columns, dtype=object)
        for i, j in self.edited_cells:
            text.iat[i, j] = spell(self.attacked.iloc[[i], j])[0]
        write_csv(source, path, text)

    def to_html(
        self, *, command: str | None = None, setup: tuple[str, ...] = (), show: Iterable[Any] = ()
    ) -> str:
        """Return the report, a page that loads nothing. It shows the shell `command` and Python `setup`.

        Of the table it has only the model's columns, and those in `show`.
        """
        return page.render(self, as_list(show), command, page.python_lines(*self._call, setup))

    def __repr__(self) -> str:
        return f"Finding(status={self.status!r}, count={self.count}, lower_bound={self.lower_bound})"

    def __str__(self) -> str:
        return wording.summary(self)


def _plain(value: Any) -> Any:
    if isinstance(value, Estimate):
        details = {name: getattr(value, name) for name in ("estimate", "se", "p_value", "interval", "label")}
        return _plain(details)
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    value = value.item() if isinstance(value, np.number | np.bool_) else value
    if value is None or pd.isna(value) or (isinstance(value, float) and np.isinf(value)):
        return None
    return value if isinstance(value, bool | int | float) else str(value)
