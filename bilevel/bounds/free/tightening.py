"""Search for the sides of `slabs`: optimisation-based bound tightening, along the principal axes of X."""

from collections.abc import Callable

import numpy as np

from bilevel.bounds.free.barrier import Barrier
from bilevel.bounds.free.goals import Quadratics
from bilevel.bounds.free.lagrangian import Multipliers
from bilevel.bounds.free.newton import BarrierPoint
from bilevel.bounds.free.slabs import Slabs
from bilevel.bounds.table import EditTable

#: An axis is left as it is while it has less than this share of an average axis's squared width.
_NARROW = 0.1
#: The barriers are lowered to this share of the width that is left.
_ACCURACY = 0.01
#: A sweep that leaves more than this share of the squared widths has stalled.
_STALLED = 0.7


class Tightening:
    """The box so far, and the steps that prove it."""

    def __init__(self, table: EditTable, goals: Quadratics, stop: Callable[[], bool]) -> None:
        self.axes = np.linalg.eigh(np.atleast_2d(np.cov(table.X.T, aweights=table.caps)))[1].T
        self.slabs = Slabs.around_any_fit(table, goals, self.axes)
        self.steps, self._stop = list[tuple[int, Multipliers]](), stop
        # A side's problem keeps its barriers as the box shrinks, so it can go on from its last iterate.
        self._last: dict[int, BarrierPoint] = {}

    def sweep(self, reach: float) -> bool:
        """Move in the sides of the wider axes, for attacks with E ≤ `reach`; say if the box shrank much."""
        widths = self.slabs.widths
        for axis in np.argsort(-widths, kind="stable")[: np.sum(widths**2 >= _NARROW * np.mean(widths**2))]:
            for side in (axis, axis + len(widths)):
                if self._stop() or self.slabs.widths.min() < 0:
                    return False
                self._move(int(side), reach, self.slabs.widths[axis])
        return bool(np.sum(self.slabs.widths**2) < _STALLED * np.sum(widths**2))

    def _move(self, side: int, reach: float, width: float) -> None:
        barrier, earlier = Barrier(self.slabs.lagrangian(side), 0.0, reach), self._last.get(side)
        iterate = (
            barrier.start() if earlier is None else barrier.at(earlier.multipliers, earlier.alpha, width)
        )
        if iterate is None:
            return
        opposite = self.slabs.floors[side] + width

        def stop(here: BarrierPoint) -> bool:
            return here.value > opposite + width or self._stop()

        weight = opposite - iterate.value
        while weight > _ACCURACY * max(opposite - iterate.value, width / 100) and not stop(iterate):
            weight /= 8 if earlier is None else 16
            iterate = barrier.centre(iterate, weight, stop)
        self._last[side] = iterate
        self.steps.append((side, barrier.certified(iterate)._replace(reach=reach)))
        self.slabs = self.slabs.narrowed(*self.steps[-1])
