"""The degree and the sign of an expression."""

from collections.abc import Collection
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np

from bilevel.expressions.atoms import AffAtom, DivExpression
from bilevel.expressions.nodes import holds, number
from bilevel.expressions.rewriting import walk


class Degree(NamedTuple):
    """An upper bound on the degree of a polynomial; infinite for anything else.

    `varying` counts only the monomials whose coefficients hold a parameter or another variable; -1 if none.
    """

    total: float
    varying: float

    def times(self, other: "Degree") -> "Degree":
        """Return the degree of the product."""
        mixed = [a.varying + b.total for a, b in ((self, other), (other, self)) if a.varying >= 0]
        return Degree(self.total + other.total, max(mixed, default=-1))


def degree(node: Any, ids: Collection[int]) -> Degree:
    """Return the degree in the variables with these ids."""
    if not holds(node, ids):
        return Degree(0, 0 if node.variables() or node.parameters() else -1)
    if isinstance(node, cp.Variable):
        return Degree(1, -1)
    parts = [degree(arg, ids) for arg in node.args]
    first, last = parts[0], parts[-1]
    if isinstance(node, cp.MulExpression | cp.kron | cp.conv | cp.convolve):
        return first.times(last)
    if isinstance(node, DivExpression):
        return first.times(last) if last.total == 0 else Degree(np.inf, np.inf)
    if isinstance(node, cp.QuadForm) or (isinstance(node, cp.quad_over_lin) and last.total == 0):
        return first.times(first).times(last)
    if isinstance(node, cp.Power) and number(node.p) in (1, 2):
        return first if number(node.p) == 1 else first.times(first)
    if isinstance(node, AffAtom):
        return Degree(max(part.total for part in parts), max(part.varying for part in parts))
    return Degree(np.inf, np.inf)


def multiplies(node: Any, these: Collection[int], those: Collection[int]) -> bool:
    """Whether `node` is a product or quotient with variables of each set of ids on opposite sides."""
    if not isinstance(node, cp.MulExpression | DivExpression | cp.quad_over_lin | cp.kron):
        return False
    return any(holds(a, these) and holds(b, those) for a, b in (node.args, node.args[::-1]))


def sign_of(node: cp.Expression) -> int:
    """Return 1 or -1 if the attributes of its variables fix the sign of `node`, else 0."""
    if node.is_nonneg() or node.is_nonpos():
        return 1 if node.is_nonneg() else -1
    bounds = [v.attributes["bounds"] or () for v in node.variables()]
    is_numeric = any(bounds) and not any(isinstance(end, cp.Expression) for ends in bounds for end in ends)
    # The bounds that cvxpy infers for a matrix product are not sound.
    if not is_numeric or node.parameters() or any(type(item) is cp.MulExpression for item in walk(node)):
        return 0
    lower, upper = node.get_bounds()
    return 1 if np.min(lower) >= 0 else -1 if np.max(upper) <= 0 else 0
