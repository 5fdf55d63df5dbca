"""Write tables and reports without harm to the input, or to whoever opens them."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

import pandas as pd
from pandas.io.common import infer_compression

from bilevel.audits.tables.origin import SourceFile
from bilevel.audits.tables.reading import EXCEL, PARQUET, STATA
from bilevel.errors import InputError
from bilevel.files import as_cell, atomic_open

#: The name and version of the JSON layout. The name also marks a file as a report.
FORMAT, VERSION = "bilevel-audit", 1

_REPORT = re.compile(rf'(<!DOCTYPE html>.*content=|{{\s*"format": )"{FORMAT}'.encode(), re.DOTALL)
#: Signs and digits alone, as in -1.5e-3, a dash or +44 20 7946, can call no function and name no cell.
_HARMLESS = re.compile(r"[-+\d.,' \u00a0\u202f]*(\d[eE][-+]?\d+|inf)? *")


def require_writable(path: str | Path, inputs: Iterable[str | Path]) -> None:
    """Raise if `path` is one of `inputs` under any name, or could not be a new file."""
    path = Path(path)
    for source in inputs:
        is_linked = path.exists() and os.path.exists(source) and path.samefile(source)
        if is_linked or os.path.realpath(path) == os.path.realpath(source):
            raise InputError(f"Writing {path} would overwrite {source}. Choose another name.")
    if path.is_dir() or not path.parent.is_dir():
        raise InputError(f"{path} is a folder, or lies in one that does not exist. Choose another name.")


def require_replaceable(path: str | Path, option: str) -> None:
    """Raise if `path` holds anything but an earlier report: it may be someone's data."""
    if not Path(path).is_file():
        return
    with open(path, "rb") as file:
        head = file.read(200)
    if head and not _REPORT.match(head):
        raise InputError(f"{path} exists, and is not a report. Choose another name, or pass {option}.")


def require_csv_name(path: str | Path) -> None:
    """Raise if the name promises another kind of file."""
    if Path(path).suffix.lower() in (*STATA, *PARQUET, *EXCEL) or infer_compression(path, "infer"):
        raise InputError(f"A table is exported as plain CSV, which {path} would hide. End the name in .csv.")


def as_text(table: pd.DataFrame) -> pd.DataFrame:
    """Return each cell as it was typed in the table's file, or else as text that reads back as its value."""
    source = SourceFile.of(table)
    typed = source.typed(table, list(table.columns))
    columns = [typed[name] if name in typed else source.spell(column) for name, column in table.items()]
    return pd.DataFrame(dict(enumerate(columns)), table.index, dtype=object).set_axis(table.columns, axis=1)


def write_csv(table: pd.DataFrame, path: str | Path, text: pd.DataFrame | None = None) -> None:
    """Write a table, or `text` made from it, with the marks and the encoding of the table's file.

    Row labels are written unless they are mere numbers. Text that a spreadsheet would run as a formula gets a
    leading apostrophe.
    """
    source, text = SourceFile.of(table), as_text(table) if text is None else text
    is_count = table.index.names == [None] and table.index.dtype.kind in "iu"
    levels = [k for k, name in enumerate(table.index.names) if name not in table.columns and not is_count]
    flat = text.reset_index(levels) if levels else text
    flat = flat.map(lambda cell: cell if _HARMLESS.fullmatch(str(cell)) else as_cell(cell))
    header = ["" if name in source.unnamed else as_cell(str(name)) for name in flat.columns]
    with atomic_open(path) as file:
        # With both characters in the line end, a cell that holds either one is quoted.
        flat.to_csv(
            file, sep=source.sep, index=False, header=header, lineterminator="\r\n", encoding=source.encoding
        )
