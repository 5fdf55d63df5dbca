"""Atoms that cvxpy defines on less than their formula does.

To cvxpy, u**3, u**6 and even u**2.0 are convex and never negative, because they exist only for u ≥ 0. Atoms
with no value outside their domain, such as log and sqrt, mean the same to cvxpy and to a reader.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import cvxpy as cp

from bilevel.errors import ModelError
from bilevel.expressions.nodes import number
from bilevel.expressions.rewriting import rewrite

Node = TypeVar("Node")

#: An exponent this near a fraction, as 1 / 3 is, differs from it by rounding alone.
_ROUNDED_EXPONENT = 1e-14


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


def unstated_domain(node: Any) -> list[cp.Constraint]:
    """Return the domain that cvxpy imposes on an atom, where its `.value` would not show a breach."""
    if is_reciprocal(node) and (position := confined_argument(node)) is not None:
        return [] if node.args[position].is_nonneg() else [node.args[position] >= 0]
    if isinstance(node, cp.lambda_max) and not node.args[0].is_symmetric():
        return node._domain()
    return node._domain() if isinstance(node, cp.MatrixFrac) and not node.args[1].is_psd() else []


def even_power(base: cp.Expression, p: int) -> cp.Expression:
    """Return base**p for an even p > 0, written so that cvxpy defines it on the whole line."""
    power = cp.power(base, p)
    return cp.power(cp.square(base), p // 2) if power._domain() else power


def unconfined(root: Node, may_stay: Callable[[Any, cp.Expression], bool]) -> Node:
    """Return `root` with each confined atom written as products and quotients, which have no such domain.

    An atom stays, and so keeps its curvature, if `may_stay(atom, confined argument)`.

    Raises:
        ModelError: A power's exponent is a parameter, and its base may be negative.
    """

    def change(node: Any) -> Any:
        if isinstance(node, cp.Power) and node.p.parameters():
            if (base := node.args[0]).variables() and not (base.is_nonneg() or may_stay(node, base)):
                raise ModelError(
                    f"The exponent of a power of {base} is a parameter, so cvxpy takes it to be positive. "
                    f"Give the exponent as a number, or add the constraint {base} >= 0."
                )
        elif isinstance(node, cp.Power) and node.approx_error > _ROUNDED_EXPONENT:
            # cvxpy would evaluate this power, but solve for one whose exponent is a nearby fraction.
            node = cp.power(node.args[0], node.p, approx=False)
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
