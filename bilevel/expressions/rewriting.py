"""Copy expressions and constraints with some of their leaves replaced."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import cvxpy as cp
import numpy as np

Node = TypeVar("Node")


def walk(node: Any) -> Iterator[Any]:
    """Yield an expression, constraint or objective, and everything under it."""
    yield node
    for arg in node.args:
        yield from walk(arg)


def affine_parts(node: Any) -> Iterator[cp.Expression]:
    """Yield the largest affine subexpressions that hold a variable."""
    if isinstance(node, cp.Expression) and node.is_affine():
        if node.variables():
            yield node
    else:
        for arg in node.args:
            yield from affine_parts(arg)


def rewrite(node: Node, change: Callable[[Any], Any], replaced: Mapping[int, Any] | None = None) -> Node:
    """Apply `change` from the leaves up, except under nodes whose `id` is in `replaced`.

    Untouched subtrees are shared with the original.
    """
    done = dict(replaced or {})

    def visit(item: Any) -> Any:
        if id(item) not in done:
            args = [visit(arg) for arg in item.args]
            same = all(new is old for new, old in zip(args, item.args, strict=True))
            done[id(item)] = change(item if same else _rebuilt(item, args))
        return done[id(item)]

    return visit(node)


def _rebuilt(node: Any, args: list[Any]) -> Any:
    copy = node.copy(args)
    if isinstance(node, cp.Constraint):
        # A copy keeps its id, and two constraints with one id would share a multiplier.
        copy.constr_id = cp.lin_ops.lin_utils.get_id()
    return copy


def substitute(node: Node, replacements: Mapping[Any, Any]) -> Node:
    """Replace variables, parameters or subexpressions by expressions or arrays of the same shape."""
    by_id = {id(leaf): cp.Expression.cast_to_const(new) for leaf, new in replacements.items()}
    return rewrite(node, lambda item: item, by_id)


def freeze_parameters(node: Node) -> Node:
    """Replace each parameter by its present value, whose sign then counts in DCP analysis."""
    parameters = node.parameters()  # type: ignore[attr-defined]
    return substitute(node, {p: p.value for p in parameters}) if parameters else node


class MulExpression(cp.MulExpression):
    """A matrix product whose inferred bounds are never NaN. cvxpy finds an atom's rules by this name."""

    def bounds_from_args(self) -> tuple[Any, Any]:
        with np.errstate(invalid="ignore"):
            lower, upper = super().bounds_from_args()
        if not isinstance(lower, np.ndarray | np.floating):
            return np.full(self.shape, -np.inf), np.full(self.shape, np.inf)
        return np.where(np.isnan(lower), -np.inf, lower), np.where(np.isnan(upper), np.inf, upper)


def with_sound_bounds(node: Node) -> Node:
    """Return a copy whose matrix products infer sound bounds; see `sound_problem`."""
    return rewrite(node, lambda item: MulExpression(*item.args) if type(item) is cp.MulExpression else item)


def sound_problem(objective: Any, constraints: list[cp.Constraint]) -> cp.Problem:
    """Return a `cp.Problem` that is safe from cvxpy's unsound inferred bounds.

    cvxpy 1.10 takes 0 * inf in `A @ x` to NaN and then to 0, so `multiply(y, A @ x)` is "known" to be 0 and
    solvers that accept bounds return a wrong optimum. Constraints that hold a product are copied, so read
    multipliers from the returned problem's `.constraints`, which are in the same order.
    """
    return cp.Problem(with_sound_bounds(objective), [with_sound_bounds(item) for item in constraints])
