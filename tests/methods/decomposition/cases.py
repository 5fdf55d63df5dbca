"""A seeded attack whose parts a test can replace."""

import cvxpy as cp
import numpy as np

import bilevel as bl
from tests.methods.decomposition.oracles import blobs, refit

LEARNERS = {"hinge": bl.SVM, "logistic": bl.LogisticRegression}


class Planted:
    """Data, and a target `theta` that the known edit `change` reaches."""

    def __init__(self, loss, seed=0, n=60, d=3, mask=1.0, C=1.0, fit_intercept=True, weights=None):
        self.loss, self.settings = loss, (C, fit_intercept, weights)
        self.X0, self.y = blobs(seed, n, d)
        rng = np.random.default_rng([seed, 1])
        self.change = mask * 0.3 * (rng.normal(size=(n, d)) + np.outer(self.y, rng.normal(size=d)))
        self.theta = self.refit(self.X0 + self.change) * np.append(np.ones(d), fit_intercept)
        self.X = cp.Variable((n, d), name="X")
        self.model = self.learner(self.X)

    def refit(self, X):
        return refit(self.loss, X, self.y, *self.settings)

    def learner(self, X):
        C, fit_intercept, weights = self.settings
        return LEARNERS[self.loss](X, self.y, C, fit_intercept=fit_intercept, sample_weight=weights)

    def pins(self, model):
        return [model.coef == self.theta[:-1], model.intercept == self.theta[-1]]

    def pinned(self, *limits, costs=1.0):
        effort = cp.sum_squares(cp.multiply(np.sqrt(costs), self.X - self.X0))
        return bl.Problem(cp.Minimize(effort), [self.model, *self.pins(self.model), *limits])

    def assert_reached(self, X=None):
        """The tolerance is Clarabel's accuracy on an SVM with many rows on the margin."""
        np.testing.assert_allclose(self.refit(self.X.value if X is None else X), self.theta, atol=2e-5)
