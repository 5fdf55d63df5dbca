"""Cheap predictions of the outputs after toggles, for a pool of promising switches. Only a refit counts."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from bilevel.arrays import Array

#: A toggle that leaves less than this share of the curvature along its own row frees a direction of θ.
_LEAST_LEFT = 1e-8


class TogglePredictor(ABC):
    """A prediction, from one refitted choice, for the P switches of `pool`."""

    pool: Array

    @abstractmethod
    def outputs(self) -> Array:
        """Return the outputs after each toggle alone, shape (P, 1 + q); NaN where there is no fit."""

    @abstractmethod
    def toggled(self, j: int) -> "TogglePredictor":
        """Return the predictor after toggling `pool[j]`."""

    def first_order(self) -> Array:
        """Return `outputs` to first order."""
        return self.outputs()


@dataclass(frozen=True)
class AdditivePredictor(TogglePredictor):
    """Each toggle adds its own row of `effects` to the outputs `here`."""

    pool: Array
    here: Array
    effects: Array

    def outputs(self) -> Array:
        return self.here + self.effects

    def toggled(self, j: int) -> "AdditivePredictor":
        effects = self.effects.copy()
        effects[j] *= -1
        return AdditivePredictor(self.pool, self.here + self.effects[j], effects)


@dataclass(frozen=True)
class RankOnePredictor(TogglePredictor):
    """An `Influence` of single rows, kept up to date by Sherman and Morrison's formula, whatever n is.

    Toggling the whitened row u moves the fit by -H⁻¹u g / (1 + h uᵀH⁻¹u).

    Attributes:
        gradients, weights, leverages: Each toggle's g, h and uᵀH⁻¹u.
        values: Some linear functions W φ of the present fit; `finish` turns rows of them into outputs.
        slopes: Row i is W H⁻¹uᵢ.
        directions, factors: H⁻¹ is I - Σ factor · direction directionᵀ, with a term for each toggle so far.
    """

    pool: Array
    rows: Array
    gradients: Array
    weights: Array
    leverages: Array
    values: Array
    slopes: Array
    finish: Callable[[Array], Array]
    directions: Array
    factors: Array

    def outputs(self) -> Array:
        moves = newton_moves(self.gradients, self.weights, self.leverages)
        return self.finish(self.values + moves[:, None] * self.slopes)

    def first_order(self) -> Array:
        return self.finish(self.values - self.gradients[:, None] * self.slopes)

    def toggled(self, j: int) -> "RankOnePredictor":
        direction = self.rows[j] - (self.factors * (self.directions @ self.rows[j])) @ self.directions
        overlap, left = self.rows @ direction, max(1 + self.weights[j] * self.leverages[j], _LEAST_LEFT)
        move, factor = -self.gradients[j] / left, self.weights[j] / left
        gradients, weights = self.gradients + move * self.weights * overlap, self.weights.copy()
        gradients[j], weights[j] = -gradients[j], -weights[j]
        moved = replace(
            self, gradients=gradients, weights=weights, values=self.values + move * self.slopes[j]
        )
        if not factor:
            return moved
        return replace(
            moved,
            leverages=self.leverages - factor * overlap**2,
            slopes=self.slopes - np.outer(factor * overlap, self.slopes[j]),
            directions=np.vstack([self.directions, direction]),
            factors=np.append(self.factors, factor),
        )


def newton_moves(gradients: Array, weights: Array, leverages: Array) -> Array:
    """Return -g / (1 + h uᵀH⁻¹u), or NaN for a row that alone determines some direction."""
    left = 1 + weights * leverages
    return -gradients / np.where(left > _LEAST_LEFT, left, np.nan)
