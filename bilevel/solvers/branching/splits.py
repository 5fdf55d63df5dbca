"""Choose how to split a node of the tree. The two parts always cover the node, so no choice is unsound."""

from typing import NamedTuple

import numpy as np

from bilevel.arrays import Array
from bilevel.solvers.branching.program import Program

#: In equilibrated units, a violation that the simplex method's own tolerance of 1e-9 could cause.
NEGLIGIBLE = 2e-9


class Range(NamedTuple):
    """Bounds on one column."""

    column: int
    lower: float
    upper: float


class Split(NamedTuple):
    """One part of a node. It moves the vertex by `distance`, down (`direction` 0) or up (1)."""

    range: Range
    direction: int = 0
    distance: float = 0.0


class Splitter:
    """Prefers the splits that have raised the bound most so far: pseudocosts (Bénichou et al., 1971)."""

    def __init__(self, program: Program) -> None:
        self.program, self.integers = program, np.flatnonzero(program.integer)
        self._gains, self._counts = np.zeros((2, 2, len(program.cost)))

    def learn(self, split: Split, gain: float) -> None:
        """Record by how much a split raised the bound."""
        if np.isfinite(gain) and split.distance > NEGLIGIBLE:
            self._gains[split.direction, split.range.column] += max(gain, 0.0) / split.distance
            self._counts[split.direction, split.range.column] += 1

    def discrete(self, z: Array, far: Array, tolerance: float) -> list[Split]:
        """Split on an integer that `z` breaks or a pair that `far` does, the more promising part first."""
        whole, pairs = self.integers, self.program.pairs
        fractions = z[whole] - np.floor(z[whole])
        distances = np.vstack([far[pairs], np.column_stack([fractions, 1 - fractions])])
        if not (is_broken := distances.min(axis=1) > tolerance).any():
            return []
        usual = (self._gains.sum() or 1.0) / max(self._counts.sum(), 1)
        rates = np.where(self._counts > 0, self._gains / np.maximum(self._counts, 1), usual) + 1e-6 * usual
        gains = distances * np.vstack([rates[0][pairs], rates[:, whole].T])
        k = int(np.argmax(np.where(is_broken, gains.prod(axis=1), -1.0)))
        if k < len(pairs):
            parts = [Split(Range(c, 0.0, 0.0), 0, far[c]) for c in pairs[k]]
        else:
            column = whole[k - len(pairs)]
            below = np.floor(z[column])
            ranges = Range(column, -np.inf, below), Range(column, below + 1, np.inf)
            parts = [Split(ranges[side], side, distances[k, side]) for side in (0, 1)]
        return parts if gains[k, 0] <= gains[k, 1] else parts[::-1]

    def any_pair(self, upper: Array) -> list[Split]:
        """Split on the first pair that is still open, for a node that has no vertex to go by."""
        pairs = self.program.pairs
        return [
            Split(Range(column, 0.0, 0.0)) for column in pairs[(upper[pairs] > 0).all(axis=1)][:1].ravel()
        ]

    def spatial(self, z: Array, ray: Array, lower: Array, upper: Array) -> list[Split]:
        """Split the widest argument of the non-convex term that is most wrong at `z + ray`."""
        program = self.program
        if not program.nonconvex:
            return []
        errors = program.errors(z + ray, program.nonconvex)
        arguments = list(program.nonconvex[int(np.argmax(errors))].arguments)
        column = arguments[int(np.argmax((upper - lower)[arguments]))]
        here, low, high = z[column], lower[column], upper[column]
        if errors.max() <= NEGLIGIBLE or high - low <= NEGLIGIBLE:
            return []
        reach = 4 * max(1.0, abs(here))
        middle = (max(low, here - reach) + min(high, here + reach)) / 2
        at = (here + middle) / 2
        parts = [Split(Range(column, -np.inf, at)), Split(Range(column, at, np.inf))]
        return parts if here <= at else parts[::-1]
