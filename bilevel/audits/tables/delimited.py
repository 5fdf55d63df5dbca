"""Find the table in delimited text as people save it: its separator, its header and its rows."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice

import pandas as pd

from bilevel.audits.tables.columns import MAX_CELLS
from bilevel.errors import DataError, TooLargeError

_SEPARATORS = (",", ";", "\t", "|")
#: Lines from which the separator, the header and the decimal mark are told.
_SAMPLE = 2000


def split_cells(
    lines: list[str], sep: str | None, decimal: str | None, skip: int, skip_footer: int
) -> tuple[pd.DataFrame, tuple[str, ...], str, str]:
    """Return the cells as typed, the columns without a heading, the separator and the decimal mark."""
    if declared := re.match(r"sep=(.)\s*$", lines[skip] if skip < len(lines) else ""):
        sep, skip = sep or declared[1], skip + 1
    sep = (
        _separator(lines[skip : skip + _SAMPLE]) if sep is None else {"tab": "\t", "\\t": "\t"}.get(sep, sep)
    )
    if len(sep) != 1:
        raise DataError(f"The separator {sep!r} is not one character. Pass, say, --sep ';' or --sep tab.")
    sample = [_trimmed(cells) for _, cells in islice(_records(lines, sep, skip), _SAMPLE)]
    if len(lines) * (width := _width(map(_extent, sample))) > MAX_CELLS:
        raise TooLargeError(
            f"The file has {len(lines):,} lines of {width:,} cells; the limit is {MAX_CELLS:,} cells. "
            "Save just the columns and rows that the model uses."
        )
    decimal = decimal or _decimal_mark(sample, sep)
    text = _rectangle(_records(lines, sep, skip), width, sep, skip_footer)
    cells = pd.read_csv(io.BytesIO("".join(text).encode()), dtype=str, na_filter=False)
    unnamed = tuple(name for name, typed in zip(cells, next(csv.reader(text)), strict=True) if not typed)
    padding = [name for name in unnamed if (cells[name].str.strip() == "").all()]
    return cells.drop(columns=padding), unnamed, sep, decimal


def _records(lines: list[str], sep: str, skip: int = 0) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the cells of each row that is not blank."""
    # Spaces belong to a cell, unless they would hide its opening quote.
    has_padded_quotes = any(f'{sep} "' in line for line in lines)
    reader = csv.reader(islice(lines, skip, None), delimiter=sep, skipinitialspace=has_padded_quotes)
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield skip + reader.line_num, cells
    except csv.Error as error:
        raise DataError(f"Line {skip + reader.line_num}: {error}. Look for an unclosed quote.") from error


def _trimmed(cells: list[str]) -> list[str]:
    return [cell.strip() for cell in cells]


def _extent(cells: list[str]) -> int:
    return max(k for k, cell in enumerate(cells, 1) if cell)


def _width(lengths: Iterable[int]) -> int:
    counts = Counter(length for length in lengths if length > 1)
    return max(counts, key=lambda width: (counts[width], width), default=1)


def _separator(lines: list[str]) -> str:
    def regularity(sep: str) -> tuple[int, bool]:
        rows = [cells for _, cells in _records(lines, sep)]
        width = _width(map(len, rows))
        # Decimal commas can line up as well as the true separator does, so commas lose a tie.
        return sum(len(row) == width > 1 for row in rows), sep != ","

    best = max(_SEPARATORS, key=regularity)
    if lines and not regularity(best)[0]:
        raise DataError("No comma, semicolon, tab or bar separates the columns. Pass --sep, or --encoding.")
    return best


def _decimal_mark(sample: list[list[str]], sep: str) -> str:
    """Tell the mark from numbers that have one reading: 0,858 and 12,5 do, but 1,234 does not."""
    if sep == ",":
        return "."
    shown, doubtful = Counter[str](), []
    for cell in (cell for row in sample for cell in row):
        if re.fullmatch(r"[-+]?[1-9]\d{0,2}[.,]\d{3}", cell):
            doubtful.append(cell)
        elif number := re.fullmatch(r"[-+]?\d*([.,])\d+([eE][-+]?\d+)?", cell):
            shown[number[1]] += 1
    if doubtful and not shown and (sep == ";" or "," in doubtful[0]):
        raise DataError(
            f"The mark in {doubtful[0]!r} may set off decimals or thousands. Pass --decimal or --thousands."
        )
    return "," if shown[","] > shown["."] else "."


def _rectangle(records: Iterator[tuple[int, list[str]]], width: int, sep: str, skip_footer: int) -> list[str]:
    """Return the header and the rows below it, as lines of plain CSV with the same number of cells."""
    typed = next((cells for _, cells in records if _is_header(_trimmed(cells), width)), [])
    header = _trimmed(typed)[: _extent(_trimmed(typed))] if typed else []
    if repeated := [name for name, count in Counter(filter(None, header)).items() if count > 1]:
        raise DataError(
            f"Two columns are headed {repeated[0]!r}. Rename one, or pass --skip if that is no header."
        )
    text, size = _Lines(), len(header)
    writer = csv.writer(text)
    writer.writerow(header)
    ragged = []
    for line, cells in records:
        if len(cells) < size or "".join(cells[size:]).strip():
            ragged.append((len(text), line, cells))
        if cells[:size] != typed[:size]:
            writer.writerow(cells[:size])
    del text[max(1, len(text) - skip_footer) :]
    if ragged and ragged[0][0] < len(text):
        _, line, cells = ragged[0]
        raise DataError(
            f"Line {line} ({cells[0][:40]!r}, ...) has {len(cells)} cells, but the header "
            f"({header[0][:40]!r}, ...) has {size}. Quote any cell that holds {sep!r}. "
            "For notes above or below the table, pass --skip or --skip-footer."
        )
    if len(text) < 2:
        raise DataError("The file has no rows below a header. Check the file, --sep and --skip.")
    return text


class _Lines(list[str]):
    write = list.append


def _is_header(cells: list[str], width: int) -> bool:
    """A title is narrower than the table, or fills one cell."""
    return _extent(cells) >= width and sum(map(bool, cells)) > 1
