"""Read a table from a file. What is ambiguous is refused or stays text, never guessed."""

import codecs
import io
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
from pandas.io.common import get_handle

from bilevel.audits.tables.cells import CellReader, refuse_total_row
from bilevel.audits.tables.columns import MAX_CELLS, as_list, is_text, require_columns
from bilevel.audits.tables.delimited import split_cells
from bilevel.audits.tables.origin import FILE, MISSING_WORDS, SourceFile
from bilevel.errors import BilevelError, DataError, TooLargeError
from bilevel.extras import needs_extra

#: The most bytes of a file, or characters once it is unpacked.
MAX_BYTES = 1_000_000_000
#: The same for a workbook, which is read about fifty times more slowly.
MAX_WORKBOOK_BYTES = 200_000_000
STATA, PARQUET, EXCEL = (".dta",), (".parquet", ".pq"), (".xlsx", ".xlsm")

_TRIM = "Save just the columns and rows that the model uses."


def read_table(
    path: str | Path,
    *,
    encoding: str = "utf-8-sig",
    sep: str | None = None,
    decimal: str | None = None,
    thousands: str | None = None,
    skip: int = 0,
    skip_footer: int | None = None,
    na: str | Sequence[str] = (),
    default_na: bool = True,
    index: str | None = None,
    sheet: str | None = None,
) -> pd.DataFrame:
    """Return the table in a CSV file, which may be compressed, or in a Stata, Parquet or Excel file.

    The name's ending tells which. Blank rows and title lines are passed over; rows count from 0.

    Args:
        sep, decimal: The separator and the decimal mark; by default, those that the file makes plain.
        thousands: The mark between groups of three digits, if there is one.
        skip, skip_footer: Lines to ignore at the top, and rows to ignore at the bottom. Unless
            `skip_footer` is given, a last row that looks like a total is refused.
        na: Cell texts that mean "missing", beside an empty cell.
        default_na: Whether those of `pandas.read_csv`, such as NA and None, do too among numbers. In a
            category they may be either, and `audit` stops at them unless this is false or `na` has them.
            With both, they are missing among numbers, and levels among words.
        index: A column whose values label the rows.
        sheet: A workbook's sheet, if it has several.
    """
    if skip < 0 or (skip_footer or 0) < 0:
        raise DataError("--skip and --skip-footer count lines. Give a number from 0 up.")
    if decimal not in (None, ".", ",") or (decimal and decimal == thousands):
        raise DataError(f"--decimal is {decimal!r}. Give '.' or ',', and another mark for --thousands.")
    source, path, missing = SourceFile(path), Path(path), tuple(as_list(na))
    _require_bytes(path, path.stat().st_size, MAX_BYTES)
    kind = path.suffix.lower()
    if sheet is not None and kind not in EXCEL:
        raise DataError(f"{path} is not a workbook, so it has no sheets. Leave out --sheet.")
    if kind in (*STATA, *PARQUET):
        if sep or decimal or thousands or skip or skip_footer:
            raise DataError(f"{path} stores values, not text. Leave out the options for marks and lines.")
        table = _read_stata(path) if kind in STATA else _read_parquet(path)
        for name in table.select_dtypes(["object", "string", "category"]):
            table[name] = _without_words(table[name], ["", *missing])
    else:
        if kind in EXCEL:
            lines, sep = _workbook_lines(path, sheet), ","
        else:
            lines, source.encoding = _text_lines(path, encoding)
        decimal = decimal or {".": ",", ",": "."}.get(thousands or "")
        source.cells, source.unnamed, source.sep, source.decimal = split_cells(
            lines, sep, decimal, skip, skip_footer or 0
        )
        reader = CellReader(source.decimal, thousands, missing, default_na)
        table = pd.DataFrame({name: reader.read(source.cells[name]) for name in source.cells})
        if skip_footer is None:
            refuse_total_row(table)
    for code in pd.to_numeric(pd.Series(missing), errors="coerce").dropna().tolist():
        for name in table.select_dtypes("number"):
            if (is_code := table[name].eq(code).fillna(False)).any():
                table[name] = table[name].convert_dtypes().mask(is_code)
    if index is not None:
        require_columns(table, [index], "--index")
        table = table.set_index(index, drop=False)
    source.labels = table.index
    source.doubtful = tuple(word for word in MISSING_WORDS if default_na and word not in missing)
    if not source.cells.empty:
        source.values = table.copy()
    table.attrs = {FILE: source}
    return table


def _without_words(column: pd.Series, words: list[str]) -> pd.Series:
    """Make gaps of these words. If only they had labels in Stata, the column is one of numbers again."""
    is_word = column.astype(object).map(lambda cell: isinstance(cell, str) and cell.strip() in words)
    if not is_word.any():
        return column
    if is_text(column):
        return column.mask(is_word)
    column = column.mask(is_word).cat.remove_unused_categories()
    return column if any(isinstance(level, str) for level in column.cat.categories) else column.astype(float)


def _require_bytes(path: Path, size: int, limit: int) -> None:
    if size > limit:
        raise TooLargeError(f"{path} holds more than the limit of {limit / 1e6:,.0f} MB. {_TRIM}")


def _require_cells(path: Path, rows: int, columns: int) -> None:
    if rows * columns > MAX_CELLS:
        raise TooLargeError(
            f"{path} has {rows:,} rows of {columns:,} cells; the limit is {MAX_CELLS:,} cells. {_TRIM}"
        )


@contextmanager
def _reading(
    path: Path, kind: str, remedy: str = "Check its name's ending, or save it again."
) -> Iterator[None]:
    """Each library has errors of its own for a damaged file."""
    try:
        with needs_extra("audit"):
            yield
    except (BilevelError, MemoryError, PermissionError, IsADirectoryError):
        raise
    except Exception as error:
        raise DataError(f"{path} cannot be read as {kind} ({error}). {remedy}") from error


def _read_stata(path: Path) -> pd.DataFrame:
    with _reading(path, "a Stata file"):
        return pd.read_stata(path)


def _read_parquet(path: Path) -> pd.DataFrame:
    with _reading(path, "a Parquet file"):
        from pyarrow import parquet

        layout = parquet.read_metadata(path)
        _require_cells(path, layout.num_rows, layout.num_columns)
        # A column of whole numbers with a gap would otherwise become floats, and long ids would merge.
        return pd.read_parquet(path, dtype_backend="numpy_nullable")


def _workbook_lines(path: Path, sheet: str | None) -> list[str]:
    with _reading(path, "an Excel workbook"):
        with zipfile.ZipFile(path) as archive:
            _require_bytes(path, sum(part.file_size for part in archive.infolist()), MAX_WORKBOOK_BYTES)
        with pd.ExcelFile(path, engine="openpyxl") as book:
            names = book.sheet_names
            if sheet not in names and (sheet is not None or len(names) > 1):
                raise DataError(
                    f"{path} has the sheets {', '.join(map(repr, names))}. Name one with --sheet."
                )
            cells = pd.read_excel(book, sheet or 0, header=None, dtype=object, keep_default_na=False)
    return io.StringIO(cells.to_csv(header=False, index=False), newline="").readlines()


def _text_lines(path: Path, encoding: str) -> tuple[list[str], str]:
    """Return the lines, and the encoding that writes them back: with a byte-order mark if they had one."""
    encoding = encoding.removesuffix("-sig")
    remedy = (
        "Name its encoding, such as --encoding cp1252 or --encoding utf-16. "
        "Another kind of file needs its usual ending: .csv.gz, .zip, .dta, .parquet or .xlsx."
    )
    with (
        _reading(path, f"{encoding} text", remedy),
        get_handle(path, "r", encoding=encoding, compression="infer") as file,
    ):
        lines = file.handle.readlines(MAX_BYTES + 1)
    _require_bytes(path, sum(map(len, lines)), MAX_BYTES)
    if lines and lines[0].startswith("\ufeff") and codecs.lookup(encoding).name == "utf-8":
        return [lines[0][1:], *lines[1:]], "utf-8-sig"
    return lines, encoding
