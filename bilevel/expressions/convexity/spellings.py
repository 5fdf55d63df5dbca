"""Undo spellings that hide an expression's structure."""

from typing import Any, TypeVar

import cvxpy as cp
import numpy as np

from bilevel.expressions.atoms import DivExpression, NegExpression, Promote, diag_vec, index, special_index
from bilevel.expressions.convexity.loops import rolled
from bilevel.expressions.nodes import STACKS, is_euclidean, number, shaped, sources
from bilevel.expressions.rewriting import rewrite
from bilevel.expressions.values import dense

Node = TypeVar("Node")

#: Atoms that their arguments and shape determine.
_WITHOUT_SETTINGS = (cp.AddExpression, NegExpression, cp.MulExpression, DivExpression, Promote)


def simplify(node: Node) -> Node:
    """Return an equal expression or constraint, in which sums, slices and squares are plain to see."""
    return rewrite(node, _simpler)


def plain_distances(node: Node) -> Node:
    """Return an equal expression or constraint, with rᵀr, √Σr² and Σ‖rᵢ‖² written as single norms."""
    return rewrite(node, _plain_distance)


def _plain_distance(node: Any) -> Any:
    if isinstance(node, cp.MulExpression) and all(arg.variables() for arg in node.args):
        return _as_square(node)
    if _is_sum_of_squares(node) and is_euclidean(node.args[0]):
        return cp.sum_squares(node.args[0].args[0])
    if isinstance(node, cp.Power) and number(node.p) == 0.5 and _is_sum_of_squares(node.args[0]):
        return cp.norm(cp.vec(node.args[0].args[0], order="F"), 2)
    return node


def _is_sum_of_squares(node: Any) -> bool:
    is_whole = isinstance(node, cp.quad_over_lin) and node.shape == ()
    return is_whole and isinstance(node.args[1], cp.Constant) and node.args[1].value == 1


def _simpler(node: Any) -> Any:
    if isinstance(node, cp.AddExpression):
        return rolled(node)
    if isinstance(node, index | special_index) and isinstance(node.args[0], STACKS):
        return _from_its_part(node)
    if isinstance(node, cp.Power) and number(node.p) == 2:
        return _plain_square(node)
    if isinstance(node, cp.MulExpression) and all(arg.variables() for arg in node.args):
        return _as_square(node)
    if isinstance(node, cp.dotsort) and not node.args[1].parameters():
        return _as_sums_of_largest(*node.args)
    return node


def _from_its_part(node: Any) -> cp.Expression:
    """Take a slice of a stack from the one part that it lies in."""
    stack, taken = node.args[0], sources(node, 0)
    for position, part in enumerate(stack.args):
        if np.all((entries := sources(stack, position)[taken]) >= 0):
            if isinstance(part, cp.reshape) and part.size == 1:
                part = part.args[0]
            if np.array_equal(entries, np.arange(part.size)):
                return shaped(part, node.shape)
            flat = shaped(part, (part.size,))
            return flat[int(entries[0])] if node.shape == () else shaped(flat[entries], node.shape)
    return node


def _plain_square(node: Any) -> cp.Expression:
    """The square of a 2-norm or of `abs` has no kink."""
    base = node.args[0]
    if is_euclidean(base):
        return cp.sum_squares(base.args[0], axis=base.axis, keepdims=base.keepdims)
    return cp.square(base.args[0]) if isinstance(base, cp.abs) and base.args[0].is_affine() else node


def _as_square(node: Any) -> cp.Expression:
    """Write r ∘ r, rᵀr and rᵀ diag(s) r with squares, whose curvature DCP rules know."""
    left, right = node.args
    if isinstance(node, cp.multiply):
        return cp.square(right) if _is_same(left, right) else node
    if right.ndim != 1:
        return node
    if _is_same(left, right):
        return cp.sum_squares(right)
    if type(left) is cp.MulExpression and isinstance(weights := left.args[1], diag_vec) and weights.k == 0:
        return weights.args[0] @ cp.square(right) if _is_same(left.args[0], right) else node
    return node


def _is_same(a: Any, b: Any) -> bool:
    """Whether two expressions are written alike."""
    if a is b or type(a) is not type(b) or a.shape != b.shape or len(a.args) != len(b.args):
        return a is b
    if isinstance(a, cp.Constant):
        return np.array_equal(dense(a.value), dense(b.value))
    if isinstance(a, index):
        return a.key == b.key and _is_same(a.args[0], b.args[0])
    return isinstance(a, _WITHOUT_SETTINGS) and all(map(_is_same, a.args, b.args))


def _as_sums_of_largest(values: cp.Expression, weights: cp.Expression) -> cp.Expression:
    """With w falling, Σ wₖ x₍ₖ₎ is Σ (wₖ - wₖ₊₁) times the sum of the k largest."""
    falling = np.sort(np.pad(dense(weights.value).ravel(), (0, values.size - weights.size)))[::-1]
    drops = -np.diff(falling)
    terms = (drops[k] * cp.sum_largest(values, int(k) + 1) for k in np.flatnonzero(drops))
    return sum(terms, falling[-1] * cp.sum(values))
