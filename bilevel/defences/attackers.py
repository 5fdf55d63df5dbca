"""Attackers who insert rows to raise a learner's loss, with and without knowledge of the defence."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np

from bilevel.arrays import Array
from bilevel.defences.base import Defence
from bilevel.errors import SolverError
from bilevel.followers.learners import Fit, TableModel
from bilevel.problem import Problem

#: More poison than this is copies of this many rows, so that the attacker's problem stays small.
MOST_DISTINCT = 10

#: How often an informed attacker recomputes the defender's statistics and attacks again. With one round, the
#: informed attacks of examples/benchmarks/defences.py reach up to 40% less loss.
_ROUNDS = 5
#: The relative change in the loss below which another round is not worth it.
_SETTLED = 0.03
#: The shares of the way back to the clean data that an informed attacker tries. They are its only means
#: against a rule with no constraints; see test_a_users_defence_and_estimator_on_a_dataframe.
_RETREATS = (0.15, 0.3, 0.45, 0.6, 0.75, 0.9)
_SEARCH: dict[str, Any] = {"method": "scp", "max_iterations": 60, "tolerance": 1e-4, "prove": False}


class Rows(NamedTuple):
    """Features, and labels or responses as the user writes them."""

    X: Array
    y: Array

    def take(self, rows: Array) -> "Rows":
        """Return the rows that an index or a mask selects."""
        return Rows(self.X[rows], self.y[rows])


@dataclass(frozen=True)
class Game:
    """The attacker adds `count` rows within `bounds` to `train`, to raise the loss on `target`.

    A regression's new responses are free too, within the range of the old ones.
    """

    learner: Callable[[Any, Any], TableModel]
    train: Rows
    target: Rows
    classes: Array | None
    count: int
    bounds: tuple[Array, Array]
    seed: int

    def defended(self, defence: Defence | None, poison: Rows) -> tuple[Array, TableModel]:
        """Return which rows the defence keeps, clean ones first, and the learner on those."""
        rows = self._with(poison)
        keep = np.ones(len(rows.y), dtype=bool) if defence is None else defence.keep(self.learner(*rows))
        return keep, self.learner(*rows.take(keep))

    def naive(self) -> list[Rows]:
        """Return an attack that ignores any defence for each mix of labels, the most harmful first."""
        attacks = [self._optimise(start, None, start) or start for start in self._starts()]
        return sorted(attacks, key=lambda poison: -self._damage(None, poison))

    def informed(self, defence: Defence, naive: list[Rows]) -> Rows:
        """Return, of all attacks tried, the one that does the most harm after the defence has run."""
        tried = (attempt for start in naive for attempt in self._evasions(defence, start))
        return max(tried, key=lambda attempt: attempt[0])[1]

    def _evasions(self, defence: Defence, naive: Rows) -> Iterator[tuple[float, Rows]]:
        """Yield attacks that derive from `naive`, each after its damage."""
        for share in (0.0, *_RETREATS):
            seen = self._retreat(naive, share)
            yield self._damage(defence, seen), seen
        # The poison moves the statistics that it has to respect, so the two are updated in turn.
        start, before = naive, np.inf
        for _ in range(_ROUNDS):
            if (moved := self._optimise(start, defence, seen)) is None:
                return
            yield (damage := self._damage(defence, moved)), moved
            if abs(damage - before) <= _SETTLED * damage:
                return
            start, seen, before = moved, moved, damage

    def _optimise(self, start: Rows, defence: Defence | None, seen: Rows) -> Rows | None:
        """Attack the defence as it would act on the poison `seen`; None if that finds no rows."""
        distinct = start.take(np.arange(self._distinct))
        box = [np.broadcast_to(end, distinct.X.shape) for end in self.bounds]
        X, y = cp.Variable(distinct.X.shape, name="X_new", bounds=box), distinct.y
        first = {X: distinct.X}
        if self.classes is None:
            y = cp.Variable(len(distinct.y), name="y_new", bounds=[self.train.y.min(), self.train.y.max()])
            first[y] = distinct.y
        limits: list[cp.Constraint] | None = []
        clean = self.train
        if defence is not None:
            limits = defence.constraints(self.learner(*self._with(seen)), X, y, inserted=self.count)
            if limits is None:
                return None
            clean = clean.take(self.defended(defence, seen)[0][: len(clean.y)])
        join = cp.hstack if self.classes is None else np.concatenate
        model = self.learner(cp.vstack([clean.X, X[self._copies]]), join([clean.y, y[self._copies]]))
        attack = Problem(cp.Maximize(model.loss(*self.target)), [model, *(limits or ())])
        try:
            found = attack.solve(start=first, seed=self.seed, **_SEARCH).solution
        except SolverError as error:
            warnings.warn(f"One of the attacker's searches is left out. {error}", stacklevel=2)
            return None
        return Rows(found[X], found[y] if self.classes is None else y).take(self._copies) if found else None

    @property
    def _distinct(self) -> int:
        return min(self.count, MOST_DISTINCT)

    @property
    def _copies(self) -> Array:
        """For each inserted row, which of the distinct ones it is."""
        return np.arange(self.count) % self._distinct

    def _with(self, poison: Rows) -> Rows:
        return Rows(np.vstack([self.train.X, poison.X]), np.concatenate([self.train.y, poison.y]))

    def _starts(self) -> Iterator[Rows]:
        """Yield seeded clean rows with wrong labels: of every class, and in the binary case of each alone."""
        X, y = self.train
        rng = np.random.default_rng(self.seed)
        if self.classes is None:
            rows = rng.choice(len(y), self._distinct)
            yield Rows(np.clip(X[rows], *self.bounds), y.min() + y.max() - y[rows]).take(self._copies)
            return
        mixes = [self.classes, *(self.classes[:, None] if len(self.classes) == 2 else ())]
        for labels in (np.resize(mix, self._distinct) for mix in mixes):
            rows = np.array([rng.choice(np.flatnonzero(y != label)) for label in labels])
            yield Rows(np.clip(X[rows], *self.bounds), labels).take(self._copies)

    def _retreat(self, poison: Rows, share: float) -> Rows:
        """Move each row `share` of the way to the mean of its class."""
        X, y = self.train
        if self.classes is None:
            centres, labels = X.mean(axis=0), poison.y + share * (y.mean() - poison.y)
        else:
            means = np.array([X[y == label].mean(axis=0) for label in self.classes])
            centres, labels = means[np.searchsorted(self.classes, poison.y)], poison.y
        return Rows(np.clip(poison.X + share * (centres - poison.X), *self.bounds), labels)

    def _damage(self, defence: Defence | None, poison: Rows) -> float:
        model = self.defended(defence, poison)[1]
        return mean_loss(model, model.fit(), self.target)


def mean_loss(model: TableModel, fit: Fit, rows: Rows) -> float:
    """Return the learner's own loss, averaged over `rows`."""
    return float(model.row_loss.value(fit.decision_function(rows.X), model.encode(rows.y)).mean())
