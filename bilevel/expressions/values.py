"""Evaluate cvxpy expressions at a point, without touching any variable's `.value`."""

from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from bilevel.arrays import Array, Point
from bilevel.errors import ModelError
from bilevel.expressions.atoms import AffAtom, DivExpression, Leaf, NegExpression, Promote


def dense(value: Any) -> Array:
    """Return `value` as a float array, with no copy if it is one."""
    return np.asarray(value.toarray() if _is_sparse(value) else value, dtype=float)


def _is_sparse(value: Any) -> bool:
    # On small problems, SciPy's test of an abstract class costs more than the arithmetic.
    return not isinstance(value, np.ndarray | np.generic) and sp.issparse(value)


def value_at(expression: cp.Expression, point: Mapping[cp.Variable, Array]) -> Array:
    """Return the value with variables from `point` and parameters as they stand. It may alias an input."""
    return dense(EvaluationTrace(point).value(expression))


def current_values(variables: Iterable[cp.Variable], *, required: bool = False) -> Point:
    """Return the `.value` of each variable that has one; with `required`, all must."""
    point = {}
    for variable in variables:
        if variable.value is not None:
            point[variable] = np.asarray(variable.value, dtype=float)
        elif required:
            raise ModelError(
                f"Variable {variable.name()} has no value. Set its .value, or solve a problem first."
            )
    return point


def store_value(variable: Leaf, value: Array | None) -> None:
    """Set `.value` without cvxpy's validation, which copies the array three times and rejects 1e-9 slips."""
    variable.save_value(value)


class EvaluationTrace:
    """One evaluation, which keeps each node's value for sharing and for a backward pass."""

    def __init__(self, point: Mapping[cp.Variable, Array]) -> None:
        self._point = point
        self._values: dict[int, tuple[cp.Expression, Any]] = {}
        self._sizes: dict[int, tuple[cp.Expression, Array]] = {}

    def value(self, node: cp.Expression) -> Any:
        """Return the node's value; a sparse constant stays sparse."""
        if (known := self._values.get(id(node))) is None:
            # The node is kept too, so that its id cannot be reused.
            known = self._values[id(node)] = node, _evaluator(node.__class__)(self, node)
        return known[1]

    def term_size(self, node: cp.Expression) -> Any:
        """Return the value with every term of every sum made positive. Rounding errors scale with it."""
        if not isinstance(node, AffAtom):
            return abs(self.value(node))
        if id(node) not in self._sizes:
            sizes = [self.term_size(arg) for arg in node.args]
            if isinstance(node, DivExpression):
                sizes[1] = abs(self.value(node.args[1]))
            self._sizes[id(node)] = node, np.abs(dense(node.numeric(sizes))).reshape(node.shape)
        return self._sizes[id(node)][1]

    def _variable(self, variable: cp.Variable) -> Any:
        if (value := self._point.get(variable)) is None:
            raise ModelError(f"Variable {variable.name()} has no value. Give it one first.")
        return value

    def _leaf(self, leaf: Leaf) -> Any:
        if (value := leaf.value) is None:
            raise ModelError(f"Parameter {leaf.name()} has no value. Give it one first.")
        return value

    def _atom(self, node: cp.Expression) -> Any:
        values = [self.value(arg) for arg in node.args]
        with np.errstate(divide="ignore", invalid="ignore"):  # Callers test for points outside a domain.
            result = node.numeric(values)
        return result if _is_sparse(result) else np.asarray(result).reshape(node.shape)

    def _promoted(self, node: Promote) -> Array:
        return np.broadcast_to(np.reshape(self.value(node.args[0]), ()), node.shape)

    def _squares(self, node: cp.quad_over_lin) -> Any:
        if node.shape != ():
            return self._atom(node)
        flat = dense(self.value(node.args[0])).ravel(order="K")
        return flat @ flat / np.reshape(self.value(node.args[1]), ())

    def _sum(self, node: cp.AddExpression) -> Array:
        """Add and subtract into one new array: `X - X0` may be a large share of memory."""
        total = dense(self.value(node.args[0]))
        for count, arg in enumerate(node.args[1:]):
            negated = isinstance(arg, NegExpression)
            part = dense(self.value(arg.args[0] if negated else arg))
            out = total if count else np.empty(node.shape)
            total = (np.subtract if negated else np.add)(total, part, out=out)
        return total


@cache
def _evaluator(kind: type) -> Callable[[EvaluationTrace, Any], Any]:
    """Return the method for a class of nodes. Testing each node costs more than a small atom."""
    special: dict[type, Callable[[EvaluationTrace, Any], Any]] = {
        cp.Variable: EvaluationTrace._variable,
        Leaf: EvaluationTrace._leaf,
        cp.AddExpression: EvaluationTrace._sum,
        Promote: EvaluationTrace._promoted,
        cp.quad_over_lin: EvaluationTrace._squares,
    }
    return next((special[base] for base in kind.__mro__ if base in special), EvaluationTrace._atom)
