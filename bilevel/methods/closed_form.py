r"""The least change to a least-squares learner's responses that meets one linear goal.

The goal is g + a·δ ≤ 0 (or = 0) in the change δ, since the fit is linear in the responses. By Hölder's
inequality, with weights w, the least Σ wδ² is g² / Σ a²/w and the least Σ w|δ| is |g| / max |a|/w.
Source: Mei and Zhu (2015), the Lake Mendota attack.
"""

import numpy as np

from bilevel.expressions.regions import STRUCTURES, read_relation
from bilevel.methods.base import Method, NoOptions, Proposal, Run
from bilevel.methods.local.steps.iterate import Iterate
from bilevel.methods.local.steps.model import StepModel
from bilevel.modelling.form import Form
from bilevel.modelling.preflight import require_determined
from bilevel.modelling.responses import Responses
from bilevel.result import Status

#: The change is lengthened by this share, so that rounding leaves an inequality goal on its right side.
_OVERSHOOT = 1e-12


def obstacle(form: Form) -> str | None:
    """Say how the problem differs from the one case that has a formula."""
    if len(form.followers) != 1 or form.followers[0].is_optimistic or not form.followers[0].is_affine():
        return "it needs one least-squares learner of which only the responses change"
    if form.risk_terms:
        return "the objective has a risk term; it needs the goal as a constraint"
    relation = read_relation(form.goals[0]) if len(form.goals) == 1 else None
    if relation is None or relation.expression.size != 1 or not relation.expression.is_affine():
        return "it needs exactly one scalar, linear goal"
    penalties, slopes, _, others = form.effort
    if len(form.leaders) != 1 or len(penalties) != 1 or slopes or others or penalties[0].axis is not None:
        return "the effort is not one ℓ1 or ℓ2 distance of one variable"
    (variable,) = form.leaders
    if not np.all(penalties[0].weights > 0):
        return f"some entries of {variable.name()} cost no effort"
    is_plain = not form.integers and not any(variable.attributes[name] for name in STRUCTURES)
    if form.limits or not form.region.boxes[variable].is_free or not is_plain:
        return f"{variable.name()} has bounds or constraints"
    return None


def solve(form: Form, run: Run, options: NoOptions) -> Proposal:
    """Apply the formula. Where entries tie in ℓ1, the last one changes."""
    (effort,), model = form.effort.penalties, StepModel(form)
    variable, (goal,) = effort.variable, model.requirements
    centre = np.broadcast_to(effort.centre, variable.shape)
    responses = Responses(form, {variable: centre})
    require_determined(responses)
    (level,), rows = Iterate(model, responses).rows([goal.expression], without_rounding=True)
    shortfall = level if goal.is_equality else max(level, 0.0)
    a, w = rows[variable][0], np.broadcast_to(effort.weights, variable.shape).ravel()
    if not a.any():
        return Proposal(Status.INFEASIBLE, notes=(f"The goal does not depend on {variable.name()}.",))
    if effort.kind == "l1":
        leverage = np.abs(a) / w
        last = np.flatnonzero(leverage >= leverage.max() * (1 - 1e-10))[-1]
        change = np.zeros(variable.size)
        change[last], least = -shortfall / a[last], abs(shortfall) / leverage.max()
    else:
        direction = a / (w if effort.kind == "squared" else w**2)
        change, least = -shortfall * direction / (a @ direction), shortfall**2 / (a @ direction)
        least = least if effort.kind == "squared" else np.sqrt(least)
    point = {variable: centre + change.reshape(variable.shape) * (1 + _OVERSHOOT * (not goal.is_equality))}
    run.record(point, 0.0, form.effort_at(point))
    return Proposal(Status.LOCAL, point, least + form.constant)


METHOD = Method("closed_form", "a formula for response edits; global", obstacle, solve)
