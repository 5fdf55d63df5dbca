"""Grade a point by solving the followers afresh. Every method's answer goes through here."""

from collections.abc import Mapping

import cvxpy as cp
import numpy as np

from bilevel.arrays import Array, Point, accumulate, unflatten
from bilevel.errors import NoResponseError
from bilevel.expressions.regions import read_relation
from bilevel.expressions.terms import vanishing_parts
from bilevel.expressions.values import value_at
from bilevel.followers.base import Follower, Response
from bilevel.modelling.form import Form, total
from bilevel.modelling.ties import optimistic_choice
from bilevel.modelling.violations import attribute_violation, largest_change, natural_size, violation
from bilevel.result import Evaluation

#: The relative violation up to which a constraint counts as met.
FEASIBILITY_TOLERANCE = 1e-6
#: A risk counts as 0 if moving the model by this share of its scale changes it by as much as it is.
_VANISHING_MOVE = 1e-7
#: Without data to go by, a follower's scale is its value, which may be all offset. Only rounding is 0 then.
_WITHOUT_DATA = 1e-5


def evaluate(
    form: Form, given: Mapping[cp.Variable, Array], tolerance: float = FEASIBILITY_TOLERANCE
) -> Evaluation:
    """Grade `given`, which has every leader variable and may propose responses for optimistic followers."""
    point = dict(given)
    scales = {v: np.broadcast_to(size, v.shape) for v, size in form.offset_sizes.items()}
    fresh: dict[Follower, Response] = {}
    open_to_choice, reasons = [], []
    for follower in form.followers:
        try:
            response = fresh[follower] = follower.respond(point)
        except NoResponseError as error:
            leader_point = {variable: given[variable] for variable in form.leaders}
            return Evaluation(np.nan, np.nan, np.nan, {}, {}, (str(error),), leader_point)
        accepted = follower.accept(point, response, tolerance) if follower.is_optimistic else None
        point.update(response.values if accepted is None else accepted)
        scales.update(unflatten(form.scale_of(response), follower.variables))
        if accepted is None and form.is_cyclic:
            reasons.append(
                f"The values given for {follower.name} are not its best response to the other followers."
            )
        elif accepted is None and follower.is_optimistic:
            open_to_choice.append(follower)
    point.update(optimistic_choice(form, point, {f: fresh[f] for f in open_to_choice}, tolerance))

    own, goals = _limit_violations(form, point, scales, {}), _goal_violations(form, point, scales, {})
    on_leaders = [*own.values(), *(goals.values() if any(map(form.involves_leader, form.goals)) else ())]
    if any(0 < size <= tolerance for size in on_leaders):
        units = _leader_units(form, fresh)
        own, goals = (
            _limit_violations(form, point, scales, units),
            _goal_violations(form, point, scales, units),
        )
    violations = own | goals
    reasons += [
        f"It violates {name} by {size:.2g}, relatively."
        for name, size in violations.items()
        if size > tolerance
    ]
    reasons += [
        f"The data do not determine the goal: {response.describe_undetermined()}."
        for follower, response in fresh.items()
        if not determines_goal(form, follower, response, point)
    ]
    risk, effort = total(form.risk_terms, point), total(form.effort_terms, point) + form.constant
    if not np.isfinite(risk + effort):
        reasons.append("The objective is not finite here.")
    residuals = {
        "constraints": max(own.values(), default=0.0),
        "goals": max(goals.values(), default=0.0),
        "follower": max((response.residual for response in fresh.values()), default=0.0),
    }
    value = form.sense * (risk + effort) + 0.0
    return Evaluation(value, risk, effort, violations, residuals, tuple(reasons), point, scales)


def _limit_violations(form: Form, point: Point, scales: Point, units: Point) -> dict[str, float]:
    found = {
        f"the bounds and type of {v.name()}": attribute_violation(form, v, point, units.get(v, 1.0))
        for v in form.leaders
    }
    for distance, radius in form.region.balls:
        unit = np.min(units.get(distance.variable, 1.0))
        excess = (distance.groups(point[distance.variable]) - radius) / np.where(radius > 0, radius, unit)
        found[_numbered(f"the budget on the {distance}", found)] = float(np.max(excess, initial=0.0))
    for limit in (*form.region.others, *form.statements):
        found[_numbered(_describe(limit, "a constraint"), found)] = violation(limit, point, scales, units)
    return found


def _goal_violations(form: Form, point: Point, scales: Point, units: Point) -> dict[str, float]:
    found: dict[str, float] = {}
    for goal in form.goals:
        found[_numbered(_describe(goal, "a goal"), found)] = violation(goal, point, scales, units)
    return found


def _leader_units(form: Form, responses: Mapping[Follower, Response]) -> Point:
    """Return a unit for each leader entry: 1, or less if a smaller move shifts a follower by its scale."""
    effects: Point = {}
    for response in responses.values():
        weights = np.random.default_rng(0).uniform(0.5, 1, len(response.theta)) / response.scale()
        accumulate(effects, {v: np.abs(effect) for v, effect in response.pull(weights).items()})
    return {v: 1 / np.fmax(effects[v], 1.0) for v in form.leaders if v in effects}


def reaches_floor(form: Form, found: Evaluation) -> bool:
    """Whether each term is as low as its sign allows: the effort to rounding, the risk as a goal would be."""
    if not (np.isfinite(form.floor) and found.effort - form.floor <= 1e-14 * abs(form.floor)):
        return False
    point, scales = found.solution, {**found.scales, **{v: np.zeros(()) for v in form.leaders}}
    for follower in (f for f in form.with_learners.followers if not f.training_rows):
        scales |= {v: _WITHOUT_DATA * scales[v] for v in follower.variables}
    return all(
        np.all(abs(value_at(part, point)) <= largest_change(part, point, scales, _VANISHING_MOVE))
        for _, term in form.risk_terms
        for part in vanishing_parts(term)
    )


def determines_goal(
    form: Form, follower: Follower, response: Response, point: Mapping[cp.Variable, Array]
) -> bool:
    """Whether the risk and the goals stay put when θ moves in the directions that the data leave free."""
    if follower.is_optimistic or not (free := response.undetermined()).size:
        return True
    watched = [term.expression for term in form.risk_terms]
    for goal in form.goals:
        watched += goal.args if (relation := read_relation(goal)) is None else [relation.expression]
    scale = np.maximum(response.scale(), np.abs(response.theta))
    scales = unflatten(scale, follower.variables)
    free = free / np.max(np.abs(free) / scale[:, None], axis=0)
    # A generic mix finds any direction that matters. Both signs are tried, for one-sided terms.
    mix = free @ np.random.default_rng(0).uniform(0.5, 1, free.shape[1])
    for expression in watched:
        here, size = value_at(expression, point), natural_size(expression, point, scales)
        for step in (mix, -mix):
            moved = {**point, **unflatten(response.theta + step, follower.variables)}
            if np.any(np.abs(value_at(expression, moved) - here) > 1e-8 * (size + np.abs(here))):
                return False
    return True


def _describe(constraint: cp.Constraint, kind: str) -> str:
    label = getattr(constraint, "label", None)
    names = (
        ", ".join(leaf.name() for leaf in constraint.variables() or constraint.parameters()) or "constants"
    )
    return repr(label) if label else f"{kind} on {names}"


def _numbered(name: str, taken: Mapping[str, float]) -> str:
    return f"{name} (number {len(taken) + 1})" if name in taken else name
