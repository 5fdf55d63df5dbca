"""Keep the rows of a table that meet a condition."""

import operator
import re
import warnings

import pandas as pd

from bilevel.audits.tables.categories import fold
from bilevel.audits.tables.columns import near_matches, refuse_numbers_as_text, require_columns
from bilevel.audits.tables.origin import CONDITIONS
from bilevel.errors import DataError, InputError

_COMPARISONS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<=": operator.le,
    ">=": operator.ge,
    "<": operator.lt,
    ">": operator.gt,
    "=": operator.eq,
}


def select_rows(table: pd.DataFrame, condition: str) -> pd.DataFrame:
    """Return the rows that meet one comparison, such as `country == mexico`. Nothing in it is evaluated."""
    name, sign, value = _parts(condition)
    require_columns(table, [name], "The condition")
    column, compare = table[name], _COMPARISONS[sign]
    if column.dtype.kind in "iuf":
        if pd.isna(number := pd.to_numeric(value, errors="coerce")):
            raise InputError(
                f"{name!r} holds numbers, and {value!r} is not one. Give one comparison at a time."
            )
        chosen = compare(column, number)
    else:
        levels = column.dropna().astype(str).unique()
        if compare not in (operator.eq, operator.ne):
            refuse_numbers_as_text(column)
        elif value not in levels:
            raise DataError(f"{name!r} is never {value!r}. {near_matches(value, levels)}")
        elif alike := [level for level in levels if level != value and fold(level) == fold(value)]:
            warnings.warn(
                f"{name!r} also holds {alike[0]!r}, which does not count as {value!r}.", stacklevel=2
            )
        chosen = compare(column.astype(str), value)
    if not (chosen := chosen & column.notna()).any():
        raise DataError(f"No row has {condition.strip()}. Loosen the condition.")
    rows = table[chosen].copy()
    for category in rows.select_dtypes("category"):
        rows[category] = rows[category].cat.remove_unused_categories()
    rows.attrs = {**table.attrs, CONDITIONS: [*table.attrs.get(CONDITIONS, ()), condition.strip()]}
    return rows


def selecting_columns(table: pd.DataFrame) -> list[str]:
    """Return the columns by which `select_rows` chose the table's rows."""
    names = (_parts(condition)[0] for condition in table.attrs.get(CONDITIONS, ()))
    return [name for name in names if name in table.columns]


def _parts(condition: str) -> tuple[str, str, str]:
    parts = re.fullmatch(r"\s*(`[^`]+`|.+?)\s*(==|!=|<=|>=|<|>|=)\s*(.+?)\s*", condition)
    if parts is None:
        raise InputError(f"Cannot read the condition {condition!r}. Write one such as 'country == mexico'.")
    return parts[1].strip("`"), parts[2], re.sub(r"""^(["'])(.*)\1$""", r"\2", parts[3])
