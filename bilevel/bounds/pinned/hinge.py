"""The row problem of the hinge loss, in closed form."""

import numpy as np
from scipy.special import expit

from bilevel.arrays import Array
from bilevel.bounds.pinned.rows import Branch, RowProblems

#: A row that cannot move counts as on the margin when it is this close. That only ever lowers a bound.
ON_MARGIN = 1e-7


def multiplier_range(margin: Array, cap: Array, slack: Array | float = 0.0) -> tuple[Array, Array]:
    """Return the least and the greatest α of a row that keeps its margin, known to within `slack`."""
    return cap * (margin < 1 - ON_MARGIN - slack), cap * (margin <= 1 + ON_MARGIN + slack)


def branches(rows: RowProblems, slack: Array | float = 0.0) -> tuple[Branch, Branch]:
    """Return the best move with α = 0 and p ≥ 1, and the best with α = c and p ≤ 1.

    On the margin φ is concave in α, so no α between the two is better than both.
    """
    margin_cost, zero = rows.margin_cost, np.zeros(len(rows.margin))
    drift = rows.inverse_cost * rows.cap * rows.vw
    out, within = np.maximum(1 - rows.margin, 0), np.minimum(1 - rows.margin + drift, 0)
    values = [margin_cost * out**2 / 2, rows.base(rows.cap) + margin_cost * within**2 / 2]
    if not margin_cost.all():
        least, greatest = multiplier_range(rows.margin, rows.cap, slack)
        values[0][(margin_cost == 0) & (least > 0)] = np.inf
        values[1][(margin_cost == 0) & (greatest == 0)] = np.inf
    inverse_curvature = rows.inverse_cost * rows.ww * (within == 0)
    return (
        Branch(values[0], rows.margin + out, zero, zero, margin_cost * out, zero),
        Branch(
            values[1], rows.margin - drift + within, rows.cap, zero, margin_cost * within, inverse_curvature
        ),
    )


def smoothed_branches(rows: RowProblems, width: float) -> tuple[Branch, Branch]:
    """Return `branches`, but with α = c σ((1 - m) / width) for the rows that may not be edited."""
    first, second = branches(rows)
    is_fixed, share = rows.inverse_cost == 0, expit((1 - rows.margin) / width)
    alpha = rows.cap * share
    smooth = first._replace(
        value=alpha * rows.score, alpha=alpha, margin_price=alpha * (1 - share) * rows.score / width
    )
    first = Branch(*(np.where(is_fixed, new, old) for new, old in zip(smooth, first, strict=True)))
    return first, second._replace(value=np.where(is_fixed, np.inf, second.value))


def lower_bounds(rows: RowProblems, slack: Array) -> Array:
    """Return min φ for each row."""
    low, high = branches(rows, slack)
    return np.minimum(low.value, high.value)


def most_support(offset: Array) -> Array:
    """Return the largest (α / c)(p - offset) that a row reaches at any margin p."""
    return np.maximum(1 - offset, 0)
