"""What becomes of a checked point if a follower takes the worst of its tied responses, and how to avoid that.

The worst response maximises a goal's excess or the objective over the ties. For an affine or concave one that
is one convex program. For any other it is a local search, from tangent to tangent.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

import cvxpy as cp
import numpy as np

from bilevel.arrays import Array, Point, accumulate
from bilevel.errors import ModelError, SolverError
from bilevel.expressions.derivatives import gradient_at
from bilevel.expressions.nodes import holds, shaped
from bilevel.expressions.printing import text_of
from bilevel.expressions.regions import read_relation
from bilevel.expressions.values import value_at
from bilevel.followers.argmin import as_argmin
from bilevel.modelling.evaluation import evaluate
from bilevel.modelling.form import Form
from bilevel.modelling.start import into_region
from bilevel.modelling.ties import Ties
from bilevel.modelling.violations import natural_size
from bilevel.result import Evaluation
from bilevel.solvers import Verdict
from bilevel.solvers.deadline import Deadline

#: The longest move, as a share of the leader's values, and the shares of it that are tried in turn.
_LONGEST_MOVE, _SHORTENINGS = 1e-3, (1.0, 0.1, 0.01)
_TANGENTS = 3


class WorstTie(NamedTuple):
    """Responses that are as good for the followers as the checked ones, and worse for the leader.

    Attributes:
        opposite: The tie that is best for what fails at `point`.
        value: The objective there, in the problem's own sense; infinite if the ties make it as bad as any.
        failed_goal: A goal that they break, or None.
    """

    point: Point
    opposite: Point
    value: float
    failed_goal: cp.Constraint | None

    def describe(self) -> str:
        """Return a note for the result."""
        note = f"The follower has tied responses. Under the worst tie the value is {self.value:.6g}"
        if self.failed_goal is None:
            return f"{note}."
        return f"{note}, and the goal {text_of(self.failed_goal)} fails."


def worst_tie(form: Form, found: Evaluation, tolerance: float, deadline: Deadline) -> WorstTie | None:
    """Return the worst tie that was found; None if every tie meets the goals with the same value.

    Raises:
        SolverError: The deadline passed before every entry of the goals was examined.
    """
    point, scales = dict(found.solution), dict(found.scales)
    ties = Ties(form, point, {f: f.respond(point) for f in form.followers if f.is_optimistic})
    own = {variable.id for variable in ties.variables}

    def beyond(expression: cp.Expression, level: Array | float) -> tuple[Point, float, cp.Expression] | None:
        if not holds(expression, own):
            return None
        limit = np.ravel(level + tolerance * natural_size(expression, point, scales))
        for k in _entries_that_move(ties, expression, tolerance, scales):
            deadline.check()
            entry = shaped(expression, (expression.size,))[k]
            worst, height = _highest(ties, entry, scales)
            if height > limit[k]:
                return worst, height, entry
        return None

    dearest = beyond(form.objective, form.sense * found.value)
    value = found.value if dearest is None else form.sense * dearest[1]
    value = 0.0 if abs(value) < tolerance * abs(found.value) else value
    for goal in form.goals:
        for excess in _excesses(goal):
            if (failure := beyond(excess, 0.0)) is not None:
                return WorstTie(failure[0], _highest(ties, -failure[2], scales)[0], value, goal)
    return None if dearest is None else WorstTie(dearest[0], point, value, None)


def untied(
    form: Form,
    found: Evaluation,
    worst: WorstTie,
    allowance: float,
    tolerance: float,
    deadline: Deadline,
) -> Evaluation | None:
    """Return a nearby point at which ties do not matter, and whose value is worse by `allowance` at most."""
    direction: Point = {}
    for follower in filter(None, map(as_argmin, form.followers)):
        accumulate(direction, follower.direction_favouring(worst.opposite, worst.point))
    here = {variable: found.solution[variable] for variable in form.leaders}
    sizes = {v: _typical_size(here[v]) for v in here if v in direction and v not in form.integers}
    if not (longest := max((np.abs(size * direction[v]).max() for v, size in sizes.items()), default=0.0)):
        return None

    def moved(step: float) -> Point:
        shifts = {v: step / longest * size**2 * direction[v] for v, size in sizes.items()}
        return into_region(form, here | {v: here[v] + shift for v, shift in shifts.items()})

    # The longest move that the allowance pays for leaves the widest margin for another solver's refit.
    value, step = form.sense * found.value, _LONGEST_MOVE
    if (price := value_at(form.objective, {**found.solution, **moved(step)}).item() - value) > allowance:
        step *= 0.9 * allowance / price
    with suppress(SolverError):
        for share in _SHORTENINGS:
            deadline.check()
            trial = evaluate(form, moved(share * step), tolerance)
            is_cheap = trial.feasible and form.sense * trial.value <= value + allowance
            if is_cheap and worst_tie(form, trial, tolerance, deadline) is None:
                return trial
    return None


def _typical_size(value: Array) -> Array:
    """The root mean square of each column of a matrix, or the size of each entry of anything else."""
    size = np.sqrt(np.mean(value**2, axis=0)) if value.ndim == 2 else np.abs(value)
    return np.where(size > 0, size, np.max(size) or 1.0)


def _excesses(goal: cp.Constraint) -> list[cp.Expression]:
    """Return expressions that are at most 0 where the goal holds."""
    if (relation := read_relation(goal)) is not None:
        return [relation.expression, -relation.expression][: 1 + relation.is_equality]
    if isinstance(goal, cp.SOC):
        height, body = goal.args
        return [cp.norm(body, 2, axis=goal.axis if body.ndim > 1 else None) - height]
    return [cp.lambda_max(-(goal.expr + goal.expr.T) / 2)] if isinstance(goal, cp.PSD) else []


def _entries_that_move(ties: Ties, expression: cp.Expression, tolerance: float, scales: Point) -> range:
    """Two solves on a random mix of many affine entries show whether any of them varies over the ties."""
    if expression.size > 2 and expression.is_affine():
        mix = np.random.default_rng(0).uniform(0.5, 1, expression.shape)
        total = cp.sum(cp.multiply(mix / natural_size(expression, ties.point, scales), expression))
        if _highest(ties, total, scales)[1] + _highest(ties, -total, scales)[1] <= tolerance:
            return range(0)
    return range(expression.size)


def _highest(ties: Ties, scalar: cp.Expression, scales: Point) -> tuple[Point, float]:
    """Return the tie at which `scalar` was found highest, and its value there."""
    best, height = dict(ties.point), value_at(scalar, ties.point).item()
    if scalar.is_concave() and not scalar.is_affine():
        status, point = ties.minimise(-scalar)
        if status == Verdict.SOLVED:
            return point, value_at(scalar, point).item()
    for slopes in _first_slopes(ties, scalar, scales):
        for _ in range(1 if scalar.is_affine() else _TANGENTS):
            tangent = sum(cp.sum(cp.multiply(slope, v)) for v, slope in slopes.items())
            status, point = ties.minimise(-tangent)
            if is_endless := status == Verdict.UNBOUNDED:
                near = [cp.abs(v - ties.point[v]) <= scales[v] for v in ties.variables]
                status, point = ties.minimise(-tangent, near)
            if status != Verdict.SOLVED or not (value := value_at(scalar, point).item()) > height:
                break
            if is_endless and scalar.is_convex():
                return point, np.inf
            best, height, slopes = point, value, _slopes(ties, scalar, point)
    return best, height


def _slopes(ties: Ties, scalar: cp.Expression, point: Mapping[cp.Variable, Array]) -> Point:
    """Return the gradient, or 0 where there is none, as at the edge of an entropy's domain."""
    try:
        slopes = gradient_at(scalar, point, wrt=ties.variables)
    except ModelError:
        slopes = {}
    return {v: np.nan_to_num(slopes.get(v, np.zeros(v.shape)), posinf=0, neginf=0) for v in ties.variables}


def _first_slopes(ties: Ties, scalar: cp.Expression, scales: Point) -> Iterator[Point]:
    """A curved function may be level at the leader's choice, so it also starts both ways along any line."""
    slopes = _slopes(ties, scalar, ties.point)
    yield slopes
    if not scalar.is_affine():
        rng = np.random.default_rng(0)
        line = {v: rng.normal(size=v.shape) / scales[v] for v in scalar.variables() if v in slopes}
        yield from (line, {variable: -slope for variable, slope in line.items()})
