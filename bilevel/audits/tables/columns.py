"""Find a table's columns and rows by what the user wrote."""

import difflib
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from bilevel.audits.tables.origin import MISSING_WORDS
from bilevel.errors import DataError, TooLargeError

#: The most cells in a file or a design matrix. Each level of a category is a column; fixed effects are none.
MAX_CELLS = 100_000_000
MAX_COLUMNS = 3000

_LIKE_A_NUMBER = re.compile(
    r"""['="(\s]* [-+−–]? ([$€£¥]\s? | (USD|EUR|GBP)\s)? [-+−]?  # a sign or a currency
    [.,]? \d [\d.,'’\s]{0,40} ([eE][-+]?\d+)?
    ([%$€£¥)"-] | (?<=\s)[^\W\d]+)? \s*                          # a unit""",
    re.VERBOSE,
)


def is_text(column: pd.Series) -> bool:
    """Whether the column holds strings or other Python objects, and was not declared categorical."""
    return column.dtype == object or isinstance(column.dtype, pd.StringDtype)


def has_long_ids(column: pd.Series) -> bool:
    """Whether the column has whole numbers that would merge as floats, which a gap turns them into."""
    return column.dtype.kind in "iu" and bool((column.abs() >= 2**53).any())


def as_list(names: Any) -> list[Any]:
    """Return none, one name or several as a list."""
    return [] if names is None else list(names) if pd.api.types.is_list_like(names) else [names]


def near_matches(name: Any, known: Iterable[Any]) -> str:
    """Return a sentence that offers the nearest of `known`, or else the first few."""
    folded = {str(item).casefold(): str(item) for item in known}
    if near := difflib.get_close_matches(str(name).casefold(), folded):
        return f"Did you mean {' or '.join(repr(folded[key]) for key in near)}?"
    first = ", ".join(repr(item[:40]) for item in list(folded.values())[:12])
    return f"There are: {first}{', ...' if len(folded) > 12 else '.'}"


def require_columns(table: pd.DataFrame, names: Iterable[Any], where: str) -> None:
    """Raise unless each name is that of exactly one column."""
    for name in names:
        if name not in table.columns:
            remedy = near_matches(name, table)
            if name in table.index.names:
                remedy = "It is a level of the index. Make it a column with reset_index()."
            elif isinstance(name, str) and name in table.head().to_numpy(str):
                remedy = "It stands in one of the first rows. If that is the header, pass --skip LINES."
            elif any(isinstance(other, str) and _LIKE_A_NUMBER.fullmatch(other) for other in table):
                remedy += " If the header is a row of data, give the file one that names every column."
            raise DataError(f"{where} names {name!r}, which is not a column. {remedy}")
        if list(table.columns).count(name) > 1:
            raise DataError(f"Two columns are named {name!r}. Rename one.")


def row_values(table: pd.DataFrame, given: Any, option: str) -> pd.Series:
    """Return the column or index level that `given` names; or its own values, matched by position."""
    if pd.api.types.is_list_like(given):
        if np.shape(given) != (len(table),):
            raise DataError(f"{option} is a column's name, or a value for each of the {len(table)} rows.")
        labels = given.index if isinstance(given, pd.Series) else table.index
        if not labels.equals(table.index) and set(labels) == set(table.index):
            raise DataError(
                f"{option} has the table's row labels in another order. "
                "Use .reindex(table.index) to match them by label, or .to_numpy() by position."
            )
        values = given.array if isinstance(given, pd.Series) else np.asarray(given)
        return pd.Series(values, table.index, name=getattr(given, "name", None) or option)
    if given in table.index.names and given not in table.columns:
        return table.index.get_level_values(given).to_series(table.index)
    require_columns(table, [given], option)
    return table[given]


def with_column(table: pd.DataFrame, values: pd.Series) -> tuple[pd.DataFrame, Any]:
    """Return a table that has these values as a column, and the name of that column."""
    name = values.name
    while name in table.columns:
        if table[name].equals(values):
            return table, name
        name = f"{name}_"
    table = table.copy()
    table[name] = values.array
    return table, name


def require_size(rows: int, columns: int) -> None:
    """Refuse a design matrix that is past the limit, before it is built."""
    if rows * columns > MAX_CELLS or columns > MAX_COLUMNS:
        raise TooLargeError(
            f"The model has {rows:,} rows and about {columns:,} columns, counting each level of a category. "
            f"The limit is {MAX_CELLS:,} cells and {MAX_COLUMNS:,} columns. "
            "Put a category with many levels after |, as a fixed effect, or use fewer rows."
        )


def refuse_numbers_as_text(column: pd.Series, remedy: str = "") -> None:
    """Raise if the column is text although most of its cells, or distinct values, look like numbers."""
    # Stata's value labels make a category of a number, even if only a few values have one.
    is_partly_labelled = column.dtype == "category" and column.cat.categories.inferred_type.startswith(
        "mixed"
    )
    if not (is_text(column) or is_partly_labelled):
        return
    counts = column.dropna().astype(str).value_counts(sort=False).drop(list(MISSING_WORDS), errors="ignore")
    if counts.empty:
        return
    cells = counts.index.to_series()
    alike = cells.map(lambda cell: _LIKE_A_NUMBER.fullmatch(cell) is not None)
    if alike.mean() < 0.5 and counts[alike].sum() < counts.sum() / 2:
        return
    words = column[column.isin(MISSING_WORDS)][:1]
    suspects = [*cells[~alike], *cells[pd.to_numeric(cells, errors="coerce").isna()], *words, *cells]
    row = column.index[(column.astype(str) == suspects[0]).argmax()]
    raise DataError(
        f"Column {column.name!r} looks like numbers but is text: row {row} holds {suspects[0][:40]!r}. "
        "Correct such cells, or pass --na TEXT for a missing value, --decimal or --thousands for a mark, or "
        f"--skip-footer for notes below the table (in Python, use pandas.to_numeric).{remedy}"
    )
