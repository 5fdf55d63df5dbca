"""Undo spellings that hide an expression's structure."""

from functools import reduce
from itertools import combinations
from typing import Any, TypeVar

import cvxpy as cp
import numpy as np

from bilevel.expressions.atoms import NegExpression, diag_vec, index, special_index
from bilevel.expressions.convexity.domains import even_power, whole_exponent
from bilevel.expressions.convexity.loops import rolled
from bilevel.expressions.nodes import STACKS, is_euclidean, is_same, number, shaped, sources
from bilevel.expressions.rewriting import rewrite
from bilevel.expressions.values import dense

Node = TypeVar("Node")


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
    if (p := whole_exponent(node)) is not None and p > 0 and p % 2 == 0:
        return _plain_square(node.args[0]) if p == 2 else even_power(node.args[0], p)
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


def _plain_square(base: Any) -> cp.Expression:
    """The square of a 2-norm or of `abs` has no kink."""
    if is_euclidean(base):
        return cp.sum_squares(base.args[0], axis=base.axis, keepdims=base.keepdims)
    return cp.square(base.args[0] if isinstance(base, cp.abs) and base.args[0].is_affine() else base)


def _as_square(node: Any) -> cp.Expression:
    """Write r ∘ s ∘ r, rᵀr and rᵀ diag(s) r with squares, whose curvature DCP rules know."""
    left, right = node.args
    is_inner = not isinstance(node, cp.multiply)
    if is_inner and not left.ndim == right.ndim == 1:
        return node
    if is_inner and is_same(left, right):
        return cp.sum_squares(right)
    factors = [*_factors(left), *_factors(right)]
    for i, j in combinations(range(len(factors)), 2):
        if factors[i].variables() and is_same(factors[i], factors[j]):
            others = [factor for k, factor in enumerate(factors) if k not in (i, j)]
            product = reduce(cp.multiply, [*others, cp.square(factors[i])])
            return cp.sum(product) if is_inner else product
    return node


def _factors(node: Any) -> list[cp.Expression]:
    """Return expressions whose entrywise product is `node`."""
    if isinstance(node, cp.multiply):
        return [factor for arg in node.args for factor in _factors(arg)]
    if isinstance(node, NegExpression):
        return [cp.Constant(-1.0), *_factors(node.args[0])]
    if type(node) is cp.MulExpression and node.ndim == 1:
        for matrix, vector in (node.args, node.args[::-1]):
            if isinstance(matrix, diag_vec) and matrix.k == 0:
                return [matrix.args[0], *_factors(vector)]
    return [node]


def _as_sums_of_largest(values: cp.Expression, weights: cp.Expression) -> cp.Expression:
    """With w falling, Σ wₖ x₍ₖ₎ is Σ (wₖ - wₖ₊₁) times the sum of the k largest."""
    falling = np.sort(np.pad(dense(weights.value).ravel(), (0, values.size - weights.size)))[::-1]
    drops = -np.diff(falling)
    terms = (drops[k] * cp.sum_largest(values, int(k) + 1) for k in np.flatnonzero(drops))
    return sum(terms, falling[-1] * cp.sum(values))
