"""The method's entry: when it applies, its options, and the order of its steps."""

from dataclasses import dataclass

import numpy as np

from bilevel.bounds.base import Certificate, Obstacle
from bilevel.bounds.pinned.proof import MOST_FEATURES, certify, refute
from bilevel.errors import MethodError
from bilevel.methods.base import Method, Proposal, Run
from bilevel.methods.decomposition.reading import read
from bilevel.methods.decomposition.recovery import Recovery
from bilevel.modelling.form import Form
from bilevel.result import Status

#: Past this, "scp" searches the models faster.
_MOST_FREE_WEIGHTS = 200


@dataclass(frozen=True)
class DecompositionOptions:
    """The options of "decomposition".

    Attributes:
        restarts: The most further starts of the local search, which are made while the gap exceeds 0.1%.
    """

    restarts: int = 20

    def __post_init__(self) -> None:
        if not (isinstance(self.restarts, int | np.integer) and self.restarts >= 0):
            raise MethodError(f"restarts is {self.restarts!r}. Give a whole number, 0 or more.")


def solve(form: Form, run: Run, options: DecompositionOptions) -> Proposal:
    """Refute the target, or else bound and attack it; or search the models if there are several."""
    reading = read(form)
    models = reading.models
    if models.pins_coef and (refuted := refute(reading, models, lambda: run.expired)):
        return _infeasible(refuted)
    recovery, bound, certificate = Recovery(reading, run, options.restarts), None, None
    try:
        if models.is_pinned:
            dual = recovery.climb()
            if run.prove:
                certificate = certify(reading, models, "bound", dual.prices)
                if (bound := certificate.bound) == np.inf:
                    return _infeasible(certificate)
            recovery.attack_from(dual, options.restarts)
        else:
            recovery.over_models()
        recovery.finish()
    except KeyboardInterrupt:
        recovery.round_after_interrupt()
        raise
    status = Status.NOT_FOUND if run.best is None else Status.FEASIBLE if run.expired else Status.LOCAL
    return Proposal(status, run.best, bound, certificate=certificate)


def _infeasible(certificate: Certificate) -> Proposal:
    edit = "edit within the limits" if certificate.kind == "bound" else "edit of these entries"
    note = f"No {edit} makes the learner fit the target; bl.check_bound rechecks that."
    return Proposal(Status.INFEASIBLE, notes=(note,), certificate=certificate)


def obstacle(form: Form) -> str | None:
    """Say why the problem does not fall apart by rows."""
    try:
        size = read(form).learner.coef.size
    except Obstacle as reason:
        return str(reason)
    return f"X has {size} columns, and its limit is {MOST_FEATURES}" if size > MOST_FEATURES else None


def reservation(form: Form) -> str | None:
    """Leave to "scp" the searches that it does as well and faster."""
    reading = read(form)
    if reading.models.pins_coef:
        return None
    if reading.learner.family != "hinge":
        return "a logistic fit has no kinks, so 'scp' does as well for less"
    if reading.has_limits and not np.isfinite(form.floor):
        return "it would search without the leader's limits, which may be all that bounds the objective"
    if reading.models.basis.shape[1] > _MOST_FREE_WEIGHTS:
        return f"it would search more than {_MOST_FREE_WEIGHTS} weights, which 'scp' does faster"
    return None


METHOD = Method(
    name="decomposition",
    summary="prices the fit's equations and solves row by row, for squared edits of a classifier's features",
    obstacle=obstacle,
    solve=solve,
    options=DecompositionOptions,
    reservation=reservation,
    takes_start=True,
)
