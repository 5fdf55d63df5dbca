"""The bound for a pinned model: find its multipliers, state them, and check them."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from bilevel.arrays import Array, unflatten
from bilevel.bounds.base import EPSILON, Bound, Certificate, Obstacle, Request, obstacle_to
from bilevel.bounds.edits import CLEARANCE, FeatureEdits, read_edits, stated_table
from bilevel.bounds.models import Models, read_models
from bilevel.bounds.pinned.dual import LOSSES, Dual, anneal
from bilevel.bounds.pinned.rows import RowProblems
from bilevel.bounds.pinned.unreachable import Support, refutation, refutation_from_prices
from bilevel.bounds.table import EditTable
from bilevel.modelling.form import Form

#: Each Newton step factorises a matrix of this order.
MOST_FEATURES = 5000

_PROOFS = {
    "bound": "multipliers for the equations of the pinned model",
    "infeasible": "multipliers that put the pinned weights out of reach",
}


def read(form: Form) -> tuple[FeatureEdits, Models]:
    """Return the attack and its target, or raise `Obstacle`."""
    edits = read_edits(form)
    if edits.learner.family not in LOSSES:
        raise Obstacle("the learner is not a binary SVM or LogisticRegression")
    if edits.learner.coef.size > MOST_FEATURES:
        raise Obstacle(f"X has more than {MOST_FEATURES} columns")
    if not (models := read_models(form, edits.learner.fit_intercept)).pins_coef:
        raise Obstacle("the goals do not pin coef")
    return edits, models


def prove(form: Form, request: Request) -> Certificate | None:
    """Refute the target, or else bound its cost if the intercept is pinned too."""
    edits, models = read(form)
    if request.incumbent is None and (refuted := refute(edits, models, lambda: request.expired)):
        return refuted
    if not models.is_pinned:
        return None
    *_, dual = climb(edits.table, models.origin, request.gap_tolerance, lambda: request.expired)
    return certify(edits, models, "bound", dual.prices)


def climb(table: EditTable, theta: Array, gap_tolerance: float, stop: Callable[[], bool]) -> Iterator[Dual]:
    """Yield ever better prices for θ, to a tenth of the tolerance as far as rounding allows."""
    return anneal(table, theta, float(np.clip(gap_tolerance / 10, 1e-10, 1e-7)), stop)


def refute(edits: FeatureEdits, models: Models, stop: Callable[[], bool]) -> Certificate | None:
    """Return a proof that the pinned `coef` is unreachable, if one is found."""
    table, theta, any_intercept = edits.table, models.origin, not models.is_pinned
    ray = refutation(table, theta, any_intercept)
    if ray is None and not table.inverse_column_cost.all():
        dual = next(anneal(table, theta, 1.0, stop))
        ray = refutation_from_prices(table, theta, dual.prices, any_intercept)
    return None if ray is None else certify(edits, models, "infeasible", ray)


def certify(edits: FeatureEdits, models: Models, kind: str, multipliers: Array) -> Certificate:
    """Return what the multipliers prove about the pinned model.

    Args:
        kind, multipliers: "bound", with the prices (v, v_b) of the d + 1 stationarity equations; or
            "infeasible", with the (γ, β) of `Support`.
    """
    form, theta = edits.form, models.origin
    risk = form.risk_at(unflatten(theta, form.model_variables)) if kind == "bound" else 0.0
    data = edits.statement | {
        "kind": kind,
        "multipliers": multipliers,
        "coef": theta[:-1],
        "intercept": float(theta[-1]) if models.is_pinned else None,
        "offset": edits.offset + risk,
    }
    certificate = Certificate(BOUND.name, _PROOFS[kind], sense=form.sense, data=data)
    return replace(certificate, bound=_proved(certificate, edits.table))


def check(certificate: Certificate, X: Any, y: Any) -> float:
    """Return the lower bound on the minimised objective."""
    return _proved(certificate, stated_table(certificate, X, y))


def _proved(certificate: Certificate, table: EditTable) -> float:
    theta, any_intercept = (
        np.append(certificate.coef, certificate.intercept or 0.0),
        certificate.intercept is None,
    )
    multipliers = np.array(certificate.multipliers, dtype=float)
    multipliers[-1] *= table.has_intercept
    if not np.isfinite(np.sum(multipliers**4)):
        return -np.inf
    if certificate.kind == "infeasible":
        return np.inf if Support(table, theta, any_intercept).excess(multipliers) > 0 else -np.inf
    effort = 0.0 if any_intercept else least_effort(table, theta, multipliers)
    if np.inf > effort > certificate.budget * (1 + CLEARANCE):
        return np.inf
    # No effort is negative, and after an overflow that is all that is known.
    return certificate.offset + certificate.price * (
        effort**certificate.power if 0 < effort < np.inf else 0.0
    )


def least_effort(table: EditTable, theta: Array, prices: Array) -> float:
    """Return a lower bound on g(ν), less an allowance for rounding.

    The allowance is (d + 32) machine epsilons of each term of φ at its largest, and of what the rounding in
    m, s and the three inner products does to φ, to first order.
    """
    w, v = theta[:-1], prices[:-1]
    unit, parts = (len(w) + 32) * EPSILON, [-float(v @ w)]
    parts.append(-unit * float(abs(v) @ abs(w)))
    for block in table.blocks():
        rows, sizes = (
            RowProblems.of(block, theta, prices),
            block.margin_sizes(np.column_stack([theta, prices])),
        )
        least = LOSSES[table.loss].lower_bounds(rows, unit * sizes[:, 0])
        priced = rows.cap * (sizes[:, 1] + rows.inverse_cost * rows.cap * rows.vv)
        # κ|w|²λ²/2 is φ less its other terms, which bounds |λ| at the minimiser.
        margin_price = np.sqrt(2 * rows.margin_cost * (np.abs(least) + priced))
        lengths = 1 + sizes[:, 0] + rows.inverse_cost * rows.cap * table.inner(abs(v), abs(w))
        parts.append(math.fsum(least - unit * (np.abs(least) + priced + margin_price * lengths)))
    return math.fsum(parts)


BOUND = Bound("pinned model", obstacle_to(read), prove, check)
