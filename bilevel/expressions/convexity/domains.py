"""Atoms that cvxpy defines on less than their formula does.

To cvxpy, u**3, u**6 and even u**2.0 are convex and never negative, because they exist only for u ≥ 0. Atoms
with no value outside their domain, such as log and sqrt, mean the same to cvxpy and to a reader.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import cvxpy as cp

from bilevel.expressions.nodes import number
from bilevel.expressions.rewriting import rewrite

Node = TypeVar("Node")


def whole_exponent(node: Any) -> int | None:
    """Return p if `node` is u**p for a whole number p."""
    p = number(node.p) if isinstance(node, cp.Power) else None
    return int(p) if p is not None and p.is_integer() else None


def confined_argument(node: Any) -> int | None:
    """Return the position of an argument that cvxpy keeps at or above 0, though the atom has values below."""
    if isinstance(node, cp.quad_over_lin):
        return 1 if node.args[1].variables() else None
    return 0 if isinstance(node, cp.xexp) or (whole_exponent(node) and node._domain()) else None


def is_reciprocal(node: Any) -> bool:
    """Whether `node` is `inv_pos` or `quad_over_lin`, which are written to keep a divisor positive."""
    return whole_exponent(node) == -1 or isinstance(node, cp.quad_over_lin)


def even_power(base: cp.Expression, p: int) -> cp.Expression:
    """Return base**p for an even p > 0, written so that cvxpy defines it on the whole line."""
    power = cp.power(base, p)
    return cp.power(cp.square(base), p // 2) if power._domain() else power


def unconfined(root: Node, may_stay: Callable[[Any, cp.Expression], bool]) -> Node:
    """Return `root` with each confined atom written as products and quotients, which have no such domain.

    An atom stays, and so keeps its curvature, if `may_stay(atom, confined argument)`.
    """

    def change(node: Any) -> Any:
        position, p = confined_argument(node), whole_exponent(node)
        if position is None:
            return node
        if p is not None and not (whole := cp.power(node.args[0], p))._domain():
            return whole
        if node.args[position].is_nonneg() or may_stay(node, node.args[position]):
            return node
        base = node.args[0]
        if isinstance(node, cp.quad_over_lin):
            return node.copy([base, cp.Constant(1.0)]) / node.args[1]
        if p is None:
            return cp.multiply(base, cp.exp(base))
        power = base if p == -1 else even_power(base, abs(p) - p % 2)
        if p % 2 and p != -1:
            power = cp.multiply(base, power)
        return power if p > 0 else 1 / power

    return rewrite(root, change)
