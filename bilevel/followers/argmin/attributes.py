"""A variable's attributes, written out as constraints so that each gets a multiplier."""

from collections.abc import Iterator
from typing import Any

import cvxpy as cp
import numpy as np

from bilevel.arrays import Array
from bilevel.expressions.regions import attribute_box


def attribute_constraints(variable: cp.Variable) -> Iterator[tuple[cp.Constraint, Array | None]]:
    """Yield the constraints that a variable's attributes stand for, each with a bound on its slack."""
    attributes, shape = variable.attributes, variable.shape
    ends: Any = attributes["bounds"] or ()
    if any(isinstance(end, cp.Expression) for end in ends):
        signs = attributes["nonneg"] or attributes["pos"], attributes["nonpos"] or attributes["neg"]
        for lower, upper in (ends, (0 if signs[0] else -np.inf, 0 if signs[1] else np.inf)):
            yield from ((item, None) for item in box_constraints(variable, lower, upper))
    else:
        lower, upper = attribute_box(variable)
        width = np.broadcast_to(upper - lower, shape)
        yield from (
            (item, width if np.isfinite(width).all() else None)
            for item in box_constraints(variable, lower, upper)
        )
    if attributes["diag"] or attributes["sparsity"]:
        used = np.eye(shape[0], dtype=bool) if attributes["diag"] else np.zeros(shape, dtype=bool)
        if attributes["sparsity"]:
            used[tuple(variable.sparse_idx)] = True
        if not used.all():
            yield variable[~used] == 0, None
    elif variable.size > 1 and any(attributes[name] for name in ("symmetric", "PSD", "NSD")):
        yield variable == variable.T, None
    if attributes["PSD"] or attributes["NSD"]:
        yield cp.PSD(variable if attributes["PSD"] else -variable), None


def box_constraints(variable: cp.Variable, lower: Any, upper: Any) -> Iterator[cp.Constraint]:
    """Yield `lower <= variable <= upper` for the entries with a finite bound."""
    for end, is_lower in ((lower, True), (upper, False)):
        part = variable
        if not isinstance(end, cp.Expression):
            finite = np.broadcast_to(np.isfinite(end), variable.shape)
            if not finite.any():
                continue
            if not finite.all():
                part, end = variable[finite], np.broadcast_to(end, variable.shape)[finite]
        yield part >= end if is_lower else part <= end
