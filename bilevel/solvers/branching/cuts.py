"""Linear rows that hold wherever a program's nonlinear definitions do. Each row is at most 0."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from bilevel.arrays import Array
from bilevel.expressions.lifting.columns import PRODUCT, Definition, Function, Rows

#: A row whose largest coefficient is above this is too steep for the simplex method.
_STEEPEST = 1e9
_COMPLEX_STEP = 1e-30


def linearisations(definitions: Sequence[Definition], z: Array) -> Rows:
    """Return the rows (the function's linearisation at `z`) - (its column), by complex-step derivatives."""
    return _stacked(
        [(places, _slopes(function, places, z)) for function, places in _grouped(definitions)], len(z)
    )


def tangents(definitions: Sequence[Definition], z: Array) -> Rows:
    """Return a tangent at `z` below each convex function, and above each concave one."""
    # The slope of a square at 1e-17 would only be a coefficient that the solver drops.
    z, parts = np.where(np.abs(z) > 1e-9, z, 0.0), []
    for function, places in _grouped(definitions):
        # A norm has no derivative at 0.
        smooth = places[z[places[:, 1:-1]].any(axis=1) | (places.shape[1] == 3)]
        if function.curvature and len(smooth):
            parts.append(_usable(smooth, function.curvature * _slopes(function, smooth, z)))
    return _stacked(parts, len(z))


def envelopes(definitions: Sequence[Definition], lower: Array, upper: Array) -> Rows:
    """Return, for a box, McCormick's (1976) four planes for a product and the chord of a curved function."""
    parts = []
    for function, places in _grouped(definitions):
        with np.errstate(all="ignore"):
            for sign, level, slopes in _planes(function, lower[places[:, 1:-1]].T, upper[places[:, 1:-1]].T):
                parts.append(_usable(places, sign * np.column_stack([level, *slopes, -np.ones(len(places))])))
    return _stacked(parts, len(lower))


def _planes(function: Function, low: Array, high: Array) -> Iterator[tuple[int, Array, list[Array]]]:
    """Yield (sign, level, slopes): the plane is below the function for sign 1, and above it for -1."""
    if function is PRODUCT:
        for sign, first, second in ((1, low, low), (1, high, high), (-1, low, high), (-1, high, low)):
            yield sign, -first[0] * second[1], [second[1], first[0]]
    elif function.curvature and len(low) == 1:
        left, right = function.formula(np, low[0]), function.formula(np, high[0])
        slope = np.where(high[0] > low[0], (right - left) / (high[0] - low[0]), 0.0)
        yield -function.curvature, left - slope * low[0], [slope]


def _grouped(definitions: Sequence[Definition]) -> Iterator[tuple[Function, Array]]:
    """Yield each function with the places of its rows' entries: the constant, the arguments, the column."""
    groups = defaultdict(list)
    for column, function, arguments in definitions:
        groups[function, len(arguments)].append((0, *arguments, column))
    return ((function, np.array(places)) for (function, _), places in groups.items())


def _slopes(function: Function, places: Array, z: Array) -> Array:
    here = z[places[:, 1:-1]]
    steps = _COMPLEX_STEP * 1j * np.eye(here.shape[1])
    with np.errstate(all="ignore"):
        values = function.formula(np, *(here.T[:, :, None] + steps[:, None, :]))
        slopes = values.imag / _COMPLEX_STEP
        return np.column_stack(
            [values[:, 0].real - np.sum(slopes * here, axis=1), slopes, -np.ones(len(here))]
        )


def _usable(places: Array, entries: Array) -> tuple[Array, Array]:
    """Drop the rows that an infinite bound or slope has spoilt, and scale the others."""
    sizes = np.abs(entries[:, 1:]).max(axis=1)
    kept = (sizes < _STEEPEST) & (np.abs(entries[:, 0]) < _STEEPEST**2)
    return places[kept], entries[kept] / np.sqrt(sizes[kept, None])


def _stacked(parts: list[tuple[Array, Array]], width: int) -> Rows:
    if not parts:
        return Rows((0, width))
    places, entries = (np.concatenate([part[k].ravel() for part in parts]) for k in (0, 1))
    ends = np.cumsum([0, *(len(line) for part, _ in parts for line in part)])
    rows = Rows((entries, places, ends), shape=(len(ends) - 1, width))
    rows.sum_duplicates()
    return rows
