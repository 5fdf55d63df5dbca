"""Write a table as text, CSV or LaTeX. Names and reasons stay text in each."""

import math
from typing import Any

import pandas as pd

from bilevel.errors import InputError
from bilevel.files import as_cell

_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}", "±": r"$\pm$"}
)


def write(table: pd.DataFrame, format: str) -> str:
    """Return the table in `format`. Text and LaTeX round, and join a column with its `_std` as mean ± std."""
    if format == "csv":
        return str(table.map(as_cell).rename(columns=as_cell).to_csv(index=False, lineterminator="\r\n"))
    if format not in ("text", "latex"):
        raise InputError(f"There is no format {format!r}. Use 'text', 'csv' or 'latex'.")
    shown = [name for name in table if not (name.endswith("_std") and name.removesuffix("_std") in table)]
    columns = [[printable(name), *_cells(table, name)] for name in shown]
    is_numeric = [pd.api.types.is_numeric_dtype(table[name]) for name in shown]
    if format == "text":
        padded = [
            [(cell.rjust if right else cell.ljust)(max(map(len, column))) for cell in column]
            for column, right in zip(columns, is_numeric, strict=True)
        ]
        return "\n".join("  ".join(row).rstrip() for row in zip(*padded, strict=True))
    head, *body = (
        " & ".join(c.translate(_LATEX) for c in row) + r" \\" for row in zip(*columns, strict=True)
    )
    alignment = "".join("r" if right else "l" for right in is_numeric)
    return "\n".join(
        [rf"\begin{{tabular}}{{{alignment}}}", r"\hline", head, r"\hline", *body, r"\hline", r"\end{tabular}"]
    )


def printable(text: Any) -> str:
    """Replace line ends and control characters by spaces."""
    return "".join(c if c.isprintable() else " " for c in str(text))


def _cells(table: pd.DataFrame, name: str) -> list[str]:
    digits = 3 if name.endswith(("time", "cost", "excess", "memory_mb", "ratio")) else 7
    cells = []
    for cell, spread in zip(table[name], table.get(f"{name}_std", [0.0] * len(table)), strict=True):
        if not isinstance(cell, float):
            cells.append("-" if cell is None else printable(cell))
        elif math.isnan(cell):
            cells.append("-")
        else:
            cells.append(_number(cell, spread, digits))
    return cells


def _number(mean: float, spread: float, digits: int) -> str:
    """A spread gets two digits, and its mean ends at the same place."""
    if not 10 ** (1 - digits) * abs(mean) < spread < math.inf:
        return f"{mean:.0f}" if 10**digits <= abs(mean) < 1e7 else f"{mean:.{digits}g}"
    decimals = 1 - int(f"{spread:.1e}".partition("e")[2])
    form = f"z.{max(decimals, 0)}f" if -6 < decimals < 7 else "z.9g"
    return " ± ".join(format(round(x, decimals), form) for x in (mean, spread))
