"""Prove bounds on slacks and multipliers by linear programs, whose answers are checked.

Where constraints are degenerate the multipliers have no bound, but only one set of them is needed for each
point. The bounds here hold for a set with the fewest nonzeros, and so they cut off no value of the user's
variables. Multipliers that the leader uses are among those variables.
"""

from collections.abc import Callable

import numpy as np

from bilevel.arrays import Array
from bilevel.solvers.branching.polyhedron import Polyhedron
from bilevel.solvers.branching.program import Program

#: In equilibrated units. A larger M defeats a solver's integrality tolerance, so it counts as none.
_LARGEST = 1e5
#: Branches explored for one bound.
_BUDGET = 1000
_ZERO = 1e-7


def derived_limits(program: Program, count: int, is_late: Callable[[], bool]) -> Array:
    """Return bounds on the first `count` pairs, shape (count, 2), in true units; infinite if none is found.

    Each side is maximised with its partner at 0, over the linear rows. Each bound found helps with the next.
    """
    search, upper = _Maximiser(program, program.pairs[:count]), program.upper.copy()
    sides = [side for pair in program.pairs[:count].tolist() for side in (pair, pair[::-1])]
    for budget in (1, _BUDGET):
        for column, partner in sides:
            if (budget == 1 or upper[column] >= _LARGEST) and not is_late():
                top = search.greatest(column, _holding(upper, partner), budget)
                upper[column] = min(upper[column], top * (1 + _ZERO) + _ZERO if top > 0 else 0.0)
    return (np.where(upper < _LARGEST, upper, np.inf) * program.scale)[program.pairs[:count]]


def _holding(upper: Array, column: int, limit: float = 0.0) -> Array:
    held = upper.copy()
    held[column] = min(held[column], limit)
    return held


class _Maximiser:
    def __init__(self, program: Program, pairs: Array) -> None:
        self.program, self.sides = program, np.unique(pairs)
        self.points = Polyhedron(program.zeros, program.negatives)
        self.directions = Polyhedron(program.zeros, program.negatives[:0])
        self.is_private = np.ones(len(program.cost), dtype=bool)
        self.is_private[[0, *(k for place in program.places.values() for k in place.ravel())]] = False

    def greatest(self, column: int, upper: Array, budget: int) -> float:
        """Bound one column from above, branching for as long as the linear rows alone leave it unbounded."""
        lower, pending, greatest = self.program.lower, [upper], 0.0
        cost = -np.eye(1, len(upper), column)[0]
        for _ in range(budget):
            node = pending.pop()
            least, vertex = self.points.minimise(cost, lower, _holding(node, column, 2 * _LARGEST))
            if vertex is None:
                # The cap, which is there to yield a vertex, may have removed every point.
                if self.points.minimise(0 * cost, lower, node)[0] < np.inf:
                    return np.inf
            elif -least < _LARGEST:
                greatest = max(greatest, -least)
            elif branches := self._redundant(column, vertex) or self._in_conflict(vertex):
                pending += [_holding(node, side) for side in branches if side != column]
            else:
                return np.inf
            if not pending:
                return greatest
        return np.inf

    def _redundant(self, column: int, vertex: Array) -> list[int]:
        """Return sides that can fall with `column` while the user's variables stay, until one is 0."""
        if not self.is_private[column]:
            return []
        upper = np.where(self.is_private, np.inf, 0.0)
        upper[self.sides[vertex[self.sides] <= _ZERO]] = 0.0
        lower, cost = -upper, np.zeros(len(upper))
        lower[self.sides], cost[self.sides] = 0.0, 1.0
        lower[column] = upper[column] = 1.0
        direction = self.directions.checked_vertex(cost, lower, upper)
        return [] if direction is None else self.sides[direction[self.sides] > 1e-12].tolist()

    def _in_conflict(self, vertex: Array) -> list[int]:
        """Return the pair that is furthest from complementary, if there is one."""
        values = vertex[self.program.pairs]
        products = np.prod(values, axis=1) * (values.min(axis=1) > _ZERO)
        return self.program.pairs[np.argmax(products)].tolist() if products.any() else []
