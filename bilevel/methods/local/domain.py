"""Keep a local method where the followers are feasible.

A derivative says nothing about where a follower's feasible set runs out. So the leader gets a copy of the
follower's variables that must meet the follower's constraints, which it can just where they are feasible.
"""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import cvxpy as cp
import numpy as np

from bilevel.arrays import Point
from bilevel.errors import NoResponseError
from bilevel.expressions.convexity.epigraphs import domain_edges
from bilevel.expressions.regions import STRUCTURES
from bilevel.expressions.rewriting import freeze_parameters, sound_problem, substitute
from bilevel.expressions.values import current_values, value_at
from bilevel.followers.argmin import Argmin, as_argmin
from bilevel.followers.argmin.attributes import box_constraints
from bilevel.methods.base import Method, Proposal, Run
from bilevel.methods.handwritten import leader_part
from bilevel.modelling.form import Form
from bilevel.modelling.responses import Responses
from bilevel.modelling.start import into_region
from bilevel.result import Status
from bilevel.solvers import Verdict, solve

#: A follower with more entries is first tested for being feasible everywhere.
_SMALL = 50
#: How many starts are tried where the followers have no solution at the first, as in
#: `test_a_follower_that_is_unbounded_at_the_start`.
_STARTS = 20


def inside_domains(method: Method) -> Method:
    """Return the method, started where each `Argmin` has a solution and kept where it is feasible."""

    def obstacle(form: Form) -> str | None:
        return None if _only_chooses(form) else method.obstacle(form)

    def search(form: Form, run: Run, options: Any) -> Proposal:
        if _only_chooses(form):
            return Proposal(
                Status.FEASIBLE, {}, notes=("The leader has no variable: it only chooses among ties.",)
            )
        if not any(map(as_argmin, form.followers)):
            return method.solve(form, run, options)
        wider, given = _with_copies(form, run.start), run.start
        status, start = (Verdict.SOLVED, given) if wider is form else _nearest(wider, given, run)
        if status == Verdict.INFEASIBLE:
            note = "No point meets both the leader's constraints and the followers'."
            return Proposal(Status.INFEASIBLE, notes=(note,))
        if status != Verdict.SOLVED:
            wider = form
        try:
            run.start = _answered(wider, start, run)
        except NoResponseError as error:
            return Proposal(Status.NOT_FOUND, notes=(f"{error} Pass a start= at which it has a solution.",))
        try:
            proposal = method.solve(wider, run, options)
        finally:
            run.start = given
            run.best, run.latest = leader_part(form, run.best), leader_part(form, run.latest)
        return replace(proposal, point=leader_part(form, proposal.point))

    return replace(method, solve=search, obstacle=obstacle)


def _only_chooses(form: Form) -> bool:
    """Whether there is nothing to move, so that the check of the one point makes the leader's choice."""
    return not (form.leaders or form.is_cyclic) and any(follower.is_optimistic for follower in form.followers)


def _with_copies(form: Form, start: Point) -> Form:
    rules = [rule for f in filter(None, map(as_argmin, form.followers)) for rule in _domain(form, f, start)]
    copies = {v: None for rule in rules for v in rule.variables() if v not in set(form.leaders)}
    return replace(form, leaders=(*form.leaders, *copies), limits=(*form.limits, *rules)) if rules else form


def _answered(form: Form, start: Point, run: Run) -> Point:
    """Return `start`, or else a seeded point around it, at which no follower is infeasible or unbounded.

    One at which every atom has a slope, as a root or a logarithm has not at 0, is preferred
    (`test_the_default_start_avoids_an_infinite_slope`).
    """
    rng, point, first = np.random.default_rng(run.seed), start, None
    edges = [] if run.has_own_start else _edges(form)
    for spread in np.geomspace(0.1, 100, _STARTS):
        with suppress(NoResponseError):
            values = Responses(form, point).point
            if all(np.all(value_at(edge, values) < 0) for edge in edges):
                return point
            first = first or point
        if run.expired:
            break
        moved = {v: x + spread * (1 + np.abs(x)) * rng.normal(size=v.shape) for v, x in start.items()}
        point = _nearest(form, into_region(form, moved), run)[1]
    return first or Responses(form, point).leader_point


def _edges(form: Form) -> list[cp.Expression]:
    roots = [term.expression for term in form.risk_terms]
    roots += [
        root
        for f in filter(None, map(as_argmin, form.followers))
        for root in (f.cost, *f.convex.constraints.values())
    ]
    ids = {variable.id for variable in (*form.leaders, *form.model_variables)}
    return [edge for root in roots for edge in domain_edges(root, ids)]


def _domain(form: Form, follower: Argmin, start: Point) -> list[cp.Constraint]:
    """Return the follower's jointly convex constraints on new variables, if the leader can make them fail."""
    copies = {v: cp.Variable(v.shape, **v.attributes) for v in follower.decisions}
    rules = [freeze_parameters(substitute(item, copies)) for item in follower.convex.constraints.values()]
    rules = [rule for rule in rules if rule.variables() and rule.is_dcp() and not form.involves_model(rule)]
    if not any(form.involves_leader(rule) for rule in rules):
        return []
    # Slack variables make many followers feasible everywhere. Those keep the fast steps.
    rng = np.random.default_rng(0)
    noise = {v: 1e3 * (1 + np.abs(value)) * rng.standard_normal(v.shape) for v, value in start.items()}
    size = sum(variable.size for variable in copies)
    for sign in (1, -1) if size > _SMALL else ():
        far = {v: start[v] + sign * change for v, change in noise.items()}
        if not solve(sound_problem(cp.Minimize(0), [substitute(r, far) for r in rules])).is_solved:
            return rules
    return rules if size <= _SMALL else []


def _nearest(form: Form, start: Point, run: Run) -> tuple[Verdict, Point]:
    """Return `start` with values for the copies, or else the nearest point that meets the convex limits."""
    twins = {v: cp.Variable(v.shape, **{key: v.attributes[key] for key in STRUCTURES}) for v in form.leaders}
    limits = [limit for limit in map(freeze_parameters, form.limits) if limit.is_dcp()]
    for variable, box in form.region.boxes.items():
        limits += box_constraints(variable, *box)
    distance = sum(cp.sum_squares(twins[v] - value) for v, value in start.items())
    for swap, objective in ((twins | start, 0), (twins, distance), (twins, 0)):
        problem = sound_problem(cp.Minimize(objective), [substitute(limit, swap) for limit in limits])
        outcome = solve(problem, seconds=run.seconds_left)
        if outcome.is_solved:
            solved = current_values(twins.values())
            moved = {v: solved[twin] for v, twin in twins.items() if twin in solved}
            return outcome.status, into_region(form, {v: np.zeros(v.shape) for v in twins} | start | moved)
    return outcome.status, start
