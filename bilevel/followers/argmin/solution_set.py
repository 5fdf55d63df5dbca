"""All of a follower's optimal responses, described from one of them.

The solutions of a convex program are the feasible z with H(z - z*) = 0 at which every constraint with a
positive multiplier stays active (Mangasarian, 1988; for other than quadratics this is only necessary).
Unlike f(z) ≤ f(z*) + ε, that gives a leader no room of order √ε. The multipliers form a set of their own.
"""

from collections.abc import Iterable, Mapping
from functools import cached_property

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from bilevel.arrays import Array, Point, flatten
from bilevel.expressions.nodes import shaped
from bilevel.expressions.rewriting import sound_problem, substitute
from bilevel.expressions.values import value_at
from bilevel.followers.argmin.cones import ConeRows
from bilevel.followers.argmin.linear import KKTMatrix
from bilevel.followers.argmin.response import ArgminResponse
from bilevel.solvers import solve


class SolutionSet:
    """The optimal set, in which a multiplier or slack below `tolerance`, relatively, counts as zero.

    A multiplier is judged in each equation that it enters, against the other terms there. So a cost that is
    small beside the others is not taken for a tie.
    """

    def __init__(self, response: ArgminResponse, tolerance: float) -> None:
        self.response, self.tolerance = response, tolerance
        self.iterate, self.instance = response.iterate, response.instance
        self.program, self.cones = self.instance.program, self.instance.cones
        iterate, n = self.iterate, self.instance.n
        self.hessian, self.jacobian = iterate.matrices
        self.typical_z, self.dual_sizes = iterate.typical_z, iterate.sizes[:n]
        self.primal_sizes = self.cones.shared(iterate.sizes[n:] + abs(self.jacobian) @ self.typical_z)
        rows, columns = self.jacobian.row, self.jacobian.col
        shares = np.zeros(self.instance.m)
        np.maximum.at(
            shares, rows, np.abs(self.jacobian.data * iterate.multipliers[rows]) / self.dual_sizes[columns]
        )
        self.binds = self.cones.shared(shares) > tolerance
        self.binds[self.cones.free] = True
        self.is_loose = self.cones.shared(np.abs(iterate.slack) / self.primal_sizes) > tolerance
        self.is_loose[self.cones.free] = False
        self.primal_slope = self.cones.slope(np.where(self.binds, iterate.v, 0.0))
        self.dual_slope = self.cones.slope(np.where(self.is_loose, -iterate.v, 0.0))

    @cached_property
    def has_one_decision(self) -> bool:
        """Whether the user's variables are certain to have one optimal value."""
        free = KKTMatrix(self.hessian, self.jacobian, self.primal_slope).free_entries()
        return not free[: self.response.n_decisions].any()

    @cached_property
    def _dual_equations(self) -> sp.csr_array:
        """Optimal multipliers differ by the null space of this: ∇L stays 0, and slack rows keep λ = 0."""
        fixed = self.dual_slope._replace(diagonal=self.dual_slope.diagonal * self.is_loose).matrix()
        return _normalised(sp.vstack([self.jacobian.T, fixed]))

    @cached_property
    def has_one_dual(self) -> bool:
        """Whether the multipliers that were handed out are certain to have one optimal value."""
        if not len(self.response.dual_rows):
            return True
        count, m = self._dual_equations.shape
        every_row = ConeRows(count, np.arange(count), [], []).slope(np.zeros(count))
        free = KKTMatrix(sp.coo_array((m, m)), self._dual_equations.tocoo(), every_row).free_entries()
        return not free[self.response.dual_rows].any()

    def has_decisions(self, proposed: Mapping[cp.Variable, Array]) -> bool:
        """Whether these values of the user's variables are feasible and optimal."""
        iterate, program, tolerance = self.iterate, self.program, self.tolerance
        point = program.epigraphs.completed({**self.instance.inputs, **proposed})
        z = flatten(point, program.unknowns) / self.instance.columns
        step, slack = z - iterate.z, self.instance.values(z, iterate.multipliers)[1]
        if not (np.isfinite(z).all() and np.isfinite(slack).all()):
            return False
        allowed = tolerance * np.maximum(self.primal_sizes, abs(self.jacobian) @ np.abs(z))
        excess = value_at(program.objective, point) - value_at(program.objective, self.response.point)
        scale = (
            self.dual_sizes @ np.maximum(self.typical_z, np.abs(z))
            + np.abs(iterate.multipliers) @ self.primal_sizes
        )
        return bool(
            np.all(np.abs(self.cones.split(-slack)[0]) <= allowed)
            and np.all(np.abs(self.primal_slope @ (slack - iterate.slack)) <= allowed)
            and np.all(np.abs(self.hessian @ step) <= tolerance * (abs(self.hessian) @ self.typical_z))
            and excess.item() <= tolerance * scale * self.instance.cost
        )

    def multipliers_with(self, proposed: Mapping[cp.Variable, Array]) -> Point | None:
        """Return optimal multipliers among which the handed-out ones have these values, if there are any."""
        rows, known = self.response.dual_rows, self.iterate.multipliers
        wanted = flatten(proposed, self.response.duals) * self.instance.rows[rows] / self.instance.cost
        size = np.maximum(np.abs(wanted), np.abs(known[rows])) + max(np.abs(known).max(), 1e-3)
        if np.all(np.abs(wanted - known[rows]) <= self.tolerance * size):
            return self.instance.duals(known)
        if self.has_one_dual or not np.isfinite(wanted).all():
            return None
        multipliers = cp.Variable(len(known))
        distance = cp.norm_inf(cp.multiply(1 / size, multipliers[rows] - wanted))
        problem = sound_problem(cp.Minimize(distance), self._dual_constraints(multipliers))
        is_near = solve(problem).is_solved and problem.value <= self.tolerance
        return self.instance.duals(multipliers.value) if is_near else None

    def constraints(self) -> list[cp.Constraint]:
        """Return DCP constraints on the follower's variables, and on new ones, that hold on just this set."""
        response = self.response
        if self.has_one_decision:
            result = [variable == response.values[variable] for variable in self.program.decisions]
        else:
            result = self._primal_constraints()
        if self.has_one_dual:
            return result + [variable == response.values[variable] for variable in response.duals]
        multipliers, rows = cp.Variable(self.instance.m), response.dual_rows
        scaled = cp.multiply(self.instance.rows[rows] / self.instance.cost, _joined(response.duals))
        return [*result, scaled == multipliers[rows], *self._dual_constraints(multipliers)]

    def _primal_constraints(self) -> list[cp.Constraint]:
        program, iterate = self.program, self.iterate
        own = {v: v if v in self.response.values else cp.Variable(v.shape) for v in program.unknowns}
        step = _joined(own.values()) / self.instance.columns - iterate.z
        equations = _normalised(sp.vstack([self.hessian, self.primal_slope.matrix() @ self.jacobian]))
        result = [equations @ step == 0] if equations.shape[0] else []
        if program.is_qp:
            # Rounding must not leave the known solution outside.
            slack = self.cones.split(-iterate.slack)[1] + self.jacobian.tocsr() @ step
            return result + self._in_cones(slack, ~self.binds)
        swap = {stand_in: own[v] for v, stand_in in program.restriction.stand_ins.items()}
        return result + [
            substitute(program.convex_constraint(block, self.instance.inputs), swap)
            for block in program.blocks
            if block.kind in ("soc", "psd") or not self.binds[program.rows_of(block.multipliers)].all()
        ]

    def _dual_constraints(self, multipliers: cp.Variable) -> list[cp.Constraint]:
        equations = self._dual_equations
        result = [equations @ (multipliers - self.iterate.multipliers) == 0] if equations.shape[0] else []
        return result + self._in_cones(multipliers, ~self.is_loose)

    def _in_cones(self, vector: cp.Expression, is_open: Array) -> list[cp.Constraint]:
        plain = self.cones.plain[is_open[self.cones.plain]]
        result = [vector[plain] >= 0] if len(plain) else []
        result += [
            cp.SOC(vector[rows[:, 0]], vector[rows[:, 1:]], axis=1) for rows in self.cones.second_order
        ]
        for rows in self.cones.semidefinite:
            result += [vector[rows] >> 0, vector[rows] == vector[rows.T]]
        return result


def _joined(variables: Iterable[cp.Variable]) -> cp.Expression:
    return cp.hstack([shaped(variable, (variable.size,)) for variable in variables])


def _normalised(matrix: sp.sparray) -> sp.csr_array:
    """Drop the empty rows, and scale the others to have a largest entry of 1."""
    matrix = sp.csr_array(matrix)
    heights = abs(matrix).max(axis=1).toarray().ravel()
    used = np.flatnonzero(heights > 1e-14)
    return sp.csr_array(matrix[used] / heights[used, None])
