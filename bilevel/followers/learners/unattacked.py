"""What a learner's variable data look like before any attack, and which variable labels are mistakes."""

from collections.abc import Mapping

import cvxpy as cp
import numpy as np

from bilevel.arrays import Array, Point
from bilevel.errors import ModelError
from bilevel.expressions.affine import AffineMap
from bilevel.expressions.regions import integer_mask
from bilevel.followers.learners.data import Source, densified


def suggest_start(
    sources: tuple[Source, Source, Source],
    is_classifier: bool,
    known: Mapping[cp.Variable, Array],
    rng: np.random.Generator,
) -> Point:
    """Return values for the inputs that `known` lacks.

    Every row is kept, and whatever is added to data is 0. Inserted rows are copies of seeded rows,
    from another class than their label if they have one. A variable that is the whole of X or y gets none.
    """
    point: Point = {}
    X, y, weights = sources
    for variable in (v for v in weights.variables if v not in known):
        # `keep` and `w * keep` start at 1; `w * (1 - drop)` and `w + delta` are whole at 0 already.
        is_missing = _value(weights, {**known, **point}) <= 0
        fills, takes = (weights.map.pull(1.0 * rows)[variable] for rows in (is_missing, ~is_missing))
        # To move weight from a row to its copy is an attack already.
        point[variable] = np.sign(fills) * (fills * takes >= 0) + 0.0
    donors = None
    for source in (y, X):
        for variable in (v for v in source.variables if v not in known and v not in point):
            fixed = {**known, **point}
            rows, part = source.moving
            base, moved = _value(part, fixed), _moved(part, variable)
            if base[moved].any():
                point[variable] = np.zeros(variable.shape)
                continue
            inserted = np.zeros(source.shape[0], dtype=bool)
            inserted[rows] = np.any(moved.reshape(len(moved), -1), axis=1)
            if inserted.all():
                continue
            if source is y and is_classifier:
                base[inserted] = rng.choice([-1.0, 1.0], inserted.sum())
            else:
                labels = _value(y, fixed) if is_classifier else np.zeros(len(inserted))
                donors = _donors(labels, inserted, rng) if donors is None else donors
                base[inserted[rows]] = densified(source.stored(_completed(source, fixed))[donors[inserted]])
            point[variable] = _matching(part, variable, base, fixed)
    return point


def check_labels(source: Source, name: str, point: Mapping[cp.Variable, Array], *, is_start: bool) -> None:
    """Raise if a classifier's variable labels were written for 0 and 1."""
    labels = source.value(point)
    if all(integer_mask(v, ("boolean",)).all() for v in source.variables) and source.current_map().entrywise:
        ends = [source.value({v: np.full(v.shape, end) for v in source.variables}) for end in (0.0, 1.0)]
        labels = np.concatenate(ends)
        is_wrong = (np.abs(np.abs(labels) - 1) > 1e-9).any()
    else:
        is_wrong = set(np.unique(labels)) == {0, 1} or (is_start and np.abs(labels).max() > 1 + 1e-9)
    if is_wrong:
        values = ", ".join(f"{value + 0.0:g}" for value in np.unique(labels)[:5])
        raise ModelError(
            f"The labels of {name} take the values {values}, and variable labels must be -1 and 1. "
            "Convert 0/1 labels with y0 = 2 * y0 - 1; then flips are cp.multiply(y0, 1 - 2 * flip)."
        )


def _completed(source: Source, fixed: Mapping[cp.Variable, Array]) -> Point:
    """Return the source's variables, with those that `fixed` lacks at 0."""
    return {v: fixed.get(v, np.broadcast_to(0.0, v.shape)) for v in source.variables}


def _value(source: Source, fixed: Mapping[cp.Variable, Array]) -> Array:
    return np.array(source.value(_completed(source, fixed)))


def _moved(source: Source, variable: cp.Variable) -> Array:
    """Return which entries the variable moves."""
    return (
        np.asarray(source.map.push({variable: np.random.default_rng(0).uniform(1, 2, variable.shape)})) != 0
    )


def _matching(
    source: Source, variable: cp.Variable, target: Array, fixed: Mapping[cp.Variable, Array]
) -> Array:
    """Return the value of `variable` that brings the source to `target`, if it moves each entry alone."""
    linear = AffineMap(source.expression)
    wanted = linear.pull(target - _value(source, fixed))[variable]
    gain = linear.pull(np.asarray(linear.push({variable: np.ones(variable.shape)})))[variable]
    value = np.divide(wanted, gain, out=np.zeros(variable.shape), where=gain != 0)
    if source.variables and len(source.shape) == 1 and integer_mask(variable, ("boolean",)).all():
        return np.clip(np.rint(value), 0, 1)
    return value


def _donors(labels: Array, inserted: Array, rng: np.random.Generator) -> Array:
    """Return, for each row, the row that it starts as a copy of."""
    donors = np.arange(len(inserted))
    for label in np.unique(labels[inserted]):
        rows, others = inserted & (labels == label), ~inserted & (labels != label)
        pool = np.flatnonzero(others if others.any() else ~inserted)
        donors[rows] = rng.choice(pool, rows.sum(), replace=rows.sum() > len(pool))
    return donors
