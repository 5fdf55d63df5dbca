"""Check the numbers that a user hands over, in a point or inside an expression."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from bilevel.arrays import Point
from bilevel.errors import DataError, ModelError
from bilevel.expressions.rewriting import walk
from bilevel.expressions.shapes import outer_broadcast
from bilevel.expressions.values import dense

#: The most Python frames that any pass over an expression takes for one level of it, with one to spare.
_FRAMES_A_LEVEL = 4


def read_values(variables: Sequence[cp.Variable], values: Mapping[cp.Variable, Any], name: str) -> Point:
    """Check a user's `{variable: array}`, and return it with float arrays."""
    if not isinstance(values, Mapping):
        raise ModelError(f"{name} is a {type(values).__name__}. Pass a dict, {{variable: array}}.")
    known = {id(variable) for variable in variables}
    point = {}
    for variable, given in values.items():
        if id(variable) not in known:
            names = ", ".join(v.name() for v in variables)
            raise ModelError(
                f"{name} has the key {variable}, which is not one of this problem's variables: {names}."
            )
        value = dense(given)
        if value.shape != variable.shape and value.size != 1:
            raise DataError(f"{name} gives {variable.name()} shape {value.shape}; it needs {variable.shape}.")
        if not np.isfinite(value).all():
            where = tuple(np.argwhere(~np.isfinite(np.atleast_1d(value)))[0].tolist())
            raise DataError(
                f"{name} gives {variable.name()} NaN or infinity at index {where}. Use finite values."
            )
        point[variable] = np.broadcast_to(value.reshape(()) if value.size == 1 else value, variable.shape)
    return point


def check_nesting(root: Any) -> None:
    """Refuse an expression that a loop has nested too deeply for cvxpy, which walks it by recursion."""
    level, deepest = [root], sys.getrecursionlimit() // _FRAMES_A_LEVEL
    for _ in range(deepest):
        if not (level := list({id(arg): arg for node in level for arg in node.args}.values())):
            return
    raise ModelError(
        f"An expression is nested more than {deepest} deep. If a loop builds it step by step, give the steps "
        "a variable of their own and tie them with constraints, or multiply the recurrence out in NumPy."
    )


def check_constants(root: Any) -> None:
    """Refuse NaN, infinity where it means nothing, and a vector added to a column."""
    for node in walk(root):
        if isinstance(node, cp.AddExpression) and (shapes := outer_broadcast(node)):
            raise ModelError(
                f"Adding shapes {shapes[0]} and {shapes[1]} broadcasts to {node.shape}. "
                "Make both one-dimensional, with .ravel() or cp.Variable(n)."
            )
        if isinstance(node, cp.Constant):
            value = node.value.data if sp.issparse(node.value) else node.value
            # An infinite bound is meaningful in a constraint. The maximum carries a NaN without a temporary.
            ends = [np.max(value, initial=0), np.min(value, initial=0)]
            if np.isnan(ends).any() or not (isinstance(root, cp.Constraint) or np.isfinite(ends).all()):
                where = np.argwhere(~np.isfinite(np.atleast_1d(value)))[0]
                place = f"row {where[0]}, column {where[1]}" if len(where) == 2 else f"row {where[0]}"
                raise DataError(
                    f"A constant of shape {node.shape} in the objective or a constraint has NaN or infinity "
                    f"at {place}. Fill it in, or leave the row out."
                )
