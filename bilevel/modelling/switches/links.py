"""Booleans that let continuous entries move, as in `abs(delta) <= M * pick[:, None]`, in any spelling."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import cvxpy as cp
import numpy as np

from bilevel.arrays import Array, Point
from bilevel.expressions.derivatives import gradient_at
from bilevel.expressions.regions import Box, read_box, read_relation
from bilevel.expressions.rewriting import rewrite, substitute, walk
from bilevel.expressions.values import value_at
from bilevel.modelling.form import Form
from bilevel.modelling.start import into_region
from bilevel.modelling.switches.switches import Switches

#: Below this share of the largest change, a solver has not moved an entry: if it is open, and if closed.
_OPEN_NOISE, _CLOSED_NOISE = 1e-9, 1e-6
#: A move of this many spreads of the data ends on the boundary of any box or ball.
_FAR = 1e12


def continuous_variables(form: Form) -> list[cp.Variable]:
    """Return the leader variables that have an entry which can take any value in an interval."""
    boxes = form.region.boxes
    return [v for v in form.leaders if np.any(np.not_equal(*boxes[v]) & ~form.integers.get(v, np.False_))]


def links(form: Form) -> list[cp.Constraint]:
    """Return the limits that hold both a wholly integer variable and a continuous one."""
    continuous = set(continuous_variables(form))
    sides = set(form.integers) - continuous, continuous
    return [limit for limit in form.limits if all(not side.isdisjoint(limit.variables()) for side in sides)]


def given_integers(form: Form, point: Mapping[cp.Variable, Array]) -> Form:
    """Return the continuous problem that is left with the integer entries at `point`.

    Their values are written into the limits, so that a link is then recognised as a box or a ball.
    """
    whole = {v: point[v] for v, mask in form.integers.items() if mask.all()}
    held = {
        v: Box(np.where(mask, point[v], -np.inf), np.where(mask, point[v], np.inf)) & form.region.boxes[v]
        for v, mask in form.integers.items()
    }
    inputs = {variable for follower in form.followers for variable in follower.inputs}
    leaders = tuple(v for v in form.leaders if v not in whole or v in inputs)
    return replace(
        form,
        objective=substitute(form.objective, whole),
        leaders=leaders,
        limits=tuple(
            _as_box_or_ball(substitute(c, whole)) for c in form.limits if not set(c.variables()) <= set(whole)
        ),
        goals=tuple(substitute(goal, whole) for goal in form.goals),
        narrowed={v: box for v, box in {**form.narrowed, **held}.items() if v in set(leaders)},
        is_relaxed=True,
    )


def _as_box_or_ball(limit: cp.Constraint) -> cp.Constraint:
    """Solve a limit for its one norm or absolute value, so that any spelling reads as a box or a ball."""
    relation, kinds = read_relation(limit), cp.abs | cp.max | cp.norm_inf | cp.Pnorm | cp.Power
    size = next((node for node in walk(limit) if isinstance(node, kinds) and node.variables()), None)
    if relation is None or relation.is_equality or size is None:
        return limit
    room = cp.Variable(size.shape)
    found = read_box(substitute(relation.expression, {size: room}) <= 0)
    if found is None or found[0] is not room or not np.all((found[1].upper >= 0) & (found[1].upper < np.inf)):
        return limit
    inner, most = size.args[0], np.broadcast_to(found[1].upper, size.shape)
    if isinstance(size, cp.Power) and size.p.value == 2:
        return (inner if inner.is_nonneg() else cp.abs(inner)) <= np.sqrt(most)
    if isinstance(size, cp.max | cp.norm_inf) and size.axis is not None:
        most = most if size.keepdims else np.expand_dims(most, size.axis)
        return (inner if isinstance(size, cp.max) else cp.abs(inner)) <= np.broadcast_to(most, inner.shape)
    return size <= most


def link_levels(form: Form) -> list[cp.Expression]:
    """Return the links as expressions that must be at most 0."""
    return [relation.expression for link in links(form) if (relation := read_relation(link))]


class LinkedEntries:
    """Which switch opens each continuous entry, and what a switch could gain by opening its entries.

    Attributes:
        closed, open: The continuous problems with every switch off, and with every switch on.
        owners: For each continuous variable, the switch of each entry; -1 where there is no single one.
    """

    def __init__(self, switches: Switches) -> None:
        self.switches, self.form = switches, switches.form
        self.variables = continuous_variables(self.form)
        self.closed, self.open = (
            given_integers(self.form, switches.point(np.full(switches.count, on))) for on in (False, True)
        )
        self.owners = self._read_owners()

    def _read_owners(self) -> Point:
        """Spell out each entry's switch in binary, by which entries a half of the switches gives room to."""
        switches, rng = self.switches, np.random.default_rng(0)
        levels = [rewrite(level, _summed) for level in link_levels(self.form)]
        moved = {
            v: switches.centre[v] + rng.uniform(1, 2, v.shape) * (1 + np.abs(switches.centre[v]))
            for v in self.variables
        }
        closed = [value_at(level, switches.centre) for level in levels]

        def opened(on: Array) -> Point:
            found = {v: np.zeros(v.shape, dtype=bool) for v in self.variables}
            for level, before in zip(levels, closed, strict=True):
                seed = (value_at(level, switches.point(on)) != before) * rng.uniform(1, 2, level.shape)
                for variable, slope in gradient_at(
                    level, switches.centre | moved, seed, wrt=self.variables
                ).items():
                    found[variable] |= slope != 0
            return found

        owners = {v: np.zeros(v.shape, dtype=int) for v in self.variables}
        for bit in range(switches.count.bit_length()):
            half = (np.arange(switches.count) >> bit) % 2 == 1
            ones, zeros = opened(half), opened(~half)
            owners = {
                v: np.where((ones[v] != zeros[v]) & (owners[v] >= 0), owners[v] + (ones[v] * 1 << bit), -1)
                for v in owners
            }
        return owners

    @cached_property
    def is_linked(self) -> Array:
        """Whether each switch opens some entry."""
        return self.by_switch({v: np.ones(v.shape) for v in self.variables}) > 0

    @cached_property
    def pinned(self) -> Point:
        """Whether each entry provably cannot move while every switch is off."""
        pinned = {v: np.broadcast_to(np.equal(*self.closed.region.boxes[v]), v.shape) for v in self.variables}
        for distance, radius in self.closed.region.balls:
            if distance.variable in pinned:
                pinned[distance.variable] = pinned[distance.variable] | (
                    (radius == 0) & (distance.weights > 0)
                )
        return pinned

    def by_switch(self, values: Mapping[cp.Variable, Array]) -> Array:
        """Sum a number for each entry over the entries of each switch."""
        count = self.switches.count + 1
        return np.sum(
            [np.bincount(self.owners[v].ravel() + 1, np.ravel(x), count)[1:] for v, x in values.items()],
            axis=0,
        )

    def needed(self, point: Mapping[cp.Variable, Array]) -> Array:
        """Return the switches whose entries have moved."""
        return self.by_switch({v: point[v] != self.switches.centre[v] for v in self.variables}) > 0

    def snapped(self, point: Point, on: Array) -> Point:
        """Remove a solver's noise: a row that has hardly moved, or is closed, gets its old values exactly."""
        centre, point = self.switches.centre, dict(point)
        for variable, owner in self.owners.items():
            change = np.abs(point[variable] - centre[variable])
            noise = np.where(on[owner], _OPEN_NOISE, _CLOSED_NOISE) * np.max(change)
            is_still = self.by_switch({variable: change > noise}) == 0
            point[variable] = np.where((owner >= 0) & is_still[owner], centre[variable], point[variable])
        return point

    def best_moves(self, gradient: Mapping[cp.Variable, Array], *, with_effort: bool) -> tuple[Point, Array]:
        """Minimise gradient·δ + effort with every switch on. Return δ, and each switch's part of that."""
        region, centre, moves, prices = self.open.region, self.switches.centre, {}, {}
        for v in self.variables:
            penalties = [p for p in self.open.effort.penalties if p.variable is v and with_effort]
            square, size = prices[v] = [
                sum(p.weights for p in penalties if p.kind == kind) for kind in ("squared", "l1")
            ]
            descent = -np.sign(gradient[v]) * np.maximum(np.abs(gradient[v]) - size, 0)
            # With no squared effort, go as far as a box or a ball allows, or else as the data lie apart.
            is_held = region.boxes[v].is_bounded or any(ball.distance.variable is v for ball in region.balls)
            far = (_FAR if is_held else 1.0) * (np.std(centre[v]) or 1.0) / (np.max(np.abs(descent)) or 1.0)
            moves[v] = centre[v] + descent * np.where(
                square > 0, 0.5 / np.where(square > 0, square, 1.0), far
            )
        moved = into_region(self.open, centre | moves)
        moves = {v: moved[v] - centre[v] for v in self.variables}
        parts = {
            v: (gradient[v] + prices[v][0] * move) * move + prices[v][1] * np.abs(move)
            for v, move in moves.items()
        }
        return moves, self.by_switch(parts)


def _summed(node: Any) -> Any:
    """Turn a maximum into a sum, whose gradient shows every entry under it."""
    if isinstance(node, cp.max | cp.norm_inf):
        return cp.sum(cp.abs(node.args[0]), axis=node.axis, keepdims=node.keepdims)
    return node
