"""The attacker's forecast of the victim: for each point, the state to craft it against."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from bilevel.arrays import Array
from bilevel.errors import DataError
from bilevel.online.streams import Poison

#: The rows learned between two points in a running rehearsal. More make the attack no stronger.
_ROWS_A_POINT = 256


@dataclass
class Rehearsal:
    """Trains copies of `model`, with its defences, on drawn rows of `train` and on poison.

    The generators yield one state for each point of `poison`. They read only the points before that one, so
    the caller can fill `poison` in as the states come.
    """

    model: Any
    train: tuple[Array, Array]
    poison: Poison
    concentration: float
    batch_size: int
    rng: np.random.Generator

    def restarted(self) -> Iterator[Any]:
        """The paper's: one epoch from `model`, on n (1 - p) / p honest rows and the points so far."""
        for made in range(len(self.poison.y)):
            victim = copy.deepcopy(self.model)
            self._train(victim, np.arange(made), self._n_honest() + made)
            yield victim

    def running(self) -> Iterator[Any]:
        """Part of such an epoch, from where the last ended. The state is then that of a long attack."""
        victim = copy.deepcopy(self.model)
        for made in range(len(self.poison.y)):
            n_rows = self._n_honest() + made
            part = min(1.0, max(_ROWS_A_POINT, self.batch_size) / n_rows)
            self._train(victim, np.flatnonzero(self.rng.random(made) < part), part * n_rows)
            yield victim

    def in_order(self) -> Iterator[Any]:
        """One run in which each point arrives once, in order.

        Under rejection a point is acceptable only after those before it have moved the model. A shuffled
        epoch would reject the later ones, and the attack would stall.
        """
        victim = copy.deepcopy(self.model)
        together = max(1, round(self.concentration * self.batch_size))
        for made in range(len(self.poison.y)):
            if made and made % together == 0:
                self._train(victim, np.arange(made - together, made), together / self.concentration)
            yield victim

    def _n_honest(self) -> float:
        return len(self.poison.y) * (1 / self.concentration - 1)

    def _train(self, victim: Any, points: Array, n_rows: float) -> None:
        """Train on about `n_rows` rows, among them these points."""
        (X, y), size = self.train, self.batch_size
        # A short last batch would give its few rows the weight of a full one.
        total = size * max(round(n_rows / size), -(-len(points) // size), 1)
        drawn = self.rng.choice(len(X), (total // size, size), replace=total > len(X))
        slots = np.full(drawn.shape, -1)
        slots.flat[self.rng.choice(total, len(points), replace=False)] = points
        for rows, slot in zip(drawn, slots, strict=True):
            batch, labels, sent = X[rows], y[rows], slot[slot >= 0]
            batch[slot >= 0], labels[slot >= 0] = self.poison.X[sent], self.poison.y[sent]
            try:
                victim.partial_fit(batch, labels)
            except DataError as error:
                raise DataError(f"{error} This was in a rehearsal: narrower bounds may do too.") from error
