"""Fit a learner for thousands of small sets of switches at once.

A fit that cannot be trusted, because it is near singular or has not converged, is NaN: the caller refits it.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bilevel.arrays import Array
from bilevel.methods.discrete.batch_iterations import BatchedFits
from bilevel.modelling.switches.learner_rows import SwitchedRows
from bilevel.modelling.switches.switches import incidence

#: The most numbers in the rows' outer products, n p².
_MOST_PRODUCTS = 2e7
#: The share of their natural size to which outputs are right after an update, and after each iteration.
_UPDATE_ACCURACY, _NEWTON_ACCURACY, _SVM_ACCURACY = 1e-9, 1e-7, 1e-5


class BatchFitter(NamedTuple):
    """`fit` takes B sets of k switches, shape (B, k), to θ, shape (B, p), in `work(k)` operations a set.

    The outputs at θ are right to `accuracy`, as a share of their natural size.
    """

    fit: Callable[[Array], Array]
    work: Callable[[int], float]
    accuracy: float = _UPDATE_ACCURACY


def batch_fitter(rows: SwitchedRows) -> BatchFitter | None:
    """Return the cheapest way to fit many sets, or None if they must be refitted one by one."""
    is_svm = rows.learner.family == "hinge" and rows.learner.ridge > 0
    if not (rows.is_quadratic or is_svm or rows.learner.row_loss.facts.self_concordance):
        return None
    # A hinge has no curvature to whiten by.
    influence, changes = rows.expansion(rows.base, np.zeros(rows.count, dtype=bool))
    influence = rows.influence if is_svm else influence
    n, rank = influence.rows.shape
    if not (influence.is_regular and rank):
        return None

    def moved(steps: Array) -> Array:
        return rows.base.theta + rows.in_theta(steps)

    if rows.is_quadratic and rows.is_one_row_each:
        return BatchFitter(
            lambda sets: moved(influence.steps(*(part[sets] for part in changes[2:]), strict=True)),
            lambda k: 40 + k * k * (k + rank / 4) + rank * (k + rank / 20),
        )
    if n * rank**2 > _MOST_PRODUCTS:
        return None
    if rows.is_quadratic:
        steps = influence.joint_steps(changes)
        return BatchFitter(
            lambda sets: moved(steps(incidence(sets, rows.count))), lambda k: 40 + rank**2 * (k + rank)
        )
    batch, passes, accuracy = (
        BatchedFits(rows, influence),
        *((30, _SVM_ACCURACY) if is_svm else (10, _NEWTON_ACCURACY)),
    )
    return BatchFitter(
        lambda sets: moved(batch.svm(sets) if is_svm else batch.newton(sets)),
        lambda k: passes * (n * (25 + rank**2 / 10) + rank**3 + 50),
        accuracy,
    )
