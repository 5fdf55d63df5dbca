"""A follower's solution with its derivative, by the implicit function theorem on the whole KKT system."""

from collections.abc import Mapping, Sequence

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from bilevel.arrays import Array, Point, accumulate
from bilevel.expressions.derivatives import gradient_at
from bilevel.expressions.derivatives.forward import identity_seeds
from bilevel.followers.argmin.newton import KKTPoint
from bilevel.followers.base import Response

#: Above this many input entries, `gram` works by products alone and forms no matrix over the inputs.
_EXPLICIT_INPUTS = 50_000


class ArgminResponse(Response):
    """θ is the user's variables, then the multipliers in `duals`.

    The equations F(z, v; x) = 0 give d(z, v)/dx = -K⁻¹B, with K = ∂F/∂(z, v) and B = ∂F/∂x.
    """

    def __init__(self, iterate: KKTPoint, duals: Sequence[cp.Variable]) -> None:
        self.iterate, self.instance, self.duals = iterate, iterate.instance, tuple(duals)
        program = self.instance.program
        self.point = self.instance.point(iterate.z, iterate.multipliers)
        self.values = {variable: self.point[variable] for variable in (*program.decisions, *duals)}
        self.residual = iterate.residual
        self.n_decisions = sum(variable.size for variable in program.decisions)
        self.dual_rows = program.rows_of(duals)
        self._columns = self.instance.columns[: self.n_decisions]

    def scale(self) -> Array:
        multipliers = np.abs(self.iterate.multipliers)
        duals = np.maximum(multipliers, min(multipliers.max(initial=0.0), 1.0) or 1.0)
        duals = duals * self.instance.cost / self.instance.rows
        return np.concatenate(
            [self.iterate.typical_z[: self.n_decisions] * self._columns, duals[self.dual_rows]]
        )

    def push(self, direction: Mapping[cp.Variable, Array]) -> Array:
        seeds = {v: np.reshape(direction[v], (-1, 1)) for v in self.instance.inputs if v in direction}
        if not seeds:
            return np.zeros(len(self.theta))
        moved = self.instance.tangents(self.iterate.z, self.iterate.multipliers, seeds)[:, 0]
        step = self.iterate.factors.solve(-moved / self.instance.equation_units)
        duals = self.iterate.slope @ step[self.instance.n :] * self.instance.cost / self.instance.rows
        return np.concatenate([step[: self.n_decisions] * self._columns, duals[self.dual_rows]])

    def pull(self, cotangent: Array) -> Point:
        program, inputs = self.instance.program, self.instance.inputs
        adjoint = self._adjoint(cotangent[:, None])[:, 0]
        trace = self.instance.trace(self.iterate.z, self.iterate.multipliers)
        total, start = {variable: np.zeros(variable.shape) for variable in inputs}, 0
        for expression in program.equations:
            seed = adjoint[start : start + expression.size].reshape(expression.shape)
            accumulate(total, gradient_at(expression, self.point, seed, wrt=inputs, trace=trace))
            start += expression.size
        return {variable: np.array(value) for variable, value in total.items()}

    def gram(self, weights: Mapping[cp.Variable, Array | float]) -> Array:
        moving = [variable for variable in self.instance.inputs if variable in weights]
        if not 0 < sum(variable.size for variable in moving) <= _EXPLICIT_INPUTS:
            return super().gram(weights)
        cross = self.instance.tangents(self.iterate.z, self.iterate.multipliers, identity_seeds(moving))
        diagonal = np.concatenate([np.broadcast_to(weights[v], v.shape).ravel() for v in moving])
        adjoint = self._adjoint(np.eye(len(self.theta)))
        rows = sp.csr_array(cross).T @ adjoint
        return rows.T @ (diagonal[:, None] * rows)

    def _adjoint(self, cotangents: Array) -> Array:
        """Return the cotangents of the user's (∇L, s), a column for each column of cotangents of θ."""
        instance = self.instance
        primal, dual = (np.zeros((size, cotangents.shape[1])) for size in (instance.n, instance.m))
        primal[: self.n_decisions], dual[self.dual_rows] = np.split(cotangents, [self.n_decisions])
        primal *= instance.columns[:, None]
        dual = self.iterate.slope @ (dual * instance.cost / instance.rows[:, None])
        return (
            self.iterate.factors.solve(-np.vstack([primal, dual]), transposed=True)
            / instance.equation_units[:, None]
        )
