"""Boxes around every fit of a learner with a ridge penalty. Branching on products needs them."""

import numpy as np

from bilevel.expressions.regions import Box
from bilevel.followers.learners.losses import Loss


def fit_boxes(
    loss: Loss, ridge: float, fit_intercept: bool, X: Box, y: Box, weights: Box, *, is_fixed: bool
) -> tuple[Box | None, Box | None]:
    """Return boxes for w and b, given boxes for the data; None where the loss's `facts` give none.

    Stationarity times the fit gives ridge·|w|² ≤ Σ sᵢ ℓ'(fᵢ)(c - fᵢ), for any constant c if there is an
    intercept and else for c = 0. Each term is at most a known share of ℓ(c), which bounds |w|, and so |x·w|
    by some ρ. The intercept is then within ρ of the labels if the loss is least there. For the logistic loss
    it is within ρ of the log-odds of the classes. `is_fixed` says that y is constant.
    """
    share = loss.facts.decrease_share
    if loss.is_classification:
        y = Box(np.full(len(y.lower), -1.0), np.ones(len(y.lower)))
    # These are the losses that are convex in y, and so largest at an end of its range.
    if share is None or not (is_fixed or loss.is_classification or loss.is_residual):
        return None, None
    if not (y.is_bounded and np.isfinite(weights.upper).all()):
        return None, None
    centre = (y.lower.min() + y.upper.max()) / 2 if fit_intercept else 0.0
    worst = np.maximum(*(loss.value(np.full(len(end), centre), end) for end in y))
    length = np.sqrt(share * np.maximum(weights.upper, 0) @ worst / ridge)
    coef = Box(-length, length)
    if not X.is_bounded:
        return coef, None
    reach = length * np.linalg.norm(np.maximum(-X.lower, X.upper).reshape(len(worst), -1), axis=1).max()
    if loss.facts.is_least_at_label:
        return coef, Box(np.minimum(y.lower.min() - reach, 0), np.maximum(y.upper.max() + reach, 0))
    if loss.facts.name == "logistic" and is_fixed and weights.lower.min() > 0:
        reach += np.log(weights.upper.sum() / weights.lower.min())
        return coef, Box(-reach, reach)
    return coef, None
