"""A step length for each row of a sparse attack.

Such an attack moves a few rows a long way, and each meets its own curvature. One ρ for all must suit the
stiffest, and the others crawl. So a row that keeps its direction is held back less, and one that turns, more.
"""

import numpy as np

from bilevel.arrays import Point
from bilevel.methods.local.steps.model import Model
from bilevel.methods.local.steps.working_set import row_sums

_EASE, _BRAKE, _LEAST = 0.7, 2.0, 1e-3


class Pace:
    """Each row's share of the proximal weight. Rows turn at every kink, so followers with kinks get none."""

    def __init__(self, model: Model) -> None:
        form, self._metric = model.form, model.metric
        sparse = [p.variable for p in form.effort.penalties if p.kind == "l1" or p.axis == 1]
        sparse += [ball.distance.variable for ball in form.region.balls if ball.distance.kind == "l1"]
        has_kinks = any(follower.smoothing_schedule for follower in form.followers)
        self._shares: Point = {} if has_kinks else {v: np.ones(v.shape[0]) for v in sparse if v.ndim}
        self._changes: Point = {}

    def metric(self, old: Point, new: Point) -> Point:
        """Note a step, and return the metric for the next."""
        metric = dict(self._metric)
        for variable, shares in self._shares.items():
            change = new[variable] - old[variable]
            agreement = row_sums(change * self._changes.get(variable, 0.0))
            shares *= np.select([agreement > 0, agreement < 0], [_EASE, _BRAKE], 1.0)
            np.clip(shares, _LEAST, 1.0, out=shares)
            metric[variable] = metric[variable] * shares.reshape(-1, *[1] * (variable.ndim - 1))
            self._changes[variable] = change
        return metric
