"""Give a hand-written SVM the methods that know the built-in one.

Local steps stall at an SVM's kinks, well short of what decomposition by rows reaches. The likeness is seen
at a few points only, so it guides the search and proves nothing: no bound or infeasibility carries over.
"""

from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from bilevel.arrays import Point
from bilevel.expressions.nodes import holds
from bilevel.expressions.rewriting import substitute
from bilevel.followers.argmin import Argmin
from bilevel.followers.argmin.recognition import svm_twin
from bilevel.methods.base import Method, Proposal, Run
from bilevel.modelling.evaluation import evaluate
from bilevel.modelling.form import Form
from bilevel.modelling.start import unattacked
from bilevel.result import relative_gap

#: Recognition solves the follower, and each method asks several times.
_RESTATED: WeakKeyDictionary[Form, Form | None] = WeakKeyDictionary()


def seeing_svms(method: Method, general: Method) -> Method:
    """Return the method, with the built-in SVM in place of an `Argmin` that behaves like it.

    Where the likeness fails at the answer, `general` searches on the follower as it was written.
    """

    def solve(form: Form, run: Run, options: Any) -> Proposal:
        if (seen := _restated(form)) is None:
            return method.solve(form, run, options)
        proposal = method.solve(seen, run, options)
        point = proposal.point and {variable: proposal.point[variable] for variable in form.leaders}
        if point and _fares_alike(form, seen, point):
            note = f"{form.followers[0].name} behaves as bl.SVM does, so the search used that."
            return Proposal(proposal.status, point, solver=proposal.solver, notes=(note,))
        _RESTATED[form] = None
        run.best, run.latest, run.best_value = None, None, float("inf")  # Those values were the SVM's.
        if method is general:
            return method.solve(form, run, options)
        proposal = general.solve(form, run, general.options())
        note = (
            f"Searching on bl.SVM gave no answer for {form.followers[0].name}, so {general.name} took over."
        )
        return replace(proposal, notes=(*proposal.notes, note))

    return replace(
        method,
        solve=solve,
        obstacle=lambda form: method.obstacle(_restated(form) or form),
        reservation=lambda form: method.reservation(_restated(form) or form),
    )


def _restated(form: Form) -> Form | None:
    if form not in _RESTATED:
        _RESTATED[form] = _with_built_in(form)
    return _RESTATED[form]


def _with_built_in(form: Form) -> Form | None:
    if len(form.followers) != 1 or not isinstance(follower := form.followers[0], Argmin):
        return None
    if (twin := svm_twin(follower, unattacked(form))) is None:
        return None
    others = {variable.id for variable in follower.variables if variable not in twin.meanings}
    if any(holds(node, others) for node in (form.objective, *form.goals)):
        return None
    objective, *goals = (substitute(node, twin.meanings) for node in (form.objective, *form.goals))
    return replace(form, followers=(twin.svm,), objective=objective, goals=tuple(goals))


def _fares_alike(form: Form, seen: Form, point: Point) -> bool:
    """Whether the point does as well against the user's follower as against the SVM."""
    own, expected = evaluate(form, point), evaluate(seen, point)
    if not expected.feasible:
        return True  # The search failed on its own terms; the check that follows will say so.
    is_worse = (
        form.sense * (own.value - expected.value) > 0 and relative_gap(own.value, expected.value) > 1e-4
    )
    return own.feasible and not is_worse
