"""Upper bounds on the two sides of each complementary pair: the "big M" of a mixed-integer encoding."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np

from bilevel.arrays import Array
from bilevel.errors import MethodError
from bilevel.expressions.lifting import unliftable
from bilevel.followers.kkt import Pair
from bilevel.modelling.form import Form
from bilevel.modelling.reformulation.assembly import all_pairs, assemble
from bilevel.modelling.reformulation.tightening import derived_limits

_OPTIONS = ("slack_bound", "dual_bound")


@dataclass(frozen=True)
class GivenBounds:
    """Guesses for the bounds that do not follow from the model. A guess that is too low cuts off the optimum.

    Each is one number for all, or a mapping to numbers or arrays. Its keys are a follower's constraints, or
    the names in `kkt().active_set()`, which also cover the bounds of variables.
    """

    slack_bound: float | Mapping[Any, Any] | None = None
    dual_bound: float | Mapping[Any, Any] | None = None


class PairBounds(NamedTuple):
    """`limits` has a line (slack, multiplier) for each entry of each pair.

    `is_guess` says which of them are not proved, and `guessed` names their pairs.
    """

    limits: Array
    is_guess: Array
    guessed: list[str]


def pair_bounds(form: Form, given: GivenBounds, is_late: Callable[[], bool] = lambda: False) -> PairBounds:
    """Derive what follows from the model, and take `given` where that is less. Raise if one is missing."""
    pairs = all_pairs(form)
    guesses = np.column_stack([_read(option, getattr(given, option), pairs) for option in _OPTIONS])
    owners = [pair for pair in pairs for _ in range(pair.slack.size)]
    linear_part = replace(
        form,
        objective=cp.Constant(0.0),
        limits=tuple(item for item in form.limits if unliftable(item) is None),
        goals=tuple(item for item in form.goals if unliftable(item) is None),
    )
    derived = derived_limits(assemble(linear_part), len(owners), is_late)
    missing = np.isinf(derived) & np.isinf(guesses)
    if missing.any() and not is_late():
        raise MethodError(_request_for(missing, owners))
    is_guess = guesses < derived
    return PairBounds(
        np.minimum(derived, guesses), is_guess, _names(owners, np.asarray(is_guess.any(axis=1)))
    )


def _names(owners: list[Pair], chosen: Array) -> list[str]:
    return list(dict.fromkeys(owners[k].name for k in np.flatnonzero(chosen)))


def _request_for(missing: Array, owners: list[Pair]) -> str:
    wanted, options = [], []
    for noun, option, column in zip(("slack", "multiplier"), _OPTIONS, missing.T, strict=True):
        if names := _names(owners, column):
            wanted.append(f"the {noun} of {', '.join(map(repr, names))}")
            options.append(f"{option}=")
    return (
        f"Big-M needs a bound on {' and on '.join(wanted)}, and none was found to follow from the model. "
        f"Pass {' and '.join(options)}, as a number or {{constraint: bound}}, which may cut off the optimum "
        "if too low; or use method='global', which needs no bound."
    )


def _read(option: str, given: Any, pairs: list[Pair]) -> Array:
    bounds = [np.full(pair.slack.shape, np.inf) for pair in pairs]
    items = given.items() if isinstance(given, Mapping) else [] if given is None else [(None, given)]
    for key, value in items:
        names = [
            key is None or key is pair.constraint or (isinstance(key, str) and key == pair.name)
            for pair in pairs
        ]
        if not any(names):
            raise MethodError(
                f"{option} has the key {key}, which is not an inequality of a follower. Use the constraint "
                f"object that the follower was given, or one of {', '.join(repr(p.name) for p in pairs)}."
            )
        for k in np.flatnonzero(names):
            try:
                bounds[k][...] = value
            except (TypeError, ValueError):
                bounds[k][...] = np.nan
            if not np.all((bounds[k] >= 0) & np.isfinite(bounds[k])):
                raise MethodError(
                    f"{option} is {value!r} for {pairs[k].name!r}. Give a finite number that is at least 0, "
                    f"or an array of them with shape {bounds[k].shape}."
                )
    return np.concatenate([bound.ravel() for bound in bounds])
