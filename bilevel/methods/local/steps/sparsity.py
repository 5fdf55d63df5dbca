"""Exact zeros for sparse efforts. An interior-point solver leaves a tiny value in every entry."""

from collections.abc import Iterator

import numpy as np

from bilevel.arrays import Array, Point
from bilevel.expressions.penalties import WeightedDistance
from bilevel.modelling.form import Form


def untouched(form: Form, point: Point, share: float) -> Iterator[tuple[WeightedDistance, Array]]:
    """Yield each ℓ1 or group distance, with the entries whose change is under `share` of the largest."""
    for distance in (*form.effort.penalties, *(ball.distance for ball in form.region.balls)):
        value = point[distance.variable]
        if distance.kind == "l1":
            size = distance.weights * np.abs(value - distance.centre)
        elif distance.axis is not None:
            size = distance.groups(value)
        else:
            continue
        is_allowed = form.region.boxes[distance.variable].clip(distance.centre) == distance.centre
        mask = (size <= share * np.max(size)) & (distance.weights > 0) & is_allowed
        yield distance, np.broadcast_to(mask, np.shape(value))


def round_small_changes(form: Form, point: Point) -> Point:
    """Put entries that barely moved back at their centre."""
    point = dict(point)
    for distance, mask in untouched(form, point, 1e-8):
        point[distance.variable] = np.where(mask, distance.centre, point[distance.variable])
    return point
