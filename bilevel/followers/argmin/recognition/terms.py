"""Split a follower's objective into weighted sums of one function of affine rows, and penalties."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import cvxpy as cp
import numpy as np

from bilevel.arrays import Array
from bilevel.expressions.atoms import DivExpression, NegExpression, Promote, Vstack, index, special_index
from bilevel.expressions.convexity.degrees import degree
from bilevel.expressions.nodes import holds, is_relabelling, number, shaped, sources
from bilevel.expressions.values import value_at
from bilevel.followers.argmin.recognition.rows import AffineRows, RowReader, UnreadableError, require

Function = Literal["linear", "pos", "square", "squared_pos", "huber", "logistic", "exp"]


class Weight(NamedTuple):
    """`constant * scalar * vector`, for each entry. The last two are the leader's, or None for 1."""

    constant: Array
    scalar: cp.Expression | None = None
    vector: cp.Expression | None = None

    def times(self, factor: Any) -> "Weight":
        """Multiply by a number, or by an expression without the follower's variables."""
        factor = cp.Expression.cast(factor)
        factor = factor.args[0] if isinstance(factor, Promote) else factor
        require(factor.size in (1, len(self.constant)))
        if not factor.variables():
            return self._replace(constant=self.constant * value_at(factor, {}).ravel())
        if factor.size == 1:
            return self._replace(scalar=_product(self.scalar, shaped(factor, ())))
        return self._replace(vector=_product(self.vector, shaped(factor, (factor.size,))))

    def spread(self, size: int) -> "Weight":
        """Return the weight of a sum as that of each of its `size` entries."""
        require(len(self.constant) == 1)
        return self._replace(constant=np.repeat(self.constant, size))


class LossTerm(NamedTuple):
    """Σ weight · function(rows). `threshold` is the M of `huber`."""

    function: Function
    rows: AffineRows
    weight: Weight
    threshold: float = 0.0


class PenaltyTerm(NamedTuple):
    """Σ weight · |θ[columns]|^power."""

    power: int
    columns: Array
    weight: Weight


def split(node: Any, weight: Weight, reader: RowReader) -> Iterator[LossTerm | PenaltyTerm]:
    """Yield terms that add up to Σ weight · node, but for a part without the follower's variables."""
    if not holds(node, reader.ids):
        return
    require(node.size == len(weight.constant))
    arg, is_affine = node.args[0] if node.args else node, degree(node, reader.ids).total <= 1
    if isinstance(node, NegExpression) or is_relabelling(node):
        yield from split(arg, weight.times(-1.0) if isinstance(node, NegExpression) else weight, reader)
    elif isinstance(node, cp.Sum):
        yield from split(arg, weight.spread(arg.size), reader)
    elif isinstance(node, cp.multiply | DivExpression) or _is_inner_product(node, reader):
        given, moving = node.args[::-1] if holds(arg, reader.ids) else node.args
        require(not holds(given, reader.ids))
        weight = weight.spread(moving.size) if node.size < moving.size else weight
        yield from split(
            moving, weight.times(1 / given if isinstance(node, DivExpression) else given), reader
        )
    elif isinstance(node, cp.AddExpression) and not is_affine:
        for term in _summands(node, reader):
            yield from split(term, weight, reader)
    elif is_affine:
        yield LossTerm("linear", reader.rows(node), weight)
    elif isinstance(node, index | special_index):
        require(weight.vector is None)
        picked = np.bincount(sources(node, 0), weight.constant, arg.size)
        yield from split(arg, weight._replace(constant=picked), reader)
    else:
        yield from _curved(node, weight, reader)


def _curved(node: Any, weight: Weight, reader: RowReader) -> Iterator[LossTerm | PenaltyTerm]:
    arg = node.args[0]
    if isinstance(node, cp.quad_over_lin):
        require(not holds(node.args[1], reader.ids))
        yield from _squared(arg, weight.spread(arg.size).times(1 / node.args[1]), reader)
    elif isinstance(node, cp.Power) and number(node.p) == 2:
        yield from _squared(arg, weight, reader)
    elif isinstance(node, cp.QuadForm) and not node.args[1].variables():
        matrix = value_at(node.args[1], {})
        require(np.count_nonzero(matrix) == np.count_nonzero(np.diag(matrix)))
        yield from _squared(arg, weight.spread(arg.size).times(np.diag(matrix)), reader)
    elif isinstance(node, cp.abs | cp.norm1):
        weight = weight.spread(arg.size) if node.size < arg.size else weight
        columns = reader.columns(arg)
        if columns is not None:
            yield PenaltyTerm(1, columns, weight)
        else:
            yield from split(arg if arg.is_nonneg() else cp.maximum(arg, -arg), weight, reader)
    elif isinstance(node, cp.maximum | cp.minimum) and len(node.args) == 2:
        # max(u, v) = v + pos(u - v), and min(u, v) = v - pos(v - u).
        sign = 1.0 if isinstance(node, cp.maximum) else -1.0
        u, v = node.args if holds(arg, reader.ids) else node.args[::-1]
        yield from split(v, weight, reader)
        yield LossTerm("pos", reader.rows(u - v).times(sign), weight.times(sign))
    elif isinstance(node, cp.HuberAtom):
        yield LossTerm("huber", reader.rows(arg), weight, value_at(node.M, {}).item())
    elif isinstance(node, cp.logistic | cp.exp):
        yield LossTerm("exp" if isinstance(node, cp.exp) else "logistic", reader.rows(arg), weight)
    elif isinstance(node, cp.log_sum_exp) and isinstance(arg, Vstack) and (node.axis, arg.shape[0]) == (0, 2):
        u, v = (shaped(row, (row.size,)) for row in sorted(arg.args, key=lambda e: not holds(e, reader.ids)))
        yield from split(v + cp.logistic(u - v), weight, reader)
    else:
        raise UnreadableError


def _squared(base: Any, weight: Weight, reader: RowReader) -> Iterator[LossTerm | PenaltyTerm]:
    if (columns := reader.columns(base)) is not None:
        yield PenaltyTerm(2, columns, weight)
    elif isinstance(base, cp.maximum):
        inner = [arg for arg in base.args if arg.variables() or not arg.is_zero()]
        require(len(inner) == 1 < len(base.args))
        yield LossTerm("squared_pos", reader.rows(inner[0]), weight)
    else:
        yield LossTerm("square", reader.rows(base), weight)


def _is_inner_product(node: Any, reader: RowReader) -> bool:
    """Whether `node` weighs the entries of a vector. One row of data times θ does not count."""
    if type(node) is not cp.MulExpression or node.size != 1 or node.args[0].size != node.args[1].size:
        return False
    return all(reader.columns(arg) is None for arg in node.args)


def _summands(total: cp.Expression, reader: RowReader) -> list[cp.Expression]:
    """Return the terms; those of a vector that are affine stay together, since they are one set of scores."""
    affine = [arg for arg in total.args if total.size > 1 and degree(arg, reader.ids).total <= 1]
    curved = [arg for arg in total.args if not any(arg is other for other in affine)]
    return [*curved, *([cp.AddExpression(affine)] if len(affine) > 1 else affine)]


def _product(known: cp.Expression | None, factor: cp.Expression) -> cp.Expression:
    return factor if known is None else cp.multiply(known, factor)
