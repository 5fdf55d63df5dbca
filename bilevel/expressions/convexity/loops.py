"""Write a sum that a Python loop built, one term a row, as one sum over a vector.

Every evaluation and derivative visits each node, so ten nodes in place of ten a row is what makes it quick.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import cvxpy as cp
import numpy as np

from bilevel.expressions.atoms import DivExpression, Elementwise, NegExpression, index
from bilevel.expressions.nodes import number, shaped
from bilevel.expressions.values import dense

#: Fewer like terms stay as written, which is how a reader expects to see them in the KKT conditions.
_FEWEST_TERMS = 20
_ENTRYWISE = (cp.AddExpression, NegExpression, cp.multiply, DivExpression, Elementwise)


def rolled(total: cp.AddExpression) -> cp.Expression:
    """Return the scalar sum, with each long run of like terms as one term."""
    if total.shape != () or len(total.args) < _FEWEST_TERMS:
        return total
    runs = _runs(total.args, _FEWEST_TERMS)
    terms = [cp.sum(run) if run.shape else run for run in runs]
    return cp.AddExpression(terms) if len(terms) < len(total.args) else total


def stacked(nodes: Sequence[cp.Expression]) -> list[cp.Expression]:
    """Return the expressions, with each run of like scalars as one vector."""
    return [*(node for node in nodes if node.shape), *_runs([node for node in nodes if not node.shape], 2)]


def _runs(scalars: Sequence[cp.Expression], fewest: int) -> list[cp.Expression]:
    groups: dict[Hashable, list[cp.Expression]] = defaultdict(list)
    for scalar in scalars:
        groups[_pattern(scalar)].append(scalar)
    runs = []
    for group in groups.values():
        vector = _as_rows(group) if len(group) >= fewest else None
        runs += group if vector is None else [vector]
    return runs


def _pattern(node: Any) -> Hashable:
    """Two nodes have one pattern if they differ only in their constants and in the entries that they pick."""
    if not node.variables() and not node.parameters():
        return node.shape
    if isinstance(node, index):
        return index, node.shape, id(node.args[0])
    if not isinstance(node, (*_ENTRYWISE, cp.MulExpression)):
        return id(node)
    settings = tuple(map(_setting, node.get_data() or ()))
    return node.__class__, node.shape, settings, tuple(map(_pattern, node.args))


def _setting(item: Any) -> Hashable:
    """An exponent, a threshold or the like, which the terms of one run must share."""
    if not isinstance(item, cp.Expression):
        return item
    return ("parameter", id(item)) if item.parameters() else number(item)


def _as_rows(nodes: Sequence[Any]) -> cp.Expression | None:
    """Return scalars or vectors of one pattern as the rows of one expression; None if there is no rule."""
    first, shape = nodes[0], (len(nodes), *nodes[0].shape)
    if not first.variables() and not first.parameters():
        return cp.Constant(np.array([dense(node.value) for node in nodes]))
    if all(node is first for node in nodes):
        return cp.promote(first, shape) if first.shape == () else None
    if isinstance(first, index):
        source = first.args[0]
        places = np.arange(source.size).reshape(source.shape)
        taken = np.array([node.numeric([places]) for node in nodes]).reshape(shape)
        if np.array_equal(taken, places) or np.array_equal(taken, places.T):
            return source if np.array_equal(taken, places) else source.T
        return shaped(shaped(source, (source.size,))[taken.ravel()], shape)
    columns = list(zip(*(node.args for node in nodes), strict=True))
    if isinstance(first, _ENTRYWISE) and all(arg.shape == first.shape for arg in first.args):
        args = [_as_rows(column) for column in columns]
        return None if any(arg is None for arg in args) else first.copy(args)
    if type(first) is cp.MulExpression and all(arg.ndim == 1 for arg in first.args):
        for rows, (shared, *others) in (columns, columns[::-1]):
            if all(other is shared for other in others) and (matrix := _as_rows(rows)) is not None:
                return matrix @ shared
    return None
