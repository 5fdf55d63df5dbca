"""Let a method see a hand-written learner as the `Learner` that it is."""

from dataclasses import replace
from typing import Any

from bilevel.arrays import Point
from bilevel.errors import DataError, NoResponseError
from bilevel.methods.base import Method, Proposal, Run
from bilevel.modelling.form import Form
from bilevel.result import Status

#: Up to this many integer entries, a method can prove its answer on a follower as it was written.
_FEW_INTEGERS = 16


def seeing_learners(method: Method, *, proves: bool = False) -> Method:
    """Return the method, run on `Form.with_learners`. The check that follows is on the problem as written.

    A method whose point is that it `proves` its answer keeps a small problem as written, if a proof for the
    learner would not carry over.
    """

    def seen(form: Form) -> Form:
        is_small = sum(variable.size for variable in form.integers) <= _FEW_INTEGERS
        return form if proves and is_small and not form.shares_proofs else form.with_learners

    def solve(form: Form, run: Run, options: Any) -> Proposal:
        if (restated := seen(form)) is form:
            return method.solve(form, run, options)
        wanted, run.prove = run.prove, form.shares_proofs and run.prove
        try:
            proposal = method.solve(restated, run, options)
        except (DataError, NoResponseError) as error:
            # A learner refuses data that leave its fit free, where an `Argmin` lets the leader choose.
            if method.obstacle(form) is None:
                return method.solve(form, run, options)
            return Proposal(Status.NOT_FOUND, notes=(str(error),))
        finally:
            run.prove, run.best, run.latest = (
                wanted,
                leader_part(form, run.best),
                leader_part(form, run.latest),
            )
        proposal = replace(proposal, point=leader_part(form, proposal.point))
        if form.shares_proofs:
            return proposal
        if proposal.status in (Status.INFEASIBLE, Status.UNBOUNDED):
            return Proposal(Status.NOT_FOUND)
        return replace(proposal, bound=None, certificate=None)

    return replace(
        method,
        solve=solve,
        obstacle=lambda form: method.obstacle(seen(form)),
        reservation=lambda form: method.reservation(seen(form)),
    )


def leader_part(form: Form, point: Point | None) -> Point | None:
    """Return the values of the form's own leader variables."""
    return point and {variable: point[variable] for variable in form.leaders}
