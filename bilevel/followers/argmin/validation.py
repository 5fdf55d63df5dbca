"""Check a follower's constraints and variables, and refuse by naming the cause and what would work."""

from collections.abc import Iterable, Sequence
from typing import Any

import cvxpy as cp

from bilevel.errors import ModelError
from bilevel.expressions.convexity.degrees import multiplies
from bilevel.expressions.convexity.spellings import simplify
from bilevel.expressions.nodes import holds, summands
from bilevel.expressions.printing import text_of
from bilevel.expressions.regions import attribute_box, integer_mask, read_relation
from bilevel.expressions.rewriting import walk


def read_constraints(items: Any) -> list[cp.Constraint]:
    """Return the constraints as a flat list without repeats."""
    found: dict[int, cp.Constraint] = {}
    for item in (
        items if isinstance(items, Iterable) and not isinstance(items, cp.Expression | str) else [items]
    ):
        if isinstance(item, list | tuple):
            found |= {id(inner): inner for inner in read_constraints(item)}
        elif not isinstance(item, cp.Constraint):
            raise ModelError(
                f"A follower's constraints hold a {type(item).__name__}, not a cvxpy constraint. Compare "
                "cvxpy expressions with <=, >= or ==. Another follower goes in the constraint list of the "
                "Problem."
            )
        elif read_relation(item) is None and not isinstance(item, cp.SOC | cp.PSD):
            raise ModelError(
                f"A follower cannot have the constraint {text_of(item)}. Use <=, >=, ==, cp.SOC or >>, with "
                "atoms such as cp.exp and cp.power in place of other cones. Discrete choices are the "
                "leader's."
            )
        else:
            found[id(item)] = item
    return list(found.values())


def read_decisions(variables: Any, present: Sequence[cp.Variable]) -> tuple[cp.Variable, ...]:
    """Return the listed variables without repeats."""
    is_listed = isinstance(variables, Iterable) and not isinstance(variables, cp.Expression | str)
    listed = {id(item): item for item in (variables if is_listed else [variables])}
    if not listed:
        raise ModelError("`variables` is empty. List the cvxpy variables that the follower decides.")
    for item in listed.values():
        if not isinstance(item, cp.Variable):
            what = text_of(item) if isinstance(item, cp.Expression) else repr(item)
            raise ModelError(
                f"`variables` holds {what}, which is not a cp.Variable. List whole variables; if the "
                "follower decides only some entries, make those a variable of their own."
            )
        if not any(item is variable for variable in present):
            raise ModelError(
                f"`variables` holds {item.name()}, which is in neither the follower's objective nor its "
                "constraints. Use it there, or leave it out."
            )
        if integer_mask(item).any():
            raise ModelError(
                f"The follower's variable {item.name()} is integer or boolean, and KKT conditions do not "
                "describe an integer optimum. Make it continuous, with bounds=[0, 1] for a boolean, or give "
                "it to the leader."
            )
    return tuple(listed.values())


def require_leader_like(
    follower: str,
    variable: cp.Variable,
    objective: cp.Minimize | cp.Maximize,
    constraints: Sequence[cp.Constraint],
    decisions: Sequence[cp.Variable],
) -> None:
    """Raise unless a variable that the leader never mentions is plainly the leader's all the same.

    It is if the follower could not decide it, being integer or a coefficient of the follower's variables, or
    if it has a range and no cost of its own. The usual slip is a slack, which has a cost.
    """
    ids, own = {variable.id}, {v.id for v in decisions}
    roots = [simplify(root) for root in (objective, *constraints)]
    if integer_mask(variable).any() or any(
        multiplies(node, ids, own) for root in roots for node in walk(root)
    ):
        return
    costs = [term for term in summands(roots[0].expr) if holds(term, ids) and not holds(term, own)]
    if not costs and attribute_box(variable).is_bounded:
        return
    place = costs[0] if costs else next(root for root in (objective.expr, *constraints) if holds(root, ids))
    name = variable.name()
    raise ModelError(
        f"{name} appears only inside the follower {follower}, in {text_of(place)}, but is not in its "
        "`variables`, so the leader would choose it freely. If the follower decides it, as it does a slack, "
        f"add it to `variables`. If the leader does, give {name} a constraint or a cost in the Problem."
    )
