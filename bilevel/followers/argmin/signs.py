"""Prove the sign of an expression from stated constraints and from variables' attributes."""

from collections.abc import Iterable, Iterator
from functools import cached_property

import cvxpy as cp
import numpy as np

from bilevel.expressions.affine import AffineMap
from bilevel.expressions.atoms import Equality, Inequality, nonneg_wrap
from bilevel.expressions.convexity.domains import confined_argument
from bilevel.expressions.nodes import is_same, shaped
from bilevel.expressions.regions import FREE, Box, attribute_box, read_ball, read_box, read_relation
from bilevel.expressions.rewriting import sound_problem, substitute, walk, with_sound_bounds
from bilevel.followers.argmin.attributes import box_constraints
from bilevel.solvers import Verdict, solve


class StatedRegion:
    """Where some constraints hold. A parameter may take any value that its attributes allow."""

    def __init__(self, constraints: Iterable[cp.Constraint]) -> None:
        # What cvxpy infers from an atom such as u**3 already takes the sign of u for granted.
        self._stated = [
            item for item in constraints if all(confined_argument(node) is None for node in walk(item))
        ]

    @cached_property
    def constraints(self) -> list[cp.Constraint]:
        """The stated constraints, and simpler ones that follow from them."""
        return [*self._stated, *(rule for item in self._stated for rule in _consequences(item))]

    def implies(self, constraint: cp.Constraint) -> bool:
        """Whether `constraint` is an inequality that is certain to hold."""
        return isinstance(constraint, Inequality) and self.is_nonneg(constraint.args[1] - constraint.args[0])

    def is_nonneg(self, expression: cp.Expression) -> bool:
        """Whether every entry is certain to be at least 0: by a constraint, by intervals, or by an LP."""
        for item in self.constraints:
            if (
                isinstance(item, Inequality)
                and item.args[0].is_nonneg()
                and is_same(item.args[1], expression)
            ):
                return True
        unproved = np.flatnonzero(~(self.interval(expression).lower >= 0))
        if not len(unproved) or not expression.is_affine() or expression.parameters():
            return not len(unproved)
        entries = shaped(expression, (expression.size,))
        return all(self._is_implied(entries[k]) for k in unproved)

    def is_cut_by_sign(self, expression: cp.Expression) -> bool:
        """Whether stated bounds put a limit of the expression below 0, where the constraints allow it."""
        lower, upper = self.interval(expression)
        return bool(np.any((np.isfinite(lower) & (lower < 0)) | (upper <= 0))) and not self.is_nonneg(
            expression
        )

    def interval(self, expression: cp.Expression) -> Box:
        """Return bounds on the expression from the bounds on its variables."""
        boxes = {leaf: self._box(leaf) for leaf in (*expression.variables(), *expression.parameters())}
        twins = {leaf: _within(leaf.shape, box) for leaf, box in boxes.items()}
        with np.errstate(all="ignore"):
            ends = with_sound_bounds(substitute(expression, twins)).get_bounds()
        lower, upper = (np.broadcast_to(end, expression.shape) for end in ends)
        # cvxpy's rules for signs know quotients, which its rules for bounds give up on.
        signed = {leaf: nonneg_wrap(leaf) for leaf, box in boxes.items() if np.all(box.lower >= 0)}
        return Box(np.fmax(lower, 0) if substitute(expression, signed).is_nonneg() else lower, upper)

    def _box(self, leaf: cp.Variable) -> Box:
        is_fixed = not any(isinstance(end, cp.Expression) for end in leaf.attributes["bounds"] or ())
        return (attribute_box(leaf) if is_fixed else FREE) & self._boxes.get(leaf, FREE)

    @cached_property
    def _boxes(self) -> dict[cp.Variable, Box]:
        boxes: dict[cp.Variable, Box] = {}
        for item in self.constraints:
            if not item.parameters() and (found := read_box(item)) is not None:
                boxes[found[0]] = boxes.get(found[0], FREE) & found[1]
        return boxes

    def _is_implied(self, entry: cp.Expression) -> bool:
        """aᵀz + b ≥ 0 on Az ≤ c if no z and t ≥ 0 have Az ≤ tc and aᵀz + tb ≤ -1 (Farkas): no tolerance."""
        stated = [item for item in self.constraints if item.variables() and not item.parameters()]
        twins = {v: cp.Variable(v.shape) for node in (entry, *stated) for v in node.variables()}
        stated += [item for v in twins for item in box_constraints(v, *self._box(v))]
        t = cp.Variable(nonneg=True)

        def homogeneous(affine: cp.Expression) -> cp.Expression:
            return substitute(affine, twins) + (t - 1) * AffineMap(affine).offset

        rules = [homogeneous(entry) <= -1]
        for side, is_equality in filter(None, map(read_relation, stated)):
            if side.is_affine() and np.isfinite(AffineMap(side).offset).all():
                rules.append(homogeneous(side) == 0 if is_equality else homogeneous(side) <= 0)
        return solve(sound_problem(cp.Minimize(0), rules)).status == Verdict.INFEASIBLE


def _consequences(item: cp.Constraint) -> Iterator[cp.Constraint]:
    """Yield the bounds that a cone, a ball, a minimum, or a side with a known sign implies."""
    if isinstance(item, cp.SOC):
        yield item.args[0] >= 0
    if not isinstance(item, Inequality | Equality):
        return
    for low, high in [item.args, item.args[::-1]][: 1 + isinstance(item, Equality)]:
        if low.parameters() or not low.is_affine():
            yield from [high >= 0] if low.is_nonneg() else ()
        if high.parameters() or not high.is_affine():
            yield from [low <= 0] if high.is_nonpos() else ()
        if isinstance(high, cp.minimum) or (isinstance(high, cp.min) and high.axis is None and low.size == 1):
            yield from (low <= arg for arg in high.args)
    if not item.parameters() and (ball := read_ball(item)) is not None and np.all(ball.distance.weights > 0):
        variable, centre = ball.distance.variable, ball.distance.centre
        reach = ball.radius / ball.distance.weights
        yield from box_constraints(variable, centre - reach, centre + reach)


def _within(shape: tuple[int, ...], box: Box) -> cp.Variable:
    """Return a new variable with these bounds. An empty box counts as one point."""
    return cp.Variable(
        shape, bounds=[np.array(np.broadcast_to(e, shape)) for e in (box.lower, np.maximum(*box))]
    )
