"""The leader's choice among a follower's equally good responses."""

from collections.abc import Mapping

import cvxpy as cp

from bilevel.arrays import Array, Point
from bilevel.expressions.rewriting import freeze_parameters, sound_problem, substitute
from bilevel.expressions.values import current_values
from bilevel.followers.base import Follower, Response
from bilevel.modelling.form import Form
from bilevel.solvers.calls import SOLVED, solve_accurately


def optimistic_choice(
    form: Form, point: Mapping[cp.Variable, Array], fresh: Mapping[Follower, Response], tolerance: float
) -> Point:
    """Return the optimal responses of the followers in `fresh` that suit the leader best.

    The result is empty where there are no ties, or the leader's choice is not a convex problem.
    """
    feeding = {variable.id for follower in form.followers for variable in follower.inputs}
    sets = {
        follower: constraints
        for follower, response in fresh.items()
        if feeding.isdisjoint(variable.id for variable in follower.variables)
        and (constraints := follower.optimal_set(point, response)) is not None
    }
    if not sets:
        return {}
    # Stand-ins keep the solve from writing to the user's variables.
    stand_ins = {v: cp.Variable(v.shape) for follower in sets for v in follower.variables}
    swap = {**point, **stand_ins}
    constraints = [*form.goals, *(item for items in sets.values() for item in items)]
    problem = sound_problem(
        cp.Minimize(freeze_parameters(substitute(form.objective, swap))),
        [freeze_parameters(substitute(item, swap)) for item in constraints],
    )
    if not problem.is_dcp() or solve_accurately(problem) not in SOLVED:
        return {}
    found = current_values(stand_ins.values())
    proposed = {**point, **{v: found[twin] for v, twin in stand_ins.items() if twin in found}}
    chosen: Point = {}
    for follower in sets:
        chosen |= follower.accept(proposed, fresh[follower], tolerance) or {}
    return chosen
