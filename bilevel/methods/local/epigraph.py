"""Read `minimise s subject to |X - X0| <= s` as the largest change, which has fast steps."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import cvxpy as cp
import numpy as np

from bilevel.arrays import Point
from bilevel.expressions.atoms import Inequality
from bilevel.expressions.nodes import holds
from bilevel.expressions.regions import read_box
from bilevel.expressions.rewriting import freeze_parameters, substitute
from bilevel.expressions.terms import Term, split_terms
from bilevel.expressions.values import value_at
from bilevel.methods.base import Proposal, Run
from bilevel.methods.local.steps.efforts import read_effort
from bilevel.modelling.form import Form

Solve = Callable[[Form, Run, Any], Proposal]


def without_epigraph(solve: Solve) -> Solve:
    """Return `solve`, with such a variable s replaced by the maximum that it bounds."""

    def solve_smaller(form: Form, run: Run, options: Any) -> Proposal:
        if (found := _read_epigraph(form)) is None:
            return solve(form, run, options)
        s, largest = found
        smaller = replace(
            form,
            objective=substitute(form.objective, {s: largest}),
            leaders=tuple(v for v in form.leaders if v is not s),
            limits=tuple(limit for limit in form.limits if not holds(limit, {s.id})),
        )

        def completed(point: Point | None) -> Point | None:
            return point and point | {s: value_at(largest, point)}

        given, run.start = run.start, {v: run.start[v] for v in smaller.leaders}
        try:
            proposal = solve(smaller, run, options)
        finally:
            run.start, run.best, run.latest = given, completed(run.best), completed(run.latest)
        return replace(proposal, point=completed(proposal.point))

    return solve_smaller


def _read_epigraph(form: Form) -> tuple[cp.Variable, cp.Expression] | None:
    """Find a scalar that has a price, bounds a largest change from above, and does nothing else."""
    for s in (v for v, slope in form.effort.slopes.items() if v.shape == () and slope > 0):
        limits = [limit for limit in form.limits if holds(limit, {s.id}) and read_box(limit) is None]
        others = [term.expression for term in split_terms(form.objective)[0] if term.expression is not s]
        others += [*form.goals, *(v for follower in form.followers for v in follower.inputs)]
        lower, upper = form.region.boxes[s]
        is_free = lower <= 0 and upper == np.inf and s not in form.narrowed
        if not is_free or len(limits) != 1 or any(holds(node, {s.id}) for node in others):
            continue
        if isinstance(limit := freeze_parameters(limits[0]), Inequality) and limit.args[1] is s:
            largest = cp.max(limit.args[0])
            if not holds(largest, {s.id}) and read_effort(Term(1.0, largest)) is not None:
                return s, largest
    return None
