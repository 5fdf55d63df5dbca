"""Rows as a regression sees them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from bilevel.arrays import Array
from bilevel.followers.learners.fixed_effects import Effect


@dataclass(frozen=True, eq=False)
class Sample:
    """The arrays of n rows. A key is a whole number that stands for the same level in every sample.

    Attributes:
        X, Z, endogenous: The regressors, the instruments, and the position of the instrumented column.
        y, prior: The response, with two classes as -1 and 1; and the user's weights.
        effect_keys, effect_columns: For each fixed effect, the rows' levels and `Effect.columns`.
        cluster_keys: The rows' clusters, for each way of clustering.
        category_keys: The rows' levels in each category that loses a column of `X` with a level.
    """

    X: Array
    Z: Array
    endogenous: int | None
    y: Array
    prior: Array
    effect_keys: tuple[Array, ...]
    effect_columns: tuple[Array | None, ...]
    cluster_keys: tuple[Array, ...]
    category_keys: tuple[Array, ...]

    def __len__(self) -> int:
        return len(self.y)

    def extended(self, other: "Sample") -> "Sample":
        """Return these rows followed by the others."""

        def join(own: Any, more: Any) -> Any:
            if isinstance(own, tuple):
                return tuple(map(join, own, more))
            return np.concatenate([own, more]) if isinstance(own, np.ndarray) else own

        names = self.__dataclass_fields__
        return Sample(*(join(getattr(self, name), getattr(other, name)) for name in names))

    @cached_property
    def effects(self) -> list[Effect]:
        """The fixed effects."""
        return list(map(Effect, map(codes_of, self.effect_keys), self.effect_columns))

    @cached_property
    def clusters(self) -> list[Array]:
        """Each row's cluster from 0, for each way of clustering and then for two ways' intersection."""
        ways = [codes_of(keys) for keys in self.cluster_keys]
        return [*ways, codes_of(*ways)] if len(ways) > 1 else ways


def codes_of(*columns: Array | pd.Series) -> Array:
    """Number the combinations of values from 0."""
    codes = np.zeros(len(columns[0]), dtype=np.int64)
    for column in columns:
        own, levels = pd.factorize(column, use_na_sentinel=False)
        codes = pd.factorize(codes * len(levels) + own)[0] if len(columns) > 1 else own
    return codes


def count_levels(codes: Array, is_present: Array) -> int:
    """Return how many levels have a row."""
    return int(np.count_nonzero(np.bincount(codes[is_present])))


def effect_columns(table: pd.DataFrame, slopes: tuple[str, ...], has_level: bool) -> Array | None:
    """Return `Effect.columns` for a fixed effect with these slopes."""
    if not slopes:
        return None
    return np.column_stack([np.ones((len(table), int(has_level))), table[list(slopes)].to_numpy(float)])
