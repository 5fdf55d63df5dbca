"""Let a local method count on the leader's choice among a follower's ties.

A derivative follows one arbitrary optimal response, so descent can stop where the leader's own choice would
still improve. A follower that also minimises a little of the leader's risk, and of the excess in its goals,
makes that choice by itself. `test_ties_go_to_the_leader` fails without this.
"""

from dataclasses import replace
from typing import Any

import cvxpy as cp

from bilevel.arrays import Point
from bilevel.errors import InputError
from bilevel.expressions.nodes import holds
from bilevel.expressions.regions import read_relation
from bilevel.followers.argmin import as_argmin
from bilevel.followers.base import Follower
from bilevel.methods.base import Method, Proposal, Run
from bilevel.modelling.evaluation import evaluate
from bilevel.modelling.form import Form
from bilevel.modelling.responses import Responses
from bilevel.result import relative_gap


def breaking_ties(method: Method) -> Method:
    """Return the method, run once more with ties broken for the leader if they matter where it ends."""

    def solve(form: Form, run: Run, options: Any) -> Proposal:
        first = method.solve(form, run, options)
        if not first.point or run.expired or not any(map(as_argmin, form.followers)):
            return first
        point = {variable: first.point[variable] for variable in form.leaders}
        if (optimistic := _optimistic_form(form, point, run.gap_tolerance)) is None:
            return first
        second = method.solve(optimistic, run.silent(point), options)
        if second.point is None:
            return first
        before, after = evaluate(form, point), evaluate(form, second.point)
        is_better = after.feasible and (not before.feasible or form.sense * (after.value - before.value) < 0)
        return second if is_better else first

    return replace(method, solve=solve)


def _optimistic_form(form: Form, point: Point, tolerance: float) -> Form | None:
    """Return the problem with ties broken for the leader; None if that gains nothing or is not convex."""
    try:
        fresh = Responses(form, point)
        pairs = zip(form.followers, fresh.parts, strict=True)
        if all(follower.optimal_set(fresh.point, response) is None for follower, response in pairs):
            return None
        if (
            not form.goals
            and relative_gap(form.risk_at(fresh.point), evaluate(form, point).risk) <= tolerance
        ):
            return None
        return replace(form, followers=tuple(_tie_breaking(form, f, fresh.point) for f in form.followers))
    except InputError:
        return None


def _tie_breaking(form: Form, follower: Follower, point: Point) -> Follower:
    if (argmin := as_argmin(follower)) is None or len(argmin.variables) > len(argmin.decisions):
        return follower
    others = {variable.id for variable in form.model_variables} - {
        variable.id for variable in argmin.decisions
    }
    risk = sum(
        (term.scaled() for term in form.risk_terms if not holds(term.expression, others)), cp.Constant(0)
    )
    relations = filter(None, map(read_relation, form.goals))
    excesses = [cp.sum(side) for side, is_equality in relations if not (is_equality or holds(side, others))]
    return argmin.breaking_ties_by([risk, *excesses], point)
