"""Two variations on a bilevel problem that show what its definition means."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np

from bilevel.arrays import Point
from bilevel.errors import DataError, MethodError, NoResponseError, SolverError
from bilevel.expressions.regions import attribute_box, read_relation
from bilevel.expressions.values import current_values, value_at
from bilevel.followers.argmin import as_argmin
from bilevel.methods.base import Run
from bilevel.methods.checking import checked_result
from bilevel.methods.exact import global_
from bilevel.modelling.evaluation import FEASIBILITY_TOLERANCE
from bilevel.modelling.form import Form
from bilevel.modelling.reformulation.export import in_own_sense
from bilevel.modelling.start import read_point
from bilevel.modelling.violations import attribute_violation, violation
from bilevel.problem import Problem
from bilevel.result import Status

__all__ = ["WorstCase", "pessimistic", "relaxation"]


class WorstCase(NamedTuple):
    """What the leader can count on if the followers break their ties against it.

    Attributes:
        value: The worst objective over the followers' optimal responses; infinite if there is no worst.
        solution: The leader's point and responses that give it; the point alone if `value` is infinite.
        violated: The leader's constraints that some optimal response breaks. A pessimist may choose the point
            only if there are none.
    """

    value: float
    solution: Point
    violated: tuple[cp.Constraint, ...]


def relaxation(problem: Problem) -> cp.Problem:
    """Return the high-point relaxation: the followers' constraints stay, and their optimality is dropped.

    The leader then chooses for everyone, so the value bounds the true one, and the point is seldom one that a
    follower would accept. The result is a plain cvxpy problem in the same variables.
    """
    form = problem.normal_form()
    return in_own_sense(
        form, [item for f in form.followers if (inner := as_argmin(f)) for item in inner.constraints]
    )


def pessimistic(problem: Problem, point: Mapping[cp.Variable, Any] | None = None) -> WorstCase:
    """Return the worst that ties can do to the leader at `point`; by default, at the current values.

    `Problem.evaluate` gives the best. The worst of a convex objective is found by `method="global"`, so a
    follower that has ties here must be one that it takes. No variable's `.value` changes.
    """
    form = problem.normal_form()
    given = {} if point is None else read_point(form, point, "The point")
    given |= current_values((variable for variable in form.leaders if variable not in given), required=True)
    known = {variable: np.array(given[variable]) for variable in form.leaders}
    free = replace(form, limits=(), goals=())
    for variable in form.leaders:
        if attribute_violation(free, variable, known) > FEASIBILITY_TOLERANCE:
            raise DataError(f"The point breaks the bounds or type of {variable.name()}. Keep within them.")
        known[variable] = free.region.boxes[variable].clip(known[variable])
    undecided = []
    for follower in form.followers:
        response = follower.respond(known) if all(variable in known for variable in follower.inputs) else None
        if response is not None and follower.optimal_set(known, response) is None:
            known |= {v: attribute_box(v).clip(value) for v, value in response.values.items()}
        else:
            undecided.append(follower)
    ties = replace(free, followers=tuple(undecided), leaders=tuple(known)).fixing(known)
    value, solution = _greatest(ties, form.objective, known)
    violated = tuple(item for item in (*form.limits, *form.goals) if _can_break(ties, item, known))
    return WorstCase(form.sense * value + 0.0, solution, violated)


def _can_break(ties: Form, constraint: cp.Constraint, known: Point) -> bool:
    if not ties.involves_model(constraint):
        return violation(constraint, known, {}) > FEASIBILITY_TOLERANCE
    if (relation := read_relation(constraint)) is None:
        raise MethodError(
            f"Ties cannot be held against a {type(constraint).__name__}. Write it with <= or ==."
        )
    excess = cp.abs(relation.expression) if relation.is_equality else relation.expression
    value, worst = _greatest(ties, cp.max(excess), known)
    return value == np.inf or violation(constraint, worst, {}) > FEASIBILITY_TOLERANCE


def _greatest(ties: Form, expression: cp.Expression, known: Point) -> tuple[float, Point]:
    """Maximise over the optimal responses of the followers in `ties`, whose leaders are held at `known`."""
    if not ties.followers:
        return value_at(expression, known).item(), known
    form, run = replace(ties, sense=-1, objective=-expression), Run(known)
    if (obstacle := global_.obstacle(form)) is not None:
        raise MethodError(
            f"The worst of the followers' ties cannot be found: {obstacle}. Use evaluate() for the best."
        )
    result = checked_result(form, run, global_.solve(form, run, global_.GlobalOptions()), "global", 0.0)
    if result.status == Status.INFEASIBLE:
        raise NoResponseError("The followers have no joint response at this point. Choose another.")
    if result.value is None or result.status not in (Status.OPTIMAL, Status.UNBOUNDED):
        raise SolverError(" ".join(("The worst of the followers' ties was not proved.", *result.notes)))
    return result.value, known | dict(result.solution)
