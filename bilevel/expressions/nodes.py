"""Small questions about one node of an expression, and small ways to reshape one."""

from collections.abc import Collection
from typing import Any

import cvxpy as cp
import numpy as np

from bilevel.arrays import Array
from bilevel.expressions.atoms import (
    Concatenate,
    DivExpression,
    Elementwise,
    Hstack,
    NegExpression,
    Promote,
    Vstack,
    Wrap,
    broadcast_to,
    index,
    special_index,
)
from bilevel.expressions.elementwise import NumericFunction
from bilevel.expressions.values import dense

STACKS = (Hstack, Vstack, Concatenate)
#: Atoms that pick, repeat or rearrange the entries of their arguments.
SELECTIONS = (index, special_index, cp.reshape, cp.transpose, Promote, broadcast_to, *STACKS)
#: Atoms whose value is their argument's.
TRANSPARENT = (Wrap, cp.conj, cp.real)
#: Atoms that their arguments and shape determine.
_WITHOUT_SETTINGS = (
    cp.AddExpression,
    NegExpression,
    cp.MulExpression,
    DivExpression,
    Promote,
    Hstack,
    Vstack,
)
#: Atoms that `get_data` determines too, if they are cvxpy's own.
_WITH_SETTINGS = (Elementwise, cp.Sum, cp.transpose, cp.reshape, cp.quad_over_lin, cp.Pnorm, cp.log_sum_exp)


def holds(node: Any, ids: Collection[int]) -> bool:
    """Whether `node` has a variable with one of these ids."""
    return any(variable.id in ids for variable in node.variables())


def number(node: cp.Expression | None) -> float | None:
    """Return the value of a literal scalar, promoted or not; None for anything else."""
    if isinstance(node, Promote):
        return number(node.args[0])
    if node is None or node.size != 1 or node.variables() or node.parameters():
        return None
    return dense(node.value).item()


def is_entry(node: cp.Expression) -> bool:
    """Whether `node` picks one entry of its argument."""
    return isinstance(node, index) and node.size == 1


def is_relabelling(node: cp.Expression) -> bool:
    """Whether `node` is its argument, a vector or a scalar, in another shape or orientation."""
    if not isinstance(node, cp.reshape | cp.transpose | broadcast_to):
        return False
    return all(max(e.shape, default=1) == node.size == e.size for e in (node, node.args[0]))


def is_euclidean(node: Any) -> bool:
    """Whether `node` is a 2-norm."""
    return isinstance(node, cp.Pnorm) and node.p == 2


def is_same(a: Any, b: Any) -> bool:
    """Whether two expressions are written alike."""
    if a is b or type(a) is not type(b) or a.shape != b.shape or len(a.args) != len(b.args):
        return a is b
    if isinstance(a, cp.Constant):
        return a.value is b.value or not np.sum(a.value != b.value)
    if isinstance(a, index | special_index):
        return is_same(a.args[0], b.args[0]) and np.array_equal(sources(a, 0), sources(b, 0))
    return _is_same_atom(a, b) and all(map(is_same, a.args, b.args))


def _is_same_atom(a: Any, b: Any) -> bool:
    """Whether two nodes of one type are known to be the same function of their arguments."""
    if isinstance(a, NumericFunction):
        return a.has_function_of(b)
    if isinstance(a, _WITH_SETTINGS) and type(a).__module__.startswith("cvxpy."):
        settings = zip(a.get_data() or (), b.get_data() or (), strict=True)
        return all(is_same(s, t) if isinstance(s, cp.Expression) else s == t for s, t in settings)
    return isinstance(a, _WITHOUT_SETTINGS)


def summands(node: cp.Expression) -> list[cp.Expression]:
    """Return the terms of a sum, with their signs."""
    if isinstance(node, cp.AddExpression):
        return [term for arg in node.args for term in summands(arg)]
    if isinstance(node, NegExpression):
        return [-term for term in summands(node.args[0])]
    return [node]


def sources(node: cp.Expression, position: int) -> Array:
    """For an atom that rearranges entries: each one's flat index in the argument, or -1 if not from there."""
    probes = [np.zeros(arg.shape) for arg in node.args]
    probes[position] = np.arange(1.0, probes[position].size + 1).reshape(probes[position].shape)
    return dense(node.numeric(probes)).ravel().astype(np.intp) - 1


def shaped(node: cp.Expression, shape: tuple[int, ...]) -> cp.Expression:
    """Reshape in row-major order."""
    return node if node.shape == shape else cp.reshape(node, shape, order="C")


def spread(node: Any, reduced: cp.Expression) -> cp.Expression:
    """Broadcast something with the shape of a reduction back over its argument."""
    shape = node.args[0].shape
    if reduced.size == 1:
        return shaped(reduced, ())
    kept = np.zeros(shape).sum(axis=node.axis, keepdims=True).shape
    return broadcast_to(shaped(reduced, kept), shape)
