"""Small questions about one node of an expression, and small ways to reshape one."""

from collections.abc import Collection
from typing import Any

import cvxpy as cp
import numpy as np

from bilevel.arrays import Array
from bilevel.expressions.atoms import (
    Concatenate,
    Hstack,
    NegExpression,
    Promote,
    Vstack,
    Wrap,
    broadcast_to,
    index,
)
from bilevel.expressions.values import dense

STACKS = (Hstack, Vstack, Concatenate)
#: Atoms whose value is their argument's.
TRANSPARENT = (Wrap, cp.conj, cp.real)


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


def is_euclidean(node: Any) -> bool:
    """Whether `node` is a 2-norm."""
    return isinstance(node, cp.Pnorm) and node.p == 2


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
