"""Evaluate one expression at many points at once."""

from collections.abc import Callable, Sequence

import cvxpy as cp
import numpy as np

from bilevel.arrays import Array
from bilevel.expressions.affine import AffineMap
from bilevel.expressions.atoms import DivExpression, Elementwise, NegExpression
from bilevel.expressions.values import dense, value_at

Batched = Callable[[Array], Array]


def batched(node: cp.Expression, variables: Sequence[cp.Variable]) -> Batched:
    """Return the function from B flattened points, shape (B, p), to the values, shape (B, *node.shape)."""
    if not node.variables():
        constant = value_at(node, {})
        return lambda points: np.broadcast_to(constant, (len(points), *node.shape))
    if node.is_affine():
        matrix, offset = AffineMap(node).matrix(variables).T, AffineMap(node).offset.ravel()
        return lambda points: (points @ matrix + offset).reshape(len(points), *node.shape)
    parts = [batched(arg, variables) for arg in node.args]
    return lambda points: _apply(node, [part(points) for part in parts]).reshape(len(points), *node.shape)


def _apply(node: cp.Expression, values: list[Array]) -> Array:
    count = len(values[0])
    if isinstance(node, Elementwise | cp.AddExpression | NegExpression | DivExpression | cp.multiply):
        padded = [v.reshape(count, *[1] * (node.ndim + 1 - v.ndim), *v.shape[1:]) for v in values]
        return dense(node.numeric(padded))
    if isinstance(node, cp.Sum) and node.size == 1:
        return values[0].reshape(count, -1).sum(axis=1)
    if isinstance(node, cp.quad_over_lin) and node.size == 1:
        return np.square(values[0]).reshape(count, -1).sum(axis=1) / values[1].ravel()
    return np.array([dense(node.numeric(list(args))) for args in zip(*values, strict=True)])
