"""Gradients as cvxpy expressions, in the form that one would derive by hand."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np

from bilevel.expressions.atoms import DivExpression, Hstack, NegExpression, Promote, broadcast_to, index
from bilevel.expressions.derivatives.forward import linear_matrix
from bilevel.expressions.nodes import TRANSPARENT, holds, number, shaped, sources, spread
from bilevel.expressions.values import dense


class NoRuleError(Exception):
    """The atom `node` has no symbolic derivative."""

    def __init__(self, node: cp.Expression) -> None:
        self.node = node


class Seed(NamedTuple):
    """The cotangent `weight * factor`. The factor is a scalar, has the node's shape, or is None for 1."""

    weight: float
    factor: cp.Expression | None = None

    def times(self, other: cp.Expression | None, weight: float = 1.0) -> "Seed":
        """Multiply entry by entry, with numbers folded into the weight."""
        if isinstance(other, Promote):
            return self.times(other.args[0], weight)
        if isinstance(other, NegExpression):
            return self.times(other.args[0], -weight)
        if (value := number(other)) is not None:
            other, weight = None, weight * value
        if other is None or self.factor is None:
            return Seed(self.weight * weight, self.factor if other is None else other)
        return Seed(self.weight * weight, cp.multiply(self.factor, other))

    def over(self, divisor: cp.Expression) -> "Seed":
        """Divide entry by entry."""
        if (value := number(divisor)) is not None:
            return self.times(None, 1 / value)
        return Seed(self.weight, (1 if self.factor is None else self.factor) / divisor)

    def full(self, shape: tuple[int, ...]) -> cp.Expression:
        """Return the factor in the given shape."""
        if self.factor is None:
            return cp.Constant(np.ones(shape))
        if self.factor.shape == shape:
            return self.factor
        return (
            cp.promote(self.factor, shape)
            if self.factor.size < np.prod(shape)
            else shaped(self.factor, shape)
        )


def gradients(roots: Sequence[tuple[cp.Expression, Seed]], variables: Sequence[cp.Variable]) -> list[Any]:
    """Return the gradient of Σ ⟨seed, root⟩ in each variable, in its shape.

    Raises:
        NoRuleError: A variable is under an atom that is not smooth, or not known.
    """
    wanted = {variable.id for variable in variables}
    order: dict[int, cp.Expression] = {}
    received: dict[int, dict[int, Seed]] = defaultdict(dict)

    def visit(node: cp.Expression) -> None:
        if id(node) not in order and holds(node, wanted):
            for arg in node.args[::-1]:
                visit(arg)
            order[id(node)] = node

    def give(node: cp.Expression, seed: Seed) -> None:
        earlier = received[id(node)].get(id(seed.factor), Seed(0.0))
        received[id(node)][id(seed.factor)] = Seed(earlier.weight + seed.weight, seed.factor)

    for root, _ in roots[::-1]:
        visit(root)
    starts = defaultdict(list)
    for root, seed in roots:
        starts[id(root)].append(seed)
    # Parents come before their arguments, so that a shared Xw gives Xᵀ(λ - μ) and not Xᵀλ - Xᵀμ.
    for node in reversed(order.values()):
        for seed in starts[id(node)]:
            give(node, seed)
        seeds = list(received[id(node)].values())
        if len(seeds) > 1 and not isinstance(node, cp.AddExpression | NegExpression | cp.Variable):
            seeds = [Seed(1.0, total(seeds, node.shape))]
        for position, arg in enumerate(node.args):
            for seed in seeds if id(arg) in order else ():
                give(arg, _pull(node, seed, position))
    return [total(received[id(variable)].values(), variable.shape) for variable in variables]


def total(seeds: Iterable[Seed], shape: tuple[int, ...]) -> cp.Expression:
    """Add up the seeds, in the given shape."""
    parts = []
    for seed in seeds:
        if seed.weight and seed.factor is None:
            parts.append(cp.Constant(np.full(shape, seed.weight)))
        elif seed.weight:
            part = seed.full(shape) if abs(seed.weight) == 1 else abs(seed.weight) * seed.full(shape)
            parts.append(part if seed.weight > 0 else -part)
    return cp.AddExpression(parts) if len(parts) > 1 else parts[0] if parts else cp.Constant(np.zeros(shape))


def _pull(node: Any, seed: Seed, position: int) -> Seed:
    """Return the cotangent of one argument."""
    arg = node.args[position]
    if (entrywise := _entrywise(node, seed, position)) is not None:
        return _unbroadcast(entrywise, node.shape, arg.shape)
    if isinstance(node, cp.MulExpression) and all(item.ndim <= 2 for item in node.args):
        return _matmul(node, seed, position)
    if isinstance(node, cp.QuadForm) and position == 0:
        return seed.times(node.args[1] @ arg if arg.ndim else node.args[1] * arg, 2.0)
    if isinstance(node, cp.quad_over_lin) and position == 1:
        return _unbroadcast(seed.times(node, -1.0).over(arg), node.shape, arg.shape)
    if isinstance(node, cp.Sum | cp.quad_over_lin | cp.log_sum_exp | cp.Pnorm | cp.GeoMean):
        return _reduction(node, Seed(seed.weight, None if seed.factor is None else spread(node, seed.factor)))
    is_uniform = seed.factor is None or seed.factor.shape == ()
    if is_uniform and isinstance(node, cp.reshape | cp.transpose | Hstack):
        return seed
    factor = seed.full(node.shape)
    if isinstance(node, cp.reshape):
        return Seed(seed.weight, cp.reshape(factor, arg.shape, order=node.order))
    if isinstance(node, cp.transpose) and node.axes is None:
        return Seed(seed.weight, factor.args[0] if isinstance(factor, cp.transpose) else factor.T)
    if isinstance(node, Hstack) and node.ndim == 1:
        start = sum(item.size for item in node.args[:position])
        return Seed(seed.weight, part_of(factor, slice(start, start + arg.size)))
    is_product = isinstance(node, cp.MulExpression | cp.kron | cp.conv | cp.convolve)
    if not node.is_atom_affine() and not is_product:
        raise NoRuleError(node)
    if is_product and (node.args[1 - position].variables() or node.args[1 - position].parameters()):
        raise NoRuleError(node)
    adjoint = linear_matrix(node, position).T
    if node.size == 1:
        return seed.times(cp.Constant(adjoint.toarray().reshape(arg.shape)))
    return Seed(seed.weight, shaped(cp.Constant(adjoint) @ shaped(factor, (node.size,)), arg.shape))


def part_of(vector: Any, key: slice | int) -> cp.Expression:
    """Return `vector[key]`, with the index moved onto constants where it can be."""
    if isinstance(vector, Promote) and isinstance(key, int):
        return shaped(vector.args[0], ())
    if isinstance(vector, index) and vector.args[0].ndim == 1 and isinstance(key, int):
        return vector.args[0][int(sources(vector, 0)[key])]
    if not vector.variables() and not vector.parameters():
        return cp.Constant(dense(vector.value)[key])
    if isinstance(vector, cp.AddExpression | NegExpression | cp.multiply) and all(
        arg.shape == vector.shape for arg in vector.args
    ):
        return vector.copy([part_of(arg, key) for arg in vector.args])
    if isinstance(vector, DivExpression) and vector.args[0].shape == vector.args[1].shape:
        return part_of(vector.args[0], key) / part_of(vector.args[1], key)
    if type(vector) is cp.MulExpression and vector.args[1].ndim == 1:
        matrix = vector.args[0]
        if isinstance(key, int) and not matrix.variables() and not matrix.parameters():
            row = dense(matrix.value[[key]])[0]
            if np.count_nonzero(row) > 1:
                return cp.Constant(row) @ vector.args[1]
            return total([Seed(row.sum(), part_of(vector.args[1], int(np.argmax(row != 0))))], ())
    return vector[key]


def _entrywise(node: Any, seed: Seed, position: int) -> Seed | None:
    """The rules for atoms that act entry by entry; None for other atoms."""
    a, b = node.args[0], node.args[-1]
    if isinstance(node, (cp.AddExpression, Promote, broadcast_to, *TRANSPARENT)):
        return seed
    if isinstance(node, NegExpression):
        return seed.times(None, -1.0)
    if isinstance(node, cp.multiply):
        return seed.times(node.args[1 - position])
    if isinstance(node, DivExpression):
        return (seed.times(node, -1.0) if position else seed).over(b)
    if isinstance(node, cp.Power) and (p := number(node.p)) is not None:
        # A rounding error must not take a fractional power out of its domain.
        base = cp.pos(a) if p > 1 and p % 1 else a
        return seed.times(None if p in (0, 1) else a if p == 2 else cp.power(base, p - 1, approx=False), p)
    if isinstance(node, cp.exp):
        return seed.times(node)
    if isinstance(node, cp.log):
        return seed.over(1 + a if isinstance(node, cp.log1p) else a)
    if isinstance(node, cp.logistic):
        return seed.times(cp.exp(-cp.logistic(a.args[0] if isinstance(a, NegExpression) else -a)))
    if isinstance(node, cp.entr):
        return seed.times(cp.log(a) + 1, -1.0)
    if isinstance(node, cp.xexp):
        return seed.times(cp.multiply(1 + a, cp.exp(a)))
    if isinstance(node, cp.kl_div):
        return seed.times(1 - a / b if position else cp.log(a / b))
    if isinstance(node, cp.rel_entr):
        return seed.times(-(a / b) if position else cp.log(a / b) + 1)
    return None


def _reduction(node: Any, seed: Seed) -> Seed:
    arg = node.args[0]
    if isinstance(node, cp.quad_over_lin):
        return seed.over(shaped(node.args[1], ())).times(arg, 2.0)
    if isinstance(node, cp.log_sum_exp):
        return seed.times(cp.exp(arg - spread(node, node)))
    if isinstance(node, cp.Pnorm):
        base = cp.pos(arg) if node.p > 1 else arg
        return seed.times(cp.power(base / spread(node, node), float(node.p) - 1, approx=False))
    if isinstance(node, cp.GeoMean):
        return seed.times(node).times(np.array(node.w, dtype=float).reshape(arg.shape) / arg)
    return seed


def _unbroadcast(seed: Seed, shape: tuple[int, ...], wanted: tuple[int, ...]) -> Seed:
    copies = int(np.prod(shape) // np.prod(wanted))
    if seed.factor is None or seed.factor.size == 1:
        return Seed(seed.weight * copies, None if seed.factor is None else shaped(seed.factor, ()))
    if np.prod(wanted) == 1:
        return Seed(seed.weight, cp.sum(seed.factor))
    factor = seed.factor if seed.factor.shape == shape else broadcast_to(seed.factor, shape)
    for axis, length in enumerate((1,) * (len(shape) - len(wanted)) + wanted):
        if length < shape[axis]:
            factor = cp.sum(factor, axis=axis, keepdims=True)
    return Seed(seed.weight, shaped(factor, wanted))


def _matmul(node: Any, seed: Seed, position: int) -> Seed:
    arg, other = node.args[position], node.args[1 - position]
    if node.ndim == 0:
        return seed.times(other)
    factor = seed.full(node.shape)
    if other.ndim == 1:
        product = cp.outer(other, factor) if position else cp.outer(factor, other)
    elif position:
        product = (other.args[0] if isinstance(other, cp.transpose) else other.T) @ factor
    else:
        product = other @ factor if arg.ndim == 1 else factor @ other.T
    return Seed(seed.weight, shaped(product, arg.shape))
