"""From the text of a column's cells to its values."""

import re
from dataclasses import dataclass

import numpy as np
import pandas as pd

from bilevel.audits.tables.columns import is_text
from bilevel.audits.tables.origin import MISSING_WORDS
from bilevel.errors import DataError

_TOTAL = re.compile(r"(grand |sub)?(totals?|sum|mean|average)\b", re.IGNORECASE)


@dataclass(frozen=True)
class CellReader:
    """The marks in numbers and the words for a missing value, as `read_table` describes them."""

    decimal: str
    thousands: str | None
    missing: tuple[str, ...]
    default_na: bool

    def read(self, cells: pd.Series) -> pd.Series:
        """Return numbers or truth values if every cell is one, and otherwise text."""
        trimmed = cells.str.strip()
        is_word, is_missing = trimmed.isin(MISSING_WORDS), trimmed.isin(["", *self.missing])
        filled = trimmed[~(is_missing | (is_word & self.default_na))]
        if (numbers := self._numbers(filled, has_gaps=len(filled) < len(cells))) is not None:
            return numbers.reindex(cells.index)
        if filled.str.lower().isin(["true", "false"]).all():
            return (filled.str.lower() == "true").reindex(cells.index)
        # Trimming must not merge two spellings in silence.
        text = trimmed if trimmed[~is_missing].nunique() == cells[~is_missing].nunique() else cells
        return text.mask(is_missing if self.default_na else is_missing & ~is_word)

    def _numbers(self, cells: pd.Series, has_gaps: bool) -> pd.Series | None:
        cells, whole = cells.str.replace("−", "-"), "[0-9]+"
        if self.thousands:
            mark = "[ \u00a0\u202f]" if self.thousands.isspace() else re.escape(self.thousands)
            whole = f"(?:[0-9]+|[0-9]{{1,3}}(?:{mark}[0-9]{{3}})+)"
        point = re.escape(self.decimal)
        number = f"[-+]?(?:(?:{whole}(?:{point}[0-9]*)?|{point}[0-9]+)(?:e[-+]?[0-9]+)?|inf|infinity)"
        if not cells.str.fullmatch(number, case=False).all():
            return None
        cells = cells.str.replace(mark, "", regex=True) if self.thousands else cells
        cells = cells.str.replace(self.decimal, ".").str.removeprefix("+")
        if cells.empty or not cells.str.fullmatch("-?[0-9]+").all():
            return cells.astype(float)
        # Codes such as 007, and ids too long for an integer, stay text.
        if cells.str.match("0[0-9]").any() or (largest := cells.astype(float).abs().max()) >= 2.0**63:
            return None
        integers = cells.astype(np.int64)
        return integers.astype("Int64") if has_gaps and largest >= 2.0**53 else integers


def refuse_total_row(table: pd.DataFrame) -> None:
    """A spreadsheet's total would be the most influential row of all."""
    last, body = table.iloc[-1], table.iloc[:-1]
    named = any(
        is_text(table[name])
        and _TOTAL.match(str(cell))
        and not body[name].astype(str).str.match(_TOTAL).any()
        for name, cell in last.items()
    )
    numbers = [name for name in body.select_dtypes("number") if np.count_nonzero(body[name].fillna(0)) > 3]
    sums = [
        np.isclose(body[name].sum(), last[name])
        for name in numbers
        if pd.notna(last[name]) and abs(last[name]) > 1e-6
    ]
    if named or (sums and all(sums)):
        raise DataError(
            "The last row looks like a total of the rows above it. "
            "Pass --skip-footer 1 to leave it out, or --skip-footer 0 to keep it."
        )
