"""A program at one leader point, in units that do not depend on the user's."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from bilevel.arrays import Array, Point, unflatten
from bilevel.expressions.values import EvaluationTrace, dense
from bilevel.followers.argmin.program import SmoothProgram
from bilevel.solvers import ConeProgram, Cones
from bilevel.solvers.scaling import scaling_for

#: A slack under this share of its terms is taken for an active constraint's when units are chosen.
_ACTIVE = 1e-6
#: A cost or constant under this share of its terms is what rounding leaves where they cancel.
_ROUNDING = 1e-15


class Units(NamedTuple):
    """The user's z, slacks and objective are `columns`, `rows` and `cost` times the scaled ones."""

    columns: Array
    rows: Array
    cost: float


class Instance:
    """Evaluates ∇L, s and their derivatives, all scaled. z and λ are scaled too."""

    def __init__(self, program: SmoothProgram, inputs: Point, units: Units) -> None:
        self.program, self.inputs, self.cones, self.units = program, inputs, program.cones, units
        self.n, self.m = program.size, program.cones.size
        self.columns, self.rows, self.cost = units
        #: The user's (∇L, s) over the scaled ones.
        self.equation_units = np.concatenate([self.cost / self.columns, self.rows])
        self.origin = np.zeros(self.n), np.zeros(self.m)
        self._last: tuple[Array, Array, EvaluationTrace] | None = None

    @classmethod
    def scaled(cls, program: SmoothProgram, inputs: Point, near: Array | None = None) -> "Instance":
        """Return the instance in the units that suit its quadratic model at 0, or at a rough solution."""
        n, m = program.size, program.cones.size
        raw = cls(program, inputs, Units(np.ones(n), np.ones(m), 1.0))
        at = raw.origin if near is None or program.is_qp else (near, raw.origin[1])
        # Sizes of terms stand in for costs and constants, which are rounding error where the terms cancel.
        constants = np.nan_to_num(raw.term_sizes(*raw.origin)[n:], posinf=0.0)
        is_binding = raw.values(*raw.origin)[1] <= _ACTIVE * constants
        is_binding[program.cones.free] = True
        constants[is_binding] *= -1  # The scaling trusts a constant that the origin violates.
        costs, (hessian, jacobian) = np.nan_to_num(raw.term_sizes(*at)[:n], posinf=0.0), raw.matrices(*at)
        model = ConeProgram(_finite(hessian), costs, _finite(jacobian), constants, Cones(nonneg=m))
        scaling = scaling_for(model, near if program.is_qp else None)
        instance = cls(
            program, inputs, Units(scaling.columns, program.cones.shared(1 / scaling.rows), scaling.unit)
        )
        if program.is_qp:
            instance._quadratic = instance._in_units(raw._quadratic)
        return instance

    def point(self, z: Array, multipliers: Array) -> Point:
        """Return the value of every variable in the program, in the user's units."""
        return {
            **self.inputs,
            **unflatten(z * self.columns, self.program.unknowns),
            **self.duals(multipliers),
        }

    def duals(self, multipliers: Array) -> Point:
        """Return the multipliers in the user's units."""
        return unflatten(multipliers * self.cost / self.rows, self.program.multipliers)

    def trace(self, z: Array, multipliers: Array) -> EvaluationTrace:
        """Return an evaluation of the program's expressions; asking twice with the same arrays is free."""
        if self._last is None or self._last[0] is not z or self._last[1] is not multipliers:
            self._last = z, multipliers, EvaluationTrace(self.point(z, multipliers))
        return self._last[2]

    def values(self, z: Array, multipliers: Array) -> tuple[Array, Array]:
        """Return ∇L and s. Outside the domain they hold NaN."""
        if self.program.is_qp:
            constants, _, hessian, jacobian = self._quadratic
            gradient, slack = constants[: self.n], constants[self.n :]
            return gradient + hessian @ z - transposed_product(jacobian, multipliers), slack + jacobian @ z
        trace = self.trace(z, multipliers)
        both = self._stacked(trace.value) / self.equation_units if self._is_inside(trace) else np.nan
        both = np.broadcast_to(both, self.n + self.m)
        return both[: self.n].copy(), both[self.n :].copy()

    def term_sizes(self, z: Array, multipliers: Array) -> Array:
        """Return the size of the terms that add up to (∇L, s); in a QP, of those that hold no z or λ."""
        if self.program.is_qp:
            return self._quadratic.term_sizes
        return self._stacked(self.trace(z, multipliers).term_size) / self.equation_units

    def matrices(self, z: Array, multipliers: Array) -> tuple[sp.coo_array, sp.coo_array]:
        """Return H = ∇²L and A = ds/dz."""
        if self.program.is_qp:
            return self._quadratic[2:]
        if not self._is_inside(self.trace(z, multipliers)):
            return sp.coo_array((self.n, self.n)), sp.coo_array((self.m, self.n))
        return self._scaled_matrices(*self._raw_matrices(z, multipliers))

    def tangents(self, z: Array, multipliers: Array, seeds: Mapping[cp.Variable, Any]) -> Any:
        """Return the derivatives of the user's (∇L, s) along `seeds`."""
        return self.program.differentiator.tangents(self.program.equations, self.trace(z, multipliers), seeds)

    @cached_property
    def _quadratic(self) -> "_Quadratic":
        trace = self.trace(*self.origin)
        constants, sizes = self._stacked(trace.value), self._stacked(trace.term_size)
        constants = np.where(np.abs(constants) < _ROUNDING * sizes, 0.0, constants)
        return self._in_units(_Quadratic(constants, sizes, *self._raw_matrices(*self.origin)))

    def _in_units(self, raw: "_Quadratic") -> "_Quadratic":
        constants, sizes = raw.constants / self.equation_units, raw.term_sizes / self.equation_units
        return _Quadratic(constants, sizes, *self._scaled_matrices(raw.hessian, raw.jacobian))

    def _raw_matrices(self, z: Array, multipliers: Array) -> tuple[sp.coo_array, sp.coo_array]:
        both = self.tangents(z, multipliers, self.program.seeds)
        return sp.coo_array(both[: self.n]), sp.coo_array(both[self.n :])

    def _scaled_matrices(
        self, hessian: sp.coo_array, jacobian: sp.coo_array
    ) -> tuple[sp.coo_array, sp.coo_array]:
        def scaled(matrix: sp.coo_array, heights: Array) -> sp.coo_array:
            data = matrix.data * self.columns[matrix.col] / heights[matrix.row]
            return sp.coo_array((data, matrix.coords), shape=matrix.shape)

        return scaled(hessian, self.equation_units[: self.n]), scaled(jacobian, self.rows)

    def _stacked(self, measure: Callable[[cp.Expression], Any]) -> Array:
        return np.concatenate([dense(measure(e)).ravel() for e in self.program.equations])

    def _is_inside(self, trace: EvaluationTrace) -> bool:
        return all(np.all(trace.value(edge) < 0) for edge in self.program.edges)


class _Quadratic(NamedTuple):
    """A QP's (∇L, s) at the origin, the sizes of their terms, H and A."""

    constants: Array
    term_sizes: Array
    hessian: sp.coo_array
    jacobian: sp.coo_array


def _finite(matrix: sp.coo_array) -> sp.coo_array:
    return sp.coo_array(
        (np.nan_to_num(matrix.data, posinf=0.0, neginf=0.0), matrix.coords), shape=matrix.shape
    )


def transposed_product(matrix: sp.coo_array, vector: Array) -> Array:
    """Return matrixᵀ vector, without building the transpose."""
    return np.bincount(matrix.col, matrix.data * vector[matrix.row], matrix.shape[1])
