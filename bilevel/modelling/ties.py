"""The leader's choice among a follower's equally good responses."""

from collections.abc import Iterable, Mapping

import cvxpy as cp

from bilevel.arrays import Array, Point
from bilevel.expressions.nodes import holds
from bilevel.expressions.rewriting import freeze_parameters, sound_problem, substitute
from bilevel.expressions.values import current_values
from bilevel.followers.base import Follower, Response
from bilevel.modelling.form import Form
from bilevel.solvers import Verdict, solve


class Ties:
    """The optimal responses, at one leader point, of those followers in `fresh` that have several.

    Attributes:
        sets: The constraints on each such follower's variables. One that feeds another is left out.
        variables: Those followers' variables.
    """

    def __init__(
        self, form: Form, point: Mapping[cp.Variable, Array], fresh: Mapping[Follower, Response]
    ) -> None:
        feeding = {variable.id for follower in form.followers for variable in follower.inputs}
        self.point = point
        self.sets = {
            follower: constraints
            for follower, response in fresh.items()
            if feeding.isdisjoint(variable.id for variable in follower.variables)
            and (constraints := follower.optimal_set(point, response)) is not None
        }
        self.variables = [variable for follower in self.sets for variable in follower.variables]

    def minimise(
        self, objective: cp.Expression, rules: Iterable[cp.Constraint] = ()
    ) -> tuple[Verdict, Point]:
        """Return how the solve ended, and the point with the best responses. What is not convex fails."""
        # Stand-ins keep the solve from writing to the user's variables.
        stand_ins = {variable: cp.Variable(variable.shape) for variable in self.variables}
        swap = {**self.point, **stand_ins}
        constraints = [*rules, *(item for items in self.sets.values() for item in items)]
        problem = sound_problem(
            cp.Minimize(freeze_parameters(substitute(objective, swap))),
            [freeze_parameters(substitute(item, swap)) for item in constraints],
        )
        status = solve(problem).status if problem.is_dcp() else Verdict.FAILED
        found = current_values(stand_ins.values())
        return status, {**self.point, **{v: found[twin] for v, twin in stand_ins.items() if twin in found}}


def optimistic_choice(
    form: Form, point: Mapping[cp.Variable, Array], fresh: Mapping[Follower, Response], tolerance: float
) -> Point:
    """Return the optimal responses of the followers in `fresh` that suit the leader best.

    The result is empty where there are no ties, or the leader's choice is not a convex problem.
    """
    ties = Ties(form, point, fresh)
    if not ties.sets:
        return {}
    # A goal on the other variables is judged later. Its rounding must not make this problem infeasible.
    own = {variable.id for variable in ties.variables}
    status, proposed = ties.minimise(form.objective, [goal for goal in form.goals if holds(goal, own)])
    chosen: Point = {}
    for follower in ties.sets if status == Verdict.SOLVED else ():
        chosen |= follower.accept(proposed, fresh[follower], tolerance) or {}
    return chosen
