"""A parabola in α under each row's term (π - τα) p of the Lagrangian, for all (α, p) that its loss allows.

Each loss takes any two numbers a row, and moves them into the range in which its parabola is valid.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import expit

from bilevel.arrays import Array
from bilevel.bounds.table import EditTable

#: Multipliers stay within this share of their range, so that rounding cannot take them out of it.
_INSIDE = 1 - 1e-12


class Parabolas(NamedTuple):
    """(π - τα) p ≥ value + slope β + curvature β² / 2, where β = α - `alpha`.

    `size` bounds the terms that `slope` is the sum of, and `alpha * size` those of `value`.
    """

    pi: Array
    alpha: Array
    value: Array
    slope: Array
    curvature: Array
    size: Array


def hinge(table: EditTable, tau: float, pi: Array, curvature: Array) -> Parabolas:
    """With 0 ≤ π ≤ τc the term is least at p = 1. Since 0 ≤ α ≤ c, any multiple of α(α - c) may be added."""
    c, curvature = table.caps, np.maximum(curvature, 0)
    pi = np.clip(pi, 0, _INSIDE * tau * c)
    value = pi - tau * c / 2 - curvature * c**2 / 8
    return Parabolas(pi, c / 2, value, np.full(len(c), -tau), curvature, 3 * tau + curvature * c)


def logistic(table: EditTable, tau: float, margin: Array, tilt: Array) -> Parabolas:
    """Touch the term at p = `margin`, for π = τα + `tilt` |dα/dp| there. Here α = c σ(-p)."""
    p = np.clip(margin, -300, 300)
    share, rest = expit(-p), expit(p)
    alpha, tilt = table.caps * share, np.clip(tilt, -_INSIDE * tau / rest, _INSIDE * tau / share)
    excess = alpha * rest * tilt
    pi = tau * alpha + excess
    curvature = tau / table.caps * least_logistic_curvature(pi / (tau * table.caps))
    return Parabolas(
        pi, alpha, excess * p, -tau * p - tilt, curvature, (tau + np.abs(tilt)) * (1 + np.abs(p))
    )


def least_logistic_curvature(r: Array) -> Array:
    """Return a lower bound on the second derivative of (r - x) log((1 - x) / x), for r and x in [0, 1].

    It is r / (x²(1 - x)) + (1 - r) / (x(1 - x)²), at least the geometric mean 1 / (x^(1+r) (1 - x)^(2-r)).
    That is least at x = (1 + r) / 3.
    """
    return 27 * np.exp(-(1 + r) * np.log(1 + r) - (2 - r) * np.log(2 - r))


def squared(table: EditTable, tau: float, margin: Array, tilt: Array) -> Parabolas:
    """The term is a parabola, since α = c (response - p). As above, π = τα + `tilt` c at p = `margin`."""
    responses = np.asarray(table.responses)
    alpha, excess = table.caps * (responses - margin), table.caps * tilt
    size = tau * (np.abs(margin) + np.abs(responses)) + np.abs(tilt)
    return Parabolas(
        tau * alpha + excess, alpha, excess * margin, -tau * margin - tilt, 2 * tau / table.caps, size
    )


PARABOLAS = {"hinge": hinge, "logistic": logistic, "squared": squared}
