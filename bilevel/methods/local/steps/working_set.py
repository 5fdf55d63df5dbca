"""Solve a sparse step on the few rows that move, and check the others once at the price found."""

from dataclasses import replace

import numpy as np

from bilevel.arrays import Array
from bilevel.methods.local.steps.dual import DualSolution, StepDual
from bilevel.methods.local.steps.jacobian import MOST_WRITTEN
from bilevel.methods.local.steps.outer import OuterSolution
from bilevel.methods.local.steps.prox import L1Ball
from bilevel.methods.local.steps.separable import SeparableBlock

#: The fewest rows by which the set grows. Otherwise it at most doubles.
_GROWTH = 16


def solve_on_few_rows(dual: StepDual, guess: OuterSolution | None, even: SeparableBlock) -> DualSolution:
    """Return `dual.solve(guess)`, for one sparse variable. Where many rows move, that is what it calls.

    `even` is the block with any other proximal weights. Whether a row at rest wants to move does not
    depend on those, and uniform ones are cheaper.
    """
    ((variable, block),) = dual.blocks.items()
    here, origin = dual.here[variable], dual.jacobian.outputs
    rest = np.broadcast_to(block.box.clip(np.asarray(block.centre)), variable.shape)
    # Past this many rows, their written columns of M cost more than a few passes over all the data.
    most = min(len(here) // 4, min(8 * variable.size, MOST_WRITTEN) // (len(origin) * np.size(here[0])))
    rows = changed_rows(here, rest)

    def wanting(price: Array, term_price: Array | None) -> Array:
        """Return the rows outside the set that would move furthest at this price."""
        change = even.minimiser(even.target(dual.jacobian.pull(price)[variable]), term_price).value
        change -= rest
        distances = np.square(change, out=change).reshape(len(here), -1).sum(axis=1)
        distances[rows] = 0.0
        count = min(int(np.count_nonzero(distances)), max(len(rows), _GROWTH))
        return np.argpartition(-distances, count - 1)[:count]

    if not len(rows):
        rows = wanting(
            dual.outer.solve(np.zeros((len(origin), len(origin))), origin, dual.penalties).price, None
        )
    while 0 < len(rows) <= most:
        part = replace(
            dual,
            jacobian=dual.jacobian.take(variable, rows),
            blocks={variable: block.take(rows, variable.shape)},
            here={variable: here[rows]},
        )
        solved = part.solve(guess)
        guess = solved.answer
        # A budget has one price for all rows. An effort has one for each.
        more = wanting(guess.price, solved.term_prices[variable] if isinstance(block.term, L1Ball) else None)
        if not len(more):
            value = np.array(rest)
            value[rows] = solved.point[variable]
            return solved._replace(point={variable: value})
        rows = np.concatenate([rows, more])
    return dual.solve(guess)


def changed_rows(one: Array, other: Array) -> Array:
    """Return the indices of the rows that differ."""
    return np.flatnonzero((one != other).reshape(len(one), -1).any(axis=1))
