"""Name the loss that some terms in the same scores add up to."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np

from bilevel.arrays import Array
from bilevel.expressions.affine import AffineMap
from bilevel.expressions.nodes import is_same
from bilevel.expressions.regions import integer_mask
from bilevel.followers.argmin.recognition.rows import agree, require, scaled
from bilevel.followers.argmin.recognition.terms import LossTerm, Weight
from bilevel.followers.learners import losses

#: A slope under this share of the two sides' total is what rounding leaves where they cancel.
_CANCELLED = 1e-13


class ScoreTerm(NamedTuple):
    """A term whose argument is `slope` times its `rows`, which are the scores f plus a shift."""

    term: LossTerm
    slope: Array


class RowLoss(NamedTuple):
    """Σ weight · loss(f, y), where `y` is an array or an expression of the leader's."""

    loss: losses.Loss
    y: Any
    weight: Weight


def row_loss(terms: Sequence[ScoreTerm]) -> RowLoss:
    """Return the loss that differs from the sum of the terms by something without the scores."""
    curved = [item for item in terms if item.term.function != "linear"]
    linear = [item for item in terms if item.term.function == "linear"]
    require(curved and all(item.term.function == curved[0].term.function for item in curved))
    function, rows, weight, _ = curved[0].term
    require(all(is_same(item.term.weight.scalar, weight.scalar) for item in terms))
    require(all(item.term.rows.has_shift_of(rows) for item in curved))
    # The leader's vector in a Poisson loss's linear term is its counts.
    has_counts = function == "exp" and weight.vector is None and len(linear) == 1
    require(has_counts or all(is_same(item.term.weight.vector, weight.vector) for item in terms))
    tilt = sum((item.term.weight.constant * item.slope for item in linear), np.zeros(len(weight.constant)))
    loss, y, constant = _READERS[function](curved, tilt)
    if has_counts and (counts := linear[0].term.weight.vector) is not None:
        y = scaled(y, counts)
    if rows.labels is not None:
        require(loss.is_classification and _is_always_a_sign(rows.labels))
        y = scaled(y, rows.labels)
    return RowLoss(loss, y, weight._replace(constant=constant))


def _single(curved: Sequence[ScoreTerm]) -> tuple[LossTerm, Array, Array]:
    require(len(curved) == 1)
    term, slope = curved[0]
    return term, slope, term.weight.constant


def _squared(curved: Sequence[ScoreTerm], tilt: Array) -> tuple[losses.Loss, Any, Array]:
    require(not tilt.any())
    weights = sum(term.weight.constant * slope**2 for term, slope in curved)
    return losses.Squared(), curved[0].term.rows.times(-1.0).shift(), np.asarray(weights)


def _huber(curved: Sequence[ScoreTerm], tilt: Array) -> tuple[losses.Loss, Any, Array]:
    """huber(c u, M) = c² huber(u, M / |c|)."""
    term, slope, weights = _single(curved)
    require(not tilt.any() and agree(np.abs(slope), abs(slope[0])))
    return losses.Huber(term.threshold / abs(slope[0])), term.rows.times(-1.0).shift(), weights * slope**2


def _squared_hinge(curved: Sequence[ScoreTerm], tilt: Array) -> tuple[losses.Loss, Any, Array]:
    term, slope, weights = _single(curved)
    require(not tilt.any() and not term.rows.offsets and agree(term.rows.constant, np.sign(slope)))
    return losses.SquaredHinge(), -np.sign(slope), weights * slope**2


def _poisson(curved: Sequence[ScoreTerm], tilt: Array) -> tuple[losses.Loss, Any, Array]:
    """A constant shift is an exposure: it multiplies the weight, and divides the count."""
    term, slope, weights = _single(curved)
    weights = weights * np.exp(term.rows.constant)
    require(
        agree(slope, 1.0) and not term.rows.offsets and np.all(np.where(weights > 0, tilt <= 0, tilt == 0))
    )
    return losses.Poisson(), -tilt / np.where(weights > 0, weights, 1.0), weights


def _logistic(curved: Sequence[ScoreTerm], tilt: Array) -> tuple[losses.Loss, Any, Array]:
    rows = curved[0].term.rows
    require(not (rows.offsets or rows.constant.any()) and all(agree(abs(slope), 1.0) for _, slope in curved))
    left, right = _end_slopes(curved, tilt)
    require(not (left * right).any())
    return losses.Logistic(), np.where(left > 0, 1.0, -1.0), left + right


def _piecewise(curved: Sequence[ScoreTerm], tilt: Array) -> tuple[losses.Loss, Any, Array]:
    rows, (left, right) = curved[0].term.rows, _end_slopes(curved, tilt)
    weights = left + right
    require((used := weights > 0).any())
    if (left * right).any():
        shares = left[used] / weights[used]
        require(agree(shares, shares[0]))
        return losses.Quantile(float(shares[0])), rows.times(-1.0).shift(), weights
    labels = np.where(left > 0, 1.0, -1.0)
    require(not rows.offsets and agree(rows.constant[used], -labels[used]))
    return losses.Hinge(), labels, weights


def _end_slopes(curved: Sequence[ScoreTerm], tilt: Array) -> tuple[Array, Array]:
    """Return how steeply a sum of `pos` or `logistic` terms and tilt · f rises far left, and far right."""
    left = sum((term.weight.constant * np.maximum(-slope, 0) for term, slope in curved), -tilt)
    right = sum((term.weight.constant * np.maximum(slope, 0) for term, slope in curved), tilt)
    left, right = (np.where(np.abs(end) > _CANCELLED * (left + right), end, 0.0) for end in (left, right))
    require(np.all((left >= 0) & (right >= 0)))
    return left, right


def _is_always_a_sign(labels: cp.Expression) -> bool:
    """Between -1 and 1 a learner mixes two losses, which is not the loss of the label times the score."""
    variables = labels.variables()
    if not (labels.is_affine() and all(integer_mask(v, ("boolean",)).all() for v in variables)):
        return False
    mapping = AffineMap(labels)
    ends = [mapping.value({v: np.full(v.shape, end) for v in variables}) for end in (0.0, 1.0)]
    return mapping.entrywise is not None and agree(np.abs(ends), 1.0)


_READERS: dict[str, Callable[[Sequence[ScoreTerm], Array], tuple[losses.Loss, Any, Array]]] = {
    "square": _squared,
    "huber": _huber,
    "squared_pos": _squared_hinge,
    "exp": _poisson,
    "logistic": _logistic,
    "pos": _piecewise,
}
