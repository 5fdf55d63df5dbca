"""Find good points quickly by pricing complementarity. Among many pairs, branching is slow to find any.

The test that it keeps from failing is `test_pricing_finds_a_good_point_before_branching_does`.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from bilevel.arrays import Array
from bilevel.solvers.branching.pieces import polished
from bilevel.solvers.branching.program import Program

#: In equilibrated units. Each leads to a different piece, as a rule.
_FIRST_PRICES = (0.01, 0.1, 0.001)
_GROWTH, _MAX_STEPS = 1.5, 50


def penalty_points(program: Program, is_late: Callable[[], bool]) -> Iterator[Array]:
    """Yield complementary points of a program with convex pieces. Integers are relaxed.

    Each comes from Frank-Wolfe steps on cost + ρ Σ slack·multiplier, with ρ growing.
    """
    first, second = program.pairs.T
    origin = np.zeros(len(program.cost))
    if not len(first) or (relaxed := polished(program, origin)) is None:
        return
    for first_price in _FIRST_PRICES:
        centre = relaxed
        for price in first_price * _GROWTH ** np.arange(_MAX_STEPS):
            cost = program.cost.copy()
            np.add.at(cost, first, price * centre[second])
            np.add.at(cost, second, price * centre[first])
            if is_late() or (z := polished(replace(program, cost=cost), origin)) is None:
                return
            if np.max(np.minimum(z[first], z[second])) < 1e-7:
                yield z
                break
            centre = (centre + z) / 2
