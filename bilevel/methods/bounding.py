"""Give a checked point the best bound that the method, the signs of the terms or any other proof offers."""

from dataclasses import replace

import numpy as np

from bilevel.bounds import Certificate, best_certificate
from bilevel.methods.base import Proposal, Run
from bilevel.modelling.evaluation import evaluate, reaches_floor
from bilevel.modelling.form import Form
from bilevel.result import Evaluation, Status, relative_gap

#: A checked value may undercut a bound by this much, relatively, through the feasibility tolerance alone.
_UNDERCUT = 1e-4


def with_best_bound(form: Form, run: Run, claim: Proposal, found: Evaluation | None) -> Proposal:
    """Return the proposal with its highest bound; as infeasible if a proof says so and no point passed."""
    if claim.status in (Status.INFEASIBLE, Status.UNBOUNDED):
        return claim
    value = np.inf if found is None else form.sense * found.value
    if found is not None and not closes_gap(claim, value, run) and reaches_floor(form, found):
        return replace(claim, bound=min(form.floor, value), resolution=abs(value - form.floor))
    claim = unless_beaten(claim, value)
    if not run.prove or claim.interrupted or closes_gap(claim, value, run):
        return claim
    best = _best_certificate(form, run, claim, found)
    if best is None or best.bound <= (-np.inf if claim.bound is None else claim.bound):
        return claim
    if best.bound == np.inf and found is None:
        notes = (f"No attack exists, by {best.proof}.",)
        return replace(claim, status=Status.INFEASIBLE, bound=None, certificate=best, notes=notes)
    return unless_beaten(replace(claim, bound=best.bound, certificate=best), value)


def closes_gap(claim: Proposal, value: float, run: Run) -> bool:
    """Whether the proposal's bound proves a checked, minimised value optimal."""
    return claim.bound is not None and relative_gap(value, claim.bound, claim.resolution) <= run.gap_tolerance


def unless_beaten(claim: Proposal, value: float) -> Proposal:
    """Move a bound down to a checked value that is just below it; withdraw it if the value is far below."""
    if claim.bound is None or claim.bound <= value:
        return claim
    if relative_gap(value, claim.bound, claim.resolution) <= _UNDERCUT:
        return replace(claim, bound=value)
    note = "A bound is withdrawn: the checked point is better, so rounding has spoilt it."
    return replace(claim, bound=None, certificate=None).noting(note)


def _best_certificate(form: Form, run: Run, claim: Proposal, found: Evaluation | None) -> Certificate | None:
    """The proofs know learners, so a hand-written one is put to them as the learner that it is."""
    proved = form.with_learners if form.shares_proofs else form
    if found is not None and proved is not form:
        found = evaluate(proved, found.solution, run.feasibility_tolerance)
    known = claim.certificate if isinstance(claim.certificate, Certificate) else None
    return best_certificate(
        proved, found, prove=run.prove, known=known, seconds=run.seconds_left, gap_tolerance=run.gap_tolerance
    )
