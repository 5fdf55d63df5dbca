"""Linear rows that hold wherever a program's nonlinear definitions do. Each row is at most 0."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import scipy.sparse as sp

from bilevel.arrays import Array
from bilevel.expressions.lifting.columns import PRODUCT, Definition, Function, Rows, times

#: A row whose largest coefficient is above this is too steep for the simplex method.
_STEEPEST = 1e9
_COMPLEX_STEP = 1e-30


def linearisations(definitions: Sequence[Definition], z: Array) -> Rows:
    """Return the rows (the function's linearisation at `z`) - (its column), by complex-step derivatives."""
    parts = [Rows((0, len(z)))]
    for function, columns, arguments in _grouped(definitions):
        parts.append(_linearisations(function, columns, arguments, z))
    return Rows(sp.vstack(parts, format="csr"))


def tangents(definitions: Sequence[Definition], z: Array) -> Rows:
    """Return a tangent at `z` below each convex function, and above each concave one."""
    # The slope of a square at 1e-17 would only be a coefficient that the solver drops.
    z, parts = np.where(np.abs(z) > 1e-9, z, 0.0), [Rows((0, len(z)))]
    for function, columns, arguments in _grouped(definitions):
        # A norm has no derivative at 0.
        smooth = z[arguments].any(axis=1) | (arguments.shape[1] == 1)
        if function.curvature and smooth.any():
            parts.append(
                function.curvature * _linearisations(function, columns[smooth], arguments[smooth], z)
            )
    return _usable(parts)


def envelopes(definitions: Sequence[Definition], lower: Array, upper: Array) -> Rows:
    """Return, for a box, McCormick's (1976) four planes for a product and the chord of a curved function."""
    parts = [Rows((0, len(lower)))]
    for function, columns, arguments in _grouped(definitions):
        with np.errstate(all="ignore"):
            for sign, level, slopes in _planes(function, lower[arguments].T, upper[arguments].T):
                parts.append(sign * _rows(columns, arguments, level, np.column_stack(slopes), len(lower)))
    return _usable(parts)


def _planes(function: Function, low: Array, high: Array) -> Iterator[tuple[int, Array, list[Array]]]:
    """Yield (sign, level, slopes): the plane is below the function for sign 1, and above it for -1."""
    if function is PRODUCT:
        for sign, first, second in ((1, low, low), (1, high, high), (-1, low, high), (-1, high, low)):
            yield sign, -first[0] * second[1], [second[1], first[0]]
    elif function.curvature and len(low) == 1:
        left, right = function.formula(np, low[0]), function.formula(np, high[0])
        slope = np.where(high[0] > low[0], (right - left) / (high[0] - low[0]), 0.0)
        yield -function.curvature, left - slope * low[0], [slope]


def _linearisations(function: Function, columns: Array, arguments: Array, z: Array) -> Rows:
    here, steps = z[arguments], _COMPLEX_STEP * 1j * np.eye(arguments.shape[1])
    with np.errstate(all="ignore"):
        values = np.nan_to_num(function.formula(np, *(here.T[:, :, None] + steps[:, None, :])), posinf=1e300)
        slopes = values.imag / _COMPLEX_STEP
        return _rows(columns, arguments, values[:, 0].real - np.sum(slopes * here, axis=1), slopes, len(z))


def _rows(columns: Array, arguments: Array, levels: Array, slopes: Array, width: int) -> Rows:
    """Return the rows level + slopes · z[arguments] - z[column]."""
    data = np.column_stack([levels, slopes, -np.ones(len(columns))])
    indices = np.column_stack([0 * columns, arguments, columns])
    rows = Rows(
        (data.ravel(), indices.ravel(), np.arange(0, data.size + 1, data.shape[1])), (len(data), width)
    )
    rows.sum_duplicates()
    return rows


def _usable(parts: list[Rows]) -> Rows:
    """Drop the rows that an infinite bound or slope has spoilt, and scale the others."""
    rows = Rows(sp.vstack(parts, format="csr"))
    sizes = abs(rows[:, 1:]).sum(axis=1)
    kept = np.flatnonzero((sizes < _STEEPEST) & (abs(rows).sum(axis=1) < _STEEPEST**2))
    return times(1 / np.sqrt(sizes[kept]), rows[kept])


def _grouped(definitions: Sequence[Definition]) -> Iterator[tuple[Function, Array, Array]]:
    """Yield each function with its columns, shape (k,), and their arguments, shape (k, arity)."""
    groups = defaultdict(list)
    for column, function, arguments in definitions:
        groups[function, len(arguments)].append((column, *arguments))
    for (function, _), lines in groups.items():
        yield function, np.array(lines)[:, 0], np.array(lines)[:, 1:]
