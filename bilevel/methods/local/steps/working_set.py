"""Solve a sparse step on the few rows that move, and check the others once at the price found."""

from dataclasses import replace

import numpy as np

from bilevel.arrays import Array
from bilevel.methods.local.steps.dual import Dual, Solved
from bilevel.methods.local.steps.jacobian import MOST_WRITTEN
from bilevel.methods.local.steps.outer import Answer

#: The fewest rows by which the set grows. Otherwise it at most doubles.
_GROWTH = 16


def solve_on_few_rows(dual: Dual, guess: Answer | None) -> Solved:
    """Return `dual.solve(guess)`, for one sparse variable. Where many rows move, that is what it calls."""
    ((variable, block),) = dual.blocks.items()
    here, origin = dual.here[variable], dual.jacobian.outputs
    rest = np.broadcast_to(block.box.clip(np.asarray(block.centre)), variable.shape)
    # Past this many rows, their written columns of M cost more than a few passes over all the data.
    most = min(len(here) // 4, min(8 * variable.size, MOST_WRITTEN) // (len(origin) * np.size(here[0])))
    rows = np.flatnonzero(row_sums(here != rest))
    while guess is not None and 0 < len(rows) <= most:
        part = replace(
            dual,
            jacobian=dual.jacobian.take(variable, rows),
            blocks={variable: block.take(rows, variable.shape)},
            here={variable: here[rows]},
        )
        solved = part.solve(guess)
        guess = solved.answer
        price = None if block.radius is None else solved.radial_prices[variable]
        wanted = block.shrink(dual.targets(guess.price)[variable], price).value
        wanted -= rest
        urge = row_sums(np.square(wanted, out=wanted))
        urge[rows] = 0.0
        if not (count := min(int(np.count_nonzero(urge)), max(len(rows), _GROWTH))):
            value = np.array(rest)
            value[rows] = solved.point[variable]
            return solved._replace(point={variable: value})
        rows = np.concatenate([rows, np.argpartition(-urge, count - 1)[:count]])
    return dual.solve(guess)


def row_sums(array: Array) -> Array:
    """Sum over every axis but the first."""
    return np.asarray(array.reshape(len(array), -1).sum(axis=1))
