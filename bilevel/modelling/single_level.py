"""A bilevel problem with each follower replaced by its KKT conditions, for reading and for checking."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import cvxpy as cp

from bilevel.arrays import Array, Point
from bilevel.expressions.printing import Printer
from bilevel.expressions.printing.formula import Formula, Table, as_latex, as_text
from bilevel.expressions.printing.typesetting import listed, membership
from bilevel.expressions.regions import STRUCTURES, attribute_box
from bilevel.expressions.values import current_values
from bilevel.followers.argmin.attributes import box_constraints
from bilevel.followers.kkt import BLOCKS
from bilevel.modelling.form import Form
from bilevel.modelling.start import read_point, unattacked


class SingleLevelProgram:
    """The leader's objective and constraints, then each follower's conditions: text, or LaTeX in a notebook.

    Attributes:
        systems: The followers' `KKTSystem`s, which hold the conditions as cvxpy expressions.
    """

    def __init__(self, form: Form) -> None:
        self._form = form
        has_learner = any(follower.training_rows for follower in form.followers)
        roots = (form.objective, *form.limits, *form.goals)
        parameters = [parameter for root in roots for parameter in root.parameters()]
        names = {leaf.name() for leaf in (*form.leaders, *form.model_variables, *parameters)}
        printer = Printer(names.union(*(follower.symbol_names for follower in form.followers)))
        # A learner's own formulas have the rows xᵢ.
        printer.symbols.introduce((v for v in form.leaders if v.ndim < 2), "v" if has_learner else "x")
        printer.symbols.introduce(form.leaders, "x")
        printer.symbols.introduce(form.model_variables, "z" if has_learner else "y")
        printer.symbols.introduce(parameters, "p")
        has_multipliers = any(follower.kkt().auxiliary for follower in form.followers)
        self._leader = _leader(form, printer, has_multipliers)
        self.systems = [follower.kkt_in(printer) for follower in form.followers]

    @property
    def blocks(self) -> dict[str, list[Formula]]:
        """The conditions of all the followers, under their textbook names; a block may be empty."""
        each = [system.blocks for system in self.systems]
        return {name: [line for blocks in each for line in blocks[name]] for name in BLOCKS}

    def residuals(self, point: Mapping[cp.Variable, Any] | None = None) -> dict[str, float]:
        """Return the largest absolute violation in each block, at `point` or the variables' current values.

        A leader variable with no value is at its unattacked one. Multipliers, and a follower's variables
        that have no value, come from a fresh solve.
        """
        values = self._values(point)
        each = [system.residuals(values) for system in self.systems]
        return {name: max((residuals[name] for residuals in each), default=0.0) for name in BLOCKS}

    def active_set(
        self, point: Mapping[cp.Variable, Any] | None = None, tolerance: float = 1e-6
    ) -> dict[str, Array]:
        """Return, for each follower's inequalities, which entries are within `tolerance` of binding."""
        values = self._values(point)
        each = [system.active_set(values, tolerance) for system in self.systems]
        counts = Counter(name for active in each for name in active)
        return {
            name if counts[name] == 1 else f"{name} (follower {number})": mask
            for number, active in enumerate(each, 1)
            for name, mask in active.items()
        }

    def _values(self, point: Mapping[cp.Variable, Any] | None) -> Point:
        form = self._form
        variables = (*form.leaders, *form.model_variables)
        values = current_values(variables) if point is None else read_point(form, point, "The point")
        values = unattacked(form, given=values) | values
        for system in self.systems:
            values |= system.complete(values)
        return values

    def _tables(self) -> list[Table]:
        return [self._leader, *(system.table() for system in self.systems)]

    def __repr__(self) -> str:
        return as_text(self._tables())

    def _repr_latex_(self) -> str:
        return as_latex(self._tables())


def _leader(form: Form, printer: Printer, has_multipliers: bool) -> Table:
    write = printer.formula
    objective = write(form.objective if form.sense == 1 else -form.objective)
    rules = [rule for variable in form.leaders for rule in _attributes(variable, printer)]
    rules += map(write, (*form.limits, *form.goals))
    shapes = [
        membership(write(variable), variable.shape) for variable in (*form.leaders, *form.model_variables)
    ]
    if has_multipliers:
        shapes.append(Formula("and the multipliers", r"\text{and the multipliers}"))
    return Formula("Leader", r"\textbf{Leader}"), {
        "minimise" if form.sense == 1 else "maximise": [objective],
        "over": listed(shapes),
        "subject to": rules,
        "where": printer.symbols.legend(),
    }


def _attributes(variable: cp.Variable, printer: Printer) -> list[Formula]:
    name = printer.formula(variable)
    if variable.attributes["boolean"] is True:
        return [Formula(f"{name.text} ∈ {{0, 1}}", rf"{name.latex} \in \{{0, 1\}}")]
    lines = [printer.formula(rule) for rule in box_constraints(variable, *attribute_box(variable))]
    for kind in ("integer", "boolean", *STRUCTURES):
        if value := variable.attributes[kind]:
            words = kind if value is True or kind == "sparsity" else f"partly {kind}"
            lines.append(Formula(f"{name.text} {words}", rf"{name.latex}\ \text{{{words}}}"))
    return lines
