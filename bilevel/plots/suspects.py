"""Where an attack's change lies."""

from typing import Any

import numpy as np

from bilevel.errors import InputError
from bilevel.plots.axes import literal, new_axes
from bilevel.threats.suspects import Suspects


def suspect_ranking(found: Suspects, *, most: int = 15, axes: Any = None) -> Any:
    """Draw on two axes the share of the squared change in the top rows, and in the `most` top columns."""
    if not len(found.rows):
        raise InputError("The attack changes nothing, so there is nothing to draw.")
    by_row, by_column = axes = new_axes(1, 2, size=(10, 3.8)) if axes is None else axes
    squares = found.row_changes**2
    inspected = np.r_[0 : len(squares) + 1, found.n_rows] / found.n_rows
    by_row.plot(inspected, np.r_[0, np.cumsum(squares) / squares.sum(), 1], label="most changed first")
    by_row.plot([0, 1], [0, 1], ":", color="0.5", label="at random")
    by_row.set(xlabel="rows inspected", ylabel="share of the squared change")
    by_row.legend(frameon=False, loc="lower right")
    shares = found.column_changes[:most] ** 2 / squares.sum()
    by_column.barh(np.arange(len(shares)), shares, tick_label=[literal(n) for n in found.names[:most]])
    by_column.set(xlabel="share of the squared change", ylim=(len(shares) - 0.5, -0.5))
    for axis in (by_row.xaxis, by_row.yaxis, by_column.xaxis):
        axis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
    return axes
