"""Drive SCIP until its bound meets a checked point, or until nothing more can be proved."""

from dataclasses import replace

import numpy as np
import scipy.sparse as sp

from bilevel.arrays import Array
from bilevel.expressions.lifting.columns import Rows
from bilevel.followers.argmin import Argmin
from bilevel.methods.base import Proposal, Run
from bilevel.methods.exact.global_.incumbent import Incumbent
from bilevel.methods.exact.global_.penalty import penalty_points
from bilevel.methods.exact.global_.pieces import piece_at, tangents
from bilevel.methods.exact.global_.scip import Outcome, Request, branch_and_bound
from bilevel.modelling.form import Form
from bilevel.modelling.reformulation.program import Program
from bilevel.modelling.reformulation.scaling import equilibrated
from bilevel.result import GAP_FLOOR, Status

#: Without a time limit, a search stops after this many seconds if "auto" began it, or if it may never end.
PATIENCE = 20.0
#: "auto" gives this share of that to a follower that is no LP or QP, whose gap closes at once or hardly ever.
_CURVED_SHARE = 0.25

#: Up to this many pairs, SCIP is done before heuristics would have found it a point.
_FEW_PAIRS = 30
#: Spatial branching begins with a run of this many nodes, which looks for a point to prune with.
_SCOUTING_NODES = 10
_FIRST_FLOOR, _LAST_FLOOR = -1e3, -1e8
_MAX_EXCLUSIONS, _MAX_REFINEMENTS = 200, 6


class Search:
    """One solve. SCIP runs again if its floor was too high, its tolerance coarse or its claim in doubt."""

    def __init__(self, form: Form, program: Program, run: Run, node_limit: int | None) -> None:
        self.form, self.program, self.run = form, program, run
        self.nodes_left = np.inf if node_limit is None else node_limit
        self.best = Incumbent(form, run)
        self.bound = form.floor
        self.request = Request(_FIRST_FLOOR, gap=run.gap_tolerance / 2)
        self.is_scouting = bool(program.nonconvex)
        is_curved = any(
            isinstance(f, Argmin) and not (f.program.is_qp and f.program.cones.is_polyhedral)
            for f in form.followers
        )
        self.patience = PATIENCE * (_CURVED_SHARE if is_curved and run.is_automatic else 1.0)
        self.exclusions = 0
        self.visited: list[Array] = []

    def solve(self) -> Proposal:
        """Return the best checked point, with what was proved about it."""
        best = self.best
        try:
            outcome = self._search()
        except KeyboardInterrupt:
            if best.point is None:
                raise
            return best.proposal(self.bound, "SCIP", "Interrupted: this is the best checked point so far.")
        if self.bound == np.inf:
            return Proposal(Status.INFEASIBLE, solver="SCIP")
        found = best.proposal(self.bound, "SCIP", *(() if self._is_settled() else self._why_open(outcome)))
        is_cut_short = self.nodes_left <= 0 or outcome.status == "timelimit" or self.run.expired
        is_local = best.is_local and found.status == Status.FEASIBLE and not is_cut_short
        return replace(found, status=Status.LOCAL) if is_local else found

    def _search(self) -> Outcome:
        best = self.best
        self._find_first_points()
        while True:
            request = self._next_request()
            outcome = branch_and_bound(self.program, request, self._report)
            self.nodes_left -= outcome.nodes
            z = outcome.points[0] if outcome.points else None
            if z is not None and (accurate := best.offer(piece_at(self.program, z), z)) is not None:
                z = accurate
            if not (in_doubt := self._is_in_doubt(request, outcome)):
                self.bound = max(self.bound, min(outcome.bound, best.value))
            if outcome.status == "interrupted":
                raise KeyboardInterrupt
            if self._is_settled():
                return outcome
            is_stopped = self.nodes_left <= 0 or outcome.status in ("timelimit", "userinterrupt")
            if is_stopped or not self._prepare_retry(outcome, z, in_doubt):
                break
        for z in outcome.points[1:] if best.point is None or best.has_learner else ():
            best.check(self.program.point(z))
        if not self._is_settled():
            best.improve()
        return outcome

    def _find_first_points(self) -> None:
        best, program = self.best, self.program
        has_many_pairs = len(program.pairs) > _FEW_PAIRS
        if self.run.has_own_start or best.has_learner:
            best.check(self.run.start)
        if has_many_pairs and not program.nonconvex:
            for z in penalty_points(program, lambda: self.run.expired):
                best.offer(piece_at(program, z), z)
        if (has_many_pairs and best.point is None) or (best.has_learner and program.nonconvex):
            best.improve()

    def _is_settled(self) -> bool:
        return self.bound == np.inf or self.best.is_unbounded or self.best.meets(self.bound)

    def _next_request(self) -> Request:
        """Seek only points that beat the best. Spatial branching needs the bounds that follow from that."""
        program, value, nodes = self.program, self.best.value, self.nodes_left
        if self.is_scouting:
            nodes = min(nodes, _SCOUTING_NODES)
        request = replace(
            self.request, seconds=self.run.seconds_left, nodes=int(nodes) if nodes < np.inf else None
        )
        if value == np.inf:
            return request
        is_proof = bool(program.nonconvex) and not self.is_scouting
        # Otherwise the best point stays inside, so that SCIP is caught out if it calls the rest infeasible.
        margin = -0.8 * self._allowed_gap(value) if is_proof else 1e-3 * (program.unit + abs(value))
        ceiling = (value + margin) / program.unit - program.cost[0]
        floor = min(request.floor, ceiling - 10 * (1 + abs(ceiling)))
        return replace(request, floor=floor, ceiling=ceiling, is_proof=is_proof)

    def _allowed_gap(self, value: float) -> float:
        return max(self.run.gap_tolerance * abs(value), GAP_FLOOR)

    def _report(self, value: float, bound: float) -> bool:
        """Show progress, and say whether to give up."""
        run, program, value = self.run, self.program, min(value, self.best.value)
        if value < np.inf:
            run.record(None, value, 0.0, approximate=True)
        may_never_end = bound == -np.inf if program.nonconvex else value - bound < 1e-6 * program.unit
        return run.time_limit is None and run.elapsed > self.patience and (run.is_automatic or may_never_end)

    def _is_in_doubt(self, request: Request, outcome: Outcome) -> bool:
        """Infeasibility needs a second opinion, and a bound above a checked value is wrong."""
        if outcome.status == "failed":
            return True
        if self.best.point is None:
            return outcome.bound == np.inf and not request.is_plain
        slip = 1e-5 * max(self.program.unit, abs(self.best.value))
        return not self.exclusions and outcome.bound > self.best.value + slip

    def _prepare_retry(self, outcome: Outcome, z: Array | None, in_doubt: bool) -> bool:
        """Change what stood in the way of a proof. Return False if there is nothing left to change."""
        request, program = self.request, self.program
        if outcome.status == "totalnodelimit" and not in_doubt:
            self.is_scouting = False
            self.best.improve()
            return True
        if in_doubt or z is None:
            self.request = replace(request, is_plain=True)
            return not request.is_plain
        if self.best.has_learner and not self.best.reproduces(program, z):
            return self._exclude(z)
        if outcome.bound == -np.inf:
            self.request = replace(request, floor=100 * min(request.floor, float(program.cost[1:] @ z[1:])))
            return self.request.floor >= _LAST_FLOOR
        return self._refine(z)

    def _refine(self, z: Array) -> bool:
        """Ask again in units that suit the point, with the cost magnified until SCIP can see the gap."""
        true_z = z * self.program.scale
        if len(self.visited) == _MAX_REFINEMENTS or any(np.allclose(true_z, old) for old in self.visited):
            # SCIP has searched all that it can tell apart, and a value of 0 has no relative gap to hide in.
            if self.best.value - self.bound <= min(1e-9 * self.program.unit, 1e-7):
                self.bound = self.best.value
            return False
        self.visited.append(true_z)
        self.program = program = equilibrated(self.program, z)
        z = true_z / program.scale
        # With the tangent at a piece's optimum, SCIP's linear relaxation of that piece is exact.
        convex = tuple(item for item in program.definitions if item not in program.nonconvex)
        weights = program.cost[[item.column for item in convex]]
        level = program.cost[1:] @ z[1:]
        self.request = replace(
            self.request,
            floor=level - 10 * (1 + abs(level)),
            magnification=float(np.clip(1e-6 * program.unit / self._allowed_gap(program.value(z)), 1e2, 1e4)),
            tangents=tuple(
                program.cost + weights @ tangents(convex, old / program.scale) for old in self.visited
            ),
        )
        return True

    def _exclude(self, z: Array) -> bool:
        """Cut off a choice of booleans that has been refitted: its KKT points flatter it."""
        program = self.program
        if (cut := self.best.exclusion(program, z)) is None:
            return False
        self.program = replace(
            program, negatives=sp.vstack([program.negatives, Rows(cut[None])], format="csr")
        )
        self.exclusions += 1
        return self.exclusions <= _MAX_EXCLUSIONS

    def _why_open(self, outcome: Outcome) -> tuple[str, ...]:
        if outcome.status == "timelimit":
            return ()
        if outcome.status == "totalnodelimit":
            return ("The node limit was reached.",)
        if outcome.status == "userinterrupt":
            return (f"SCIP was stopped after {self.patience:g} s. Pass time_limit= to search for longer.",)
        if outcome.status == "failed":
            return ("SCIP failed for numerical reasons. Bound the variables, or rescale the problem.",)
        if self.bound == -np.inf:
            return ("SCIP proved no bound: the problem may be unbounded. Bound the leader's variables.",)
        if self.best.has_learner and self.best.value - self.bound > 1e-5 * self.program.unit:
            return (
                "The bound allows for any optimal model; the value is that of the one which fit() returns.",
            )
        return ("SCIP finished, but within its tolerances it cannot close the gap.",)
