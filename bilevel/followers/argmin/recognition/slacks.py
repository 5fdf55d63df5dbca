"""Remove the variables that only stand for an expression, with the constraints that define them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice

import cvxpy as cp
import numpy as np

from bilevel.expressions.atoms import NegExpression
from bilevel.expressions.convexity.domains import whole_exponent
from bilevel.expressions.convexity.loops import stacked
from bilevel.expressions.convexity.restriction import Restriction
from bilevel.expressions.nodes import holds
from bilevel.expressions.regions import read_relation
from bilevel.expressions.rewriting import substitute, walk
from bilevel.followers.argmin.attributes import attribute_constraints
from bilevel.followers.argmin.recognition.rows import require


def without_slacks(
    cost: cp.Expression, constraints: Sequence[cp.Constraint], decisions: Sequence[cp.Variable]
) -> tuple[cp.Expression, dict[cp.Variable, cp.Expression]]:
    """Return the cost of an equivalent problem with no constraint, and what each removed variable equals.

    `s == g` gives s = g. `s >= g₁, s >= g₂` give s = max(g₁, g₂), provided that the cost rises with s.
    """
    stated = [*constraints, *(item for v in decisions for item, _ in attribute_constraints(v))]
    relations = [relation for item in stated if (relation := read_relation(item)) is not None]
    require(len(relations) == len(stated))
    zeros, negatives = (stacked([e for e, kind in relations if kind == wanted]) for wanted in (True, False))
    meanings: dict[cp.Variable, cp.Expression] = {}
    while zeros or negatives:
        found = _by_equation(zeros, decisions) if zeros else _by_floors(cost, negatives, decisions)
        swap = dict(islice(found, 1))
        require(swap)
        negatives = negatives if zeros else [e for e in negatives if not holds(e, {v.id for v in swap})]
        zeros, negatives = ([substitute(e, swap) for e in items] for items in (zeros[1:], negatives))
        cost, meanings = substitute(cost, swap), {v: substitute(e, swap) for v, e in meanings.items()} | swap
    # By the DCP rules, a function of a convex maximum is convex only if it rises with it.
    require(not meanings or Restriction(decisions).of(cost).is_convex())
    return cost, meanings


def _by_equation(
    zeros: list[cp.Expression], decisions: Sequence[cp.Variable]
) -> Iterator[tuple[cp.Variable, cp.Expression]]:
    for variable in decisions:
        if (found := _isolated(zeros[0], variable)) is not None:
            yield variable, found[1]


def _by_floors(
    cost: cp.Expression, negatives: list[cp.Expression], decisions: Sequence[cp.Variable]
) -> Iterator[tuple[cp.Variable, cp.Expression]]:
    users = defaultdict(list)
    for expression in negatives:
        for variable in expression.variables():
            users[variable].append(expression)
    for variable in decisions:
        rules = [_isolated(expression, variable) for expression in users[variable]]
        floors = [rule[1] for rule in rules if rule is not None and rule[0] < 0]
        if not floors or len(floors) < len(rules):
            continue
        if len(floors) == 1 and _is_only_squared(cost, variable):
            floors.append(cp.Constant(0.0))
        least = cp.maximum(*floors) if len(floors) > 1 else floors[0]
        if not Restriction(decisions).of(least).is_affine():
            yield variable, least


def _isolated(expression: cp.Expression, variable: cp.Variable) -> tuple[int, cp.Expression] | None:
    """Return (sign, g) if `expression` is sign · (variable - g), and g does not hold the variable."""
    terms = list(_signed_terms(expression, 1))
    own = [(sign, term) for sign, term in terms if holds(term, {variable.id})]
    if len(own) != 1 or own[0][1] is not variable or variable.shape != expression.shape:
        return None
    rest = [term if sign != own[0][0] else -term for sign, term in terms if term is not variable]
    if not any(term.shape == variable.shape for term in rest):
        rest.append(cp.Constant(np.zeros(variable.shape)))
    return own[0][0], sum(rest[1:], rest[0])


def _signed_terms(node: cp.Expression, sign: int) -> Iterator[tuple[int, cp.Expression]]:
    if isinstance(node, cp.AddExpression | NegExpression):
        for arg in node.args:
            yield from _signed_terms(arg, -sign if isinstance(node, NegExpression) else sign)
    else:
        yield sign, node


def _is_only_squared(cost: cp.Expression, variable: cp.Variable) -> bool:
    parents = [node for node in walk(cost) if any(arg is variable for arg in node.args)]
    return all(
        (isinstance(node, cp.quad_over_lin) and node.args[1] is not variable) or whole_exponent(node) == 2
        for node in parents
    )
