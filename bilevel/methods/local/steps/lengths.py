"""Lengths in the leader's variables that come from the problem itself, so that no choice of units matters."""

import cvxpy as cp
import numpy as np

from bilevel.arrays import Point
from bilevel.methods.local.steps.iterate import Iterate
from bilevel.methods.local.steps.model import StepModel


def metric_norm(model: StepModel, move: Point) -> float:
    """Return √Σ m move²."""
    return float(np.sqrt(sum(np.vdot(part, part * model.metric[v]) for v, part in move.items())))


def dual_norm(model: StepModel, gradient: Point) -> float:
    """Return √Σ gradient² / m."""
    return float(np.sqrt(sum(np.vdot(part, part / model.metric[v]) for v, part in gradient.items())))


def region_size(model: StepModel) -> float:
    """Return the diameter of the leader's boxes and balls in the metric; it may be infinite."""
    return float(np.linalg.norm([_diameter(model, variable) for variable in model.form.leaders]))


def _diameter(model: StepModel, variable: cp.Variable) -> float:
    metric, (lower, upper) = model.metric[variable], model.form.region.boxes[variable]
    size = np.sqrt(np.sum(np.broadcast_to(metric * (upper - lower) ** 2, variable.shape)))
    for distance, radius in model.form.region.balls:
        if distance.variable is variable:
            groups = 1 if distance.axis is None else variable.shape[1 - distance.axis]
            size = min(size, 2 * np.max(radius) * np.sqrt(groups * np.max(metric)) / np.max(distance.weights))
    return float(size)


def influence(iterate: Iterate, rng: np.random.Generator) -> tuple[Point, float]:
    """Return the gradient of a random unit combination of θ, in units of θ's scale, and its norm."""
    scale = iterate.responses.scale()
    gradient = iterate.responses.pull(rng.choice([-1.0, 1.0], len(scale)) / (scale * np.sqrt(len(scale))))
    return gradient, dual_norm(iterate.model, gradient)


def natural_length(iterate: Iterate, steepness: float) -> float:
    """Return how far the leader must move to change θ by its scale, or else to cross the region."""
    length = min(region_size(iterate.model), 1 / steepness if steepness else np.inf)
    return length if 0 < length < np.inf else metric_norm(iterate.model, iterate.leader) or 1.0


def random_move(iterate: Iterate, rng: np.random.Generator) -> Point:
    """Return noise of the natural length, plus a move of that length that changes θ the most."""
    model, (gradient, steepness) = iterate.model, influence(iterate, rng)
    length = natural_length(iterate, steepness)
    move = {v: rng.standard_normal(v.shape) / np.sqrt(m) for v, m in model.metric.items()}
    share = length / metric_norm(model, move)
    along = {v: length / steepness * part / model.metric[v] for v, part in gradient.items() if steepness}
    return {v: share * noise + along.get(v, 0.0) for v, noise in move.items()}
