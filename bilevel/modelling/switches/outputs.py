"""What a choice is judged on, as one vector."""

from collections.abc import Iterator, Mapping
from functools import cached_property

import cvxpy as cp
import numpy as np

from bilevel.arrays import Array, flatten
from bilevel.expressions.batches import Batched, batched
from bilevel.expressions.derivatives import gradient_at
from bilevel.expressions.regions import read_relation
from bilevel.expressions.rewriting import freeze_parameters, walk
from bilevel.expressions.values import value_at
from bilevel.modelling.switches.switches import Switches
from bilevel.modelling.violations import natural_size, violation

#: The most levels whose derivatives are taken at one point.
_WATCHED = 8
#: Two fits to the same data agree to about this share of their scale.
_FIT_ACCURACY = 1e-9


class Outputs:
    """The vector (risk, level₁, ..., level_q). The objective is risk + `costs @ on`; each level must be ≤ 0.

    The risk holds whatever of the objective is not linear in the switches. The levels are the goals and
    the limits that are not linear in them, each over its natural size at `point`.

    Attributes:
        blocks: The outputs as expressions. A level is lowered by a slack, so that a tie meets it.
        constraints: The goals and limits over their natural sizes, without slack.
        has_risk: Whether the risk varies at all.
        floor: A lower bound on the risk from the signs of its terms.
        resolution: A risk this near 0 is 0 but for the accuracy of a fit.
        is_of_model: Whether the outputs depend on the followers' variables alone; `of_models` needs that.
    """

    def __init__(
        self,
        switches: Switches,
        limits: list[cp.Constraint],
        point: Mapping[cp.Variable, Array],
        scales: Mapping[cp.Variable, Array],
        slack: float,
        equality_slack: float,
    ) -> None:
        form = self.form = switches.form
        terms = [*form.risk_terms, *switches.other_terms]
        self.has_risk, self.scales = bool(terms), scales
        is_signed = all(part.is_nonneg() if weight > 0 else part.is_nonpos() for weight, part in terms)
        self.floor = switches.offset if is_signed else -np.inf
        blocks = [sum((term.scaled() for term in terms), cp.Constant(switches.offset))]
        self._cones, self._slack = [], equality_slack
        self.constraints: list[cp.Constraint] = []
        for constraint in (*form.goals, *limits):
            if (relation := read_relation(constraint)) is None:
                self._cones.append(constraint)
                self.constraints.append(constraint)
                continue
            level = cp.multiply(1 / natural_size(relation.expression, point, scales), relation.expression)
            blocks += (
                [level - equality_slack, -level - equality_slack] if relation.is_equality else [level - slack]
            )
            self.constraints.append(level == 0 if relation.is_equality else level <= 0)
        self.blocks = [freeze_parameters(block) for block in blocks]
        held = {**{variable: np.zeros(()) for variable in form.leaders}, **scales}
        self.resolution = _FIT_ACCURACY * float(
            np.max(natural_size(self.blocks[0], point, held, otherwise=0.0))
        )
        self._ends = np.cumsum([block.size for block in self.blocks])
        self.is_of_model = not (self._cones or any(form.involves_leader(block) for block in self.blocks))
        self.is_affine = all(block.is_affine() for block in self.blocks)

    def at(self, point: Mapping[cp.Variable, Array]) -> Array:
        """Return the outputs at a point that holds the followers' values too."""
        cones = [violation(cone, point, self.scales) - self._slack for cone in self._cones]
        return np.concatenate([*(value_at(block, point).ravel() for block in self.blocks), cones])

    @cached_property
    def _batched(self) -> list[Batched]:
        return [batched(block, self.form.model_variables) for block in self.blocks]

    @cached_property
    def work(self) -> int:
        """About how many numbers `of_models` computes for each model."""
        return (
            sum(node.size for block in self.blocks for node in walk(block) if not node.is_affine())
            + self._ends[-1]
        )

    def of_models(self, thetas: Array) -> Array:
        """Return the outputs for each row of `thetas`, shape (B, 1 + q)."""
        with np.errstate(all="ignore"):
            return np.hstack([part(thetas).reshape(len(thetas), -1) for part in self._batched])

    def watched(self, outputs: Array) -> Iterator[tuple[int, cp.Expression, Array]]:
        """Yield the risk and the highest levels: each one's position, block, and unit vector there."""
        highest = 1 + np.argsort(-outputs[1 : self._ends[-1]], kind="stable")[:_WATCHED]
        for position in (*[0] * self.has_risk, *highest):
            number = int(np.searchsorted(self._ends, position, side="right"))
            block = self.blocks[number]
            unit = np.arange(self._ends[number] - block.size, self._ends[number]) == position
            yield int(position), block, unit.reshape(block.shape).astype(float)

    def tangents(self, point: Mapping[cp.Variable, Array]) -> Iterator[tuple[int, float, Array]]:
        """Yield each watched output that is convex in θ alone: its position, value and gradient in θ."""
        values = self.at(point)
        for position, block, unit in self.watched(values):
            if block.is_convex() and not self.form.involves_leader(block):
                yield position, values[position], self.slope(block, unit, point)

    def slope(self, block: cp.Expression, unit: Array, point: Mapping[cp.Variable, Array]) -> Array:
        """Return the gradient of one output in the flat θ."""
        return flatten(gradient_at(block, point, unit), self.form.model_variables)


def shortfall(outputs: Array) -> Array:
    """Return the sum of the positive levels, or else the highest level, along the last axis."""
    levels = outputs[..., 1:]
    if levels.shape[-1] <= 1:
        return levels.sum(axis=-1)
    worst = levels.max(axis=-1)
    return np.where(worst > 0, np.maximum(levels, 0).sum(axis=-1), worst)
