"""The loss of probit regression."""

from dataclasses import dataclass

import numpy as np
from scipy.special import erfcx, log_ndtr

from bilevel.arrays import Array
from bilevel.followers.learners.losses.base import Facts
from bilevel.followers.learners.losses.scalar import MarginLoss


@dataclass(frozen=True)
class Probit(MarginLoss):
    """-log Φ(y f), for the standard normal distribution Φ.

    It has no cvxpy form: `cp.log_normcdf` is an approximation, good to about two digits.
    """

    facts = Facts(is_nonnegative=True, decrease_share=1.0)
    definitions = ("φ(m) = -log Φ(m)",)

    def phi(self, u: Array) -> Array:
        return -log_ndtr(u)

    def phi_derivative(self, u: Array) -> Array:
        # Minus the inverse Mills ratio, in a form that holds its digits in both tails.
        return -np.sqrt(2 / np.pi) / erfcx(-u / np.sqrt(2))

    def phi_curvature(self, u: Array) -> Array:
        slope = self.phi_derivative(u)
        return np.clip(slope * (slope - u), 0, 1)
