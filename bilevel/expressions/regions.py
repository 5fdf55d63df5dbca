"""Read boxes and balls from constraints and from variables' attributes."""

from typing import NamedTuple

import cvxpy as cp
import numpy as np

from bilevel.arrays import Array
from bilevel.expressions.affine import AffineMap, constant_value
from bilevel.expressions.atoms import Equality, Inequality
from bilevel.expressions.penalties import WeightedDistance, read_penalty
from bilevel.expressions.terms import Term, split_terms
from bilevel.expressions.values import dense, value_at

#: Attributes that no box can express.
STRUCTURES = ("symmetric", "diag", "PSD", "NSD", "sparsity", "hermitian", "complex", "imag")


class Box(NamedTuple):
    """`lower <= variable <= upper`. Both broadcast to the variable's shape, and may be infinite."""

    lower: Array
    upper: Array

    def __and__(self, other: "Box") -> "Box":
        return Box(np.maximum(self.lower, other.lower), np.minimum(self.upper, other.upper))

    @property
    def is_free(self) -> bool:
        """Whether no entry has a bound."""
        return not (np.isfinite(self.lower).any() or np.isfinite(self.upper).any())

    @property
    def is_bounded(self) -> bool:
        """Whether every entry has both bounds."""
        return bool(np.isfinite(self.lower).all() and np.isfinite(self.upper).all())

    def clip(self, value: Array) -> Array:
        """Return the nearest point in the box."""
        return value if self.is_free else np.asarray(np.clip(value, self.lower, self.upper))


FREE = Box(np.array(-np.inf), np.array(np.inf))


class Ball(NamedTuple):
    """`distance.groups(v) <= radius`: one ball, or one for each row or column."""

    distance: WeightedDistance
    radius: Array


class Relation(NamedTuple):
    """`expression <= 0`, or `== 0`."""

    expression: cp.Expression
    is_equality: bool


def read_relation(constraint: cp.Constraint) -> Relation | None:
    """Return an entrywise constraint in standard form; None for a cone constraint."""
    if isinstance(constraint, Equality | cp.Zero):
        return Relation(constraint.expr, True)
    if isinstance(constraint, Inequality | cp.NonPos):
        return Relation(constraint.expr, False)
    return Relation(-constraint.expr, False) if isinstance(constraint, cp.NonNeg) else None


def integer_mask(variable: cp.Variable, kinds: tuple[str, ...] = ("boolean", "integer")) -> Array:
    """Return which entries are integer or boolean, in a shape that broadcasts to the variable's."""
    mask = np.array(False)
    for kind in kinds:
        if variable.attributes[kind] is True:
            return np.array(True)
        if variable.attributes[kind]:
            mask = mask | np.zeros(variable.shape, dtype=bool)
            mask[getattr(variable, f"{kind}_idx")] = True
    return mask


def attribute_box(variable: cp.Variable) -> Box:
    """Return the box that `bounds=`, a sign or `boolean=` gives."""
    attributes, box = variable.attributes, FREE
    if attributes["bounds"] is not None:
        ends = [value_at(b, {}) if isinstance(b, cp.Expression) else dense(b) for b in attributes["bounds"]]
        box &= Box(*ends)
    if attributes["nonneg"] or attributes["pos"]:
        box &= Box(np.zeros(()), FREE.upper)
    if attributes["nonpos"] or attributes["neg"]:
        box &= Box(FREE.lower, np.zeros(()))
    if (boolean := integer_mask(variable, ("boolean",))).any():
        box &= Box(np.where(boolean, 0.0, -np.inf), np.where(boolean, 1.0, np.inf))
    return box


def read_box(constraint: cp.Constraint) -> tuple[cp.Variable, Box] | None:
    """Return the constraint as bounds on the entries of one variable, if it is exactly that."""
    relation = read_relation(constraint)
    if relation is None or len(constraint.variables()) != 1:
        return None
    if relation.expression.is_affine():
        return _half_spaces(*relation)
    if not isinstance(constraint, Inequality) or constraint.args[1].variables():
        return None
    inner, limit = constraint.args
    if inner.args and isinstance(inner, cp.max) and inner.axis is None:
        inner = inner.args[0]
    is_entrywise = isinstance(inner, cp.abs) or (isinstance(inner, cp.norm_inf) and inner.axis is None)
    if not (is_entrywise and inner.args[0].is_affine()):
        return None
    above, below = (_half_spaces(side - limit, False) for side in (inner.args[0], -inner.args[0]))
    return (above[0], above[1] & below[1]) if above and below else None


def _half_spaces(expression: cp.Expression, is_equality: bool) -> tuple[cp.Variable, Box] | None:
    mapping = AffineMap(expression)
    if (part := mapping.entrywise) is None:
        return None
    if not part.aligned:
        unused = mapping.push({part.variable: np.ones(part.variable.shape)}) == 0
        constants = mapping.offset[unused]
        if np.any(constants != 0 if is_equality else constants > 0):
            return None
    caps, floors = part.scale > 0, part.scale < 0
    if is_equality:
        caps = floors = caps | floors
    lower = np.where(floors, part.centre, -np.inf) if floors.any() else FREE.lower
    upper = np.where(caps, part.centre, np.inf) if caps.any() else FREE.upper
    return part.variable, Box(lower, upper)


def read_ball(constraint: cp.Constraint) -> Ball | None:
    """Return the constraint as an ℓ1 or ℓ2 budget on one variable, if it is exactly that."""
    if not isinstance(constraint, Inequality):
        return None
    left, right = constraint.args
    if constraint.size == 1:
        terms, constant = split_terms(constraint.expr)
        distance = read_penalty(terms[0]) if len(terms) == 1 else None
        if distance is None or distance.axis is not None or constant > 0:
            return None
        if distance.kind == "squared":
            distance = WeightedDistance("l2", distance.variable, np.sqrt(distance.weights), distance.centre)
            return Ball(distance, np.sqrt(-constant))
        return Ball(distance, np.asarray(-constant))
    if not isinstance(left, cp.Pnorm) or left.axis is None or right.variables():
        return None
    distance, radius = read_penalty(Term(1.0, cp.sum(left))), constant_value(right)
    if distance is None or distance.axis is None or np.any(radius < 0):
        return None
    if radius.ndim and (left.args[0].shape != distance.variable.shape or np.ndim(distance.weights)):
        return None
    return Ball(distance, np.expand_dims(radius.ravel(), distance.axis) if radius.ndim else radius)
