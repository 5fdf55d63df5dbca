"""Columns that are standardised before a fit, and LIBLINEAR's intercept, seen in the user's columns.

The fit is made on X̃ = [(X - μ)/σ, h] and mapped back, so that the scores are still X w + b.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from bilevel.arrays import Array
from bilevel.followers.learners.data import Data, by_row, densified
from bilevel.followers.learners.design import Design
from bilevel.followers.learners.sensitivity import Gradients, Sensitivity
from bilevel.followers.learners.solution import Solution


class Scaler(NamedTuple):
    """scikit-learn's `StandardScaler`, refitted on the training data as they are attacked.

    A row counts by its sample weight, so that a dropped row counts for nothing. `class_factors` is the
    part of that weight that the scaler does not see.
    """

    with_mean: bool = True
    with_std: bool = True
    class_factors: Array | float = 1.0


class Standardisation:
    """The μ and σ that a scaler finds in some data, as `shift` and `spread`."""

    def __init__(self, scaler: Scaler, data: Data) -> None:
        X, counts = data.X, data.weights / scaler.class_factors
        self.scaler, self.shares = scaler, counts / counts.sum()
        self.share_rates = 1 / (scaler.class_factors * counts.sum())
        # Measured from one of its rows, a constant column is exactly 0.
        row = X[counts.argmax()]
        self.mean = row + self.shares @ (X - row)
        self.deviations = X - self.mean
        self.variance = self.shares @ self.deviations**2
        self.is_scaled = scaler.with_std & varies(self.variance, self.mean, len(X))
        self.shift = self.mean * scaler.with_mean
        self.spread = np.sqrt(np.where(self.is_scaled, self.variance, 1))


def varies(variance: Array, mean: Array, count: int) -> Array:
    """Mark the columns whose variance is above the rounding of a sum. scikit-learn gives the others σ = 1."""
    return np.asarray(variance > (count * np.finfo(float).eps * mean) ** 2)


class PreprocessedSolution(Solution):
    """The `reduced` solution on X̃, whose parameters are ours divided by `factors`."""

    def __init__(
        self, reduced: Solution, factors: Array, data: Data, design: Design, found: Standardisation | None
    ) -> None:
        self.reduced, self.standardisation, self._factors, self.design = reduced, found, factors, design
        super().__init__(
            reduced.objective, data, design, self._lift(reduced.inner), reduced.scores, reduced.residual
        )
        self.loss_gradients, self.hessian_weights = reduced.loss_gradients, reduced.hessian_weights

    @property
    def penalty_gradient(self) -> Array:
        return self._lift(by_row(self._factors**-2.0, self.reduced.penalty_gradient))

    @property
    def sensitivity(self) -> Sensitivity:
        found = self.standardisation
        return Sensitivity(self) if found is None else _ScaledSensitivity(self, found)

    def solve_hessian(self, gradient: Array) -> Array:
        return self._lift(self.reduced.solve_hessian(by_row(self._factors, gradient[: len(self._factors)])))

    def solve_scores(self, gradient: Array) -> Array:
        return self._lift(self.reduced.solve_scores(by_row(self._factors, gradient[: len(self._factors)])))

    def free_directions(self) -> Array:
        free = self.reduced.free_directions()
        return self._lift(free.reshape(*self.reduced.inner.shape, free.shape[1])).reshape(
            self.inner.size, free.shape[1]
        )

    def scale(self) -> Array:
        sizes, K, d = self.reduced.scale(), self.intercept.size, self.design.d
        return np.append(sizes[:-K].reshape(K, -1)[:, :d] * self._factors[:d], sizes[-K:])

    def _lift(self, inner: Array) -> Array:
        lifted = np.zeros((self.design.q, *inner.shape[1:]))
        lifted[: len(inner)] = by_row(self._factors, inner)
        return lifted


def fit_preprocessed(
    minimise: Callable[[Data, Design, Solution | None], Solution],
    scaler: Scaler | None,
    fit_intercept: bool,
    intercept_scaling: float | None,
    data: Data,
    warm: Solution | None,
) -> Solution:
    """Call `minimise` on X̃, where h is `intercept_scaling` and is left out if that is None."""
    n, d = data.X.shape
    data = data if scaler is None else data._replace(X=densified(data.X))
    found = None if scaler is None else Standardisation(scaler, data)
    shift, spread = (np.zeros(d), np.ones(d)) if found is None else (found.shift, found.spread)
    X = data.X if found is None else (data.X - shift) / spread
    if intercept_scaling is not None:
        blocks = [X, np.full((n, 1), intercept_scaling)]
        X = sp.hstack(blocks, format="csr") if sp.issparse(X) else np.hstack(blocks)
    inside = Design(X, fit_intercept and intercept_scaling is None)
    reduced = minimise(
        data._replace(X=X), inside, warm.reduced if isinstance(warm, PreprocessedSolution) else None
    )
    design = Design(
        data.X, fit_intercept or bool(scaler and scaler.with_mean), shift + spread * inside.centre[:d]
    )
    factors = np.append(1 / spread, intercept_scaling or 1.0)[: inside.q]
    return PreprocessedSolution(reduced, factors, data, design, found)


class _ScaledSensitivity(Sensitivity):
    """Adds the refit of the scaler.

    With ρ = dσ/σ, X̃ moves as it would under a fixed scaler if X moved by dX - dμ - (X - μ) ρ. The map back
    to the user's columns then adds -w ρ to w, and w·(μ ρ - dμ) to b.
    """

    is_rowwise = False

    def __init__(self, solution: Solution, found: Standardisation) -> None:
        super().__init__(solution)
        self._found, self._shifted = found, solution.data.X - found.shift
        self._rates = found.is_scaled / found.spread**2

    def push(self, dX: Array | None = None, dy: Array | None = None, dweights: Array | None = None) -> Array:
        found, W = self._found, self._coef
        d_mean, d_variance = np.zeros((2, W.shape[1]))
        if dX is not None:
            d_mean, d_variance = found.shares @ dX, 2 * found.shares @ (found.deviations * dX)
        if dweights is not None:
            d_counts = dweights * found.share_rates
            d_mean = d_mean + d_counts @ found.deviations
            d_variance = d_variance + d_counts @ (found.deviations**2 - found.variance)
        d_shift, rho = d_mean * found.scaler.with_mean, self._rates * d_variance / 2
        moved = (0.0 if dX is None else dX) - d_shift - self._shifted * rho
        return super().push(moved, dy, dweights) + np.append(-W * rho, W @ (found.shift * rho - d_shift))

    def pull(self, cotangent: Array, X: bool = True, y: bool = True, weights: bool = True) -> Gradients:
        found, W = self._found, self._coef
        in_X, in_y, in_weights = super().pull(cotangent, True, y, weights)
        assert in_X is not None
        in_coef, through_intercept = cotangent[: W.size].reshape(W.shape), cotangent[W.size :] @ W
        in_mean = -(in_X.sum(axis=0) + through_intercept) * found.scaler.with_mean
        in_rho = (
            found.shift * through_intercept - (in_coef * W).sum(axis=0) - (in_X * self._shifted).sum(axis=0)
        )
        in_variance = self._rates * in_rho / 2
        if in_weights is not None:
            in_counts = found.deviations @ in_mean + (found.deviations**2 - found.variance) @ in_variance
            in_weights += in_counts * found.share_rates
        in_X += by_row(found.shares, in_mean + 2 * found.deviations * in_variance)
        return Gradients(in_X if X else None, in_y, in_weights)
