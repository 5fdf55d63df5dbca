"""Any step, as a cvxpy problem over all of the leader's variables."""

import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np

from bilevel.arrays import Array, Point
from bilevel.errors import SolverError
from bilevel.expressions.regions import STRUCTURES, Box
from bilevel.expressions.rewriting import freeze_parameters, sound_problem, substitute
from bilevel.expressions.terms import Term
from bilevel.expressions.values import current_values, value_at
from bilevel.methods.local.steps.iterate import Iterate
from bilevel.methods.local.steps.model import Model
from bilevel.methods.local.steps.sparsity import without_dust
from bilevel.methods.local.steps.step import Step, Weights, elastic, kept_value, multiplier_of, pieces
from bilevel.solvers.calls import SOLVED, WarmOSQP, solve_accurately

#: The most leader variables, and entries of the dense M, that cvxpy is given.
MOST_VARIABLES, MOST_ENTRIES = 1_000_000, 5_000_000
#: cvxpy's default backend takes memory quadratic in the size of a matrix variable X to compile `X @ w`.
BACKEND = "SCIPY"
#: Past this many entries, cvxpy's parameters cost more time and memory than compiling each step afresh.
_MOST_PARAMETERS = 1000


class StepProgram(NamedTuple):
    """A step as a cvxpy problem, with what is needed to read its answer."""

    problem: cp.Problem
    leaders: dict[cp.Variable, cp.Expression]
    terms: list[Term]
    expressions: list[cp.Expression]

    def point(self) -> Point:
        """Return the leader's values after a solve."""
        values = self._values()
        return {variable: np.array(value_at(stand_in, values)) for variable, stand_in in self.leaders.items()}

    def parts(self) -> tuple[float, list[Array]]:
        """Return the kept terms' value and the requirements' levels after a solve."""
        return kept_value(self.terms, self.expressions, self._values())

    def _values(self) -> Point:
        unused = {v: np.zeros(v.shape) for stand_in in self.leaders.values() for v in stand_in.variables()}
        return unused | current_values(self.problem.variables())


def dense_outputs(model: Model) -> list[cp.Expression]:
    """Return the outputs of a step that goes through cvxpy."""
    return list(
        {id(e): e for e in model.follower_outputs(model.convex_nodes) + model.nonconvex_outputs}.values()
    )


def too_large(model: Model) -> str | None:
    """Say how large the step is, if it is past what cvxpy can take in reasonable time and memory."""
    size = sum(variable.size for variable in model.form.leaders)
    count = sum(output.size for output in dense_outputs(model))
    if size <= MOST_VARIABLES and size * count <= MOST_ENTRIES:
        return None
    return (
        f"cvxpy would get {size:,} variables and a dense Jacobian of {size * count:,} entries, "
        f"past the limits of {MOST_VARIABLES:,} and {MOST_ENTRIES:,}"
    )


def step_program(
    iterate: Iterate,
    weights: Weights,
    units: Mapping[cp.Variable, Array] | None,
    hard: bool = False,
    pulls: Mapping[cp.Variable, tuple[cp.Parameter, cp.Parameter]] | None = None,
) -> StepProgram:
    """Write the step for cvxpy. The requirements' constraints come first, beginning with the soft ones.

    Args:
        units: Solve for (v - v₀) / units in new variables, with the objective in units of `weights.worth`.
            With None, use the leader's own variables and the objective as it is.
        hard: Keep the goals as constraints, with no penalty.
        pulls: Parameters (g, c) for g·δ + c·δ², with δ = v - v₀, in place of the slope and the proximal term.
    """
    model, form, here = iterate.model, iterate.model.form, iterate.leader
    leaders, changes = {}, {}
    for v in form.leaders:
        structure = {name: v.attributes[name] for name in STRUCTURES if v.attributes[name]}
        if units is None or structure:
            leaders[v] = v if units is None else cp.Variable(v.shape, **structure)
            changes[v] = leaders[v] - here[v]
        else:
            changes[v] = cp.multiply(units[v], cp.Variable(v.shape))
            leaders[v] = changes[v] + here[v]

    stand_ins: dict[Any, cp.Expression] = dict(leaders)
    links = []
    if outputs := dense_outputs(model):
        origin, rows = iterate.rows(outputs, without_rounding=hard)
        sizes = np.concatenate([iterate.size_of(output).ravel() for output in outputs])
        # In units of what a unit step does to each output, so that no solver tolerance hides a small move.
        reach = (
            np.sqrt(
                sum(
                    np.sum((rows[v] * np.ravel(np.broadcast_to(units[v], v.shape))) ** 2, axis=1)
                    for v in rows
                )
            )
            if units
            else sizes
        )
        reach = np.where(reach > 0, np.minimum(reach, sizes), sizes)
        moves = cp.Variable(len(origin), name="outputs")
        links.append(moves == sum((rows[v] / reach[:, None]) @ cp.vec(changes[v], order="C") for v in rows))
        stand_ins |= pieces(origin + cp.multiply(reach, moves), outputs)
    terms, expressions, cones = model.over(stand_ins)

    objective = sum((term.scaled() for term in terms), cp.Constant(iterate.linearised_at(here)))
    if model.keep != "none":
        recognised = [
            term for term in form.effort_terms if not any(term is other for other in form.effort.others)
        ]
        objective += sum(
            (freeze_parameters(substitute(term.scaled(), leaders)) for term in recognised), form.constant
        )
    slopes = iterate.slope if pulls is None else {v: slope for v, (slope, _) in pulls.items()}
    objective += sum(cp.sum(cp.multiply(slope, changes[v])) for v, slope in slopes.items())
    if pulls is not None:
        objective += sum(cp.sum(cp.multiply(c, cp.square(changes[v]))) for v, (_, c) in pulls.items())
    elif weights.proximal:
        objective += sum(
            cp.sum_squares(cp.multiply(np.sqrt(weights.proximal * weights.metric[v] / 2), changes[v]))
            for v in changes
        )

    soft, firm = [], []
    for k, (item, expression) in enumerate(zip(model.requirements, expressions, strict=True)):
        size = iterate.size_of(item.expression) if item.is_goal else np.ones(())
        if hard or not item.is_soft:
            firm.append(expression / size == 0 if item.is_equality else expression / size <= 0)
        else:
            slack, sides = elastic(expression / size, item.is_equality)
            objective += cp.sum(cp.multiply(weights.penalties[k] * size, slack))
            soft += sides
    for variable, box in form.region.boxes.items():
        firm += box_constraints(leaders[variable], box, 1.0 if units is None else units[variable])
    for distance, radius in form.region.balls:
        weighted = cp.multiply(
            distance.weights / np.where(radius > 0, radius, 1.0), leaders[distance.variable] - distance.centre
        )
        size = cp.norm1(weighted) if distance.kind == "l1" else cp.pnorm(weighted, 2, axis=distance.axis)
        firm.append(size <= (np.ravel(radius > 0) if radius.ndim else radius > 0).astype(float))
    goal = cp.Minimize(objective if units is None else objective / weights.worth)
    return StepProgram(sound_problem(goal, [*soft, *firm, *cones, *links]), leaders, terms, expressions)


def box_constraints(expression: cp.Expression, box: Box, unit: Array | float) -> list[cp.Constraint]:
    """Return the box's finite sides as constraints, each divided by `unit`."""
    if box.is_free:
        return []
    flat = cp.vec(expression / unit, order="C")
    lower, upper = (np.broadcast_to(end / unit, expression.shape).ravel() for end in box)
    fixed = lower == upper
    sides = [
        (fixed, lower, operator.eq),
        (np.isfinite(lower) & ~fixed, lower, operator.ge),
        (np.isfinite(upper) & ~fixed, upper, operator.le),
    ]
    return [relate(flat[np.flatnonzero(mask)], end[mask]) for mask, end, relate in sides if mask.any()]


class _Projection:
    """Steps without outputs differ only in their slope and proximal term, so cvxpy compiles them once."""

    def __init__(self, first: Iterate, weights: Weights, units: Point) -> None:
        self._origin = first.leader
        self._pulls = {v: (cp.Parameter(v.shape), cp.Parameter(v.shape, nonneg=True)) for v in self._origin}
        self._program = step_program(first, weights, units, pulls=self._pulls)

    def at(self, iterate: Iterate, weights: Weights) -> StepProgram:
        """Return the step at `iterate`, up to a constant."""
        for v, (slope, curvature) in self._pulls.items():
            stiffness = np.broadcast_to(weights.proximal * weights.metric[v], v.shape)
            slope.value = iterate.slope.get(v, 0.0) - stiffness * (iterate.leader[v] - self._origin[v])
            curvature.value = stiffness / 2
        return self._program


class GeneralStepper:
    """Steps through cvxpy: to the named solver, else to a warm-started OSQP for a QP, else to Clarabel."""

    def __init__(self, model: Model, solver: str | None) -> None:
        self.model, self.solver = model, solver
        self._is_named = solver is not None
        self._osqp = WarmOSQP()
        self._units: Point | None = None
        self._projection: _Projection | None = None

    def step(self, iterate: Iterate, weights: Weights, seconds: float | None = None) -> Step | None:
        """Solve the step at `iterate`; None means that the leader's own convex constraints admit no point."""
        if self._units is None:
            self._units = step_units(self.model, weights)
            size = sum(variable.size for variable in iterate.leader)
            if size <= _MOST_PARAMETERS and weights.proximal and not dense_outputs(self.model):
                self._projection = _Projection(iterate, weights, self._units)
        if self._is_named and self.solver == "OSQP" and any(item.is_soft for item in self.model.requirements):
            # OSQP is many times quicker with no slacks. The step is the same if no price tops its penalty.
            program = step_program(iterate, weights, self._units, hard=True)
            if self._solve(program.problem, seconds) == cp.OPTIMAL:
                duals = [np.asarray(side.dual_value) for side in program.problem.constraints]
                step = self._read(program, iterate, weights, duals)
                if all(
                    np.all(abs(m) <= mu) for m, mu in zip(step.multipliers, weights.penalties, strict=True)
                ):
                    return step
        if self._projection is None:
            program = step_program(iterate, weights, self._units)
        else:
            program = self._projection.at(iterate, weights)
        status = self._solve(program.problem, seconds)
        if status == cp.INFEASIBLE and not any(map(self.model.form.involves_model, self.model.cones)):
            return None
        if status not in SOLVED:
            raise SolverError(
                f"{self.solver} ended a step with the status {status!r}. "
                "Rescale the problem, or name another solver=."
            )
        sides = iter(program.problem.constraints)
        duals = [
            multiplier_of(item, sides) if item.is_soft else np.zeros(()) for item in self.model.requirements
        ]
        return self._read(program, iterate, weights, duals)

    def _read(self, program: StepProgram, iterate: Iterate, weights: Weights, duals: list[Array]) -> Step:
        multipliers = [
            weights.worth
            * np.reshape(dual, item.expression.shape)
            / (iterate.size_of(item.expression) if item.is_goal else 1.0)
            if item.is_soft
            else np.zeros(item.expression.shape)
            for item, dual in zip(self.model.requirements, duals, strict=False)
        ]
        return Step(without_dust(self.model.form, program.point()), *program.parts(), multipliers)

    def _solve(self, problem: cp.Problem, seconds: float | None) -> str:
        if not self._is_named and self.solver is None:
            self.solver = "OSQP" if problem.is_qp() else "CLARABEL"
        if self.solver == "OSQP":
            status = self._osqp.solve(problem, seconds, patient=self._is_named)
            if self._is_named or status == cp.OPTIMAL:
                return status
            # A first-order method that has stalled once will stall on the next steps too.
            self.solver = "CLARABEL"
        return solve_accurately(problem, str(self.solver), seconds, canon_backend=BACKEND)


def step_units(model: Model, weights: Weights) -> Point:
    """A length for each variable at which the step's quadratic terms are worth about the objective."""
    curvature = {v: a + weights.proximal * weights.metric[v] for v, a in model.curvature.items()}
    return {v: np.sqrt(weights.worth / np.where(a > 0, a, weights.worth)) for v, a in curvature.items()}
