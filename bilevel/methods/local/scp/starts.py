"""Other places to start from, where the unattacked data give no slope or lead nowhere."""

from contextlib import suppress

import cvxpy as cp
import numpy as np

from bilevel.arrays import Point, flatten
from bilevel.errors import NoResponseError
from bilevel.expressions.derivatives import gradient_at
from bilevel.methods.base import Run
from bilevel.methods.local.scp.search import Search
from bilevel.methods.local.steps.iterate import Iterate
from bilevel.methods.local.steps.model import Model
from bilevel.methods.local.steps.setup import first_iterate
from bilevel.modelling.form import Form
from bilevel.modelling.responses import stages
from bilevel.modelling.start import into_region


def may_be_saddle(search: Search) -> bool:
    """Whether something is concave, or the fit has no slope at all, as on data that start at 0."""
    model, responses = search.model, search.iterate.responses
    if any(not term.is_convex for term in model.linearised) or model.nonconvex_outputs:
        return True
    slopes = (part for node in _aims(model) for part in responses.total_gradient(node).values())
    return bool(_aims(model)) and not leaks(search, responses.values) and not any(map(np.any, slopes))


def leaks(search: Search, first: Point) -> int:
    """Count the stages of a second descent, if the first may have ended for want of a slope.

    A lasso's weight at 0 has none. Smoothing is no first choice, as it overshoots a goal that 0 meets.
    `first` holds the followers' values at the start.
    """
    model, point = search.model, search.iterate.responses.point
    lassos = [f for f in model.form.followers if stages(f) and not f.smoothing_schedule]
    # A weight that the goals have brought to 0, and that meets them there, needs no help.
    is_done = not model.risk_terms and search.violation <= search.run.feasibility_tolerance
    for node in _aims(model) if lassos else ():
        slopes = gradient_at(node, point, np.random.default_rng(0).uniform(1, 2, node.shape))
        for lasso in lassos:
            w = lasso.variables[0]
            if np.any(slopes.get(w, 0.0) * (point[w] == 0) * (first[w] == 0 if is_done else 1)):
                return len(stages(lasso))
    return 0


def _aims(model: Model) -> list[cp.Expression]:
    return [term.expression for term in model.risk_terms] + [item.expression for item in model.requirements]


def off_the_flat(first: Iterate, run: Run) -> Iterate:
    """Move θ by a tenth of its size if an unmet goal has next to no slope, as the training loss has at a fit.

    The goal's tangent would send the first step, and every weight that is sized by it, absurdly far.
    """
    form, responses = first.model.form, first.responses
    scale = responses.scale()
    for item, level in zip(first.model.requirements, first.levels, strict=True):
        if (
            item.is_convex
            or form.involves_leader(item.expression)
            or not (excess := item.excess(level)).any()
        ):
            continue
        partial = gradient_at(item.expression, responses.point, np.sign(level) * excess)
        slope = flatten(partial, form.model_variables) * scale / np.sum(excess**2)
        if np.abs(slope).sum() < 1e-2:
            noise = 1e-12 * np.random.default_rng(run.seed).standard_normal(len(scale))
            way = {
                v: part / first.model.metric[v] for v, part in responses.pull((noise - slope) / scale).items()
            }
            if (reach := np.max(np.abs(responses.push(way)) / scale)) > 0:
                moved = {v: first.leader[v] + 0.1 / reach * part for v, part in way.items()}
                with suppress(NoResponseError):
                    return first_iterate(first.model, into_region(form, first.leader | moved))
    return first


def nudged(form: Form, run: Run) -> Point:
    """Return a point near the start, where a risk such as the distance from the clean fit has no slope."""
    rng = np.random.default_rng(run.seed)
    noise = {
        v: 1e-3 * (np.std(value) or 1.0) * rng.standard_normal(v.shape) for v, value in run.start.items()
    }
    return into_region(form, {v: value + noise[v] for v, value in run.start.items()})


def scattered(search: Search, rng: np.random.Generator) -> Point:
    """Return a random point about as far from the start as a search that failed has come."""
    start, last = search.run.start, search.iterate.leader
    spreads = {v: np.sqrt(np.mean((last[v] - value) ** 2)) for v, value in start.items()}
    moved = {v: value + spreads[v] * rng.standard_normal(v.shape) for v, value in start.items()}
    return into_region(search.model.form, moved)
