"""A problem of changing whole units of rows, as the plain data that a certificate holds."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from bilevel.arrays import Array
from bilevel.followers.learners.fixed_effects import Effect


@dataclass(frozen=True, eq=False)
class RowProblem:
    """Choose k units to minimise `costs[k]` + the risk, subject to every goal, at the learner's new fit θ.

    θ has the coefficients of X, then the intercept if there is one. Risks and goals are rows (c, c₀) that
    stand for c·θ + c₀, and a goal holds if that is at most 0.

    Attributes:
        loss: "squared", for Σ wᵢ(fᵢ - yᵢ)² + ridge/2 |w|², or "logistic", for the log-loss in its place.
        weights: The wᵢ with no unit chosen.
        units, rows, label_steps, weight_steps: For each row of each unit, sorted by unit: what choosing
            the unit adds to the row's label and weight.
        costs: For k = 0, ..., the number of units: a lower bound on the cost of k of them.
        risks, least_risk: The risk is at least each of these rows, and at least that number.
        depth: The largest k that is examined.
        pairs: The most inner products in a pass over the pairs of units.
        point: For the logistic loss, the θ about which it is expanded. The clean fit gives the best bound.
        has_soft_labels: Whether that loss's clean labels are numbers in [-1, 1], and not two classes.
        effect_codes, effect_columns, effect_widths: Fixed effects; see `effects`.
        checksums: Those of the clean X and y, for a certificate.
        multiples: If given, each goal gains `multiples[k]` times the standard error of its c·θ.
        clusters: The clusters of that error's sandwich; None for the classical error.
    """

    loss: str
    weights: Array
    units: Array
    rows: Array
    label_steps: Array
    weight_steps: Array
    costs: Array
    goals: Array
    risks: Array
    depth: int
    pairs: float
    least_risk: float = 0.0
    intercept: bool = False
    ridge: float = 0.0
    point: Array | None = None
    has_soft_labels: bool = False
    effect_codes: Array = field(default_factory=lambda: np.zeros((0, 0), dtype=int))
    effect_columns: Array = field(default_factory=lambda: np.zeros((0, 0)))
    effect_widths: Array = field(default_factory=lambda: np.zeros(0, dtype=int))
    checksums: Array | None = None
    multiples: Array | None = None
    clusters: Array | None = None

    @property
    def count(self) -> int:
        """The number of units."""
        return len(self.costs) - 1

    @property
    def functions(self) -> Array:
        """The goals and the risks."""
        return np.vstack([self.goals, self.risks])

    @property
    def effects(self) -> list[Effect]:
        """Each row of `effect_codes` with its next `effect_widths` columns; a width of 0 is the constant."""
        columns = np.hsplit(self.effect_columns, np.cumsum(self.effect_widths))
        return [
            Effect(c, own if own.size else None) for c, own in zip(self.effect_codes, columns, strict=False)
        ]

    @cached_property
    def is_drop(self) -> Array:
        """Whether each entry drops its row."""
        return (self.label_steps == 0) & (self.weight_steps == -self.weights[self.rows])

    @cached_property
    def only_drops(self) -> bool:
        """Whether the units are disjoint, and each drops its rows from a fit without a penalty."""
        return bool(self.is_drop.all()) and _is_distinct(self.rows) and self.ridge == 0

    @cached_property
    def unit_of_row(self) -> Array:
        """Each row's unit, or -1, where the units are disjoint."""
        units = np.full(len(self.weights), -1)
        units[self.rows] = self.units
        return units

    @property
    def is_well_formed(self) -> bool:
        """Whether the shapes agree, the numbers are finite and the indices are in range."""
        n, entries = len(self.weights), (self.units, self.rows, self.label_steps, self.weight_steps)
        point = (
            np.zeros(self.goals.shape[1] - 1) if self.loss != "logistic" else np.asarray(self.point, float)
        )
        numbers = (self.weights, *entries, self.goals, self.risks, point, self.ridge, self.pairs)
        return bool(
            all(np.isfinite(part).all() for part in numbers)
            and len({part.shape for part in entries}) == 1
            and self.goals.shape[1:] == self.risks.shape[1:] == (point.size + 1,)
            and np.all((self.rows >= 0) & (self.rows < n) & (self.units >= 0) & (self.units < self.count))
            and (np.diff(self.units) >= 0).all()
            and 0 <= self.depth <= self.count
            and self.pairs >= 0
            and (self.multiples is None or len(self.multiples) > self.depth)
        )

    @property
    def is_covered(self) -> bool:
        """Whether the bounds' assumptions hold."""
        # A drop hides a new label on its row, so both together are no better than the drop.
        is_relabelled = self.weight_steps == 0
        is_additive = _is_distinct(self.rows) or (
            _is_distinct(self.units)
            and (self.is_drop | is_relabelled).all()
            and all(_is_distinct(self.rows[kind]) for kind in (is_relabelled, ~is_relabelled))
        )
        new_weights = self.weights[self.rows] + self.weight_steps
        is_convex = self.ridge >= 0 and (self.weights >= 0).all() and (new_weights >= 0).all()
        is_linear = self.loss == "squared"
        is_known = is_linear or (self.loss == "logistic" and (self.weight_steps <= 0).all())
        return bool(
            is_additive
            and is_convex
            and is_known
            and (self.multiples is None or self.only_drops)
            and (not len(self.effect_codes) or (self.only_drops and is_linear))
        )


def _is_distinct(numbers: Array) -> bool:
    return bool(np.bincount(numbers).max(initial=0) <= 1)
