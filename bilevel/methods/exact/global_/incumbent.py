"""The best point so far, judged by solving the followers afresh."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from bilevel.arrays import Array, Point
from bilevel.errors import BilevelError, SolverError
from bilevel.methods.base import Proposal, Run
from bilevel.methods.exact.global_.pieces import descent_ray, polished
from bilevel.methods.local import scp
from bilevel.modelling.evaluation import evaluate
from bilevel.modelling.form import Form
from bilevel.modelling.reformulation.program import Program
from bilevel.modelling.start import into_region
from bilevel.result import Status, relative_gap

#: Local steps are limited in number, and to this share of the time that is left.
_LOCAL_STEPS, _LOCAL_SHARE = 50, 0.25


class Incumbent:
    """Takes a solver's rough points, and keeps the best that passes the check.

    Attributes:
        value: Of `Form.objective`; infinite until a point has passed.
        is_unbounded: Whether a ray has shown that there is no best point.
        is_local: Whether local steps have converged at the point.
        has_learner: Whether some KKT points may not count, because a learner breaks its own ties.
    """

    def __init__(self, form: Form, run: Run) -> None:
        self.form, self.run = form, run
        self.point: Point | None = None
        self.value = np.inf
        self.is_unbounded = self.is_local = False
        self.has_learner = not all(follower.is_optimistic for follower in form.followers)

    def meets(self, bound: float) -> bool:
        """Whether the lower bound leaves no gap."""
        if self.point is None:
            return False
        return bound >= self.value or relative_gap(self.value, bound) <= self.run.gap_tolerance

    def reproduces(self, program: Program, z: Array) -> bool:
        """Whether a checked point is about as good as the program says that `z` is."""
        claimed = program.value(z)
        return self.value <= claimed + 1e-7 * max(program.unit, abs(claimed))

    def check(self, point: Point) -> float:
        """Return the point's checked value, infinite if it does not count, and keep it if it is the best."""
        if self.form.is_cyclic and any(variable not in point for variable in self.form.model_variables):
            return np.inf
        try:
            found = evaluate(self.form, into_region(self.form, point), self.run.feasibility_tolerance)
        except SolverError:
            return np.inf
        value = self.form.sense * found.value if found.feasible else np.inf
        if value < self.value:
            self.point, self.value, self.is_local = dict(found.solution), value, False
            self.run.record(self.point, found.risk, found.effort, found.violation)
        return value

    def offer(self, piece: Program, z: Array) -> Array | None:
        """Check the polished point of the piece, or else `z`, which is near the piece. Return the former."""
        accurate = polished(piece, z)
        if accurate is None or piece.nonconvex:
            self.is_unbounded |= self._has_ray(piece, z)
        if accurate is None or np.isinf(self.check(piece.point(accurate))):
            self.check(piece.point(z))
        return accurate

    def improve(self) -> None:
        """Take some local steps from the best point, or from the start, where the local method applies."""
        start = {variable: (self.point or self.run.start)[variable] for variable in self.form.leaders}
        form = self.form.fixing({variable: start[variable] for variable in self.form.integers})
        if not self.run.expired and scp.METHOD.obstacle(form) is None:
            seconds = self.run.seconds_left
            run = replace(self.run.silent(start), solver=None, time_limit=seconds and _LOCAL_SHARE * seconds)
            with suppress(BilevelError):
                local = scp.METHOD.solve(form, run, scp.Options(max_iterations=_LOCAL_STEPS))
                if local.point and (value := self.check(local.point)) < np.inf:
                    is_here = relative_gap(value, self.value) <= 1e-6 and not self.form.integers
                    self.is_local = is_here and local.status == Status.LOCAL

    def exclusion(self, program: Program, z: Array) -> Array | None:
        """Return a row that is positive at just the leader's booleans in `z`, if one refit settles them."""
        chosen = np.array([k for v in self.form.leaders for k in program.places[v].ravel()], dtype=int)
        chosen = chosen[program.lower[chosen] < program.upper[chosen]]
        is_boolean = program.integer & (program.lower == 0) & (program.upper == 1)
        if any(follower.is_optimistic for follower in self.form.followers) or not is_boolean[chosen].all():
            return None
        row, taken = np.zeros(len(z)), np.rint(z[chosen])
        row[0], row[chosen] = 1 - taken.sum(), 2 * taken - 1
        return row

    def proposal(self, bound: float | None, solver: str, *notes: str) -> Proposal:
        """Return the answer, with a lower bound if one is proved."""
        if self.is_unbounded:
            note = "The objective improves without limit along a ray of feasible points."
            return Proposal(Status.UNBOUNDED, solver=solver, notes=(note,))
        status = Status.NOT_FOUND if self.point is None else Status.FEASIBLE
        return Proposal(status, self.point, bound, solver, notes)

    def _has_ray(self, piece: Program, z: Array) -> bool:
        """Find a point and a ray from it. Where KKT points may not count, refits must agree along it."""
        if descent_ray(piece, z) is None:
            return False
        base = polished(replace(piece, cost=0 * piece.cost), z)
        if base is None or (ray := descent_ray(piece, base)) is None:
            return False
        if not piece.nonconvex and not self.has_learner:
            return True
        here = piece.value(base)
        for fall in np.array([1.0, 100.0]) * (piece.unit + abs(here)):
            if not self.check(piece.point(base - ray * fall / piece.value(ray))) < here - fall / 2:
                return False
        return True
