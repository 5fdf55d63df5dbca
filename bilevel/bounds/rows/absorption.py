"""Choose which effect a bound on dropped rows absorbs. The bound survives the loss of that one's levels."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bilevel.arrays import Array
from bilevel.bounds.rows.categories import find_categories, lone_rows
from bilevel.bounds.rows.levels import is_nested, is_shared
from bilevel.followers.learners.fixed_effects import Effect

#: The most numbers in a design whose other effects are made dense: 240 MB.
_MOST_DENSE = 30_000_000


class Absorption(NamedTuple):
    """One way to write a least-squares fit.

    Attributes:
        design: The given design's columns that are `is_kept`, then the effects that are not absorbed.
        weights: The given ones, with 0 for rows that have a parameter of their own.
        absorbed: The effects that are partialled out.
        shared: The absorbed effect, if its levels hold rows of several units; it is then the only one.
    """

    design: Array
    is_kept: Array
    weights: Array
    absorbed: Sequence[Effect]
    shared: Effect | None


def absorptions(
    X: Array, is_free: Array, weights: Array, effects: Sequence[Effect], units: Array
) -> Iterator[Absorption]:
    """Yield the ways that fit in memory. `is_free` marks the columns that no goal involves."""
    everything = np.ones(X.shape[1], dtype=bool)
    has_constant = any(effect.columns is None for effect in effects)
    found = [(effect, ~is_taken) for effect, is_taken in find_categories(X, is_free, has_constant)]
    weights = np.where(lone_rows([*effects, *(effect for effect, _ in found)], weights), 0.0, weights)
    if not weights.any():
        return

    def written(
        is_kept: Array, absorbed: list[Effect], dense: list[Effect], shared: Effect | None = None
    ) -> Iterator[Absorption]:
        added = sum(effect.size for effect in dense)
        if not added or len(X) * (added + np.count_nonzero(is_kept)) <= _MOST_DENSE:
            blocks = (effect.orthonormalised(weights).matrix().toarray() for effect in dense)
            design = X if is_kept.all() and not dense else np.hstack([X[:, is_kept], *blocks])
            yield Absorption(design, is_kept, weights, absorbed, shared)

    is_owned = [not is_shared(effect, units, weights).any() for effect in effects]
    owned, others = ([e for e, own in zip(effects, is_owned, strict=True) if own == side] for side in (1, 0))
    yield from written(everything, owned, others)
    for place, effect in enumerate(effects):
        first, rest = (Effect(effect.codes, part) for part in np.hsplit(effect.values, [1]))
        if not is_owned[place] and is_nested(first, units, weights):
            dense = [*effects[:place], *effects[place + 1 :], *[rest] * (rest.size > 0)]
            yield from written(everything, [first], dense, first)
    for effect, is_kept in found:
        if is_nested(effect, units, weights):
            yield from written(is_kept, [effect], list(effects), effect)
