"""The extreme rows that an attacker could write, found term by term of a formula."""

import re
from collections.abc import Mapping
from math import prod
from typing import Any

import numpy as np
import pandas as pd

from bilevel.audits.formulas.design import terms_of
from bilevel.audits.formulas.encoding import Encoder
from bilevel.audits.formulas.factors import FactorCode
from bilevel.bounds.rows.written import WritableRows

_MOST_CELLS = 10_000_000
_NAME = r"(\w+|`[^`]+`)"
_MONOTONE = re.compile(rf"(np\.)?(log|log1p|log2|log10|sqrt|exp)\({_NAME}\)")


def find_corners(encoder: Encoder, ranges: Mapping[Any, Any]) -> WritableRows | None:
    """Return the corners, or None if some term, such as `I(x**2)`, may be extreme inside its ranges."""
    formula, table, clean = encoder.formula, encoder.table, encoder.clean
    # A written row could hold a pair of levels that no row has yet.
    if any(len(term.columns) > 1 for term in formula.effects):
        return None
    levels, ends = {}, {}
    for name in (*formula.response, *formula.features):
        column = table[name]
        if name in formula.categories or column.dtype.kind not in "iuf":
            levels[name] = column.unique()
        else:
            reach = [column.min(), column.max(), *ranges.get(name, ())]
            ends[name] = np.array([min(reach), max(reach)], dtype=float)
    values, terms = levels | ends, list(terms_of(formula, clean))
    grids, cells = [], 0
    for _, factors in terms:
        if (names := _columns(encoder, factors, ends)) is None:
            return None
        count = prod(len(values[name]) for name in names)
        if (cells := cells + count * clean.X.shape[1]) > _MOST_CELLS:
            return None
        codes = dict(zip(names, np.indices([len(values[name]) for name in names]), strict=True))
        grids.append(np.array([np.ravel(codes.get(name, np.zeros(count, dtype=int))) for name in values]))
    rows = pd.DataFrame(
        {name: values[name][code] for name, code in zip(values, np.hstack(grids), strict=True)}
    )
    X, y, *_ = encoder.matrices(rows, clean)
    if not (np.isfinite(X).all() and np.isfinite(y).all()):
        return None
    blocks = np.split(X, np.cumsum([grid.shape[1] for grid in grids[:-1]]))
    return WritableRows(
        [(own, block[:, own]) for (own, _), block in zip(terms[1:], blocks[1:], strict=True)], y
    )


def _columns(encoder: Encoder, factors: list[str], numbers: Mapping[Any, Any]) -> list[str] | None:
    """Return the columns that a term reads, if it is affine in a monotone function of each of `numbers`."""
    names: list[str] = []
    context = encoder.formula.context
    for code in factors:
        if code.strip("`") in encoder.table:
            own, is_monotone = [code.strip("`")], True
        else:
            factor = FactorCode(code, encoder.table, context)
            own, is_monotone = (
                [name for name, _ in factor.uses],
                bool(_MONOTONE.fullmatch(code)) and not context,
            )
        if any(name in numbers and (name in names or not is_monotone) for name in own):
            return None
        names += own
    return list(dict.fromkeys(names))
