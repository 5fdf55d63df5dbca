"""Check what the user wrote, and put it in normal form."""

from collections.abc import Iterable, Sequence
from typing import Any

import cvxpy as cp

from bilevel.errors import ModelError
from bilevel.expressions.convexity.spellings import plain_distances
from bilevel.expressions.inputs import check_constants, check_nesting
from bilevel.expressions.nodes import holds
from bilevel.followers.argmin import as_argmin
from bilevel.followers.base import Follower, OwnedVariable
from bilevel.modelling.domains import as_written
from bilevel.modelling.form import Form


def read_problem(objective: cp.Minimize | cp.Maximize, constraints: Iterable[Any]) -> Form:
    """Return the normal form, or raise a `ModelError` that names what is wrong."""
    if not isinstance(objective, cp.Minimize | cp.Maximize):
        raise ModelError(
            f"The objective is a {type(objective).__name__}. Wrap it in cp.Minimize or cp.Maximize."
        )
    followers, plain = _sorted_items(constraints)
    for node in (objective, *plain):
        check_nesting(node)
    owners = _owners(followers)
    outside = [variable for node in (objective, *plain) for variable in node.variables()]
    everything = {v.id: v for v in (*(v for follower in followers for v in follower.inputs), *outside)}
    leaders = tuple(variable for variable in everything.values() if variable.id not in owners)
    for variable in leaders:
        if isinstance(variable, OwnedVariable):
            raise ModelError(
                f"{variable.name()} belongs to the follower {variable.owner.name}, which is not in the "
                "constraint list, so nothing ties it to the data. "
                "Add it: bl.Problem(objective, [follower, ...])."
            )
        if variable.is_complex():
            raise ModelError(f"{variable.name()} is complex. Use real variables.")
    for follower in followers:
        others = [
            v.id for other in followers if other is not follower for v in (*other.inputs, *other.variables)
        ]
        follower.validate_placement({*(variable.id for variable in outside), *others})
    for node in (objective, *plain):
        check_constants(node)
    expression, plain = as_written(plain_distances(objective.expr), [plain_distances(item) for item in plain])

    ordered, is_cyclic = _in_dependency_order(followers, owners)
    sense = 1 if isinstance(objective, cp.Minimize) else -1
    is_goal = [any(variable.id in owners for variable in item.variables()) for item in plain]
    stated = [*plain, *(item for f in filter(None, map(as_argmin, followers)) for item in f.constraints)]
    for follower in followers:
        own = {variable.id for variable in follower.variables}
        follower.validate_limits([item for item in stated if not holds(item, own)])
    return Form(
        sense=sense,
        objective=expression if sense == 1 else -expression,
        followers=tuple(ordered),
        leaders=leaders,
        limits=tuple(item for item, goal in zip(plain, is_goal, strict=True) if not goal),
        goals=tuple(item for item, goal in zip(plain, is_goal, strict=True) if goal),
        is_cyclic=is_cyclic,
    )


def _sorted_items(items: Any) -> tuple[list[Follower], list[cp.Constraint]]:
    if not isinstance(items, Iterable) or isinstance(items, cp.Expression):
        raise ModelError("The constraints must be a list: bl.Problem(objective, [follower, ...]).")
    followers: list[Follower] = []
    plain: list[cp.Constraint] = []
    for position, item in enumerate(items):
        if isinstance(item, Follower):
            followers += [] if item in followers else [item]
        elif isinstance(item, cp.Constraint):
            plain.append(item)
        elif isinstance(item, list | tuple):
            inner_followers, inner_plain = _sorted_items(item)
            followers += [follower for follower in inner_followers if follower not in followers]
            plain += inner_plain
        else:
            raise ModelError(
                f"Item {position} of the constraints is a {type(item).__name__}, not a follower or a cvxpy "
                "constraint. Compare cvxpy expressions with <=, >= or ==; turn pandas objects into arrays "
                "with .to_numpy() first."
            )
    return followers, plain


def _owners(followers: Sequence[Follower]) -> dict[int, Follower]:
    owners: dict[int, Follower] = {}
    for follower in followers:
        for variable in follower.variables:
            if variable.id in owners:
                raise ModelError(
                    f"Two followers, {owners[variable.id].name} and {follower.name}, both decide "
                    f"{variable.name()}. List it in the `variables` of one only; the other takes it as given."
                )
            owners[variable.id] = follower
    return owners


def _in_dependency_order(
    followers: list[Follower], owners: dict[int, Follower]
) -> tuple[list[Follower], bool]:
    ordered: list[Follower] = []
    while waiting := [follower for follower in followers if follower not in ordered]:
        ready = [f for f in waiting if all(v.id not in owners or owners[v.id] in ordered for v in f.inputs)]
        if not ready:
            return ordered + waiting, True
        ordered += ready
    return ordered, False
