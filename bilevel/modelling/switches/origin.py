"""Where the switches are measured from: the data with no attack on them."""

import numpy as np

from bilevel.arrays import Point
from bilevel.errors import InputError
from bilevel.expressions.values import value_at
from bilevel.modelling.form import Form
from bilevel.modelling.preflight import require_determined
from bilevel.modelling.responses import Responses
from bilevel.modelling.start import into_region, unattacked
from bilevel.modelling.switches.links import given_integers, link_levels, links
from bilevel.modelling.switches.switches import Switches


def origin_switches(form: Form, seed: int) -> Switches:
    """Return switches from the unattacked data, such that turning one on is what the attacker pays for.

    A boolean that earns by leaving its start has its origin at the other end. So it is when a few rows are
    added from a pool of candidates, or when the changed labels are counted by a linear function.
    """
    centre = into_region(form, unattacked(form, seed))
    switches = Switches(form, _with_links_closed(form, centre) if links(form) else centre)
    if switches.is_plain:
        return switches
    earns = (switches.costs < 0) | ((switches.uses < 0).sum(axis=0) > 0)
    other = Switches(form, into_region(form, switches.point(earns)))
    return other if other.is_plain and _has_fit(form, other.centre) else switches


def _has_fit(form: Form, point: Point) -> bool:
    try:
        require_determined(Responses(form, point))
    except InputError:
        return False
    return True


def _with_links_closed(form: Form, point: Point) -> Point:
    """Put each boolean of a link at the end that leaves least room, and move the rest to suit."""
    inputs = {variable for follower in form.followers for variable in follower.inputs}
    levels = link_levels(form)
    for variable in (v for v in form.integers if v.attributes["boolean"] is True and v not in inputs):
        ends = [
            point | {variable: np.broadcast_to(end, variable.shape)} for end in form.region.boxes[variable]
        ]
        point = max(ends, key=lambda end: sum(value_at(level, end).sum() for level in levels))
    return into_region(given_integers(form, point), point)
