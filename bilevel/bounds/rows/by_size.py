"""Lower bounds on the objective, kept for each number of switches that are on, from any proofs."""

from dataclasses import replace

import numpy as np

from bilevel.arrays import Array
from bilevel.bounds.base import Certificate
from bilevel.modelling.switches.outputs import Outputs
from bilevel.modelling.switches.switches import Switches

#: A bound this little above a whole number of units may be that number, but for rounding.
_WHOLE = 1e-6


class BoundsBySize:
    """`floors[k]` bounds the objective of every choice of exactly k switches that has not been refitted."""

    def __init__(self, switches: Switches, outputs: Outputs) -> None:
        self._switches, self._has_risk = switches, outputs.has_risk
        self.floors = switches.least_values(outputs.floor)
        self._basis = Certificate("discrete", "the unchanged data and the limits alone")

    def open_sizes(self, value: float) -> Array:
        """Return the numbers of switches with which a choice below `value` may exist."""
        return np.flatnonzero(self.floors < value)

    def raise_to(self, floors: Array, basis: str | Certificate) -> None:
        """Take in bounds for k = 0, 1, ..., with what they rest on."""
        before, count = self.floors.min(), len(floors)
        self.floors[:count] = np.maximum(self.floors[:count], floors)
        if self.floors.min() > before:
            self._basis = Certificate("discrete", basis) if isinstance(basis, str) else basis

    def raise_all(self, bound: float, basis: str) -> None:
        """Take in a bound on every choice. It is rounded up where all costs are multiples of one unit."""
        costs, offset = self._switches.costs, self._switches.offset
        unit = 1.0 if (costs % 1 == 0).all() else np.abs(costs[costs != 0]).min()
        if not self._has_risk and np.isfinite(bound) and (costs / unit % 1 == 0).all():
            bound = offset + unit * np.ceil((bound - offset) / unit - _WHOLE)
        self.raise_to(np.full(len(self.floors), bound), basis)

    def certificate(self, value: float) -> Certificate:
        """Return the bound, given the best refitted `value`. It has data if one proof gives it all."""
        bound, basis = float(min(self.floors.min(), value)), self._basis
        if bound == -np.inf or (basis.data and basis.bound < bound):
            basis = Certificate("discrete", basis.proof if bound > -np.inf else None)
        return replace(basis, bound=bound, sense=self._switches.form.sense)
