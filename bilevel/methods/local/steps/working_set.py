"""Solve a sparse step on the few entries or rows that move, and check the others once at the price found."""

from dataclasses import replace

import numpy as np

from bilevel.arrays import Array
from bilevel.methods.local.steps.dual import DualSolution, StepDual
from bilevel.methods.local.steps.jacobian import MOST_WRITTEN
from bilevel.methods.local.steps.outer import OuterSolution
from bilevel.methods.local.steps.prox import GroupSum, L1Ball
from bilevel.methods.local.steps.separable import SeparableBlock

#: The fewest groups by which the set grows. Otherwise it at most doubles.
_GROWTH = 16


def solve_on_working_set(dual: StepDual, guess: OuterSolution | None, even: SeparableBlock) -> DualSolution:
    """Return `dual.solve(guess)`, for one sparse variable. Where much of it moves, that is what it calls.

    The set holds groups: rows under a sum of the rows' norms, else single entries. `even` is the block with
    any other proximal weights. Whether a group at rest wants to move does not depend on those, and uniform
    ones are cheaper.
    """
    ((variable, block),) = dual.blocks.items()
    here, origin = dual.here[variable], dual.jacobian.outputs
    rest = np.broadcast_to(block.box.clip(np.asarray(block.centre)), variable.shape)
    layout = variable.shape[:1] if isinstance(block.term, GroupSum) else variable.shape
    count = int(np.prod(layout))
    # Past this many groups, their written columns of M cost more than a few passes over all the data.
    most = min(count // 4, min(8 * here.size, MOST_WRITTEN) * count // (len(origin) * here.size))
    groups = np.unique(np.flatnonzero(here != rest) // (here.size // count))

    def wanting(price: Array, term_price: Array | None) -> Array:
        """Return the groups outside the set that would move furthest at this price."""
        change = even.minimiser(even.target(dual.jacobian.pull(price)[variable]), term_price).value
        change -= rest
        change = change.reshape(count, -1)
        change[groups] = 0.0
        moving = np.unique(np.flatnonzero(change != 0) // change.shape[1])
        return moving[np.argsort(-np.sum(change[moving] ** 2, axis=1))[: max(len(groups), _GROWTH)]]

    if not len(groups):
        groups = wanting(dual.outer.solve(np.zeros((len(origin),) * 2), origin, dual.penalties).price, None)
    while 0 < len(groups) <= most:
        index = np.unravel_index(groups, layout)
        part = replace(
            dual,
            jacobian=dual.jacobian.take(variable, index),
            blocks={variable: block.take(index, variable.shape)},
            here={variable: here[index]},
        )
        solved = part.solve(guess)
        guess = solved.answer
        # A budget has one price for all groups. An effort has one for each.
        more = wanting(guess.price, solved.term_prices[variable] if isinstance(block.term, L1Ball) else None)
        if not len(more):
            value = np.array(rest)
            value[index] = solved.point[variable]
            return solved._replace(point={variable: value})
        groups = np.concatenate([groups, more])
    return dual.solve(guess)
