"""Columns that are plainly functions of others, such as `expersq`. An edit must keep them so."""

from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bilevel.arrays import Array

#: The rows that must bear a relation out, beyond those that would do so by chance or by construction.
_WITNESSES = 5
#: A function of a continuous column is plain if it turns no more often than a cubic.
_MOST_TURNS = 2
#: A product may be off by this share, as single precision is.
_PRODUCT_TOLERANCE = 1e-5
#: The rows on which relations are screened, and the most columns among which products are sought.
_SCREENED_ROWS, _MOST_FACTORS = 200, 300


class Dependence(NamedTuple):
    """`column` is `factor` times the product of two `sources`, or is looked up from one in `values`."""

    column: Any
    sources: tuple[Any, ...]
    values: pd.Series | None = None
    factor: float = 1.0

    def restore(self, rows: pd.DataFrame) -> pd.Series:
        """Return the column as its sources now make it. Cells that agree already stay as they are."""
        own = rows[self.column]
        if self.values is not None:
            found = self.values.index.get_indexer(rows[self.sources[0]])
            return pd.Series(self.values.array[found], rows.index, dtype=own.dtype)
        product = self.factor * rows[list(self.sources)].to_numpy(float).prod(axis=1)
        is_right = np.isclose(own.to_numpy(float), product, rtol=_PRODUCT_TOLERANCE, atol=0)
        product = np.where(
            is_right, own.to_numpy(float), product if own.dtype.kind == "f" else product.round()
        )
        return pd.Series(product, rows.index).astype(own.dtype)


def find_dependences(table: pd.DataFrame, features: list[Any]) -> list[Dependence]:
    """Return the relations among these columns, each after those that it builds on."""
    names = [name for name in features if table[name].nunique() > 1]
    found: dict[Any, Dependence] = {}
    for dependence in (*_products(table, names), *_lookups(table, names)):
        # A product may take a value that no row has, under which nothing can be looked up.
        is_of_product = dependence.values is not None and any(
            source in found and found[source].values is None for source in dependence.sources
        )
        if dependence.column not in found and not is_of_product:
            try:
                _in_order(found | {dependence.column: dependence})
                found[dependence.column] = dependence
            except CycleError:
                continue
    return _in_order(found)


def _in_order(found: dict[Any, Dependence]) -> list[Dependence]:
    order = TopologicalSorter({name: dependence.sources for name, dependence in found.items()}).static_order()
    return [found[name] for name in order if name in found]


def _lookups(table: pd.DataFrame, names: list[Any]) -> Iterator[Dependence]:
    if len(names) < 2:
        return
    is_number = np.array([table[name].dtype.kind in "biuf" for name in names])
    codes = np.column_stack(
        [
            pd.factorize(table[name], sort=bool(number))[0]
            for name, number in zip(names, is_number, strict=True)
        ]
    )
    for a in np.argsort(-codes.max(axis=0), kind="stable"):
        order = np.argsort(codes[:, a], kind="stable")
        is_tied = np.diff(codes[order, a]) == 0
        steps = np.diff(codes[order[:_SCREENED_ROWS]], axis=0)
        may_follow = ~steps[is_tied[: len(steps)]].any(axis=0)
        if is_tied.sum() < _WITNESSES:
            may_follow &= np.minimum((steps > 0).sum(axis=0), (steps < 0).sum(axis=0)) <= len(steps) // 2
        for b in np.flatnonzero(may_follow):
            if b != a and _follows(codes[order, b], is_tied, is_number[a] and is_number[b]):
                first = table.iloc[order[np.r_[True, ~is_tied]]]
                yield Dependence(names[b], (names[a],), first[names[b]].set_axis(pd.Index(first[names[a]])))


def _follows(codes: Array, is_tied: Array, are_numbers: bool) -> bool:
    """Whether a column, sorted by another, repeats where that does, or else rises and falls with it.

    A gap has the code -1. Gaps that coincide bear nothing out.
    """
    steps, is_uncommon = np.diff(codes), ~np.isin(codes, [-1, int(np.bincount(codes[codes >= 0]).argmax())])
    if steps[is_tied].any():
        return False
    turns = np.count_nonzero(np.diff(np.sign(steps[steps != 0])))
    is_smooth = are_numbers and turns <= _MOST_TURNS and is_uncommon.sum() >= _WITNESSES * (2 + turns)
    return bool(is_smooth or np.count_nonzero(is_tied & is_uncommon[1:]) >= _WITNESSES)


def _products(table: pd.DataFrame, names: list[Any]) -> Iterator[Dependence]:
    names = [name for name in names if table[name].dtype.kind in "biuf"][:_MOST_FACTORS]
    cells = table[names].to_numpy(float)
    for b, column in enumerate(cells.T):
        if len(nonzero := np.flatnonzero(np.nan_to_num(column))) < _WITNESSES:
            continue
        # On the rows where it is not 0, the product of the two factors is a constant multiple of it.
        rows = nonzero[:: 1 + len(nonzero) // _SCREENED_ROWS]
        with np.errstate(all="ignore"):
            ratios = cells[rows] / cells[rows[0]]
            scaled = ratios / ratios[:, [b]]
            deviation = (scaled**2).T @ ratios**2 - 2 * scaled.T @ ratios + len(rows)
        for a, c in np.argwhere(np.triu(deviation < len(rows) * _PRODUCT_TOLERANCE**2, 1)):
            factor = float(f"{column[rows[0]] / (cells[rows[0], a] * cells[rows[0], c]):.6g}")
            is_product = np.allclose(
                factor * cells[:, a] * cells[:, c], column, rtol=_PRODUCT_TOLERANCE, atol=0, equal_nan=True
            )
            if b not in (a, c) and is_product:
                yield Dependence(names[b], (names[a], names[c]), factor=factor)
