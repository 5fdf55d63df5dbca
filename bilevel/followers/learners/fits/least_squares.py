"""Least squares, with a ridge penalty or none."""

import numpy as np

from bilevel.followers.learners.data import Data
from bilevel.followers.learners.design import Design
from bilevel.followers.learners.inverse import invert_hessian
from bilevel.followers.learners.objective import TrainingObjective
from bilevel.followers.learners.solution import Solution


def fit_least_squares(
    objective: TrainingObjective, data: Data, design: Design, warm: Solution | None
) -> Solution:
    """Minimise Σ s_i (f_i - y_i)² + ridge/2 |w|².

    The normal equations lose digits, and refinement on the true residuals wins them back.
    """
    _, y, weights = data
    ridge, inverse = objective.ridge or 0.0, None
    # Only a learner's own constant weights are read-only, so the same array means the same Hessian.
    is_same = warm is not None and warm.data.weights is weights and not weights.flags.writeable
    if warm is not None and is_same and warm.design is design and warm.objective.ridge == ridge:
        inverse = warm.estimate
    curvatures, penalty = 2 * weights, design.penalty(ridge)
    inverse = inverse or invert_hessian(design, curvatures, ridge)
    inner, errors = np.zeros(design.q), -y
    size, residual = curvatures @ y**2 or 1.0, 0.0
    for count in range(5):
        gradient = design.total(curvatures * errors) + penalty * inner
        step = inverse(gradient)
        inner = inner - step
        scores = design.scores(inner)
        errors, residual = scores - y, np.sqrt(abs(gradient @ step) / size)
        if count and residual < 1e-12:
            break
    solution = Solution(objective, data, design, inner, scores, residual, inverse)
    solution.inverse = inverse
    return solution
