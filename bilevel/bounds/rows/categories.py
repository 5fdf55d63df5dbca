"""Find the categories that a design spells out as indicator columns, so that one can be absorbed."""

from collections.abc import Iterator

import numpy as np

from bilevel.arrays import Array
from bilevel.followers.learners.fixed_effects import Effect

#: The most categories that are looked for. Those with the smallest levels come first.
_MOST_CATEGORIES = 3


def find_categories(X: Array, is_free: Array, has_constant: bool) -> Iterator[tuple[Effect, Array]]:
    """Yield effects, each with the mask of the disjoint indicator columns that it stands for.

    Only columns that are `is_free` count. If a constant is free too, the other rows form one more level.
    """
    sizes = np.count_nonzero(X, axis=0)
    low, high = X.min(axis=0), X.max(axis=0)
    has_constant |= bool((is_free & (low == high) & (sizes > 0)).any())
    is_indicator = is_free & (low == 0) & (sizes > 0) & ((high == X).sum(axis=0) == sizes)
    order = [column for column in np.argsort(sizes, kind="stable") if is_indicator[column]]
    members, is_new = {column: np.flatnonzero(X[:, column]) for column in order}, is_indicator
    for _ in range(_MOST_CATEGORIES):
        if not is_new.any():
            return
        codes, is_taken = np.zeros(len(X), dtype=int), np.zeros(len(sizes), dtype=bool)
        for column in sorted(order, key=lambda column: not is_new[column]):
            if not codes[members[column]].any():
                is_taken[column] = True
                codes[members[column]] = np.count_nonzero(is_taken)
        yield Effect(codes, None if has_constant else (codes[:, None] > 0) * 1.0), is_taken
        is_new = is_new & ~is_taken


def lone_rows(effects: list[Effect], weights: Array) -> Array:
    """Say which rows are alone in a level, or become so when those go. They move no other parameter."""
    is_alone = np.zeros(len(weights), dtype=bool)
    while True:
        before = np.count_nonzero(is_alone)
        for effect in effects:
            counts = (weights > 0) & ~is_alone & effect.values.any(axis=1)
            is_alone |= counts & (np.bincount(effect.codes, counts) == 1)[effect.codes]
        if np.count_nonzero(is_alone) == before:
            return is_alone
