"""A program's KKT conditions, as expressions and as formulas."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields

import cvxpy as cp

from bilevel.arrays import Array, Point
from bilevel.expressions.atoms import symmetric_wrap
from bilevel.expressions.convexity.spellings import simplify
from bilevel.expressions.derivatives.symbolic import part_of
from bilevel.expressions.nodes import is_entry
from bilevel.expressions.printing import Printer
from bilevel.expressions.printing.formula import Formula
from bilevel.expressions.printing.typesetting import definition, listed, membership
from bilevel.expressions.rewriting import walk
from bilevel.expressions.values import value_at
from bilevel.followers.argmin.program import ConstraintBlock, SmoothProgram
from bilevel.followers.kkt import Equation, KKTSystem, Pair

_SHORT = 8


@dataclass(frozen=True, eq=False, repr=False)
class _ConicSystem(KKTSystem):
    """With cones, complementarity is an equation. Methods find it among the `equalities`, which it ends."""

    n_cones: int = 0

    @property
    def blocks(self) -> dict[str, list[Formula]]:
        blocks = self._without_cones().blocks
        blocks["complementarity"][-self.n_cones :] = [e.formula for e in self.equalities[-self.n_cones :]]
        return blocks

    def residuals(self, point: Mapping[cp.Variable, Array] | None = None) -> dict[str, float]:
        values = self._values(point)
        residuals = self._without_cones().residuals(values)
        gaps = [float(abs(value_at(e.expression, values))) for e in self.equalities[-self.n_cones :]]
        return residuals | {"complementarity": max(residuals["complementarity"], *gaps)}

    def _without_cones(self) -> KKTSystem:
        shared = {item.name: getattr(self, item.name) for item in fields(KKTSystem)}
        shared["equalities"] = self.equalities[: -self.n_cones]
        return KKTSystem(**shared)


def kkt_system(
    title: str,
    stated: tuple[cp.Minimize | cp.Maximize, Sequence[cp.Constraint]],
    program: SmoothProgram,
    handed_out: Collection[cp.Variable],
    complete: Callable[[Mapping[cp.Variable, Array]], Point],
    printer: Printer,
) -> KKTSystem:
    """Return the conditions of `program`, introduced by the problem as the user `stated` it."""
    write, symbols = printer.formula, printer.symbols
    objective, constraints = stated
    leaves = {leaf: None for e in (objective, *constraints) for leaf in (*e.variables(), *e.parameters())}
    symbols.introduce(program.decisions, "y")
    symbols.introduce((leaf for leaf in leaves if isinstance(leaf, cp.Variable)), "x")
    symbols.introduce(leaves, "p")
    goal, (names,) = write(simplify(objective.expr)), listed(map(write, program.decisions))
    sense = "min" if isinstance(objective, cp.Minimize) else "max"
    rest = [block.smooth for block in program.blocks if block.source is None]
    epigraphs = {id(item) for item in program.epigraphs.constraints}
    preamble = {
        "problem": [
            Formula(f"{sense} over {names.text}:  {goal.text}", rf"\{sense}_{{{names.latex}}}\ {goal.latex}")
        ],
        "subject to": [write(item) for item in (*constraints, *rest) if id(item) not in epigraphs],
        "with": [definition(write(v), write(meaning)) for v, meaning in program.epigraphs.meanings.items()],
        "Lagrangian": [definition(Formula("L", "L"), write(program.lagrangian))],
    }
    stationarity = [_stationarity(write(by), write(slope), slope) for by, slope in _partials(program)]
    equalities = [Equation(write(b.smooth), -b.slacks[0]) for b in program.blocks if b.kind == "zero"]
    cones = [block for block in program.blocks if block.kind in ("soc", "psd")]
    pairs: dict[str, Pair] = {}
    for block in (*(block for block in program.blocks if block.kind == "nonneg"), *cones):
        shown = block.smooth if block.source is None else block.source
        name = getattr(shown, "label", None) or write(shown).text
        name = f"{name} ({block.multipliers[0].name()})" if name in pairs else name
        slack, multiplier = _margin(block, block.slacks), _margin(block, block.multipliers)
        pairs[name] = Pair(
            name, slack, multiplier, write(slack), write(multiplier), block.width, None, block.source
        )
    for block in cones:
        product = cp.AddExpression(block.products())
        equalities.append(Equation(write(product == 0), product))
    everything = (*leaves, *program.epigraphs.added, *program.multipliers)
    preamble["where"] = (
        listed(membership(write(v), v.shape) for v in everything if v.size > 1) + symbols.legend()
    )
    auxiliary = [*program.epigraphs.added, *(m for m in program.multipliers if m not in handed_out)]
    parts = (
        title,
        preamble,
        stationarity,
        complete,
        equalities,
        list(pairs.values()),
        auxiliary,
        program.is_qualified,
    )
    if cones:
        return _ConicSystem(*parts, n_cones=len(cones))
    sides = (*program.unknowns, *program.multipliers), (*program.gradient, *program.slacks)
    return KKTSystem(*parts, orthogonal=list(zip(*sides, strict=True)))


def _partials(program: SmoothProgram) -> Iterator[tuple[cp.Expression, cp.Expression]]:
    """Yield each unknown with ∇L in it; entry by entry for a short vector that the user indexes."""
    nodes = (node for root in (program.objective, *program.slacks) for node in walk(root))
    indexed = {id(node.args[0]) for node in nodes if is_entry(node)}
    for variable, gradient in zip(program.unknowns, program.gradient, strict=True):
        gradient = _in_order(gradient, program.multipliers)
        if id(variable) in indexed and variable.ndim == 1 and 1 < variable.size <= _SHORT:
            yield from ((variable[k], part_of(gradient, k)) for k in range(variable.size))
        else:
            yield variable, gradient


def _in_order(gradient: cp.Expression, multipliers: Sequence[cp.Variable]) -> cp.Expression:
    """Put the objective's terms first, and then each constraint's, as they come in the Lagrangian."""
    if not isinstance(gradient, cp.AddExpression):
        return gradient
    rank = {multiplier: k for k, multiplier in enumerate(multipliers)}
    return cp.AddExpression(
        sorted(gradient.args, key=lambda term: max((rank.get(v, -1) for v in term.variables()), default=-1))
    )


def _stationarity(by: Formula, slope: Formula, gradient: cp.Expression) -> Equation:
    text, latex = f"∂L/∂{by.text} = {slope.text} = 0", rf"\nabla_{{{by.latex}}} L = {slope.latex} = 0"
    return Equation(Formula(text, latex), gradient)


def _margin(block: ConstraintBlock, parts: Sequence[cp.Expression]) -> cp.Expression:
    """The least eigenvalue of a point of the block's cone, which is in the cone iff this is at least 0."""
    if block.kind == "soc":
        return parts[0] - cp.norm(parts[1], 2, axis=block.smooth.axis if parts[1].ndim > 1 else None)
    return cp.lambda_min(symmetric_wrap(parts[0])) if block.kind == "psd" else parts[0]
