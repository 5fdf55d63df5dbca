"""Split a scalar expression into a weighted sum of terms, or into the parts that make it 0."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import cvxpy as cp

from bilevel.expressions.affine import constant_value
from bilevel.expressions.atoms import DivExpression, NegExpression
from bilevel.expressions.nodes import number

#: Atoms that are 0 just where their first argument is.
_ZERO_AT_ZERO = (cp.abs, cp.norm1, cp.norm_inf, cp.quad_over_lin, cp.HuberAtom, NegExpression, DivExpression)


class Term(NamedTuple):
    """`weight * expression`, for a scalar expression with variables."""

    weight: float
    expression: cp.Expression

    @property
    def is_convex(self) -> bool:
        """Whether DCP rules show that the weighted term is convex."""
        return bool(self.expression.is_convex() if self.weight > 0 else self.expression.is_concave())

    def scaled(self) -> cp.Expression:
        """Return the weighted term as one expression."""
        return self.weight * self.expression


def split_terms(expression: cp.Expression, weight: float = 1.0) -> tuple[list[Term], float]:
    """Return the terms of `weight * expression` and its constant, with parameters at their values."""
    if not expression.variables():
        return [], weight * constant_value(expression).item()
    args = expression.args
    if weight == 0:
        return [], 0.0
    if isinstance(expression, cp.AddExpression):
        parts = [split_terms(arg, weight) for arg in args]
        return [term for terms, _ in parts for term in terms], sum(constant for _, constant in parts)
    if all(arg.size == 1 for arg in args):
        if isinstance(expression, NegExpression):
            return split_terms(args[0], -weight)
        if isinstance(expression, cp.Sum | cp.reshape):
            return split_terms(args[0], weight)
        if isinstance(expression, DivExpression) and not args[1].variables():
            return split_terms(args[0], weight / constant_value(args[1]).item())
        if isinstance(expression, cp.MulExpression):
            for factor, rest in (args, args[::-1]):
                if not factor.variables():
                    return split_terms(rest, weight * constant_value(factor).item())
    return [Term(weight, expression if expression.shape == () else cp.sum(expression))], 0.0


def vanishing_parts(node: Any) -> Iterator[cp.Expression]:
    """Yield expressions whose entries are all 0 just where those of `node` are.

    Sums and norms are opened, so that an entry with a small weight is not lost beside one with a large.
    """
    args, parts = node.args, []
    is_power = isinstance(node, cp.Power) and node.p.value > 0
    if is_power or isinstance(node, _ZERO_AT_ZERO) or (isinstance(node, cp.Pnorm) and node.p > 1):
        parts = args[:1]
    elif isinstance(node, cp.multiply) and any(number(arg) for arg in args):
        parts = [arg for arg in args if not number(arg)]
    elif isinstance(node, cp.Sum | cp.AddExpression | cp.max) and all(arg.is_nonneg() for arg in args):
        parts = args
    elif isinstance(node, cp.QuadForm):
        parts = [args[1] @ args[0]]
    elif type(node) is cp.MulExpression and node.shape == () and all(arg.is_nonneg() for arg in args):
        parts = [cp.multiply(*args)]
    if not parts:
        yield node
    for part in parts:
        yield from vanishing_parts(part)
