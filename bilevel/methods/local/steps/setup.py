"""What a local method needs before its first step: a stepper, weights of the right size, and a budget."""

import cvxpy as cp
import numpy as np

from bilevel.arrays import Point, accumulate
from bilevel.errors import ModelError, TooLargeError
from bilevel.methods.local.steps.general import GeneralStepper, too_large
from bilevel.methods.local.steps.iterate import Iterate
from bilevel.methods.local.steps.low_rank import LowRankStepper, low_rank_stepper
from bilevel.methods.local.steps.model import Model
from bilevel.methods.local.steps.step import Weights
from bilevel.modelling.form import Form
from bilevel.modelling.preflight import require_determined
from bilevel.modelling.responses import Responses

Stepper = LowRankStepper | GeneralStepper

#: The penalty on a goal is this many times a first estimate of its multiplier.
_PENALTY_MARGIN = 1e3

NO_BUDGET = (
    "so the objective may improve without end. Give it a budget, such as bounds= or "
    "cp.norm(X - X0, 'fro') <= r, or a larger cost in the objective."
)


def local_obstacle(form: Form) -> str | None:
    """Say why no derivative-based method applies."""
    if form.integers:
        return f"{next(iter(form.integers)).name()} is integer, and it moves continuously"
    if form.is_cyclic:
        return "the followers depend on each other"
    if not form.leaders:
        return "the leader has no variable to move"
    return None


def choose_stepper(model: Model, solver: str | None) -> Stepper:
    """Return the low-rank stepper where it applies and no solver is named, else the one through cvxpy."""
    fast = "solver= was given" if solver else low_rank_stepper(model)
    if not isinstance(fast, str):
        return fast
    if (size := too_large(model)) is not None:
        raise TooLargeError(
            f"Each step must go through cvxpy, because {fast}; {size}. Leave solver= out and use a "
            "squared, ℓ1, ℓ2 or group effort with boxes and one ball, which has no such limit; "
            "or edit fewer rows or columns."
        )
    return GeneralStepper(model, solver)


def require_budget(form: Form) -> None:
    """Raise if nothing bounds the objective and nothing at all holds back some part of a learner's data."""
    if np.isfinite(form.floor) or form.goals:
        return
    nodes = (*(term.expression for term in form.effort_terms), *form.limits)
    held = {variable.id for node in nodes for variable in node.variables()}
    for follower in (f for f in form.followers if not f.is_optimistic):
        for variable in (v for v in follower.inputs if v in form.region.boxes and v.id not in held):
            is_bounded_below = all(
                term.is_convex and not term.expression.is_affine() for term in form.risk_terms
            )
            if not form.region.boxes[variable].is_bounded and not is_bounded_below:
                raise ModelError(f"Nothing limits {variable.name()}, {NO_BUDGET}")


def first_iterate(model: Model, start: Point) -> Iterate:
    """Solve the followers at the start, and refuse a goal that the data there do not determine."""
    responses = Responses(model.form, start)
    require_determined(responses)
    return Iterate(model, responses)


def first_weights(iterate: Iterate) -> Weights:
    """Size ρ and μ from the problem itself, so that no choice of units changes the steps."""
    model, form = iterate.model, iterate.model.form
    worth, lengths, prices = abs(iterate.risk) + abs(iterate.effort - form.constant), [], []
    rng = np.random.default_rng(0)
    for item, level in zip(model.requirements, iterate.levels, strict=True):
        size, excess = iterate.size_of(item.expression), item.excess(level)
        # The cost of the shortest move that mends the violation, or that shifts the requirement by a tenth.
        wanted = (
            np.sign(level) * excess / size if excess.any() else 0.1 * rng.choice([-1.0, 1.0], level.shape)
        )
        gradient = iterate.responses.total_gradient(item.expression, wanted / size)
        steepness, shift = _dual_norm(model, gradient) ** 2, float(np.sum(wanted**2))
        cost = 0.0
        if steepness > 0:
            moved = {
                v: iterate.leader[v] - shift / steepness * gradient[v] / model.metric[v] for v in gradient
            }
            cost = abs(form.effort_at(moved) - iterate.effort)
            cost = cost if np.isfinite(cost) else 0.0
            lengths += [shift / np.sqrt(steepness)] if excess.any() else []
            worth += cost if excess.any() else 0.0
        prices.append((cost, np.sqrt(shift) * size))
    worth = worth or 1.0
    penalties = [_PENALTY_MARGIN * max(cost, worth) / np.asarray(scale) for cost, scale in prices]
    if model.keep != "none" and all(np.all(a > 0) for a in model.curvature.values()) and not model.linearised:
        return Weights(0.0, model.metric, penalties, worth)
    return Weights(_first_proximal(iterate, worth, lengths), model.metric, penalties, worth)


def _first_proximal(iterate: Iterate, worth: float, lengths: list[float]) -> float:
    """Return ρ = force / length, for a length that crosses part of the budget or spends the objective."""
    model, form = iterate.model, iterate.model.form
    gradient: Point = dict(iterate.slope)
    for weight, expression in model.kept:
        accumulate(gradient, iterate.responses.total_gradient(expression, weight))
    force = _dual_norm(model, accumulate(gradient, form.effort.slopes))
    budgets = [_room(model, variable) for variable in form.leaders]
    # At a stationary start, such as the fit's own training loss, the force is only rounding.
    extent = max(max(np.max(value), -np.min(value), 1.0) for value in iterate.leader.values())
    if force * extent > 1e-12 * worth and (length := min(np.linalg.norm(budgets) / 4, worth / force)) > 0:
        return float(force / max([length, *lengths]))
    return 0.1 * worth / max(lengths, default=1.0) ** 2


def _room(model: Model, variable: cp.Variable) -> float:
    """The size of the variable's box or ball in the metric; infinite if it has neither."""
    lower, upper = model.form.region.boxes[variable]
    room = float(
        np.sqrt(np.sum(np.broadcast_to(model.metric[variable] * (upper - lower) ** 2, variable.shape)))
    )
    for distance, radius in model.form.region.balls:
        if distance.variable is variable:
            groups = 1 if distance.axis is None else variable.shape[1 - distance.axis]
            room = min(room, 2 * float(np.max(radius) * np.sqrt(groups) / np.max(distance.weights)))
    return room


def _dual_norm(model: Model, gradient: Point) -> float:
    return float(np.sqrt(sum(np.vdot(part, part / model.metric[v]) for v, part in gradient.items())))
