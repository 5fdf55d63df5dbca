"""Let a local method count on the leader's choice among a follower's ties.

A derivative follows one arbitrary optimal response, so descent can stop where the leader's own choice would
still improve. A follower that also minimises a little of the leader's risk, and of the excess in its goals,
makes that choice by itself.
"""

from dataclasses import replace
from typing import Any

import cvxpy as cp
import numpy as np

from bilevel.arrays import Point, flatten
from bilevel.errors import InputError
from bilevel.expressions.derivatives import gradient_at
from bilevel.expressions.nodes import holds
from bilevel.expressions.regions import read_relation
from bilevel.followers.argmin import Argmin
from bilevel.followers.argmin.response import ArgminResponse
from bilevel.followers.base import Follower, Response
from bilevel.methods.base import Method, Proposal, Run
from bilevel.modelling.evaluation import evaluate
from bilevel.modelling.form import Form
from bilevel.modelling.responses import Responses
from bilevel.result import relative_gap

#: The slope of each of the leader's wishes in the follower's objective, relative to its own slopes.
_SYMPATHY = 1e-5


def breaking_ties(method: Method) -> Method:
    """Return the method, run once more with sympathetic followers if ties matter where it ends."""

    def solve(form: Form, run: Run, options: Any) -> Proposal:
        first = method.solve(form, run, options)
        if first.point is None or run.expired or not any(isinstance(f, Argmin) for f in form.followers):
            return first
        point = {variable: first.point[variable] for variable in form.leaders}
        if (kinder := _sympathetic_form(form, point)) is None:
            return first
        second = method.solve(kinder, run.silent(point), options)
        if second.point is None:
            return first
        before, after = evaluate(form, point), evaluate(form, second.point)
        is_better = after.feasible and (not before.feasible or form.sense * (after.value - before.value) < 0)
        return second if is_better else first

    return replace(method, solve=solve)


def _sympathetic_form(form: Form, point: Point) -> Form | None:
    """Return the problem with ties broken for the leader; None if that gains nothing or is not convex."""
    try:
        fresh = Responses(form, point)
        pairs = list(zip(form.followers, fresh.parts, strict=True))
        if all(follower.optimal_set(fresh.point, response) is None for follower, response in pairs):
            return None
        if not form.goals and relative_gap(form.risk_at(fresh.point), evaluate(form, point).risk) <= 1e-6:
            return None
        return replace(form, followers=tuple(_sympathetic(form, *pair, fresh.point) for pair in pairs))
    except InputError:
        return None


def _sympathetic(form: Form, follower: Follower, response: Response, point: Point) -> Follower:
    if not (isinstance(follower, Argmin) and isinstance(response, ArgminResponse)) or response.duals:
        return follower
    own = {variable.id for variable in follower.decisions}
    others = {variable.id for variable in form.model_variables} - own
    relations = filter(None, map(read_relation, form.goals))
    wishes = [
        sum((term.scaled() for term in form.risk_terms if not holds(term.expression, others)), cp.Constant(0))
    ]
    wishes += [
        cp.sum(excess) for excess, is_equality in relations if not (is_equality or holds(excess, others))
    ]
    cost = follower.cost
    for wish in wishes:
        if slope := np.abs(
            flatten(gradient_at(wish, point, wrt=follower.decisions), follower.decisions)
        ).max():
            cost = cost + _SYMPATHY * response.instance.cost / slope * wish
    objective = cp.Minimize(cost)
    return Argmin(objective, follower.constraints, variables=follower.decisions, name=follower.name)
