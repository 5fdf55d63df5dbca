"""The bound on changed rows for a `Problem`: read it as a `RowProblem`, whichever method found the point."""

import numpy as np

from bilevel.arrays import Array, unflatten
from bilevel.bounds.base import Bound, Certificate, Request, checksums
from bilevel.bounds.rows.certificate import NAME, PAIRS, THOROUGH_PAIRS, as_certificate, check
from bilevel.bounds.rows.floors import floors
from bilevel.bounds.rows.statement import RowProblem
from bilevel.errors import DataError, NoResponseError
from bilevel.modelling.form import Form
from bilevel.modelling.responses import Responses
from bilevel.modelling.switches.learner_rows import SwitchedRows, solution_of, switched_learner
from bilevel.modelling.switches.links import continuous_variables
from bilevel.modelling.switches.origin import origin_switches
from bilevel.modelling.switches.outputs import Outputs
from bilevel.modelling.switches.switches import Switches


def row_problem(
    switches: Switches, rows: SwitchedRows, outputs: Outputs, clean: Responses, value: float, pairs: float
) -> RowProblem:
    """Return a relaxation: each convex output is its tangent at the origin, and the limits bound the count.

    Numbers of switches that cannot beat `value` are not examined.
    """
    learner, theta = rows.learner, clean.theta
    is_fitted = np.append(np.ones(len(theta) - 1, dtype=bool), learner.fit_intercept)
    functions: list[list[Array]] = [[], []]
    for position, level, slope in outputs.tangents(clean.point):
        functions[position > 0].append(np.append(slope[is_fitted], level - slope @ theta))
    risks, goals = (np.reshape(some, (-1, np.count_nonzero(is_fitted) + 1)) for some in functions)
    return RowProblem(
        loss=str(learner.family),
        weights=np.array(rows.base.data.weights),
        units=rows.switch,
        rows=rows.row,
        label_steps=rows.label_steps,
        weight_steps=rows.weight_steps,
        costs=switches.least_costs,
        goals=goals,
        risks=risks,
        depth=int(np.flatnonzero(switches.least_values(outputs.floor) <= value).max(initial=0)),
        pairs=pairs,
        least_risk=outputs.floor,
        intercept=learner.fit_intercept,
        ridge=learner.ridge,
        point=theta[is_fitted],
        has_soft_labels=learner.classes is not None and bool(np.any(np.abs(rows.base.data.y) != 1)),
        checksums=checksums(rows.X, rows.base.data.y),
    )


def obstacle(form: Form) -> str | None:
    """Say why the bound does not apply."""
    if not form.integers or continuous_variables(form):
        return "the leader's variables are not all boolean or integer"
    if (learner := switched_learner(form)) is None or learner.family not in ("squared", "logistic"):
        return "the follower is not least squares or a binary logistic regression on fixed features"
    return None


def prove(form: Form, request: Request) -> Certificate | None:
    """Bound the objective from the clean fit, if there is one."""
    switches, learner = origin_switches(form, 0), switched_learner(form)
    if learner is None or not switches.is_complete:
        return None
    try:
        clean = Responses(form, switches.centre)
    except (DataError, NoResponseError):
        return None
    rows = SwitchedRows(learner, solution_of(clean), switches)
    scales = unflatten(clean.scale(), form.model_variables)
    outputs = Outputs(switches, switches.other_limits, clean.point, scales, 0.0, 0.0)
    pairs = THOROUGH_PAIRS if request.thorough else PAIRS
    problem = row_problem(switches, rows, outputs, clean, request.value, pairs)
    return as_certificate(
        problem, floors(problem, rows.X, rows.base.data.y, lambda: request.expired), form.sense
    )


BOUND = Bound(NAME, obstacle, prove, check)
