"""Forward-mode Jacobians of cvxpy expressions, dense or sparse, with rows in row-major order."""

from collections.abc import Mapping, Sequence
from typing import Any

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from bilevel.arrays import Array
from bilevel.expressions.atoms import (
    AxisAtom,
    DivExpression,
    Elementwise,
    NegExpression,
    diag_mat,
    diag_vec,
)
from bilevel.expressions.derivatives.reverse import rule_for
from bilevel.expressions.nodes import SELECTIONS, TRANSPARENT, sources
from bilevel.expressions.values import EvaluationTrace, dense

_SELECTIONS = (*SELECTIONS, diag_mat, diag_vec, cp.upper_tri)

#: Up to this many columns, dense arithmetic beats the overhead of sparse matrices.
_DENSE_COLUMNS = 64


def identity_seeds(variables: Sequence[cp.Variable]) -> dict[cp.Variable, Any]:
    """Return the seeds that give the Jacobian in the flattened `variables`."""
    width, start, seeds = sum(variable.size for variable in variables), 0, {}
    for variable in variables:
        seed = sp.eye_array(variable.size, width, k=start, format="csr")
        seeds[variable] = seed.toarray() if width <= _DENSE_COLUMNS else seed
        start += variable.size
    return seeds


def linear_matrix(node: Any, position: int) -> sp.csr_array:
    """Return an affine atom's matrix, shape (node.size, argument.size); its other factors are constant."""
    arg = node.args[position]
    if isinstance(node, _SELECTIONS):
        taken = sources(node, position)
        rows = np.flatnonzero(taken >= 0)
        return sp.csr_array((np.ones(len(rows)), (rows, taken[rows])), shape=(node.size, arg.size))
    if isinstance(node, cp.Sum):
        return _summation(node)
    values = [np.zeros(item.shape) if item.variables() else dense(item.value) for item in node.args]
    return _cvxpy_jacobian(node, values, position)


def _summation(node: Any) -> sp.csr_array:
    """The matrix that adds up the entries behind each output of a reduction."""
    shape, axis = node.args[0].shape, getattr(node, "axis", None)
    target = np.arange(node.size).reshape(node.shape)
    if axis is not None and not node.keepdims:
        target = np.expand_dims(target, axis)
    rows = np.broadcast_to(target if node.size > 1 else 0, shape).ravel()
    return sp.csr_array((np.ones(len(rows)), (rows, np.arange(len(rows)))), shape=(node.size, len(rows)))


def _cvxpy_jacobian(node: Any, values: list[Array], position: int) -> sp.csr_array:
    arg = node.args[position]
    rows, columns = (np.arange(e.size).reshape(e.shape, order="F").ravel() for e in (node, arg))
    transposed = node._grad(values)[position]
    transposed = transposed if sp.issparse(transposed) else np.reshape(transposed, (arg.size, node.size))
    return sp.csr_array(transposed.T)[rows][:, columns]


class Differentiator:
    """Pushes tangents through expressions, and keeps the matrices of their constant linear atoms."""

    def __init__(self) -> None:
        self._matrices: dict[tuple[int, int], tuple[cp.Expression, sp.csr_array]] = {}

    def tangents(
        self, expressions: Sequence[cp.Expression], trace: EvaluationTrace, seeds: Mapping[cp.Variable, Any]
    ) -> Any:
        """Return the stacked derivatives along `seeds`, each (variable.size, k): all dense or all CSR."""
        done: dict[int, Any] = {id(variable): seed for variable, seed in seeds.items()}

        def visit(node: cp.Expression) -> Any:
            if id(node) not in done:
                moved = [(k, part) for k, arg in enumerate(node.args) if (part := visit(arg)) is not None]
                parts = [self._through(node, k, part, trace) for k, part in moved]
                done[id(node)] = sum(parts[1:], parts[0]) if parts else None
            return done[id(node)]

        example = next(iter(seeds.values()))
        zeros: Any = sp.csr_array if sp.issparse(example) else np.zeros
        blocks = [
            zeros((e.size, example.shape[1])) if (part := visit(e)) is None else part for e in expressions
        ]
        done.clear()  # `visit` refers to itself, so the tangents would last until a garbage collection.
        return sp.vstack(blocks, format="csr") if sp.issparse(example) else np.vstack(blocks)

    def _through(self, node: Any, position: int, tangent: Any, trace: EvaluationTrace) -> Any:
        arg = node.args[position]
        if isinstance(node, NegExpression):
            return -tangent
        if isinstance(node, (cp.AddExpression, *TRANSPARENT)):
            return _broadcast(tangent, arg.shape, node.shape)
        if isinstance(node, cp.multiply | DivExpression | Elementwise):
            slope = np.broadcast_to(_slope(node, position, trace), node.shape)
            return _scaled(slope, _broadcast(tangent, arg.shape, node.shape))
        if isinstance(node, cp.MulExpression) and all(item.ndim <= 2 for item in node.args):
            return _matmul(node, position, tangent, trace.value(node.args[1 - position]))
        if isinstance(node, (*_SELECTIONS, cp.Sum)) or (node.is_atom_affine() and len(node.args) == 1):
            return self._matrix(node, position, linear_matrix) @ tangent
        is_reduction = node.size == 1 or (isinstance(node, AxisAtom) and node.size < arg.size)
        if isinstance(node, cp.quad_over_lin) and position == 1:
            return _scaled(_slope(node, 1, trace), _broadcast(tangent, (), node.shape))
        if is_reduction and position == 0:
            scaled = _scaled(_slope(node, 0, trace).reshape(arg.shape), tangent)
            return self._matrix(node, 0, lambda item, _: _summation(item)) @ scaled
        return _cvxpy_jacobian(node, [dense(trace.value(item)) for item in node.args], position) @ tangent

    def _matrix(self, node: cp.Expression, position: int, build: Any) -> sp.csr_array:
        if (id(node), position) not in self._matrices:
            # The node is kept too, so that its id cannot be reused.
            self._matrices[id(node), position] = node, build(node, position)
        return self._matrices[id(node), position][1]


def _slope(node: Any, position: int, trace: EvaluationTrace) -> Array:
    """Each entry of the argument feeds one output, so a cotangent of ones gives the partial derivatives."""
    return dense(rule_for(node)(node, trace, np.ones(node.shape), position))


def _broadcast(tangent: Any, shape: tuple[int, ...], wanted: tuple[int, ...]) -> Any:
    if tangent.shape[0] == np.prod(wanted):
        return tangent
    return tangent[np.broadcast_to(np.arange(tangent.shape[0]).reshape(shape), wanted).ravel()]


def _scaled(slope: Array, tangent: Any) -> Any:
    """Multiply each row by its slope. An infinite slope, at the edge of a domain, counts as steep."""
    slope = np.clip(slope.ravel(), -1e100, 1e100)
    if not sp.issparse(tangent):
        return slope[:, None] * tangent
    data = tangent.data * np.repeat(slope, np.diff(tangent.indptr))
    return sp.csr_array((data, tangent.indices, tangent.indptr), shape=tangent.shape)


def _matmul(node: Any, position: int, tangent: Any, other: Any) -> Any:
    """d(LR) is (I ⊗ Rᵀ) dL or (L ⊗ I) dR."""
    inner, width = node.args[0].shape[-1], tangent.shape[1]
    count = tangent.shape[0] // inner
    factor = other.reshape((-1, inner)) if position else other.reshape((inner, -1)).T
    if not sp.issparse(tangent):
        if position:
            return (factor @ tangent.reshape(inner, -1)).reshape(-1, width)
        moved = factor @ tangent.reshape(count, inner, width).transpose(1, 0, 2).reshape(inner, -1)
        return moved.reshape(-1, count, width).transpose(1, 0, 2).reshape(-1, width)
    factor = sp.csr_array(factor)
    if count > 1:
        eye = sp.eye_array(count, format="csr")
        factor = sp.kron(factor, eye, format="csr") if position else sp.kron(eye, factor, format="csr")
    return factor @ tangent
