"""Integer features beside continuous ones, or of wide range: relax, round, and improve each in turn."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from bilevel.arrays import Point
from bilevel.errors import InputError, MethodError, SolverError
from bilevel.expressions.regions import Box
from bilevel.methods.base import Run
from bilevel.methods.discrete.edits import descend
from bilevel.methods.discrete.rounding import nearest
from bilevel.methods.discrete.search import ExchangeSearch
from bilevel.methods.discrete.trials import Trials
from bilevel.methods.local import scp
from bilevel.modelling.form import Form
from bilevel.modelling.start import into_region
from bilevel.modelling.switches.links import continuous_variables, given_integers
from bilevel.modelling.switches.switches import Switches

#: The most turns, and the share of the objective that a turn must gain for another to follow.
_TURNS, _LEAST_GAIN = 8, 1e-6
#: The tolerance and the most steps of the relaxation.
_RELAXED = 1e-6, 1000


def relaxed_point(form: Form, run: Run) -> Point:
    """Return a local optimum without integrality; or the start, where there is none to be had."""
    if scp.METHOD.obstacle(form.relaxed()) is None:
        with suppress(MethodError, SolverError):
            return descend(form.relaxed(), run, run.start, _RELAXED, is_guess=not run.has_own_start)
    return run.start


def alternate(form: Form, run: Run, max_refits: int | None) -> None:
    """Search from the rounded relaxation. Points are scored after rounding; the best is `run.best`."""
    relaxed = relaxed_point(form, run)
    switches = _switches_at(form, into_region(form, relaxed))
    point = switches.point(nearest(switches, relaxed, run.seconds_left))
    for _ in range(_TURNS):
        before = run.best_value
        if continuous_variables(form):
            with suppress(InputError, SolverError):
                point = descend(given_integers(form, point), run, point)
        trials = Trials(_switches_at(form, point), run)
        search = ExchangeSearch(trials, max_refits, share=1 / 4)
        search.begin()
        search.improve(lambda: False)
        last = trials.best or search.nearest
        if (
            last is None
            or run.expired
            or (trials.best and before - last.value <= _LEAST_GAIN * abs(last.value))
        ):
            return
        point = last.responses.leader_point


def _switches_at(form: Form, point: Point) -> Switches:
    """Return the integer moves from `point`, with its continuous entries held."""
    held = {}
    for variable in continuous_variables(form):
        is_integer, value = form.integers.get(variable, np.False_), point[variable]
        held[variable] = Box(np.where(is_integer, -np.inf, value), np.where(is_integer, np.inf, value))
    return Switches(replace(form, narrowed={**form.narrowed, **held}), point)
