"""Reverse-mode derivatives of cvxpy expressions.

cvxpy's own `.grad` builds a sparse Jacobian for every node. A backward pass costs one evaluation instead.
At a kink the result is a subgradient.
"""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import cvxpy as cp
import numpy as np
import scipy.sparse as sp
from scipy.special import expit

from bilevel.arrays import Array, Point, accumulate
from bilevel.errors import ModelError
from bilevel.expressions.atoms import (
    Concatenate,
    DivExpression,
    Hstack,
    NegExpression,
    Promote,
    Vstack,
    Wrap,
    broadcast_to,
    index,
    special_index,
)
from bilevel.expressions.values import EvaluationTrace, dense

#: (node, trace, cotangent of the node, position of an argument) -> cotangent of that argument.
Rule = Callable[[Any, EvaluationTrace, Array, int], Any]


def gradient_at(
    expression: cp.Expression,
    point: Mapping[cp.Variable, Array],
    cotangent: Array | float = 1.0,
    *,
    wrt: Collection[cp.Variable] | None = None,
    trace: EvaluationTrace | None = None,
) -> Point:
    """Return the gradient of `sum(cotangent * expression)` in each variable of `wrt` that it holds.

    Pass the `trace` that evaluated the expression at `point` to reuse its values. Affine nodes need no
    values, so `point` may be empty for an affine expression. The arrays may alias `cotangent`.
    """
    wanted = None if wrt is None else {variable.id for variable in wrt}
    trace = trace or EvaluationTrace(point)
    total: Point = {}
    pending = [(expression, np.broadcast_to(cotangent, expression.shape))]
    while pending:
        node, seed = pending.pop()
        if isinstance(node, cp.Variable):
            if wanted is None or node.id in wanted:
                accumulate(total, {node: seed})
            continue
        rule = rule_for(node)
        for position, arg in enumerate(node.args):
            # cvxpy keeps the answer to `is_constant`, but walks the whole tree for `variables`.
            if not arg.is_constant() and (wanted is None or any(v.id in wanted for v in arg.variables())):
                pending.append((arg, _reduce_to(dense(rule(node, trace, seed, position)), arg.shape)))
    return total


def rule_for(node: cp.Expression) -> Rule:
    """Return the rule that takes a cotangent of the atom to one of an argument."""
    return next((_RULES[kind] for kind in type(node).__mro__ if kind in _RULES), _by_cvxpy)


def _reduce_to(seed: Array, shape: tuple[int, ...]) -> Array:
    """Undo broadcasting."""
    if seed.size == math.prod(shape):
        return seed.reshape(shape)
    seed = seed.sum(axis=tuple(range(seed.ndim - len(shape))))
    return seed.sum(axis=tuple(k for k, n in enumerate(shape) if n == 1), keepdims=True)


def _arg(node: Any, trace: EvaluationTrace, position: int = 0) -> Array:
    return dense(trace.value(node.args[position]))


def _spread(node: Any, reduced: Any) -> Array:
    """Broadcast the result of a reduction back over its argument."""
    if node.axis is not None and not node.keepdims:
        reduced = np.expand_dims(reduced, node.axis)
    return np.broadcast_to(reduced, node.args[0].shape)


def _matmul(node: Any, trace: EvaluationTrace, seed: Array, position: int) -> Any:
    left, right = node.args
    if left.ndim > 2 or right.ndim > 2:
        return _by_cvxpy(node, trace, seed, position)
    other = trace.value(node.args[1 - position])
    if left.ndim == 0 or right.ndim == 0:
        return seed * dense(other)
    if other.ndim == 1 and node.args[position].ndim == 1:
        return seed * dense(other)
    if position == 0:
        return np.outer(seed, dense(other)) if other.ndim == 1 else seed @ other.T
    return np.outer(dense(other), seed) if other.ndim == 1 else other.T @ seed


def _divide(node: Any, trace: EvaluationTrace, seed: Array, position: int) -> Array:
    divisor = _arg(node, trace, 1)
    return seed / divisor if position == 0 else -seed * _arg(node, trace) / divisor**2


def _index(node: Any, trace: EvaluationTrace, seed: Array, position: int) -> Array:
    source = node.args[0]
    taken = np.asarray(node.numeric([np.arange(source.size, dtype=float).reshape(source.shape)]))
    return np.bincount(taken.ravel().astype(np.intp), seed.ravel(), source.size)


def _join(node: Any, trace: EvaluationTrace, seed: Array, position: int) -> Array:
    if isinstance(node, Vstack):
        axis = 0
    elif isinstance(node, Hstack):
        axis = min(1, node.ndim - 1)
    else:
        axis = (node.axis or 0) % node.ndim
    cross_section = node.size // node.shape[axis]
    start = sum(arg.size for arg in node.args[:position]) // cross_section
    stop = start + node.args[position].size // cross_section
    return seed[(slice(None),) * axis + (slice(start, stop),)]


def _quad_over_lin(node: Any, trace: EvaluationTrace, seed: Array, position: int) -> Array:
    divisor = _arg(node, trace, 1).reshape(())
    if position == 1:
        return -seed * trace.value(node) / divisor
    return _spread(node, 2 * seed / divisor) * _arg(node, trace)


def _quad_form(node: Any, trace: EvaluationTrace, seed: Array, position: int) -> Array:
    x, matrix = _arg(node, trace).ravel(), trace.value(node.args[1])
    return seed.item() * (np.outer(x, x) if position else matrix @ x + matrix.T @ x)


def _pnorm(node: Any, trace: EvaluationTrace, seed: Array, position: int) -> Array:
    x, norm = _arg(node, trace), _spread(node, trace.value(node))
    ratio = np.divide(x, norm, out=np.zeros(x.shape), where=norm > 0)
    return _spread(node, seed) * np.sign(ratio) * np.abs(ratio) ** (float(node.p) - 1)


def _extreme(node: Any, trace: EvaluationTrace, seed: Array, position: int) -> Array:
    """max, min and norm_inf share the cotangent among the entries that tie."""
    x = _arg(node, trace)
    sign = np.sign(x) if isinstance(node, cp.norm_inf) else 1.0
    ties = sign * x == _spread(node, trace.value(node))
    return sign * ties * _spread(node, seed) / ties.sum(axis=node.axis, keepdims=True)


def _pairwise_extreme(node: Any, trace: EvaluationTrace, seed: Array, position: int) -> Array:
    ties = [_arg(node, trace, k) == trace.value(node) for k in range(len(node.args))]
    return seed * ties[position] / sum(ties)


def _sum_largest(node: Any, trace: EvaluationTrace, seed: Array, position: int) -> Array:
    """cvxpy's own rule is no subgradient where entries tie and k is a fraction."""
    x = _arg(node, trace)
    ranks = np.argsort(np.argsort(-x, axis=node.axis), axis=node.axis).reshape(x.shape)
    return _spread(node, seed) * np.clip(node.k - ranks, 0, 1)


def _power(node: Any, trace: EvaluationTrace, seed: Array, position: int) -> Array:
    p, x = float(node.p.value), _arg(node, trace)
    with np.errstate(divide="ignore", invalid="ignore"):
        # A root has a value at 0 but no finite slope, so it takes that of a point nearby.
        return seed * p * (np.where(x == 0, 1e-12, x) if 0 <= p < 1 else x) ** (p - 1)


def _by_cvxpy(node: Any, trace: EvaluationTrace, seed: Array, position: int) -> Array:
    """Ask the atom for its Jacobian, which is in column-major order."""
    values = [
        np.zeros(arg.shape) if node.is_atom_affine() and arg.variables() else dense(trace.value(arg))
        for arg in node.args
    ]
    try:
        jacobian = node._grad(values)[position]
    except (NotImplementedError, IndexError, ValueError):
        jacobian = None
    if jacobian is None:
        raise ModelError(
            f"{type(node).__name__} has no derivative at this point. "
            "Start inside its domain with start=, or write the term with other atoms."
        )
    matrix = jacobian if sp.issparse(jacobian) else np.reshape(jacobian, (-1, node.size))
    return np.reshape(matrix @ seed.ravel(order="F"), node.args[position].shape, order="F")


_RULES: dict[type, Rule] = {
    **dict.fromkeys((cp.AddExpression, Promote, broadcast_to, Wrap), lambda node, trace, seed, k: seed),
    **dict.fromkeys((index, special_index), _index),
    **dict.fromkeys((Vstack, Hstack, Concatenate), _join),
    **dict.fromkeys((cp.max, cp.min, cp.norm_inf), _extreme),
    **dict.fromkeys((cp.maximum, cp.minimum), _pairwise_extreme),
    NegExpression: lambda node, trace, seed, k: -seed,
    cp.multiply: lambda node, trace, seed, k: seed * _arg(node, trace, 1 - k),
    cp.MulExpression: _matmul,
    DivExpression: _divide,
    cp.Sum: lambda node, trace, seed, k: _spread(node, seed),
    cp.reshape: lambda node, trace, seed, k: seed.reshape(node.args[0].shape, order=node.order),
    cp.transpose: lambda node, trace, seed, k: seed.transpose(node.axes and np.argsort(node.axes)),
    cp.quad_over_lin: _quad_over_lin,
    cp.QuadForm: _quad_form,
    cp.Pnorm: _pnorm,
    cp.Power: _power,
    cp.sum_largest: _sum_largest,
    cp.norm1: lambda node, trace, seed, k: _spread(node, seed) * np.sign(_arg(node, trace)),
    cp.abs: lambda node, trace, seed, k: seed * np.sign(_arg(node, trace)),
    cp.HuberAtom: lambda node, trace, seed, k: (
        2 * seed * np.clip(_arg(node, trace), -trace.value(node.M), trace.value(node.M))
    ),
    cp.exp: lambda node, trace, seed, k: seed * trace.value(node),
    cp.logistic: lambda node, trace, seed, k: seed * expit(_arg(node, trace)),
    cp.log_sum_exp: lambda node, trace, seed, k: (
        _spread(node, seed) * np.exp(_arg(node, trace) - _spread(node, trace.value(node)))
    ),
}
