"""A follower's KKT conditions: as cvxpy expressions for methods, and as formulas for readers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import cvxpy as cp
import numpy as np

from bilevel.arrays import Array, Point
from bilevel.expressions.printing.formula import Formula, Table, as_latex, as_text
from bilevel.expressions.printing.typesetting import escaped
from bilevel.expressions.values import current_values, value_at

BLOCKS = ("stationarity", "primal feasibility", "dual feasibility", "complementarity")
_UNQUALIFIED = "sufficient, but necessary only where Slater's condition holds"


class Equation(NamedTuple):
    """`expression == 0`; `formula` is the whole equation."""

    formula: Formula
    expression: cp.Expression


@dataclass(frozen=True, eq=False)
class Pair:
    """`slack >= 0`, `multiplier >= 0` and `slack * multiplier == 0`, entry by entry.

    Attributes:
        name: The key in `active_set`.
        slack_formula, multiplier_formula: The two sides alone, without a relation.
        slack_bound, multiplier_bound: Upper bounds that follow from the model, or None.
        constraint: The user's constraint behind the pair, if there is one.
    """

    name: str
    slack: cp.Expression
    multiplier: cp.Expression
    slack_formula: Formula
    multiplier_formula: Formula
    slack_bound: Array | float | None = None
    multiplier_bound: Array | float | None = None
    constraint: cp.Constraint | None = None

    def formulas(self) -> tuple[Formula, Formula, Formula]:
        """Return the lines for primal feasibility, dual feasibility and complementarity."""
        slack, multiplier = self.slack_formula, self.multiplier_formula
        left, right = (
            Formula(f"({side.text})", rf"\left({side.latex}\right)") if " " in side.text else side
            for side in (multiplier, slack)
        )
        return (
            Formula(f"{slack.text} ≥ 0", rf"{slack.latex} \ge 0"),
            Formula(f"{multiplier.text} ≥ 0", rf"{multiplier.latex} \ge 0"),
            Formula(f"{left.text} · {right.text} = 0", rf"{left.latex} \cdot {right.latex} = 0"),
        )


@dataclass(frozen=True, eq=False, repr=False)
class KKTSystem:
    """The optimality conditions of one follower.

    The expressions hold the follower's variables, its inputs and the `auxiliary` ones. They need not be DCP.

    Attributes:
        preamble: Named lines before the conditions, such as the problem and its Lagrangian.
        auxiliary: Multipliers and slacks that are not the follower's variables. They have no attributes.
        complete: Given the inputs, and perhaps the follower's variables, return every value that the
            expressions need; what is not given comes from a fresh solve.
        qualified: Whether the conditions are necessary at every leader point, as they are when the
            constraints are affine in the follower's variables. They are always sufficient.
        orthogonal: Pairs (a, b) with a_k b_k = 0 for each entry at a KKT point. Their sum is the duality gap,
            in which the products of multipliers and the follower's variables cancel. It may be empty.
    """

    title: str
    preamble: Mapping[str, Sequence[Formula]]
    stationarity: Sequence[Equation]
    complete: Callable[[Mapping[cp.Variable, Array]], Point]
    equalities: Sequence[Equation] = ()
    pairs: Sequence[Pair] = ()
    auxiliary: Sequence[cp.Variable] = field(default=())
    qualified: bool = True
    orthogonal: Sequence[tuple[cp.Expression, cp.Expression]] = ()

    @property
    def blocks(self) -> dict[str, list[Formula]]:
        """The conditions under their textbook names; a block may be empty."""
        primal, dual, products = ([pair.formulas()[k] for pair in self.pairs] for k in range(3))
        stationarity = [equation.formula for equation in self.stationarity]
        equalities = [equation.formula for equation in self.equalities]
        return dict(zip(BLOCKS, (stationarity, equalities + primal, dual, products), strict=True))

    def residuals(self, point: Mapping[cp.Variable, Array] | None = None) -> dict[str, float]:
        """Return the largest absolute violation in each block, at `point` or the current values."""
        values = self._values(point)
        sides = [(value_at(pair.slack, values), value_at(pair.multiplier, values)) for pair in self.pairs]
        parts = (
            [value_at(equation.expression, values) for equation in self.stationarity],
            [value_at(equation.expression, values) for equation in self.equalities]
            + [np.minimum(slack, 0) for slack, _ in sides],
            [np.minimum(multiplier, 0) for _, multiplier in sides],
            [slack * multiplier for slack, multiplier in sides],
        )
        worst = (max((float(np.max(np.abs(part))) for part in block), default=0.0) for block in parts)
        return dict(zip(BLOCKS, worst, strict=True))

    def active_set(
        self, point: Mapping[cp.Variable, Array] | None = None, tolerance: float = 1e-6
    ) -> dict[str, Array]:
        """Return, for each inequality, which entries have a slack within `tolerance` of 0."""
        values = self._values(point)
        return {pair.name: value_at(pair.slack, values) <= tolerance for pair in self.pairs}

    def _values(self, point: Mapping[cp.Variable, Array] | None) -> Point:
        if point is None:
            expressions = [equation.expression for equation in (*self.stationarity, *self.equalities)]
            expressions += [side for pair in self.pairs for side in (pair.slack, pair.multiplier)]
            auxiliary = {variable.id for variable in self.auxiliary}
            point = current_values(v for e in expressions for v in e.variables() if v.id not in auxiliary)
        return {**point, **self.complete(point)}

    def table(self) -> Table:
        """Return everything that is printed."""
        latex = rf"\textbf{{Follower}} && {escaped(self.title)}"
        sections = {**self.preamble, **self.blocks}
        if not self.qualified:
            sections["caution"] = [Formula(_UNQUALIFIED, rf"\text{{{_UNQUALIFIED}}}")]
        return Formula(f"Follower {self.title}", latex), sections

    def __repr__(self) -> str:
        return as_text([self.table()])

    def _repr_latex_(self) -> str:
        return as_latex([self.table()])
