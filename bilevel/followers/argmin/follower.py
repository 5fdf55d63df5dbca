"""Any continuous convex problem as a follower."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np

from bilevel.arrays import Array, Point, flatten
from bilevel.errors import DataError, ModelError, NoResponseError, SolverError
from bilevel.expressions.derivatives import gradient_at
from bilevel.expressions.inputs import check_constants, check_nesting, read_values
from bilevel.expressions.printing import Printer
from bilevel.expressions.regions import attribute_box
from bilevel.expressions.rewriting import freeze_parameters
from bilevel.expressions.values import EvaluationTrace, current_values, dense, value_at
from bilevel.followers.argmin.conditions import kkt_system
from bilevel.followers.argmin.convexity import ConvexForm
from bilevel.followers.argmin.program import SmoothProgram
from bilevel.followers.argmin.recognition import WrittenLearner, WrittenResponse, read_learner
from bilevel.followers.argmin.response import ArgminResponse
from bilevel.followers.argmin.solution_set import SolutionSet
from bilevel.followers.argmin.solving import solve_program
from bilevel.followers.argmin.validation import (
    read_constraints,
    read_decisions,
    require_leader_like,
)
from bilevel.followers.base import Follower, OwnedVariable, Response
from bilevel.followers.kkt import KKTSystem

#: Responses whose costs differ by less than this, relatively, tie in `optimal_set`.
_TIE = 1e-7
#: Given multipliers within this of an optimal set of them, relatively, are completed from that set.
_CHOICE = 1e-6
#: The slope of a tie-breaking term, relative to the follower's own. It must stand well above `_TIE`.
_TIE_BREAK_WEIGHT = 1e-5


class ArgminSolution(NamedTuple):
    """A follower solved alone: its variables, its objective value, and each constraint's multiplier."""

    values: Point
    value: float
    duals: dict[cp.Constraint, Any]


class Argmin(Follower):
    """The constraint that `variables` solve a convex problem, in which every other variable is given.

    Where the problem has several solutions, the leader takes the one that suits it best.

    Args:
        objective: `cp.Minimize` or `cp.Maximize`. It need be convex (concave) only in `variables`, so it may
            multiply them by the leader's. Signs come from attributes and from constraints.
        constraints: cvxpy constraints. The attributes of `variables` are constraints too.
        variables: What the follower decides, slack variables included.
        name: How messages refer to it.

    Attributes:
        decisions: `variables`, as listed.
        cost: What the follower minimises: the objective, negated under `cp.Maximize`.
        convex: The problem, rewritten so that DCP rules see its convexity.
        program: The same problem with its kinks written as constraints.

    Raises:
        ModelError: The problem is not continuous and convex in `variables`.
    """

    is_optimistic = True

    def __init__(
        self,
        objective: cp.Minimize | cp.Maximize,
        constraints: Iterable[cp.Constraint] = (),
        *,
        variables: Iterable[cp.Variable] | cp.Variable,
        name: str | None = None,
    ) -> None:
        if not isinstance(objective, cp.Minimize | cp.Maximize):
            raise ModelError(
                f"A follower's objective is a {type(objective).__name__}. "
                "Wrap it in cp.Minimize or cp.Maximize."
            )
        self.objective, self.constraints = objective, read_constraints(constraints)
        for root in (objective, *self.constraints):
            check_nesting(root)
        present = list({v.id: v for e in (objective, *self.constraints) for v in e.variables()}.values())
        self.decisions = read_decisions(variables, present)
        self._inputs = tuple(v for v in present if v not in set(self.decisions))
        self.name = name or f"Argmin({', '.join(v.name() for v in self.decisions)})"
        for root in (objective, *self.constraints):
            check_constants(root)
        self.convex = ConvexForm(objective, self.constraints, self.decisions)
        self.cost = self.convex.cost
        self.program = SmoothProgram(
            self.cost,
            self.convex.constraints,
            self.decisions,
            lambda shape, label: OwnedVariable(shape, label, owner=self),
        )
        self._duals: dict[cp.Variable, None] = {}
        self._system: KKTSystem | None = None
        self._parameters = list(
            {p.id: p for e in (objective, *self.constraints) for p in e.parameters()}.values()
        )
        self._read: tuple[list[Array], WrittenLearner | None] | None = None
        if self.program.cones.has_kinks:
            self.smoothing_schedule = (1e-1, 1e-2, 1e-3, 1e-4)

    def __repr__(self) -> str:
        return self.name

    @property
    def variables(self) -> tuple[cp.Variable, ...]:
        return (*self.decisions, *self._duals)

    @property
    def inputs(self) -> tuple[cp.Variable, ...]:
        return self._inputs

    @property
    def symbol_names(self) -> Collection[str]:
        return self.program.names

    def written_learner(self) -> WrittenLearner | None:
        """Return the learner that this is, with parameters at their values, unless the leader uses a dual."""
        values = [dense(value_at(parameter, {})) for parameter in self._parameters]
        if self._read is None or not all(map(np.array_equal, values, self._read[0])):
            cost, *rules = map(freeze_parameters, (self.cost, *self.convex.constraints.values()))
            self._read = (
                [value.copy() for value in values],
                read_learner(cost, rules, self.decisions, self.name),
            )
        return None if self._duals else self._read[1]

    def dual(self, constraint: cp.Constraint) -> Any:
        """Return the multiplier of one of the follower's constraints, as a variable that the leader may use.

        It has the shape and sign of cvxpy's `dual_value`; for a `cp.SOC` it is a list of two, as there.
        """
        block = next((block for block in self.program.blocks if block.source is constraint), None)
        if constraint is None or block is None:
            raise ModelError(
                f"That is not one of the constraints of {self.name}. Keep the constraint in a Python "
                "variable, and pass the same object to Argmin and to dual(). Write a bound as a constraint."
            )
        handed = block.multipliers if isinstance(constraint, cp.SOC) else block.multipliers[:1]
        self._duals |= dict.fromkeys(handed)
        self._system = None
        return list(handed) if isinstance(constraint, cp.SOC) else handed[0]

    def solve(self, point: Mapping[cp.Variable, Any] | None = None) -> ArgminSolution:
        """Solve the follower alone. Inputs that `point` lacks are at their `.value`, and no `.value` changes.

        Raises:
            NoResponseError: The follower is infeasible or unbounded there.
        """
        # `Result.solution` may be passed whole.
        if isinstance(point, Mapping) and all(variable in point for variable in self.inputs):
            point = {variable: point[variable] for variable in self.inputs}
        given = read_values(self.inputs, {} if point is None else point, "The point")
        given |= current_values((v for v in self.inputs if v not in given), required=True)
        for variable, value in given.items():
            if np.any(np.abs(attribute_box(variable).clip(value) - value) > 1e-6 * (1 + np.abs(value))):
                raise DataError(
                    f"The point puts {variable.name()} outside its own sign or bounds. Keep within them."
                )
        self.validate_limits([variable == value for variable, value in given.items()])
        response: Any = self._solved(given) if self.constraints else self.respond(given)
        found = response.point | response.values
        duals = {
            block.source: [found[m] for m in block.multipliers]
            if isinstance(block.source, cp.SOC)
            else found[block.multipliers[0]].reshape(block.source.shape)
            for block in self.program.blocks
            if block.source is not None
        }
        values = {variable: found[variable] for variable in self.variables}
        return ArgminSolution(values, value_at(self.objective.expr, found).item(), duals)

    def respond(
        self, point: Mapping[cp.Variable, Array], *, warm: Response | None = None, smoothing: float = 0.0
    ) -> Response:
        """See `Follower.respond`. Smoothing relaxes λ·s = 0 to λ·s = μ, as a logarithmic barrier does."""
        inputs = {variable: dense(point[variable]) for variable in self.inputs}
        if not self.convex.is_convex_at(inputs):
            raise NoResponseError(f"The follower {self.name} is not convex at this leader point.")
        if not smoothing and (written := self.written_learner()) is not None:
            # Ties, and verdicts that there is no solution, are left to the problem as it was written.
            with suppress(NoResponseError, SolverError):
                if (fit := WrittenResponse(written, inputs, warm)).is_only_solution():
                    return fit
        return self._solved(point, warm, smoothing)

    def _solved(
        self, point: Mapping[cp.Variable, Array], warm: Response | None = None, smoothing: float = 0.0
    ) -> ArgminResponse:
        inputs = {variable: dense(point[variable]) for variable in self.inputs}
        known = warm.iterate if isinstance(warm, ArgminResponse) else None
        try:
            with np.errstate(all="ignore"):
                found = solve_program(
                    self.program, inputs, known, smoothing and smoothing * self._typical_slope()
                )
        except NoResponseError as error:
            raise NoResponseError(f"The follower {self.name} {error}.") from None
        return ArgminResponse(found, list(self._duals))

    def _typical_slope(self) -> float:
        """The objective's slope at a fixed, arbitrary point: a unit for μ that the leader does not move."""
        program, rng = self.program, np.random.default_rng(0)
        point = {
            v: attribute_box(v).clip(rng.uniform(0.5, 1, v.shape)) for v in (*self.inputs, *program.unknowns)
        }
        trace = EvaluationTrace(point | {m: np.zeros(m.shape) for m in program.multipliers})
        slopes = np.abs(np.concatenate([dense(trace.value(e)).ravel() for e in program.gradient]))
        slopes = slopes[np.isfinite(slopes) & (slopes > 0)]
        return float(np.median(slopes)) if len(slopes) else 1.0

    def kkt(self) -> KKTSystem:
        """Return the Lagrangian and the optimality conditions; print them, or ask for their residuals."""
        if self._system is None:
            self._system = self.kkt_in(Printer(self.program.names))
        return self._system

    def kkt_in(self, printer: Printer) -> KKTSystem:
        """Return the conditions, in symbols that other formulas share."""
        stated = self.objective, self.constraints
        return kkt_system(self.name, stated, self.program, self._duals, self._complete, printer)

    def _complete(self, point: Mapping[cp.Variable, Array]) -> Point:
        point = {**point, **current_values((v for v in self.inputs if v not in point), required=True)}
        if all(variable in point for variable in self.decisions):
            point = self.program.epigraphs.completed(point)
        if all(variable in point for variable in (*self.decisions, *self.program.multipliers)):
            return point
        fresh = self._solved(point)
        if self._duals and all(variable in point for variable in self._duals):
            # The other multipliers must go with the ones that the leader chose.
            with np.errstate(all="ignore"):
                return fresh.point | (SolutionSet(fresh, _CHOICE).multipliers_with(point) or {}) | point
        return fresh.point | point

    def accept(self, point: Mapping[cp.Variable, Array], fresh: Any, tolerance: float) -> Point | None:
        if not all(variable in point for variable in self.decisions):
            return None
        decisions = {variable: dense(point[variable]) for variable in self.decisions}
        if isinstance(fresh, WrittenResponse):
            is_near = np.all(
                np.abs(flatten(decisions, self.decisions) - fresh.theta) <= tolerance * fresh.scale()
            )
            return fresh.values if is_near else None
        duals = {variable: dense(point[variable]) for variable in self._duals if variable in point}
        with np.errstate(all="ignore"):
            solutions = SolutionSet(fresh, tolerance)
            if not solutions.has_decisions(decisions):
                return None
            accepted = fresh.values | ({} if solutions.has_one_decision else decisions)
            if solutions.has_one_dual:
                return accepted
            # The leader has a choice of multipliers, so the fresh ones are no answer in place of its own.
            is_optimal = len(duals) == len(self._duals) and solutions.multipliers_with(duals) is not None
            return accepted | duals if is_optimal else None

    def optimal_set(self, point: Mapping[cp.Variable, Array], fresh: Any) -> list[cp.Constraint] | None:
        if isinstance(fresh, WrittenResponse):
            return None
        with np.errstate(all="ignore"):
            solutions = SolutionSet(fresh, _TIE)
            return None if solutions.has_one_decision and solutions.has_one_dual else solutions.constraints()

    def breaking_ties_by(
        self, terms: Iterable[cp.Expression], point: Mapping[cp.Variable, Array]
    ) -> "Argmin":
        """Return the follower that also minimises a little of each term, as measured at `point`."""
        instance, cost = self._solved(point).instance, self.cost
        for term in terms:
            slopes = flatten(gradient_at(term, point, wrt=self.decisions), self.decisions)
            if slope := np.abs(slopes * instance.columns[: len(slopes)]).max():
                cost = cost + _TIE_BREAK_WEIGHT * instance.cost / slope * term
        return Argmin(cp.Minimize(cost), self.constraints, variables=self.decisions, name=self.name)

    def direction_favouring(
        self, good: Mapping[cp.Variable, Array], bad: Mapping[cp.Variable, Array]
    ) -> Point:
        """Return a move of the inputs after which the first of two tied responses is strictly the better.

        With z minimising and λ maximising L, it is ∇ₓ L(z_bad, λ_good) - ∇ₓ L(z_good, λ_bad).
        """
        good, bad = self._complete(good), self._complete(bad)
        worse, better = (
            gradient_at(
                self.program.lagrangian,
                {**dual, **{v: primal[v] for v in self.program.unknowns}},
                wrt=self.inputs,
            )
            for primal, dual in ((bad, good), (good, bad))
        )
        return {variable: worse[variable] - better[variable] for variable in worse}

    def is_affine(self) -> bool:
        program = self.program
        return not program.cones.has_kinks and all(
            e.is_affine() for e in (*program.gradient, *program.slacks)
        )

    def unattacked(self, known: Mapping[cp.Variable, Array], rng: np.random.Generator) -> Point:
        return {} if (written := self.written_learner()) is None else written.learner.unattacked(known, rng)

    def notes(self) -> list[str]:
        written = self.written_learner()
        return [] if written is None else [f"{self.name} is read as {written.describe()}."]

    def validate_limits(self, limits: Sequence[cp.Constraint]) -> None:
        self.convex.require_signs(limits)

    def validate_placement(self, elsewhere: Collection[int]) -> None:
        for variable in self.inputs:
            if variable.id not in elsewhere and not isinstance(variable, OwnedVariable):
                require_leader_like(self.name, variable, self.objective, self.constraints, self.decisions)


def as_argmin(follower: Follower) -> Argmin | None:
    """Return the follower if it was written as a cvxpy problem."""
    return follower if isinstance(follower, Argmin) else None
