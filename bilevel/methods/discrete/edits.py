"""Leaders with switches and continuous variables: each choice is a continuous problem of its own."""

from dataclasses import replace
from math import comb

import numpy as np
from scipy.optimize import nnls

from bilevel.arrays import Array, Point, flatten
from bilevel.methods.base import Run
from bilevel.methods.discrete.enumeration import subsets
from bilevel.methods.discrete.trials import Trial, Trials
from bilevel.methods.local import scp
from bilevel.modelling.form import Form
from bilevel.modelling.responses import Responses
from bilevel.modelling.start import into_region
from bilevel.modelling.switches.links import LinkedEntries, continuous_variables, given_integers
from bilevel.modelling.switches.switches import Switches

#: The tolerance and the most steps of a continuous solve, while searching and at the end.
_ROUGH, _FINE = (1e-4, 40), (1e-10, 1000)
#: A goal within this share of its natural size may have a multiplier; it is the rough solves' tolerance.
_TIGHT = 1e-4


def descend(
    form: Form, run: Run, start: Point, precision: tuple[float, int] = _FINE, *, is_guess: bool = False
) -> Point:
    """Return `start` after sequential convexification. If it `is_guess`, other starts may be tried too."""
    start = into_region(form, start)
    options = scp.METHOD.options(tolerance=precision[0], max_iterations=precision[1])
    inner = replace(run.silent({v: start[v] for v in form.leaders}), has_own_start=not is_guess)
    found = scp.METHOD.solve(form, inner, options).point or {}
    return into_region(form, start | {v: found[v] for v in form.leaders if v in found})


class EditTrials(Trials):
    """Trials whose continuous variables are optimised for each choice, locally."""

    is_exhaustive = False

    def __init__(self, switches: Switches, run: Run) -> None:
        self.linked = LinkedEntries(switches)
        free = set(continuous_variables(switches.form))
        super().__init__(
            switches, run, [c for c in switches.other_limits if not free.isdisjoint(c.variables())]
        )
        self.is_origin_exact = all(pinned.all() for pinned in self.linked.pinned.values())
        if not self.is_origin_exact:
            self.origin = self.fit(np.zeros(switches.count, dtype=bool)) or self.origin

    @property
    def default_refits(self) -> int:
        return max(super().default_refits // 25, 16)

    @property
    def takes_fractions(self) -> bool:
        return False

    def _fit(self, on: Array, near: Trial | None) -> Trial | None:
        return self._solve(on, near.point if near else {}, _ROUGH)

    def refine(self, on: Array, start: Point) -> Trial | None:
        return self._guarded(self._solve, on, start, _FINE)

    def polish(self, restarts: int) -> None:
        """Solve for the best choice again from seeded corners of its region, and then to high accuracy."""
        rng, centre = np.random.default_rng(self.run.seed), self.switches.centre
        for _ in range(restarts):
            if self.best is not None and not self.run.expired:
                moves = self.linked.best_moves(
                    {v: rng.standard_normal(v.shape) for v in self.linked.variables}, with_effort=False
                )[0]
                self._guarded(
                    self._solve, self.best.on, {v: centre[v] + move for v, move in moves.items()}, _ROUGH
                )
        if self.best is not None and not self.run.expired:
            self.refine(self.best.on, self.best.point)

    def _solve(self, on: Array, start: Point, precision: tuple[float, int]) -> Trial | None:
        switches, variables = self.switches, self.linked.variables
        point = switches.point(on) | {v: start[v] for v in variables if v in start}
        point = self.linked.snapped(descend(given_integers(self.form, point), self.run, point, precision), on)
        needed = on & (self.linked.needed(point) | ~self.linked.is_linked | (switches.costs < 0))
        if (needed != on).any() and switches.allows(needed):
            # The first of two ties stands, so a row is reported only if it has changed.
            self._judge(
                needed, Responses(self.form, switches.point(needed) | {v: point[v] for v in variables})
            )
        return self._judge(on, Responses(self.form, point))

    def effects(self, trial: Trial, weights: Array) -> Array:
        """Add what each switch could gain with its entries at their best, for the goals or the Lagrangian."""
        linked, responses = self.linked, self.smoothed(trial.point, trial.responses)
        gradients = {
            k: responses.total_gradient(block, unit) for k, block, unit in self.outputs.watched(trial.outputs)
        }
        effects = np.zeros((self.switches.count, len(trial.outputs)))
        for k, gradient in gradients.items():
            effects[:, k] = self.switches.along(gradient)
        if weights[0] and 0 in gradients:
            weights = self._multipliers(trial, gradients)
            effects = np.outer(effects @ weights, np.eye(1, len(weights)))
        combined = {
            v: sum((weights[k] * g[v] for k, g in gradients.items()), np.zeros(v.shape))
            for v in linked.variables
        }
        if weights[0] and 0 in gradients:
            for penalty in (
                p for p in self.form.effort.penalties if p.variable in combined and p.kind != "l2"
            ):
                change = trial.point[penalty.variable] - penalty.centre
                slope = penalty.weights * (2 * change if penalty.kind == "squared" else np.sign(change))
                combined[penalty.variable] = combined[penalty.variable] - slope
            effects[:, 0] += linked.best_moves(combined, with_effort=True)[1]
        else:
            moves = linked.best_moves(combined, with_effort=False)[0]
            for k, gradient in gradients.items():
                effects[:, k] += linked.by_switch({v: gradient[v] * move for v, move in moves.items()})
        return effects * np.where(trial.on, -1.0, 1.0)[:, None]

    def _multipliers(self, trial: Trial, gradients: dict[int, Point]) -> Array:
        """Return (1, λ) that best makes the Lagrangian stationary in the free entries that have moved."""
        weights, variables = np.eye(1, len(trial.outputs))[0], self.linked.variables
        if not (tight := [k for k in gradients if k and trial.outputs[k] > -_TIGHT]):
            return weights
        boxes, point = given_integers(self.form, trial.point).region.boxes, trial.point
        moved = flatten({v: point[v] != self.switches.centre[v] for v in variables}, variables) > 0
        inside = (
            flatten(
                {v: (boxes[v].lower < point[v]) & (point[v] < boxes[v].upper) for v in variables}, variables
            )
            > 0
        )
        if (used := moved & inside if (moved & inside).any() else moved).any():
            columns = np.stack([flatten(gradients[k], variables)[used] for k in tight], axis=1)
            weights[tight] = nnls(columns, -flatten(gradients[0], variables)[used])[0]
        return weights

    def sweep(self, most: int) -> None:
        """Try every largest set that could beat the best one, if there are at most `most`.

        If the sets are few, each is also solved from the opposite edits: a slope shows only one side.
        """
        switches = self.switches
        sizes = np.flatnonzero(switches.least_values(self.outputs.floor) < self.value)
        size = int(sizes.max(initial=0))
        if not (size and min(size, switches.count - size) < 20 and comb(switches.count, size) <= most):
            return
        sets = next(subsets(switches.count, size, most))
        for on in filter(switches.allows, map(switches.indicator, sets)):
            if not self.run.expired and (trial := self.fit(on)) and 2 * len(sets) <= most:
                opposite = {v: 2 * switches.centre[v] - trial.point[v] for v in self.linked.variables}
                self._guarded(self._solve, on, opposite, _ROUGH)
