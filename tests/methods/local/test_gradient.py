"""`Problem.gradient` against central differences of the checked objective."""

import cvxpy as cp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import bilevel as bl
from tests.followers.learners.cases import KINDS, learner, sample


@pytest.mark.parametrize("sense", [cp.Minimize, cp.Maximize])
@pytest.mark.parametrize("kind", KINDS)
def test_the_gradient_in_features_labels_and_weights(kind, sense):
    X0, y0, s0 = sample(kind)
    X, y, s = cp.Variable(X0.shape), cp.Variable(len(y0)), cp.Variable(len(y0))
    point = {X: X0, s: s0} | ({} if kind == "multinomial" else {y: 0.9 * y0})
    model = learner(kind, X, y if y in point else y0, sample_weight=s, fit_intercept=sense is cp.Minimize)
    risk = model.loss(*sample(kind, 15, seed=1)[:2]) + cp.sum_squares(model.coef - 1)
    problem = bl.Problem(sense(risk + 0.01 * cp.sum_squares(X)), [model])
    for variable, value in point.items():
        variable.value = value

    gradient, rng, h = problem.gradient(), np.random.default_rng(0), 1e-6
    for variable, value in point.items():
        for direction in rng.normal(size=(2, *variable.shape)):
            up, down = (problem.evaluate(point | {variable: value + t * direction}).value for t in (h, -h))
            assert_allclose(
                np.vdot(gradient[variable], direction), (up - down) / (2 * h), rtol=1e-6, atol=1e-7
            )
