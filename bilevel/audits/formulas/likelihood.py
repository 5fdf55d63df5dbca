"""Logit, probit and Poisson fits: by a learner, or with fixed effects by reweighted least squares."""

from typing import NamedTuple

import numpy as np

from bilevel.arrays import Array
from bilevel.audits.formulas.sample import Sample
from bilevel.errors import NoResponseError
from bilevel.followers.learners import Learner, Solution
from bilevel.followers.learners.influence import Influence
from bilevel.followers.learners.losses import Loss

#: Newton's method ends when no score moves by more than this. Under separation some move for ever.
_TOLERANCE, _MOST_STEPS = 1e-8, 60
#: The most by which one step moves a score, since the curvature changes by e to that power.
_LONGEST_STEP = 3.0
#: Keeps the working response of a row that is fitted to rounding finite.
_LEAST_CURVATURE = 1e-200


class Likelihood(NamedTuple):
    """A maximum. `is_informative` is false in a level that its fixed effect fits perfectly, at infinity."""

    coef: Array
    scores: Array
    is_informative: Array
    solution: Solution | None = None

    def extended(self, count: int) -> "Likelihood":
        """Return it as the start of a fit with further rows of weight 0."""
        return self._replace(scores=np.r_[self.scores, np.zeros(count)])


def maximise(sample: Sample, loss: Loss, weights: Array, warm: Likelihood | None) -> Likelihood:
    """Return the fit, or raise `NoResponseError` if there is none."""
    weights = weights * sample.prior
    if sample.effects:
        return _with_effects(sample, loss, weights, warm)
    learner = Learner(
        np.eye(2), [-1, 1] if loss.is_classification else [1, 1], loss=loss, fit_intercept=False
    )
    solution = learner.fit_arrays(sample.X, sample.y, weights, warm=warm.solution if warm else None)
    return Likelihood(solution.coef, sample.X @ solution.coef, np.ones(len(sample), dtype=bool), solution)


def _with_effects(sample: Sample, loss: Loss, weights: Array, warm: Likelihood | None) -> Likelihood:
    y, is_informative = sample.y, _informative_rows(sample, loss, weights > 0)
    if not (is_used := is_informative & (weights > 0)).any():
        raise NoResponseError("The fixed effects alone fit every row.")
    start = 0.0 if loss.is_classification else np.log(np.average(y, weights=weights))
    scores = np.full(len(y), start) if warm is None else warm.scores
    for _ in range(_MOST_STEPS):
        curvatures = np.maximum(loss.curvature(scores, y), _LEAST_CURVATURE)
        newton = -loss.derivative(scores, y) / curvatures
        influence = Influence(sample.X, weights * is_used * curvatures, effects=sample.effects)
        coef, residuals = influence.fit(scores + newton)
        reach = np.abs(step := newton - residuals)[is_used].max()
        scores = scores + step / max(1.0, reach / _LONGEST_STEP)
        scores = scores.clip(scores[is_used].min(), scores[is_used].max())  # Unused rows may run away.
        if reach < _TOLERANCE:
            return Likelihood(coef, scores, is_informative)
    raise NoResponseError("The terms separate the responses, so no fit exists.")


def _informative_rows(sample: Sample, loss: Loss, is_present: Array) -> Array:
    """Leave out, again and again, each level that has one class or only counts of 0."""
    kinds = [sample.y > 0, sample.y <= 0] if loss.is_classification else [sample.y > 0]
    levels = [effect.codes for effect in sample.effects if np.all(effect.values[:, 0] == 1)]
    is_kept, count = np.ones(len(sample), dtype=bool), -1
    while count != (count := is_kept.sum()):
        for codes in levels:
            for is_of_kind in kinds:
                is_kept &= (np.bincount(codes, is_kept & is_present & is_of_kind) > 0)[codes]
    return is_kept
