"""An expression that is affine in the follower's parameters θ, as rows of a design matrix."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from bilevel.arrays import Array, unflatten
from bilevel.expressions.atoms import DivExpression, Hstack, NegExpression, Promote, index, special_index
from bilevel.expressions.nodes import SELECTIONS, holds, is_relabelling, is_same, shaped, sources
from bilevel.expressions.rewriting import walk
from bilevel.expressions.values import value_at


class UnreadableError(Exception):
    """The follower is not written as a learner."""


def require(condition: Any) -> None:
    """Give up reading unless the condition holds."""
    if not condition:
        raise UnreadableError


def agree(a: Array | float, b: Array | float) -> bool:
    """Whether two constants are equal but for rounding."""
    return bool(np.allclose(a, b, rtol=1e-13, atol=0))


class Part(NamedTuple):
    """`factor * (data @ θ[columns])`; with no columns, `factor * data`. Only `data` may be the leader's."""

    factor: Array
    data: cp.Expression
    columns: tuple[int, ...] = ()

    def is_like(self, other: "Part") -> bool:
        """Whether the two differ in their factors at most."""
        return self.columns == other.columns and is_same(self.data, other.data)


@dataclass(frozen=True, eq=False)
class AffineRows:
    """The vector `labels * Σ products + Σ offsets + constant`. `labels` is the leader's, or None for 1."""

    constant: Array
    products: tuple[Part, ...] = ()
    offsets: tuple[Part, ...] = ()
    labels: cp.Expression | None = None

    def times(self, factor: Array | float) -> "AffineRows":
        """Return the rows, each multiplied by a constant."""
        products, offsets = (
            tuple(part._replace(factor=part.factor * factor) for part in parts)
            for parts in (self.products, self.offsets)
        )
        return AffineRows(self.constant * factor, products, offsets, self.labels)

    def __add__(self, other: "AffineRows") -> "AffineRows":
        require(len(self.constant) == len(other.constant))
        require(not (self.products and other.products) or is_same(self.labels, other.labels))
        products, offsets = _merged(self.products, other.products), _merged(self.offsets, other.offsets)
        labels = self.labels if self.products else other.labels
        return AffineRows(self.constant + other.constant, products, offsets, labels)

    def has_scores_of(self, other: "AffineRows") -> bool:
        """Whether the two are equal but for their constants and offsets."""
        return is_same(self.labels, other.labels) and _are_equal(self.products, other.products)

    def has_shift_of(self, other: "AffineRows") -> bool:
        """Whether their constants and offsets are equal."""
        return agree(self.constant, other.constant) and _are_equal(self.offsets, other.offsets)

    def shift(self) -> Any:
        """Return `Σ offsets + constant`: an array, or an expression of the leader's."""
        terms = [scaled(part.factor, part.data) for part in self.offsets]
        return sum(terms[1:], terms[0]) + self.constant if terms else self.constant


class RowReader:
    """Reads expressions as `AffineRows` in θ, the flattened `variables`."""

    def __init__(self, variables: Sequence[cp.Variable]) -> None:
        self.ids, self.size = {v.id for v in variables}, sum(v.size for v in variables)
        self.places = unflatten(np.arange(float(self.size)), variables)

    def columns(self, node: cp.Expression) -> Array | None:
        """Return the place in θ of each entry, if `node` only picks entries of θ."""
        if all(isinstance(item, SELECTIONS) or item in self.places for item in walk(node)):
            return value_at(node, self.places).astype(int).ravel()
        return None

    def rows(self, node: Any) -> AffineRows:
        """Return the entries of `node`, in row-major order."""
        ones, zeros = np.ones(node.size), np.zeros(node.size)
        if not node.variables():
            return AffineRows(value_at(node, {}).ravel())
        if not holds(node, self.ids):
            return AffineRows(zeros, offsets=(Part(ones, shaped(node, (node.size,))),))
        if (columns := self.columns(node)) is not None:
            require(np.ptp(columns) == 0)
            return AffineRows(zeros, (Part(ones, cp.Constant(ones[:, None]), (int(columns[0]),)),))
        if isinstance(node, cp.AddExpression):
            first, *others = map(self.rows, node.args)
            return sum(others, first)
        if isinstance(node, NegExpression):
            return self.rows(node.args[0]).times(-1.0)
        if is_relabelling(node):
            return self.rows(node.args[0])
        if isinstance(node, Promote | index | special_index):
            return _taken(self.rows(node.args[0]), sources(node, 0))
        require(isinstance(node, cp.MulExpression | DivExpression))
        given, moving = node.args[::-1] if holds(node.args[0], self.ids) else node.args
        require(not holds(given, self.ids))
        if isinstance(node, cp.multiply | DivExpression):
            return self._entrywise(node, given, moving)
        columns = self.columns(moving)
        require(columns is not None and given.size == node.size * moving.size)
        is_transposed = given is node.args[1] and given.ndim == 2
        matrix = shaped(_transposed(given) if is_transposed else given, (node.size, moving.size))
        blocks = matrix.args if isinstance(matrix, Hstack) else [matrix]
        places = np.split(np.asarray(columns), np.cumsum([block.shape[1] for block in blocks])[:-1])
        return AffineRows(
            zeros, tuple(Part(ones, b, tuple(p.tolist())) for b, p in zip(blocks, places, strict=True))
        )

    def _entrywise(self, node: cp.Expression, given: cp.Expression, moving: cp.Expression) -> AffineRows:
        rows = self.rows(moving)
        require(moving.size == node.size)
        if not given.variables():
            factor = np.broadcast_to(value_at(given, {}), node.shape).ravel()
            return rows.times(1 / factor if isinstance(node, DivExpression) else factor)
        require(isinstance(node, cp.multiply) and given.size == node.size)
        if self.columns(moving) is not None:  # One weight times a column of the leader's.
            return replace(rows, products=(rows.products[0]._replace(data=shaped(given, (node.size, 1))),))
        require(rows.labels is None and not rows.offsets and not rows.constant.any())
        return replace(rows, labels=shaped(given, (node.size,)))


def scaled(factor: Array, data: cp.Expression) -> cp.Expression:
    """Return `data` with each row multiplied, as plainly as it can be written."""
    if agree(factor, 1.0):
        return data
    if data.ndim == 2 and not data.variables():  # Sparse data stay sparse.
        return cp.Constant(sp.diags_array(factor) @ data.value)
    return cp.multiply(np.broadcast_to(factor.reshape(-1, *[1] * (data.ndim - 1)), data.shape), data)


def _transposed(matrix: cp.Expression) -> cp.Expression:
    return matrix.args[0] if isinstance(matrix, cp.transpose) else matrix.T


def _taken(rows: AffineRows, picked: Array) -> AffineRows:
    def taken(data: cp.Expression) -> cp.Expression:
        return data[picked] if data.variables() else cp.Constant(data[picked].value)

    products, offsets = (
        tuple(Part(part.factor[picked], taken(part.data), part.columns) for part in parts)
        for parts in (rows.products, rows.offsets)
    )
    return AffineRows(
        rows.constant[picked], products, offsets, None if rows.labels is None else taken(rows.labels)
    )


def _merged(parts: tuple[Part, ...], others: tuple[Part, ...]) -> tuple[Part, ...]:
    merged = list(parts)
    for other in others:
        k = next((k for k, part in enumerate(merged) if part.is_like(other)), None)
        if k is None:
            merged.append(other)
        else:
            merged[k] = other._replace(factor=merged[k].factor + other.factor)
    return tuple(merged)


def _are_equal(parts: tuple[Part, ...], others: tuple[Part, ...]) -> bool:
    return len(parts) == len(others) and all(
        any(part.is_like(other) and agree(part.factor, other.factor) for other in others) for part in parts
    )
