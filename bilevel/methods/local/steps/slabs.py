"""Linear limits that bound one direction of each row, or one direction of a whole variable."""

from collections.abc import Callable
from typing import NamedTuple

import cvxpy as cp
import numpy as np

from bilevel.arrays import Array
from bilevel.expressions.affine import AffineMap
from bilevel.expressions.atoms import Inequality
from bilevel.expressions.regions import read_relation
from bilevel.methods.local.steps.prox import ROOT_TOLERANCE, ProxJacobian, RankOne, increasing_root

#: Unit normals that agree this closely, up to their sign, differ only by rounding.
_PARALLEL = 1e-12
#: How often the bracket on a multiplier is quadrupled. Past that, the slab misses the box or the ball.
_WIDENINGS = 40


class SlabLimit(NamedTuple):
    """`lower` ≤ Σ `normal` v ≤ `upper`, summed along `axis`, 1 or None. A normal has length 1 or 0."""

    normal: Array
    lower: Array
    upper: Array
    axis: int | None

    def level(self, value: Array) -> Array:
        """Return Σ `normal` v for each group."""
        return np.asarray(np.sum(self.normal * value, axis=self.axis, keepdims=True))

    def multipliers(self, minimiser: Callable[[Array], Array], a: Array) -> Array | None:
        """Return the multipliers μ for which `minimiser(μ normal)` is in the slab, if there are any.

        `minimiser(g)` minimises g·v plus a function whose curvature is at least `a`, group by group.
        """
        first = minimiser(np.zeros(()))
        level = self.level(first)
        limit = np.clip(level, self.lower, self.upper)
        side = np.sign(level - limit)
        if not side.any():
            return side
        size = np.abs(limit) + np.sum(np.abs(self.normal * first), axis=self.axis, keepdims=True) + 1e-300

        def room(multiplier: Array) -> Array:
            return np.asarray(side * (limit - self.level(minimiser(side * multiplier * self.normal))) / size)

        low, high = 0 * level, np.abs(level - limit) / np.maximum(self.level(self.normal / a), 1e-300)
        for _ in range(_WIDENINGS):
            if not (is_short := room(high) < -ROOT_TOLERANCE).any():
                return np.asarray(side * increasing_root(room, low, high))
            low, high = np.where(is_short, high, low), np.where(is_short, 4 * high, high)
        return None

    def restricted(self, jacobian: ProxJacobian, multipliers: Array) -> ProxJacobian:
        """Return the derivative of a minimiser that must stay on the faces with these multipliers."""
        u = jacobian.times(self.normal)
        pivot, free = self.level(u), self.level(jacobian.diagonal * self.normal)
        face = RankOne.over(u, -pivot, (multipliers != 0) & (pivot > _PARALLEL * free), self.axis)
        return ProxJacobian(jacobian.diagonal, (*jacobian.updates, face))


def half_spaces(constraint: cp.Constraint) -> list[cp.Expression] | None:
    """Return affine expressions that are at most 0 just where the constraint holds, if there are such."""
    if (relation := read_relation(constraint)) is None:
        return None
    if relation.expression.is_affine():
        return [relation.expression, -relation.expression][: 1 + relation.is_equality]
    if isinstance(constraint, Inequality) and isinstance(size := constraint.args[0], cp.abs):
        sides = [side - constraint.args[1] for side in (size.args[0], -size.args[0])]
        return sides if sides[0].is_affine() else None
    return None


def read_slab(variable: cp.Variable, sides: list[cp.Expression], axis: int | None) -> SlabLimit | None:
    """Return `side <= 0` for all of `sides`, which are affine in the variable alone, if that is a slab."""
    normal = np.zeros(variable.shape)
    ends = np.sum(normal, axis=axis, keepdims=True)
    slab = SlabLimit(normal, ends - np.inf, ends + np.inf, axis)
    for side in sides:
        if (face := _read_face(variable, side, axis)) is None:
            return None
        normal = np.where(slab.level(slab.normal) > 0, slab.normal, face.normal)
        sign = np.rint(face.level(normal))
        if np.max(np.abs(face.normal - sign * normal)) > _PARALLEL:
            return None
        lower = np.maximum(slab.lower, np.where(sign < 0, -face.upper, -np.inf))
        slab = SlabLimit(normal, lower, np.minimum(slab.upper, np.where(sign > 0, face.upper, np.inf)), axis)
    return slab if np.all(slab.lower <= slab.upper) else None


def _read_face(variable: cp.Variable, side: cp.Expression, axis: int | None) -> SlabLimit | None:
    """Read `side <= 0` if its entries and the groups that they involve pair off one to one."""
    mapping, numbers = AffineMap(side), np.arange(1, side.size + 1)

    def pulled(weights: Array) -> Array:
        return mapping.pull(1.0 * weights.reshape(side.shape))[variable]

    normal = pulled(np.ones(side.size))
    squares = np.sum(normal**2, axis=axis, keepdims=True)
    squares = np.where(squares > 0, squares, 1.0)
    owners = np.rint(np.sum(pulled(numbers) * normal, axis=axis, keepdims=True) / squares)
    if not np.array_equal(np.sort(owners[owners != 0]), numbers):
        return None
    entries, probe = np.maximum(owners, 1).astype(int) - 1, np.random.default_rng(0).uniform(1, 2, side.size)
    if not np.allclose(pulled(probe), probe[entries] * normal, rtol=1e-10, atol=0):
        return None
    upper = -mapping.offset.ravel()[entries] / np.sqrt(squares)
    return SlabLimit(normal / np.sqrt(squares), np.array(-np.inf), upper, axis)
