"""Meet the goals exactly, where a follower's kinks keep linearised steps from doing so.

An attack on an SVM leaves many rows at the margin, and there the fit changes piece at every move. But with θ
and the multipliers held fixed, the KKT conditions are linear in the data, so the cheapest data that give
a nearby θ which meets the goals solve one convex program.
"""

from typing import Any

import cvxpy as cp
import numpy as np

from bilevel.arrays import Point, unflatten
from bilevel.expressions.derivatives import gradient_at
from bilevel.expressions.regions import read_relation
from bilevel.expressions.rewriting import freeze_parameters, sound_problem, substitute, walk
from bilevel.expressions.terms import Term
from bilevel.expressions.values import current_values, value_at
from bilevel.methods.local.steps.general import BACKEND, MOST_VARIABLES, box_constraints
from bilevel.methods.local.steps.sparsity import round_small_changes
from bilevel.modelling.responses import Responses
from bilevel.modelling.start import into_region
from bilevel.solvers import solve

#: A multiplier under this share of the largest is rounding.
_INACTIVE = 1e-9


def repair(responses: Responses, seconds: float | None) -> Point | None:
    """Return the cheapest leader point, within the limits, that keeps the followers' multipliers and θ.

    θ is first projected onto the goals, so `responses` may be those of smoothed followers.
    None means that there is no such point, or that the program is not convex or is too large.
    """
    form, leader = responses.form, responses.leader_point
    if sum(v.size for v in form.leaders) > MOST_VARIABLES or (theta := _nearest_goal(responses)) is None:
        return None
    systems = [follower.kkt() for follower in form.followers]
    values = dict(responses.point)
    for system in systems:
        values |= system.complete(leader)
    equations = [
        equation.expression for system in systems for equation in (*system.stationarity, *system.equalities)
    ]
    pairs = [pair for system in systems for pair in system.pairs]

    # Whatever multiplies a leader variable is held, with the multipliers. Slacks stay free.
    nodes = (node for root in (*equations, *(pair.slack for pair in pairs)) for node in walk(root))
    factors = [node for node in nodes if not node.is_affine() and all(arg.is_affine() for arg in node.args)]
    held = {v.id for node in (*factors, *(pair.multiplier for pair in pairs)) for v in node.variables()}
    held -= {variable.id for variable in form.leaders}
    swap: dict[Any, Any] = {
        v: value if v.id in held else cp.Variable(v.shape) for v, value in values.items()
    } | theta
    moves = {v: swap[v] for v in form.leaders}
    swap |= {v: leader[v] + move for v, move in moves.items()}

    def fixed(node: Any) -> Any:
        return freeze_parameters(substitute(node, swap))

    constraints = [fixed(equation) == 0 for equation in equations]
    constraints += [fixed(c) for c in (*form.limits, *form.goals) if form.involves_leader(c)]
    for pair in pairs:
        multiplier = np.ravel(value_at(pair.multiplier, values))
        binds, slack = multiplier > _INACTIVE * multiplier.max(), cp.vec(fixed(pair.slack), order="C")
        constraints += [slack[np.flatnonzero(binds)] == 0] if binds.any() else []
        constraints += [] if binds.all() else [slack[np.flatnonzero(~binds)] >= 0]
    for variable, box in form.region.boxes.items():
        constraints += box_constraints(swap[variable], box)
    terms = [Term(weight, fixed(expression)) for weight, expression in form.effort_terms]
    cost = sum(term.scaled() for term in terms if term.is_convex)
    problem = sound_problem(cp.Minimize(cost), [c for c in constraints if c.variables()])
    if not (problem.is_dcp() and solve(problem, seconds=seconds, canon_backend=BACKEND).is_solved):
        return None
    found = {move: np.zeros(move.shape) for move in moves.values()} | current_values(moves.values())
    return into_region(form, round_small_changes(form, {v: value_at(swap[v], found) for v in form.leaders}))


def _nearest_goal(responses: Responses) -> Point | None:
    """Project the followers' values onto the goals, in their natural units."""
    form, point = responses.form, responses.point
    scales = unflatten(responses.scale(), form.model_variables)
    used = {variable.id for goal in form.goals for variable in goal.variables()}
    moves = {v: cp.Variable(v.shape) for v in form.model_variables if v.id in used}
    moved = {v: point[v] + cp.multiply(scales[v], move) for v, move in moves.items()}
    goals = [freeze_parameters(substitute(goal, responses.leader_point | moved)) for goal in form.goals]
    still = {move: np.zeros(move.shape) for move in moves.values()}
    goals = [goal if goal.is_dcp() else _linearised(goal, still) for goal in goals]
    problem = sound_problem(cp.Minimize(sum(cp.sum_squares(move) for move in moves.values())), goals)
    if moves and not (problem.is_dcp() and solve(problem).is_solved):
        return None
    return {
        variable: value_at(expression, current_values(moves.values()))
        for variable, expression in moved.items()
    }


def _linearised(goal: cp.Constraint, origin: Point) -> cp.Constraint:
    """Return a goal's tangent where its variables are 0. It implies a goal such as `loss >= level`."""
    if (relation := read_relation(goal)) is None:
        return goal
    expression, entries = relation.expression, []
    for unit, level in zip(np.eye(expression.size), value_at(expression, origin).flat, strict=True):
        slopes = gradient_at(expression, origin, unit.reshape(expression.shape))
        entries.append(sum((cp.sum(cp.multiply(slope, v)) for v, slope in slopes.items()), level))
    return cp.hstack(entries) == 0 if relation.is_equality else cp.hstack(entries) <= 0
