"""Convexity in some variables, with the others held fixed at values that are known only by their sign."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from bilevel.arrays import Array
from bilevel.expressions.atoms import nonneg_wrap, nonpos_wrap
from bilevel.expressions.convexity.degrees import degree, sign_of
from bilevel.expressions.derivatives.forward import Differentiator, identity_seeds
from bilevel.expressions.derivatives.symbolic import Seed, gradients
from bilevel.expressions.nodes import holds, shaped, summands
from bilevel.expressions.regions import attribute_box
from bilevel.expressions.rewriting import substitute
from bilevel.expressions.values import EvaluationTrace, value_at


class Restriction:
    """Rewrites expressions as functions of `variables` alone, in a form that DCP rules can judge.

    A part without those variables becomes a parameter of the same sign. A quadratic that the rules cannot
    judge, such as `y @ y` or a `quad_form` over both players, is judged by its Hessian.

    Attributes:
        stand_ins: The variables that the rewritten expressions hold instead. They have no attributes.
    """

    def __init__(self, variables: Iterable[cp.Variable], nonneg: Collection[int] = ()) -> None:
        self.stand_ins = {variable: cp.Variable(variable.shape) for variable in variables}
        self._ids = {variable.id for variable in self.stand_ins}
        self._nonneg = nonneg
        self._meanings: dict[cp.Parameter, cp.Expression] = {}
        self._done: dict[int, tuple[cp.Expression, cp.Expression]] = {}

    def of(self, node: Any) -> cp.Expression:
        """Return the rewritten expression."""
        if id(node) not in self._done:
            self._done[id(node)] = node, self._rewritten(node)
        return self._done[id(node)][1]

    def concave(self, node: cp.Expression) -> cp.Expression:
        """Like `of`, with a further effort to show that the result is concave."""
        return self.of(node) if self.of(node).is_concave() else self._by_hessian(node, self.of(node))

    def at(self, rewritten: Any, point: Mapping[cp.Variable, Array]) -> Any:
        """Put the other variables' values, and the parameters', into a rewritten expression."""
        return substitute(rewritten, {p: self._value(p, point) for p in rewritten.parameters()})

    def culprit(self, node: cp.Expression) -> cp.Expression:
        """Return the smallest part of `node` that has no known curvature; `node` if there is none."""
        return next((self.culprit(arg) for arg in node.args if not self.of(arg).is_dcp()), node)

    def _value(self, parameter: cp.Parameter, point: Mapping[cp.Variable, Array]) -> Array:
        """A leader's constraint holds only up to rounding, which must not change a sign."""
        value = value_at(self._meanings.get(parameter, parameter), point)
        return attribute_box(parameter).clip(value)

    def _rewritten(self, node: Any) -> cp.Expression:
        if not holds(node, self._ids):
            return self._parameter(node) if node.variables() else node
        if isinstance(node, cp.Variable):
            sign, stand_in = 1 if node.id in self._nonneg else sign_of(node), self.stand_ins[node]
            return stand_in if sign == 0 else nonneg_wrap(stand_in) if sign > 0 else nonpos_wrap(stand_in)
        copy = node.copy([self.of(arg) for arg in node.args])
        return copy if copy.is_dcp() else self._by_hessian(node, copy)

    def _parameter(self, meaning: cp.Expression) -> cp.Parameter:
        sign = sign_of(meaning)
        parameter = cp.Parameter(meaning.shape, nonneg=sign > 0, nonpos=sign < 0)
        self._meanings[parameter] = meaning
        return parameter

    def _by_hessian(self, node: cp.Expression, otherwise: cp.Expression) -> cp.Expression:
        """Write the terms that have a constant Hessian, together, as ±‖Ry‖² plus something affine."""
        if node.size != 1:
            return otherwise
        terms = summands(node)
        is_fixed = [(d := degree(term, self._ids)).total == 2 and d.varying < 2 for term in terms]
        if not any(is_fixed):
            return otherwise
        quadratic = cp.sum(
            cp.AddExpression([term for term, fixed in zip(terms, is_fixed, strict=True) if fixed])
        )
        own = [variable for variable in quadratic.variables() if variable.id in self._ids]
        slopes = gradients([(quadratic, Seed(1.0))], own)
        hessian = _constant_jacobian(slopes, own)
        sign = 1 if hessian.diagonal().sum() >= 0 else -1
        if (root := _square_root(sign * hessian)) is None:
            return otherwise
        origin = {variable: np.zeros(variable.shape) for variable in own}
        flat = cp.hstack([shaped(self.stand_ins[v], (v.size,)) for v in own])
        slope = cp.hstack([shaped(substitute(e, origin), (e.size,)) for e in slopes])
        parts = [self.of(slope) @ flat, self.of(substitute(quadratic, origin))]
        parts += [sign / 2 * cp.sum_squares(root @ flat)] if len(root) else []
        parts += [cp.sum(self.of(term)) for term, fixed in zip(terms, is_fixed, strict=True) if not fixed]
        return shaped(cp.AddExpression(parts), node.shape)


def _constant_jacobian(expressions: list[cp.Expression], variables: list[cp.Variable]) -> sp.csr_array:
    leaves = {leaf for e in expressions for leaf in (*e.variables(), *e.parameters())}
    ones = {leaf: np.ones(leaf.shape) for leaf in leaves}
    parameters = {leaf: value for leaf, value in ones.items() if isinstance(leaf, cp.Parameter)}
    expressions = [substitute(e, parameters) for e in expressions]
    with np.errstate(all="ignore"):
        return sp.csr_array(
            Differentiator().tangents(expressions, EvaluationTrace(ones), identity_seeds(variables))
        )


def _square_root(matrix: sp.csr_array) -> Array | None:
    """Return R with RᵀR = matrix, or None if it is not positive semidefinite. Units do not matter."""
    heights = abs(matrix).max(axis=1).toarray().ravel()
    used = np.flatnonzero(heights > 1e-15 * heights.max())
    block = matrix[used][:, used].toarray()
    if np.any(np.diag(block) <= 0):
        return None
    unit = np.sqrt(np.diag(block))
    values, vectors = np.linalg.eigh(block / np.outer(unit, unit))
    if np.any(values < -1e-9):
        return None
    root = np.zeros((len(used), matrix.shape[0]))
    root[:, used] = np.sqrt(np.maximum(values, 0))[:, None] * vectors.T * unit
    return root[values > 1e-13]
