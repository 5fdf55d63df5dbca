"""The fit of a kernel learner, and its derivatives.

Differentiating λ c + a = 0 and Σ a = 0, for a = s ℓ'(K c + b, y), gives dc = u - e/λ. Here e is the change
in λ c + a at fixed scores, and u is 0 but on the rows with curvature κ, or at a kink, where

    (λ/κ + K) u + db = -dK c + K e/λ,    Σ u = Σ e/λ;    1/κ = 0 at a kink.
"""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import cvxpy as cp
import numpy as np
from scipy.linalg import lapack, pinvh

from bilevel.arrays import Array, Point, accumulate
from bilevel.errors import NoResponseError
from bilevel.expressions.derivatives import gradient_at
from bilevel.expressions.derivatives.forward import Differentiator
from bilevel.expressions.values import EvaluationTrace, dense
from bilevel.followers.learners.design import Design
from bilevel.followers.learners.learner import Learner
from bilevel.followers.learners.response import FitResponse
from bilevel.followers.learners.solution import Solution


class KernelResponse(FitResponse):
    """The fit of `learner` to the rows of L, where L Lᵀ is the value of `gram` at `point`."""

    def __init__(
        self,
        learner: Learner,
        variables: tuple[cp.Variable, ...],
        gram: cp.Expression,
        point: Mapping[cp.Variable, Array],
        warm: "KernelResponse | None",
        smoothing: float,
    ) -> None:
        self._learner, self._gram, self._point, self._trace = learner, gram, point, EvaluationTrace(point)
        _, y, weights = learner.data(point)
        with np.errstate(all="ignore"):
            self._K: Array = dense(self._trace.value(gram))
        if not np.isfinite(self._K).all():
            raise NoResponseError("The kernel is not finite on these data. Rescale the columns or set gamma.")
        L = warm.solution.data.X if warm is not None and warm._K is self._K else _factor(self._K)
        start = None if warm is None else warm._start_on(L)
        self.solution = learner.fit_arrays(L, y, weights, point=point, warm=start, smoothing=smoothing)
        self._ridge: float = self.solution.objective.ridge or 0.0
        self._coef = -self.solution.loss_gradients / self._ridge + 0.0
        self.values = dict(zip(variables, (self._coef, self.solution.intercept), strict=True))
        self.residual = self.solution.residual

    def push(self, direction: Mapping[cp.Variable, Array]) -> Array:
        solution, (_, y, weights) = self.solution, self._learner.sources
        shift, change = np.zeros((2, len(self._coef)))
        if seeds := {v: np.reshape(direction[v], (-1, 1)) for v in self._gram.variables() if v in direction}:
            tangent = Differentiator().tangents([self._gram], self._trace, seeds)
            shift += tangent.reshape(self._K.shape) @ self._coef
        if y.variables and (dy := y.map.push(direction)) is not None:
            change += solution.label_gradients * dy
        if weights.variables and (ds := weights.map.push(direction)) is not None:
            change += solution.derivatives * ds
        change += self._coef * sum(
            np.sum(slope * direction.get(v, 0.0)) for v, slope in self._ridge_gradient.items()
        )
        change /= self._ridge
        return self._solve(np.append(self._K @ change - shift, change.sum())) - np.append(change, 0.0)

    def pull(self, cotangent: Array) -> Point:
        solution, (_, y, weights) = self.solution, self._learner.sources
        adjoint = self._solve(cotangent, transposed=True)
        in_change = (self._K @ adjoint[:-1] + adjoint[-1] - cotangent[:-1]) / self._ridge
        total = self._pull_gram(-adjoint[:-1])
        if y.variables:
            accumulate(total, y.map.pull(solution.label_gradients * in_change))
        if weights.variables:
            accumulate(total, weights.map.pull(solution.derivatives * in_change))
        accumulate(total, {v: slope * (self._coef @ in_change) for v, slope in self._ridge_gradient.items()})
        return {variable: np.array(part) for variable, part in total.items()}

    def value_gradient(self) -> Point:
        """Return that in the kernel's inputs."""
        return self._pull_gram(self.solution.loss_gradients / 2)

    def scale(self) -> Array:
        """Return the sizes at which c, with random signs, and b each move the scores by one unit."""
        unit = self.solution.scale()[-1]
        return np.append(
            np.full(len(self._K), unit / (np.linalg.norm(self._K) / len(self._K) ** 0.5 or 1.0)), unit
        )

    def _pull_gram(self, rows: Array) -> Point:
        """Return the gradient of rows · K c in the inputs, at fixed c."""
        if not self._gram.variables():
            return {}
        return gradient_at(self._gram, self._point, np.outer(rows, self._coef), trace=self._trace)

    @cached_property
    def _ridge_gradient(self) -> Point:
        l2 = self._learner.penalty.l2
        return {
            variable: l2 * slope for variable, slope in self._learner.strength.gradient(self._point).items()
        }

    def _solve(self, right: Array, *, transposed: bool = False) -> Array:
        """Return (u, db). The system is symmetric, except where an SVM takes the middle of its intercepts."""
        found, ends = np.zeros(len(right)), getattr(self.solution, "ends", None)
        if ends is None:
            places, roots, inverse = self._system
            found[places] = roots * (inverse @ (roots * right[places]))
        elif transposed:
            found[:-1] = ends * right[-1]
        else:
            found[-1] = ends @ right[:-1]
        return found

    @cached_property
    def _system(self) -> tuple[Array, Array, Array]:
        """The nonzero unknowns, the factors that scale them, and the scaled system's pseudo-inverse."""
        curvatures, n = self.solution.hessian_weights, len(self._K)
        rows = np.flatnonzero(curvatures > 0)
        ridge = 0.0 if self.solution.loss.has_kinks else self._ridge
        diagonal = ridge + curvatures[rows] * self._K.diagonal()[rows]
        roots = np.sqrt(curvatures[rows] / np.where(diagonal > 0, diagonal, 1.0))
        matrix = roots[:, None] * self._K[np.ix_(rows, rows)] * roots
        np.fill_diagonal(matrix, diagonal > 0)
        if self._learner.fit_intercept:
            border = roots / (length := np.linalg.norm(roots) or 1.0)
            matrix = np.block([[matrix, border[:, None]], [border, 0.0]])
            rows, roots = np.append(rows, n), np.append(roots, 1 / length)
        return rows, roots, pinvh(matrix) if rows.size else matrix

    def _start_on(self, L: Array) -> Solution:
        """Return this fit as a warm start for another factor. Multipliers at kinks carry over as they are."""
        old: Any = self.solution
        if L is old.data.X or old.loss.has_kinks:
            return self.solution
        design = Design(L, self._learner.fit_intercept)
        inner = design.to_inner(self._coef @ L, old.intercept)
        return Solution(old.objective, old.data._replace(X=L), design, inner, design.scores(inner), np.inf)


def _factor(K: Array) -> Array:
    """Return a square L with L Lᵀ = K, by Cholesky's method with pivoting. Columns past the rank are 0."""
    sizes = np.sqrt(np.where(K.diagonal() > 0, K.diagonal(), 1.0))
    triangle, pivots, rank, _ = lapack.dpstrf(K / np.outer(sizes, sizes), lower=True)
    L = np.zeros(K.shape)
    L[pivots - 1, :rank] = np.tril(triangle)[:, :rank]
    return sizes[:, None] * L
