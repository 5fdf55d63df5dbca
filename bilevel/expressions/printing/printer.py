"""Write cvxpy expressions as a textbook would, for a terminal and in LaTeX."""

from collections.abc import Iterable
from typing import Any

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from bilevel.expressions.atoms import (
    DivExpression,
    Equality,
    Hstack,
    Inequality,
    Leaf,
    NegExpression,
    Promote,
    broadcast_to,
    index,
    special_index,
)
from bilevel.expressions.elementwise import NumericFunction
from bilevel.expressions.nodes import TRANSPARENT, number, summands
from bilevel.expressions.printing.formula import Formula
from bilevel.expressions.printing.symbols import Symbols
from bilevel.expressions.printing.typesetting import (
    ATOM,
    POWER,
    SUM,
    Piece,
    added,
    call,
    fill,
    numeral,
    product,
    quotient,
)

#: A list of more indices is left out.
_LITERAL_ENTRIES = 6
_ONES = Piece("𝟏", r"\mathbf{1}")
_RELATIONS = {Equality: ("=", "="), cp.Zero: ("=", "="), cp.NonNeg: ("≥", r"\ge"), cp.PSD: ("⪰", r"\succeq")}
_RELATIONS |= dict.fromkeys((Inequality, cp.NonPos), ("≤", r"\le"))
_NAMES = {"HuberAtom": "huber", "GeoMean": "geo_mean", "maximum": "max", "minimum": "min"}
_NAMES |= {"diag_vec": "diag", "diag_mat": "diag", "quad_over_lin": "sum_squares"}


def text_of(node: Any) -> str:
    """Return an expression or a constraint as a message quotes it."""
    return Printer().formula(node).text


class Printer:
    """Writes formulas, all in one set of `symbols`. `taken` are names that no constant may get."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.symbols = Symbols(taken)

    def formula(self, node: Any) -> Formula:
        """Return an expression or a constraint."""
        piece = self._relation(node) if isinstance(node, cp.Constraint) else self._piece(node)
        return Formula(*piece.within(SUM)[:2])

    def _relation(self, node: Any) -> Piece:
        if isinstance(node, cp.SOC):
            height, body = node.args
            return self._relation(cp.norm(body, 2, axis=node.axis if body.ndim > 1 else None) <= height)
        sides = [self._piece(arg) for arg in node.args]
        if type(node) not in _RELATIONS:
            return call(type(node).__name__, sides)
        text, latex = _RELATIONS[type(node)]
        if isinstance(node, Inequality) and not node.args[0].variables():  # cvxpy stores a >= b as b <= a.
            sides, (text, latex) = sides[::-1], _RELATIONS[cp.NonNeg]
        return fill(f"%s {text} %s", f"%s {latex} %s", *[*sides, numeral(0)][:2])

    def _piece(self, node: Any) -> Piece:
        if isinstance(node, cp.Constant):
            return (
                numeral(node.value.flat[0]) if _is_repeated(node.value) else self.symbols.constant(node.value)
            )
        if isinstance(node, Leaf):
            return Piece(*self.symbols.leaf(node))
        arg = node.args[0]
        if isinstance(node, (Promote, broadcast_to, *TRANSPARENT)) or _only_relabels(node):
            return self._piece(arg)
        if isinstance(node, cp.AddExpression):
            return added(self._piece(term) for term in summands(node))
        if isinstance(node, NegExpression):
            if isinstance(arg, cp.lambda_max):
                return call("lambda_min", [self._piece(arg.args[0]).times(-1)])
            return self._piece(arg).times(-1)
        if isinstance(node, cp.multiply | DivExpression):
            return self._entrywise_product(node)
        if isinstance(node, cp.MulExpression):
            return self._matrix_product(*node.args)
        if isinstance(node, cp.QuadForm):
            return product(product(self._row(arg), self._factor(node.args[1])), self._factor(arg))
        if (
            isinstance(node, cp.exp)
            and isinstance(arg, NegExpression)
            and isinstance(arg.args[0], cp.logistic)
        ):
            return call("sigmoid", [self._piece(arg.args[0].args[0]).times(-1)])
        if isinstance(node, cp.Sum) and node.size == 1:
            return self._total(arg)
        return self._function(node, [self._piece(item) for item in node.args])

    def _function(self, node: Any, parts: list[Piece]) -> Piece:
        first, arg = parts[0], node.args[0]
        if isinstance(node, cp.transpose) or (isinstance(node, cp.reshape) and node.shape == (1, *arg.shape)):
            return first.transposed()
        if isinstance(node, cp.reshape) and node.ndim == 1:
            return call("vec", parts)
        if isinstance(node, index | special_index):
            return fill(f"%s[{_key(node)}]", f"{{%s}}_{{{_key(node)}}}", first, inner=ATOM)
        if isinstance(node, cp.Power):
            power = self._piece(node.p)
            template = "%s²%.0s" if number(node.p) == 2 else "√%s%.0s" if number(node.p) == 0.5 else "%s^%s"
            return fill(template, "{%s}^{%s}", first, power, inner=ATOM, level=POWER)
        if isinstance(node, Hstack) and node.ndim == 1:
            slots = ", ".join(["%s"] * len(parts))
            return fill(f"({slots})", rf"\left({slots}\right)", *parts)
        if isinstance(node, cp.abs) or (isinstance(node, cp.norm1) and arg.size == 1):
            return fill("|%s|", r"\left|%s\right|", first)
        if isinstance(node, cp.log1p):
            return call("log", [added([numeral(1), first])])
        if isinstance(node, cp.logistic):
            return fill("log(1 + exp(%s))", r"\log\left(1 + e^{%s}\right)", first)
        divisor = parts.pop() if isinstance(node, cp.quad_over_lin) else numeral(1)
        if getattr(node, "axis", None) is None and (whole := _norm(node, first)) is not None:
            return quotient(whole, divisor)
        if isinstance(node, cp.HuberAtom):
            parts.append(self._piece(node.M))
        if getattr(node, "k", 0):
            parts.append(numeral(node.k))
        if getattr(node, "axis", None) is not None:
            parts.append(Piece(f"axis={node.axis}", rf"\mathrm{{axis}}={node.axis}"))
        name = type(node).__name__.removesuffix("Approx")
        name = f"norm{float(node.p):g}" if isinstance(node, cp.Pnorm) else _NAMES.get(name, name.lower())
        return quotient(call(node.symbol if isinstance(node, NumericFunction) else name, parts), divisor)

    def _entrywise_product(self, node: Any) -> Piece:
        if isinstance(node, DivExpression):
            return quotient(*map(self._piece, node.args))
        a, b = sorted(node.args, key=lambda side: (number(side) is None, not _is_scalar(side)))
        if _is_scalar(a):
            return product(self._piece(a), self._piece(b))
        return product(self._piece(a).guarded(" "), self._piece(b).guarded(" "), "∘")

    def _matrix_product(self, a: cp.Expression, b: cp.Expression) -> Piece:
        if a.ndim == 1 and b.ndim == 2:
            return product(self._factor(b).transposed(), self._factor(a))
        return product(self._row(a) if a.ndim == 1 else self._factor(a), self._factor(b))

    def _row(self, vector: Any) -> Piece:
        if type(vector) is cp.MulExpression and vector.args[0].ndim == 1:
            return product(self._row(vector.args[0]), self._factor(vector.args[1]))
        return self._factor(vector).transposed() if vector.size > 1 else self._factor(vector)

    def _factor(self, node: cp.Expression) -> Piece:
        """An operand of a matrix product, where a repeated number must show that it is a vector."""
        piece = self._piece(node).guarded("∘/")
        return product(piece, _ONES) if node.size > 1 and (_is_scalar(node) or piece.text == "1") else piece

    def _total(self, arg: cp.Expression) -> Piece:
        """The sum of all entries, as an inner product."""
        is_product = isinstance(arg, cp.multiply) and not any(map(_is_scalar, arg.args))
        if is_product and arg.args[0].shape == arg.args[1].shape:
            if arg.ndim == 1:
                return self._matrix_product(*arg.args)
            return fill("⟨%s, %s⟩", r"\left\langle %s, %s\right\rangle", *map(self._piece, arg.args))
        if arg.ndim == 1:
            return product(_ONES.transposed(), self._factor(arg))
        return call("sum", [self._piece(arg)])


def _is_repeated(value: Any) -> bool:
    return not sp.issparse(value) and (value.ndim < 2 or value.size == 1) and value.min() == value.max()


def _is_scalar(node: Any) -> bool:
    """Whether the node is written as a scalar."""
    if isinstance(node, cp.Constant) and _is_repeated(node.value):
        return True
    return bool(node.size == 1 or isinstance(node, Promote))


def _only_relabels(node: Any) -> bool:
    """Whether the node has the entries of its argument, as a scalar or in one column."""
    if isinstance(node, cp.reshape):
        return bool(node.size == max(node.args[0].shape, default=1) == (*node.shape, 1)[0])
    return isinstance(node, cp.Sum | index | cp.transpose) and node.args[0].size == 1


def _norm(node: Any, inner: Piece) -> Piece | None:
    if isinstance(node, cp.quad_over_lin):
        return fill("‖%s‖²", r"\left\|%s\right\|^2", inner, level=POWER)
    if not isinstance(node, cp.Pnorm | cp.norm1 | cp.norm_inf):
        return None
    p = numeral(float(node.p) if isinstance(node, cp.Pnorm) else 1 if isinstance(node, cp.norm1) else np.inf)
    order = p.within(SUM).text
    text = {"1": "₁", "2": "₂", "∞": "∞"}.get(order, f"_{order}")
    return fill(f"‖%s‖{text}%.0s", r"\left\|%s\right\|_{%s}", inner, p)


def _key(node: Any) -> str:
    """Write an index as the user did."""

    def part(item: Any) -> str:
        if isinstance(item, slice):
            ends = ["" if end is None else str(end) for end in (item.start, item.stop, item.step)]
            return ":".join(ends).removesuffix(":") if item.step is None else ":".join(ends)
        if item is None or item is Ellipsis or np.ndim(item) == 0:
            return "..." if item is Ellipsis else str(item)
        item = np.asarray(item)
        item = np.flatnonzero(item) if item.dtype == bool and item.ndim == 1 else item
        return str(item.tolist()) if item.size <= _LITERAL_ENTRIES else "[...]"

    key = node._orig_key if isinstance(node, index) else node.key
    return ", ".join(map(part, key)) if isinstance(key, tuple) else part(key)
