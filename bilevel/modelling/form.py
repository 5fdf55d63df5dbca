"""The normal form that methods work on."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import cvxpy as cp
import numpy as np

from bilevel.arrays import Array, Point, accumulate
from bilevel.expressions.derivatives import gradient_at
from bilevel.expressions.penalties import WeightedDistance, read_penalty
from bilevel.expressions.regions import Ball, Box, attribute_box, integer_mask, read_ball, read_box
from bilevel.expressions.rewriting import substitute
from bilevel.expressions.terms import Term, split_terms
from bilevel.expressions.values import value_at
from bilevel.followers.argmin import WrittenLearner, as_argmin
from bilevel.followers.base import Follower, Response

#: Only this share of a value counts as its size: the rest may be an offset, as with Unix times.
_OFFSET_SHARE = 1e-6
#: A value is mostly offset if it is over this many times the width of its box.
_WIDTHS = 1e3


class Effort(NamedTuple):
    """The effort, sorted: Σ penalties + Σ slopes·v + offset + Σ others."""

    penalties: list[WeightedDistance]
    slopes: Point
    offset: float
    others: list[Term]


class Region(NamedTuple):
    """The leader's own constraints, sorted. Each variable has a box, which includes its attributes."""

    boxes: dict[cp.Variable, Box]
    balls: list[Ball]
    others: list[cp.Constraint]


@dataclass(frozen=True, eq=False)
class Form:
    """Minimise risk + effort over `leaders`, subject to `limits`, `goals` and the followers.

    What is recognised is cached with parameters at their values; `refreshed` reads them again.

    Attributes:
        sense: 1 if the user minimises, -1 if they maximise.
        objective: The user's objective times `sense`.
        followers: Each comes after those whose variables it takes as inputs, unless `is_cyclic`.
        limits: The constraints on leader variables alone.
        goals: The constraints that involve a follower's variables.
        narrowed: Further bounds that a method has put on leader variables.
        is_relaxed: Whether a method has dropped integrality.
        scale_share: Goals are judged against this share of the followers' scales; see `preflight`.
    """

    sense: int
    objective: cp.Expression
    followers: tuple[Follower, ...]
    leaders: tuple[cp.Variable, ...]
    limits: tuple[cp.Constraint, ...]
    goals: tuple[cp.Constraint, ...]
    is_cyclic: bool = False
    narrowed: Mapping[cp.Variable, Box] = field(default_factory=dict)
    is_relaxed: bool = False
    scale_share: float = 1.0

    def refreshed(self) -> "Form":
        """Return a copy that has cached nothing."""
        return replace(self)

    def relaxed(self) -> "Form":
        """Return the problem with integer variables free to take fractions."""
        return replace(self, is_relaxed=True)

    def fixing(self, values: Mapping[cp.Variable, Array]) -> "Form":
        """Return the problem with some leader variables held at `values`."""
        return replace(self, narrowed={**self.narrowed, **{v: Box(x, x) for v, x in values.items()}})

    @cached_property
    def written_learners(self) -> dict[Follower, WrittenLearner]:
        """What each `Argmin` that is a learner was read as. One that feeds another follower is left out."""
        feeding = {variable.id for follower in self.followers for variable in follower.inputs}
        argmins = (
            f for f in map(as_argmin, self.followers) if f and feeding.isdisjoint(v.id for v in f.variables)
        )
        return {argmin: written for argmin in argmins if (written := argmin.written_learner()) is not None}

    @cached_property
    def with_learners(self) -> "Form":
        """The problem with `written_learners` in the place of their followers; itself if there are none."""
        if not (written := self.written_learners):
            return self
        meanings = {v: meaning for item in written.values() for v, meaning in item.meanings.items()}
        objective, *goals = (substitute(node, meanings) for node in (self.objective, *self.goals))
        followers = tuple(written[f].learner if f in written else f for f in self.followers)
        return replace(self, followers=followers, objective=objective, goals=tuple(goals))

    @cached_property
    def shares_proofs(self) -> bool:
        """Whether a bound or an infeasibility that is proved of `with_learners` holds for this problem."""
        uses = (self.objective, *self.goals)
        return all(item.shares_proofs(uses, self.limits) for item in self.written_learners.values())

    @cached_property
    def model_variables(self) -> tuple[cp.Variable, ...]:
        """The followers' variables, in the order of the flat θ."""
        return tuple(variable for follower in self.followers for variable in follower.variables)

    def scale_of(self, response: Response) -> Array:
        """Return the size of each entry of a follower's solution, against which goals are judged."""
        scale = response.scale()
        if self.offset_sizes and self._moves_by_offsets_alone:
            # An `Argmin` has no data to tell an offset from a size, so its size is how far it can be moved.
            rng = np.random.default_rng(0)
            move = {v: size * rng.uniform(0.5, 1, v.shape) for v, size in self.offset_sizes.items()}
            scale = np.clip(np.abs(response.push(move)), _OFFSET_SHARE * scale, scale)
        return self.scale_share * np.maximum(scale, _OFFSET_SHARE * np.abs(response.theta))

    @property
    def _moves_by_offsets_alone(self) -> bool:
        return all(
            f.is_optimistic and f.inputs and all(v in self.offset_sizes for v in f.inputs)
            for f in self.followers
        )

    @cached_property
    def offset_sizes(self) -> Point:
        """The size of each leader variable whose value is mostly an offset, from the width of its box."""
        sizes = {}
        for variable, (lower, upper) in () if self.narrowed else self.region.boxes.items():
            if np.all(upper > lower) and np.all(_WIDTHS * (upper - lower) < np.abs(lower)):
                sizes[variable] = np.maximum(_WIDTHS * (upper - lower), _OFFSET_SHARE * np.abs(lower))
        return sizes

    def involves_model(self, node: cp.Expression | cp.Constraint) -> bool:
        """Whether `node` holds a follower's variable."""
        return not {v.id for v in node.variables()}.isdisjoint(v.id for v in self.model_variables)

    def involves_leader(self, node: cp.Expression | cp.Constraint) -> bool:
        """Whether `node` holds a leader variable."""
        return not {v.id for v in node.variables()}.isdisjoint(v.id for v in self.leaders)

    @cached_property
    def _split(self) -> tuple[list[Term], float]:
        return split_terms(self.objective)

    @property
    def constant(self) -> float:
        """The objective's constant term. It is counted with the effort."""
        return self._split[1]

    @cached_property
    def risk_terms(self) -> list[Term]:
        """The terms of the objective that involve a follower's variables."""
        return [term for term in self._split[0] if self.involves_model(term.expression)]

    @cached_property
    def effort_terms(self) -> list[Term]:
        """The terms in leader variables alone."""
        return [term for term in self._split[0] if not self.involves_model(term.expression)]

    @cached_property
    def effort(self) -> Effort:
        """`effort_terms` and `constant`, as far as they are recognised."""
        penalties, others = [], []
        slopes: Point = {}
        offset = self.constant
        for term in self.effort_terms:
            if term.expression.is_affine():
                accumulate(slopes, gradient_at(term.expression, {}, term.weight))
                origin = {v: np.broadcast_to(0.0, v.shape) for v in term.expression.variables()}
                offset += total([term], origin)
            elif (penalty := read_penalty(term)) is not None:
                penalties.append(penalty)
            else:
                others.append(term)
        return Effort(penalties, slopes, offset, others)

    @property
    def statements(self) -> list[cp.Constraint]:
        """The limits on parameters alone. They are true or false, and no part of `region`."""
        return [limit for limit in self.limits if not limit.variables()]

    @cached_property
    def region(self) -> Region:
        """`limits`, `narrowed`, attributes and learners' domains, as far as they are recognised."""
        region = Region({variable: attribute_box(variable) for variable in self.leaders}, [], [])
        for variable, box in self.narrowed.items():
            region.boxes[variable] &= box
        for constraint in (c for follower in self.followers for c in follower.domain):
            if (bounded := read_box(constraint)) is not None and bounded[0] in region.boxes:
                region.boxes[bounded[0]] &= bounded[1]
        for constraint in (limit for limit in self.limits if limit.variables()):
            if (bounded := read_box(constraint)) is not None:
                region.boxes[bounded[0]] &= bounded[1]
            elif (ball := read_ball(constraint)) is not None:
                region.balls.append(ball)
            else:
                region.others.append(constraint)
        return region

    @cached_property
    def integers(self) -> dict[cp.Variable, Array]:
        """The mask of integer entries, for each leader variable that has some which are not fixed."""
        if self.is_relaxed:
            return {}
        masks = {variable: mask for variable in self.leaders if (mask := integer_mask(variable)).any()}
        return {v: mask for v, mask in masks.items() if np.any(np.not_equal(*self.region.boxes[v]))}

    def risk_at(self, point: Mapping[cp.Variable, Array]) -> float:
        """Return the risk; `point` holds the followers' values too."""
        return total(self.risk_terms, point)

    def effort_at(self, point: Mapping[cp.Variable, Array], *, with_others: bool = True) -> float:
        """Return the effort, without a temporary the size of the data where it can."""
        penalties, slopes, offset, others = self.effort
        linear = sum(float(np.sum(slope * point[variable])) for variable, slope in slopes.items())
        return (
            sum(p.value(point[p.variable]) for p in penalties)
            + linear
            + offset
            + total(others if with_others else [], point)
        )

    @cached_property
    def floor(self) -> float:
        """A lower bound on the objective from the signs of its terms and the boxes alone; may be -inf."""
        _, slopes, floor, others = self.effort
        for weight, expression in (*self.risk_terms, *others):
            if not (expression.is_nonneg() if weight > 0 else expression.is_nonpos()):
                return -np.inf
        for variable, slope in slopes.items():
            lower, upper = self.region.boxes[variable]
            floor += float(np.sum(slope * np.where(slope > 0, lower, np.where(slope < 0, upper, 0.0))))
        return floor


def total(terms: list[Term], point: Mapping[cp.Variable, Array]) -> float:
    """Return the sum of the terms at `point`."""
    return float(sum(term.weight * value_at(term.expression, point).item() for term in terms))
