"""How far a point is from meeting a constraint, in a measure that no rescaling of the constraint changes."""

from collections.abc import Mapping

import cvxpy as cp
import numpy as np

from bilevel.arrays import Array, Point
from bilevel.expressions.regions import STRUCTURES, integer_mask, read_relation
from bilevel.expressions.rewriting import substitute
from bilevel.expressions.values import dense, value_at
from bilevel.modelling.form import Form

#: Sizes are measured by moving the variables by this share of their scales.
_PROBE = 1e-3
#: No scale is below this share of the value, so that a tolerance of 1e-6 stays above rounding.
_LEAST_SCALE = 1e-7


def natural_size(
    expression: cp.Expression,
    point: Mapping[cp.Variable, Array],
    scales: Mapping[cp.Variable, Array],
    otherwise: float = 1.0,
) -> Array:
    """Return about how much each entry moves when every variable moves by its own scale; positive.

    A variable that `scales` lacks has the scale max(1, |value|). An entry that stays put gets `otherwise`.
    """
    size = largest_change(expression, point, scales, _PROBE) / _PROBE
    return np.where((size > 0) & np.isfinite(size), size, otherwise)


def largest_change(
    expression: cp.Expression,
    point: Mapping[cp.Variable, Array],
    scales: Mapping[cp.Variable, Array],
    share: float,
) -> Array:
    """Return each entry's largest change in a few random moves of the variables by `share` of a scale."""
    rng, here = np.random.default_rng(0), value_at(expression, point)
    change = np.zeros(expression.shape)
    # Integers hold still beside continuous variables: the M of a link must not loosen it.
    moving = [v for v in expression.variables() if not integer_mask(v).all()] or expression.variables()
    for _ in range(3):
        moved = dict(point)
        for variable in moving:
            size = np.abs(point[variable])
            scale = (
                np.maximum(scales[variable], _LEAST_SCALE * size)
                if variable in scales
                else np.maximum(size, 1.0)
            )
            noise = rng.uniform(0.5, 1, variable.shape) * rng.choice([-1.0, 1.0], variable.shape)
            moved[variable] = point[variable] + share * scale * noise
        with np.errstate(all="ignore"):
            change = np.fmax(change, np.abs(value_at(expression, moved) - here))
    return change


def violation(
    constraint: cp.Constraint,
    point: Mapping[cp.Variable, Array],
    scales: Mapping[cp.Variable, Array],
    units: Mapping[cp.Variable, Array] | None = None,
) -> float:
    """Return the worst entry's violation over the size of that entry's terms.

    A follower's variable counts at its scale, and a leader's at its value. An entry with neither a follower's
    variable nor a constant, such as x ≥ 0, has no size of its own where x is near 0. There a leader's
    variable counts at least at its unit in `units`, by default 1.
    """
    leaders = [v for v in constraint.variables() if v not in scales]
    values = {
        v: np.where(integer_mask(v), np.maximum(np.abs(point[v]), 1.0), np.abs(point[v])) for v in leaders
    }
    at_least_units = {**scales, **{v: np.maximum(values[v], (units or {}).get(v, 1.0)) for v in leaders}}
    relation = read_relation(constraint)
    if relation is None:
        fixed = substitute(constraint, {variable: point[variable] for variable in constraint.variables()})
        sizes = (natural_size(arg, point, at_least_units, otherwise=0.0) for arg in constraint.args)
        return float(np.max(fixed.violation())) / (max(float(np.max(size)) for size in sizes) or 1.0)
    expression = relation.expression
    value = value_at(expression, point)
    excess = np.nan_to_num(np.abs(value) if relation.is_equality else np.maximum(value, 0), nan=np.inf)
    if not excess.any():
        return 0.0
    if not constraint.variables():
        return float(np.max(excess) / max(np.max(np.abs(value_at(side, {}))) for side in constraint.args))
    size = natural_size(expression, point, at_least_units, otherwise=0.0)
    terms = natural_size(expression, point, {**scales, **values}, otherwise=0.0) if leaders else size
    if leaders:
        # One constraint may hold limits beside goals, as A @ hstack([x, y]) <= b does.
        in_followers = substitute(expression, {v: point[v] for v in leaders})
        is_goal = natural_size(in_followers, point, scales, otherwise=0.0) > 0
        terms = np.where(is_goal, terms, terms + _constants(expression))
    size = np.where(terms > 0, np.minimum(size, terms), size)
    # An excess that no small move changes is a whole violation.
    return float(np.max(np.divide(excess, size, out=np.asarray(1.0 * (excess > 0)), where=size > 0)))


def _constants(expression: cp.Expression) -> Array:
    """Return the size of each entry's constant; for a 0, as in |X - X0| <= r, the largest in its column."""
    with np.errstate(all="ignore"):
        constants = np.abs(value_at(expression, {v: np.zeros(v.shape) for v in expression.variables()}))
    if constants.ndim:
        constants = np.where(constants > 0, constants, constants.max(axis=0))
    return np.where(constants > 0, constants, np.inf)


def attribute_violation(form: Form, variable: cp.Variable, point: Point, unit: Array | float = 1.0) -> float:
    """Return the violation of the variable's box, integrality and matrix structure."""
    value, box = point[variable], form.region.boxes[variable]
    worst = 0.0
    if not box.is_free and ((value < box.lower).any() or (value > box.upper).any()):
        width = np.where(box.upper > box.lower, box.upper - box.lower, np.inf)
        nearest = np.abs(box.clip(value))
        size = np.minimum(width, np.where(nearest > 0, nearest, np.maximum(unit, np.abs(value))))
        worst = float(np.max(np.maximum(box.lower - value, value - box.upper) / size))
    if variable in form.integers:
        worst = max(worst, float(np.max(np.abs(value - np.rint(value)) * form.integers[variable])))
    if any(variable.attributes[name] for name in STRUCTURES):
        distance = np.max(np.abs(dense(variable.project(np.array(value))) - value))
        worst = max(worst, float(distance / max(np.max(unit), np.max(np.abs(value)))))
    return worst
