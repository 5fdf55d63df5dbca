"""Find the broadcast that nobody means."""

import cvxpy as cp
import numpy as np

from bilevel.expressions.atoms import NegExpression, broadcast_to


def outer_broadcast(node: cp.Expression) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """Return the two shapes if `node` adds a vector of length n to a column of length n, giving n x n."""
    if not isinstance(node, cp.AddExpression) or node.ndim != 2 or not node.shape[0] == node.shape[1] > 1:
        return None
    n = node.shape[0]
    shapes = {_shape_as_written(arg) for arg in node.args}
    return ((n,), (n, 1)) if shapes == {(n,), (n, 1)} else None


def _shape_as_written(node: cp.Expression) -> tuple[int, ...]:
    if isinstance(node, NegExpression | broadcast_to):
        return _shape_as_written(node.args[0])
    if type(node) is cp.MulExpression and node.args[0].shape[1:] == (1,):
        ones = node.args[1]
        if isinstance(ones, cp.Constant) and np.array_equal(ones.value, np.ones(ones.shape)):
            return tuple(node.args[0].shape)
    return tuple(node.shape)
