"""Edits of a least-squares fit's responses, in which switch i opens a bounded range for entry i.

The fit is affine in the edits. So a linear function of it is least with each picked row at an end of its
range, and the best k rows are found by sorting. A concave risk, such as minus a validation loss, is least at
such a corner too, which leaves finitely many attacks to try: a set of rows, and an end for each.
"""

from itertools import product
from math import comb

import numpy as np

from bilevel.arrays import Array
from bilevel.methods.discrete.edits import EditTrials
from bilevel.methods.discrete.enumeration import subsets
from bilevel.methods.discrete.trials import Trial
from bilevel.modelling.switches.switches import least_sums

#: The operations that all corners may take by default, and those of one batch.
_WORK, _BATCH_WORK = 4e8, 4e6
#: The most rows in a set whose corners are tried.
_MOST_ROWS = 20
#: A goal's level must exceed this, as a share of its natural size, before a set is ruled out.
_ROUNDING = 1e-9


class RangeEnds:
    """The ends of each row's range, and what they do to the fit."""

    def __init__(self, trials: EditTrials, origin: Trial) -> None:
        self.trials, self.origin, (self.variable,) = trials, origin, trials.linked.variables
        box, self._centre = trials.linked.open.region.boxes[self.variable], origin.point[self.variable]
        self._ends = np.array([np.broadcast_to(end, self.variable.shape) for end in box])

    @classmethod
    def read(cls, trials: EditTrials) -> "RangeEnds | None":
        """Return the corners, if the problem has this structure."""
        linked, variable = trials.linked, trials.linked.variables[0]
        is_linked = (
            len(linked.variables) == 1
            and np.array_equal(linked.owners[variable], np.arange(trials.switches.count))
            and trials.is_origin_exact
            and linked.open.region.boxes[variable].is_bounded
        )
        is_linear = all(
            follower.is_affine() and set(follower.inputs) == {variable} and not follower.is_optimistic
            for follower in trials.form.followers
        )
        return cls(trials, trials.origin) if is_linked and is_linear and trials.origin else None

    def solve(self, max_subsets: int | None) -> None:
        """Bound convex outputs by the rows that move their tangents most; enumerate for a concave risk."""
        trials, bounds = self.trials, self.trials.bounds
        for position, value, direction in trials.outputs.tangents(self.origin.point):
            changes = self._changes(direction)
            least = value + least_sums(best := changes.min(axis=0))
            floors = (
                np.where(least > _ROUNDING, np.inf, -np.inf)
                if position
                else least + trials.switches.least_costs
            )
            bounds.raise_to(floors, "sorting the rows by their largest effects")
            if not trials.is_closed():
                rows = np.argsort(best, kind="stable")[
                    : np.flatnonzero(bounds.floors == bounds.floors.min())[-1]
                ]
                self._refit(rows, changes.argmin(axis=0)[rows])
        if not trials.is_closed():
            lowest = self._try_all(trials.open_sizes().tolist(), max_subsets)
            bounds.raise_all(lowest, "trying every set of rows, with each at either end of its range")

    def _changes(self, direction: Array) -> Array:
        """Return the change in `direction @ θ` with each row alone at either end, shape (2, m)."""
        return (self._ends - self._centre) * self.origin.responses.pull(direction)[self.variable]

    def _refit(self, rows: Array, sides: Array) -> None:
        """Solve for these rows, from their lower (0) or upper (1) ends."""
        edited = np.array(self._centre)
        edited[rows] = self._ends[sides, rows]
        self.trials.refine(self.trials.switches.indicator(rows), {self.variable: edited})

    def _try_all(self, sizes: list[int], max_subsets: int | None) -> float:
        """Refit the best corner among sets of these sizes, and return its value; -inf if it is not known."""
        switches, outputs, theta = self.trials.switches, self.trials.outputs, self.origin.responses.theta
        if not self._is_best_at_a_corner() or max(sizes) > _MOST_ROWS:
            return -np.inf
        work = outputs.work + 10 * len(theta)
        count = sum(comb(switches.count, size) * 2**size for size in sizes)
        if count > (_WORK / work if max_subsets is None else max_subsets):
            return -np.inf
        moves = np.stack([self._changes(unit) for unit in np.eye(len(theta))], axis=-1)
        least, best = np.inf, None
        for size in sizes:
            sides = np.array(list(product((0, 1), repeat=size)))
            for sets in subsets(switches.count, size, int(_BATCH_WORK / work / len(sides)) + 1):
                if self.trials.run.expired:
                    return -np.inf
                if not len(sets := sets[switches.allows_sets(sets)]):
                    continue
                thetas = theta + sum(moves[sides[:, k], sets[:, k, None]] for k in range(size))
                risks = outputs.of_models(thetas.reshape(-1, len(theta))).reshape(len(sets), -1)
                values = risks + switches.costs[sets].sum(axis=1, keepdims=True)
                row, side = np.unravel_index(np.argmin(values), values.shape)
                if values[row, side] < least:
                    least, best = float(values[row, side]), (sets[row], sides[side])
        if best is not None:
            self._refit(*best)
        return least

    def _is_best_at_a_corner(self) -> bool:
        """Whether the risk is concave in the fit, and nothing but the ranges limits the edits."""
        outputs, region = self.trials.outputs, self.trials.linked.open.region
        is_risk_alone = outputs.is_of_model and len(outputs.blocks) == 1
        return is_risk_alone and outputs.blocks[0].is_concave() and not (region.balls or region.others)
