"""The convex set that one inserted row may lie in, as a cone program."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from itertools import pairwise
from typing import Any

import cvxpy as cp
import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import connected_components

from bilevel.arrays import Array
from bilevel.solvers import ConeProgram, Cones, checked_bound, cone_program_of, solve_cone_program


@dataclass(frozen=True, eq=False)
class RowRegion:
    """The vectors ξ[columns] for which b - A ξ lies in the cones of `program`."""

    program: ConeProgram
    columns: Array

    def witness(self, direction: Array, seconds: float | None) -> Array:
        """Return the ξ with the least product with `direction`, then its multipliers; else NaN."""
        found = solve_cone_program(self._along(direction), seconds=seconds)
        if found.is_solved and found.x is not None and found.z is not None:
            return np.concatenate([found.x, found.z])
        return np.full(sum(self.program.A.shape), np.nan)

    def least(self, direction: Array, witness: Array) -> float:
        """Return the lower bound on that product which the witness proves, or -inf. It calls no solver."""
        return checked_bound(self._along(direction), *np.split(witness, [len(self.program.q)]))

    def dual_bound(self, direction: cp.Expression) -> tuple[cp.Expression, list[cp.Constraint]]:
        """Return a lower bound on that product in cvxpy, which uses only linear and second-order cones."""
        A, b, cones = self.program.A, self.program.b, self.program.cones
        starts = cones.zero + cones.nonneg + np.cumsum([0, *cones.second_order])
        z, picks = cp.Variable(starts[-1]), sp.eye_array(A.shape[1], format="csc")[:, self.columns]
        constraints = [A[: z.size].T @ z + picks @ direction == 0]
        constraints += [z[cones.zero : starts[0]] >= 0] if cones.nonneg else []
        constraints += [cp.SOC(z[start], z[start + 1 : end]) for start, end in pairwise(starts)]
        return -b[: z.size] @ z, constraints

    def to_data(self) -> dict[str, Any]:
        """Return it as plain data. A is given by the row, the column and the value of each entry."""
        A, cones = self.program.A.tocoo(), json.dumps(asdict(self.program.cones))
        entries = np.array([A.row, A.col, A.data])
        return {
            "A": entries,
            "width": A.shape[1],
            "b": self.program.b,
            "cones": cones,
            "columns": self.columns,
        }

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> "RowRegion":
        """Invert `to_data`."""
        *places, values = data["A"]
        A = sp.coo_array((values, np.array(places, dtype=int)), shape=(len(data["b"]), data["width"]))
        cones = Cones(**json.loads(data["cones"]))
        return cls(ConeProgram(None, np.zeros(A.shape[1]), A, data["b"], cones), data["columns"])

    def _along(self, direction: Array) -> ConeProgram:
        return replace(self.program, q=np.bincount(self.columns, direction, len(self.program.q)))


def row_regions(rows: cp.Expression, constraints: list[cp.Constraint]) -> list[RowRegion]:
    """Return the region of each row of an affine matrix, from the constraints that are linked to that row.

    Rows with equal regions get the same object.
    """
    # The objective only marks the columns that cvxpy gives to the copy.
    copy, marks = cp.Variable(rows.shape), np.arange(1.0, rows.size + 1).reshape(rows.shape)
    problem = cp.Problem(cp.Minimize(cp.sum(cp.multiply(marks, copy))), [copy == rows, *constraints])
    program = cone_program_of(problem, "SCIPY")
    columns, owner = np.argsort(program.q)[-rows.size :].reshape(rows.shape), program.cones.owner
    # A graph on the columns, the cones and the inserted rows.
    entries, (height, width) = program.A.tocoo(), program.A.shape
    used = entries.data != 0
    ends = (
        np.append(entries.col[used], columns),
        width + np.append(owner[entries.row[used]], height + np.indices(rows.shape)[0]),
    )
    size = width + height + len(columns)
    parts = connected_components(
        sp.coo_array((np.ones(len(ends[0])), ends), shape=(size, size)), directed=False
    )[1]
    known: dict[tuple[Any, ...], RowRegion] = {}
    regions = []
    for own in columns:
        kept, held = np.flatnonzero(parts[:width] == parts[own[0]]), parts[width + owner] == parts[own[0]]
        A, b, cones = program.A[np.flatnonzero(held)][:, kept], program.b[held], _some(program.cones, held)
        region = RowRegion(ConeProgram(None, np.zeros(len(kept)), A, b, cones), np.searchsorted(kept, own))
        key = cones, *(part.tobytes() for part in (A.indptr, A.indices, A.data, b, region.columns))
        regions.append(known.setdefault(key, region))
    return regions


def _some(cones: Cones, held: Array) -> Cones:
    """Return the cones that have the `held` rows."""
    is_held = iter(held[np.flatnonzero(np.diff(cones.owner, prepend=-1))].tolist())

    def pick(items: Any) -> tuple[Any, ...]:
        return tuple(item for item in items if next(is_held))

    zero, nonneg = len(pick(range(cones.zero))), len(pick(range(cones.nonneg)))
    curved = pick(cones.second_order), pick(cones.semidefinite), len(pick(range(cones.exponential)))
    return Cones(zero, nonneg, *curved, pick(cones.power))
