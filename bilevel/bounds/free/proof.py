"""State the multipliers of a free model, and turn them into a bound on the objective.

One set of multipliers proves that risk + price E ≥ height: a line in the plane of effort and risk. One line
is enough for a squared effort or a budget. A Frobenius norm beside a risk takes several.
"""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from bilevel.arrays import Array
from bilevel.bounds.base import Certificate
from bilevel.bounds.edits import CLEARANCE, stated_table
from bilevel.bounds.free.goals import Quadratics
from bilevel.bounds.free.lagrangian import Lagrangian, Multipliers
from bilevel.bounds.free.slabs import Slabs
from bilevel.bounds.free.squares import SquaresLagrangian
from bilevel.bounds.table import EditTable

NAME = "free model"


class Line(NamedTuple):
    """Multipliers, and the `Lagrangian.bound` that they give."""

    multipliers: Multipliers
    height: float


def lagrangian_of(table: EditTable, goals: Quadratics) -> Lagrangian:
    """Return the Lagrangian for the table's loss."""
    return (SquaresLagrangian if table.loss == "squared" else Lagrangian)(table, goals)


def certify(
    stated: Mapping[str, Any],
    goals: Quadratics,
    lines: Sequence[Line],
    sense: int,
    axes: Array | None = None,
    steps: Sequence[tuple[int, Multipliers]] = (),
) -> Certificate:
    """Return the certificate of some lines, after the `steps` that narrow the `Slabs` on these axes.

    All the weights μ have the same length.
    """
    sets = [*(each for _, each in steps), *(line.multipliers for line in lines)]
    columns = zip(Multipliers._fields, zip(*sets, strict=True), strict=True)
    data = {**stated, **goals._asdict(), **{f"multipliers_{name}": np.array(part) for name, part in columns}}
    data |= {"axes": axes, "sides": np.array([side for side, _ in steps], dtype=int)}
    return Certificate(
        NAME, "multipliers that make the Lagrangian convex", lowest_point(stated, lines)[0], sense, data
    )


def check(certificate: Certificate, X: Any, y: Any) -> float:
    """Return the lower bound on the minimised objective."""
    data, table = certificate.data, stated_table(certificate, X, y)
    goals = Quadratics(*(data[name] for name in Quadratics._fields))
    sets = map(Multipliers, *(data[f"multipliers_{name}"] for name in Multipliers._fields))
    if data["axes"] is None:
        lagrangian = lagrangian_of(table, goals)
        return lowest_point(data, [Line(each, lagrangian.bound(each)) for each in sets])[0]
    slabs = Slabs.around_any_fit(table, goals, data["axes"])
    for side, each in zip(data["sides"], sets, strict=False):
        slabs = slabs.narrowed(side, each)
    return lowest_point(data, [line_within(slabs, each) for each in sets])[0]


def line_within(slabs: Slabs, multipliers: Multipliers) -> Line:
    """Return the line that the multipliers prove inside the box. In an empty box, any line holds."""
    height = (
        np.inf if slabs.widths.min() < 0 and multipliers.price > 0 else slabs.lagrangian().bound(multipliers)
    )
    return Line(multipliers._replace(reach=slabs.reach), height)


def lowest_point(stated: Mapping[str, Any], lines: Sequence[Line]) -> tuple[float, float]:
    """Return the least objective that the lines allow, and the effort E at which it is reached.

    `stated` has the terms of `FeatureEdits`, and `least_risk`, which is None if there is no risk.
    """
    offset, price, power, budget = (stated[name] for name in ("offset", "price", "power", "budget"))
    valid = [
        (height, each.price, each.reach) for each, height in lines if height > -np.inf and each.reach > 0
    ]
    if stated["least_risk"] is None:
        least = max((min(height / slope, reach) for height, slope, reach in valid if height > 0), default=0.0)
        return np.inf if least > budget * (1 + CLEARANCE) else float(offset + price * least**power), least
    valid += [(stated["least_risk"], 0.0, np.inf)] * (stated["least_risk"] > -np.inf)
    if budget == np.inf and not any(
        slope <= price * (power == 1) and reach == budget for _, slope, reach in valid
    ):
        return -np.inf, np.inf

    def objective(effort: float) -> float:
        risks = (
            height - slope * effort for height, slope, reach in valid if effort < reach or reach >= budget
        )
        return float(offset + price * effort**power + max(risks, default=-np.inf))

    # The effort's term is concave, so the least is at a corner of the lines' upper envelope.
    corners = [(a[0] - b[0]) / (a[1] - b[1]) for a, b in combinations(valid, 2) if a[1] != b[1]]
    corners += [0.0, budget, *(reach for _, _, reach in valid)]
    return min((objective(effort), effort) for effort in corners if 0 <= effort <= budget and effort < np.inf)
