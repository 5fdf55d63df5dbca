r"""The part of a step that falls apart by entries or by groups, solved in closed form.

For one variable it is the minimiser over the box (and ball) of

    Σ a/2 (v - target)² + Σ λ |v - c| + Σ_groups ‖w (v - c)‖₂

where the squared efforts, the proximal term and every linear term make up a and the target.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np

from bilevel.arrays import Array, add_scaled
from bilevel.expressions.penalties import Penalty
from bilevel.expressions.regions import STRUCTURES, Box
from bilevel.methods.local.steps.model import Model


class Mobility(NamedTuple):
    """Minus the derivative of the minimiser in a price on v: diag(`diagonal`) + Σ_groups `gain` u uᵀ."""

    diagonal: Array
    u: Array | None = None
    gain: Array | None = None
    axis: int | None = None


class Minimiser(NamedTuple):
    """A block's minimiser, the price that its radial term took, and a function that gives its derivative."""

    value: Array
    price: Array
    mobility: Callable[[], Mobility]


@dataclass(eq=False)
class Block:
    """One variable's separable terms. `radial` is a group effort, or the distance of a ball of `radius`.

    The smooth terms are Σ a/2 (v - c)² for each (a, c) in `springs`, and slope·v for each of `slopes`.
    """

    box: Box
    springs: list[tuple[Array, Array]] = field(default_factory=list)
    slopes: list[Array] = field(default_factory=list)
    l1: Array | None = None
    radial: Penalty | None = None
    radius: Array | None = None
    centre: Array | None = None

    @property
    def is_quadratic(self) -> bool:
        """Whether the minimiser is affine in the price."""
        return self.centre is None and self.box.is_free

    @property
    def is_sparse(self) -> bool:
        """Whether whole rows tend to stay at the centre, as under ℓ1 norms and sums of the rows' norms."""
        if self.radial is None:
            return self.l1 is not None
        return self.radial.kind == "l1" or (self.radial.axis == 1 and self.radius is None)

    @cached_property
    def curvature(self) -> Array:
        """The smooth terms' second derivative a."""
        return np.asarray(sum(a for a, _ in self.springs))

    def around(self, here: Array, proximal: Array, slope: Array | None) -> "Block":
        """Return the block with a step's proximal term and linearised terms added."""
        slopes = self.slopes if slope is None else [*self.slopes, slope]
        return replace(self, springs=[*self.springs, (proximal, here)], slopes=slopes)

    def take(self, rows: Array, shape: tuple[int, ...]) -> "Block":
        """Return a sparse block on some rows of its variable, which has `shape`."""

        def part(array: Any) -> Any:
            has_rows = np.ndim(array) == len(shape) and len(array) > 1
            return array[rows] if has_rows else array

        return Block(
            Box(*map(part, self.box)),
            [(part(a), part(centre)) for a, centre in self.springs],
            [part(slope) for slope in self.slopes],
            part(self.l1),
            self.radial and replace(self.radial, weights=part(self.radial.weights)),
            self.radius,
            part(self.centre),
        )

    def summands(self) -> list[tuple[Array, Array]]:
        """Return the minimiser of the smooth terms as a sum of factor × array."""
        pulls = [(a / self.curvature, centre) for a, centre in self.springs if a.any()]
        return pulls + [(-1 / self.curvature, slope) for slope in self.slopes]

    def target(self, price: Array) -> Array:
        """Return the minimiser of the smooth terms plus price·v. It overwrites `price`."""
        price *= -1 / self.curvature
        for factor, array in self.summands():
            add_scaled(price, factor, array)
        return price

    def shrink(self, target: Array, price: Array | None = None) -> Minimiser:
        """Return the minimiser. `price` is the radial term's, if it is known."""
        a, (lower, upper), unpriced = self.curvature, self.box, np.zeros(())
        if self.centre is None:
            return Minimiser(
                self.box.clip(target), unpriced, lambda: Mobility(((target > lower) & (target < upper)) / a)
            )
        change = target - self.centre
        if self.l1 is not None:
            change = _soft(change, self.l1 / a)
        room = self.box if self.box.is_free else Box(lower - self.centre, upper - self.centre)
        if self.radial is None:
            price = unpriced
        else:
            price = self._radial_price(self.radial, change, room) if price is None else price
            change = self._priced(self.radial, change, price)
        return Minimiser(
            self.box.clip(self.centre + change), price, partial(self._mobility, change, price, room)
        )

    def _priced(self, radial: Penalty, change: Array, price: Array) -> Array:
        """The change when the radial term is replaced by `price` Σ w|δ|, or by `price`/2 Σ w²δ²."""
        if radial.kind == "l1":
            return _soft(change, price * radial.weights / self.curvature)
        stiffness = radial.weights**2 / self.curvature
        factor = np.where(np.isfinite(price), 1 / (1 + np.minimum(price, 1e200) * stiffness), stiffness == 0)
        return np.asarray(change * factor)

    def _radial_price(self, radial: Penalty, change: Array, room: Box) -> Array:
        """Find each group's price: the ball's multiplier, or 1/‖wδ‖ for a group effort."""
        weights, a = radial.weights, self.curvature

        def size(price: Array) -> Array:
            return np.maximum(radial.sizes(room.clip(self._priced(radial, change, price))), 1e-300)

        stiffness = np.array(weights**2 / a, ndmin=change.ndim)
        is_round = stiffness.size == 1 or (radial.axis is not None and stiffness.shape[radial.axis] == 1)
        if radial.kind == "l2" and room.is_free and is_round and stiffness.all():
            # Every entry of a group shrinks by one factor, 1 + price w²/a.
            length = radial.sizes(change)
            with np.errstate(divide="ignore", invalid="ignore"):
                if self.radius is None:
                    return np.asarray(1 / np.maximum(length - stiffness, 0.0))
                return np.asarray(np.fmax(length / self.radius - 1, 0.0) / stiffness)
        force = a * change / np.where(weights > 0, weights, np.inf)
        if self.radius is None:
            top = np.maximum(radial.sizes(change), 1e-100)
            inverse = _root(lambda s: s / size(1 / s) - 1, 1e-14 * top, top)
            return np.where(inverse > 1e-14 * top, 1 / inverse, np.inf)
        radius = np.maximum(self.radius, 1e-100)
        if radial.kind == "l1":
            top = np.max(np.abs(force), keepdims=True)
            return _root(lambda t: 1 - size(t) / radius, 0 * top, top)
        top = np.sqrt(np.sum(force**2, axis=radial.axis, keepdims=True)) / radius
        return _root(lambda t: np.minimum(radius / size(t), 1e100) - 1, 0 * top, top)

    def _mobility(self, change: Array, price: Array, room: Box) -> Mobility:
        a, free = self.curvature, (change > room.lower) & (change < room.upper)
        if self.l1 is not None:
            free &= (change != 0) | (self.l1 == 0)
        if self.radial is None:
            return Mobility(free / a)
        weights, axis = self.radial.weights, self.radial.axis
        if self.radial.kind == "l1":
            diagonal = (free & ((change != 0) | (price * weights == 0))) / a
            normal = weights * np.sign(change)
        else:
            diagonal = 1 / (a + np.minimum(price, 1e200) * weights**2)
            # Exact zeros, and a diagonal that is not spelt out, both make the Gram matrix cheaper.
            diagonal = np.where(diagonal * a > 1e-100, diagonal, 0.0) * (1 if free.all() else free)
            normal = weights**2 * room.clip(change)
        u = diagonal * normal
        # Sherman-Morrison on the Hessian of the norm, or on the ball's active constraint.
        pivot = (price**-3.0 if self.radius is None else 0.0) - np.sum(normal * u, axis=axis, keepdims=True)
        is_active = (price > 0) & np.isfinite(price) & (np.abs(pivot) > 1e-200)
        return Mobility(diagonal, u, np.divide(1.0, pivot, out=np.zeros(pivot.shape), where=is_active), axis)


def _soft(value: Array, threshold: Array) -> Array:
    return np.asarray(value - np.clip(value, -threshold, threshold))


def _root(function: Callable[[Array], Array], low: Array, high: Array) -> Array:
    """Return the roots of increasing functions, entry by entry, or `low` where there is none above it.

    This is the Illinois rule: one step for a line, which each function is when no bound interferes.
    """
    f_low, f_high = function(low), function(high)
    root = np.where(f_low >= 0, low, high)
    active, side = (f_low < 0) & (f_high > 0), np.zeros(low.shape)
    for _ in range(100):
        if not active.any():
            break
        share = np.divide(f_low, f_low - f_high, out=np.zeros(low.shape), where=active)
        root = np.where(active, low + share * (high - low), root)
        f = function(root)
        below = f < 0
        f_low = np.where(below, f, np.where(side > 0, f_low / 2, f_low))
        f_high = np.where(below, np.where(side < 0, f_high / 2, f_high), f)
        low, high, side = np.where(below, root, low), np.where(below, high, root), np.where(below, -1.0, 1.0)
        active &= (np.abs(f) > 1e-13) & (high - low > 1e-15 * high)
    return root


def read_blocks(model: Model) -> dict[cp.Variable, Block] | str:
    """Return each leader variable's block, or why the effort and budgets do not separate."""
    form, keeps_effort = model.form, model.keep != "none"
    slopes = form.effort.slopes if keeps_effort else {}
    blocks = {v: Block(form.region.boxes[v], slopes=[slopes[v]] if v in slopes else []) for v in form.leaders}
    for variable in form.leaders:
        if any(variable.attributes[name] for name in STRUCTURES):
            return f"{variable.name()} has a matrix attribute"
    penalties = [(penalty, None) for penalty in form.effort.penalties] if keeps_effort else []
    for distance, radius in (*penalties, *form.region.balls):
        block = blocks[distance.variable]
        if distance.kind == "squared":
            block.springs.append((2 * distance.weights, distance.centre))
            continue
        if block.centre is None:
            centre = distance.centre
            block.centre = (
                centre
                if distance.weights.all()
                else np.where(distance.weights > 0, centre, block.box.clip(centre))
            )
        elif np.any((block.centre != distance.centre) & (distance.weights > 0)):
            return f"the norms of {distance.variable.name()} have different centres"
        if distance.kind == "l1" and radius is None:
            block.l1 = distance.weights if block.l1 is None else block.l1 + distance.weights
        elif block.radial is not None:
            return f"{distance.variable.name()} has more than one ball or unsquared ℓ2 term"
        elif np.any(block.box.clip(block.centre) != block.centre):
            return f"the centre of the {distance} is outside its box"
        else:
            block.radial, block.radius = distance, radius
    return blocks
