"""The one form in which convex problems reach a solver, and what comes back."""

from dataclasses import dataclass, replace
from enum import StrEnum

import numpy as np
import scipy.sparse as sp

from bilevel.arrays import Array
from bilevel.solvers.cones import Cones


@dataclass(frozen=True, eq=False)
class ConeProgram:
    """Minimise ½ xᵀP x + qᵀx + offset subject to b - A x ∈ cones.

    P is symmetric and positive semidefinite, or None. Matrices may be given dense, and are kept sparse.
    The multipliers z lie in the dual cones, and meet P x + q + Aᵀz = 0 at an optimum.
    """

    P: sp.csr_array
    q: Array
    A: sp.csr_array
    b: Array
    cones: Cones
    offset: float = 0.0

    def __post_init__(self) -> None:
        size = len(self.q)
        for name, matrix in (("P", (size, size) if self.P is None else self.P), ("A", self.A)):
            object.__setattr__(self, name, sp.csr_array(matrix, dtype=float))

    def value(self, x: Array) -> float:
        """Return the objective."""
        return float(x @ (self.P @ x / 2 + self.q) + self.offset)

    def without_objective(self) -> "ConeProgram":
        """Return the problem of finding any feasible point."""
        return replace(self, P=None, q=np.zeros(len(self.q)), offset=0.0)

    def linear_part(self) -> "ConeProgram":
        """Return the problem of finding any point that meets the equations and inequalities."""
        cones = Cones(self.cones.zero, self.cones.nonneg)
        rows = slice(cones.zero + cones.nonneg)
        return replace(self.without_objective(), A=self.A[rows], b=self.b[rows], cones=cones)

    def of_rays(self) -> "ConeProgram":
        """Return the problem of finding a direction d with P d = 0, qᵀd = -1 and -A d in the cones."""
        rows = sp.vstack([sp.csr_array(self.q[None]), self.P, self.A], format="csr")
        cones = replace(self.cones, zero=self.cones.zero + 1 + len(self.q))
        return replace(self.without_objective(), A=rows, b=-np.eye(1, rows.shape[0])[0], cones=cones)


class Verdict(StrEnum):
    """How a solve ended, whichever solver ran."""

    SOLVED = "solved"
    INFEASIBLE = "infeasible"
    UNBOUNDED = "unbounded"
    LIMIT = "limit"
    FAILED = "failed"


@dataclass(frozen=True, eq=False)
class Outcome:
    """The end of a solve. Once it has left `bilevel.solvers`, every claim in it has been checked.

    Attributes:
        x: The solution; if unbounded, a ray along which the objective falls without end; else None.
        z: The multipliers; if infeasible, a Farkas certificate; else None.
        value: The objective at the solution.
        bound: A lower bound on the optimum, from a checked dual point; -inf if none was asked for or found.
        resolution: The difference in value that the solver cannot tell from 0.
        reason: Why there is no solution, or no bound, as a clause.
    """

    status: Verdict
    x: Array | None = None
    z: Array | None = None
    value: float = np.nan
    bound: float = -np.inf
    resolution: float = 0.0
    reason: str = ""

    @property
    def is_solved(self) -> bool:
        """Whether `x` is a solution, to the solver's tolerances."""
        return self.status == Verdict.SOLVED
