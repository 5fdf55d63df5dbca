"""Losses and a penalty written as a user would, from docs/learners.md."""

import cvxpy as cp
import numpy as np

import bilevel as bl


class Exponential(bl.losses.MarginLoss):
    def phi(self, u):
        return np.exp(-u)

    def phi_derivative(self, u):
        return -np.exp(-u)

    def phi_curvature(self, u):
        return np.exp(-u)

    def phi_expression(self, u):
        return cp.exp(-u)

    def phi_derivative_expression(self, u):
        return -cp.exp(-u)


class LogCosh(bl.losses.ResidualLoss):
    def phi(self, u):
        return np.logaddexp(u, -u)

    def phi_derivative(self, u):
        return np.tanh(u)

    def phi_curvature(self, u):
        return 1 - np.tanh(u) ** 2


class Quartic(bl.penalties.Penalty):
    def value(self, w):
        return w**4 + w**2

    def derivative(self, w):
        return 4 * w**3 + 2 * w

    def curvature(self, w):
        return 12 * w**2 + 2
