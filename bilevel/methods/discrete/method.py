"""The method "discrete": find which kind of integer leader this is, and solve it."""

from collections.abc import Mapping
from dataclasses import dataclass

import cvxpy as cp
import numpy as np

from bilevel.arrays import Array
from bilevel.errors import MethodError
from bilevel.followers.learners import Learner
from bilevel.methods.base import Method, Proposal, Run
from bilevel.methods.discrete.alternation import alternate, relaxed_point
from bilevel.methods.discrete.corners import Corners
from bilevel.methods.discrete.edits import EditTrials
from bilevel.methods.discrete.gates import continuous_variables, links
from bilevel.methods.discrete.mip import is_convex
from bilevel.methods.discrete.origin import origin_switches
from bilevel.methods.discrete.proofs import Proof
from bilevel.methods.discrete.search import Search
from bilevel.methods.discrete.switches import Switches
from bilevel.methods.discrete.trials import Trials
from bilevel.methods.exact import global_
from bilevel.modelling.form import Form
from bilevel.result import Status

#: Up to this many integer entries, each choice gets its own continuous solve even if no limit links the two.
_FEW = 16


@dataclass(frozen=True)
class Options:
    """The options of "discrete". Both count work, not seconds, so an answer is the same on every machine.

    Attributes:
        max_refits: The most choices that the search refits; greedy steps are batched to fit in it. By default
            it falls from 2000 to 80 as the data grow, and is 400 for a follower that is no learner. Where
            each choice needs a continuous solve, it falls from 80 to 16.
        max_subsets: The most sets that are enumerated. By default: all sets of up to 14 switches on small
            data, and otherwise a second or two's worth.
    """

    max_refits: int | None = None
    max_subsets: int | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and not (isinstance(value, int | np.integer) and value >= 0):
                raise MethodError(f"{name} is {value!r}. Give a whole number from 0 up, or None.")


@dataclass(frozen=True, eq=False)
class Certificate:
    """What "discrete" hands over as `Result.certificate`.

    Attributes:
        order: For each integer variable, the flat indices of the changed entries, the weightiest first.
        proof: What `Result.bound`, or the status "infeasible", rests on; None if nothing is proved.
    """

    order: Mapping[cp.Variable, Array]
    proof: str | None


def obstacle(form: Form) -> str | None:
    """Say why the method does not apply."""
    if not form.integers:
        return "the leader has no boolean or integer variable"
    return "the followers depend on each other" if form.is_cyclic else None


def reservation(form: Form) -> str | None:
    """Let "global" go first where it is exact, unless the followers are all learners."""
    exact = global_.METHOD
    is_general = not form.followers or any(follower.is_optimistic for follower in form.followers)
    if is_general and not (exact.obstacle(form) or exact.reservation(form)):
        return '"global" solves this problem exactly'
    return None


def solve(form: Form, run: Run, options: Options) -> Proposal:
    """Search, and prove what can be proved."""
    continuous = continuous_variables(form)
    if (
        set(continuous).isdisjoint(form.integers)
        and (switches := origin_switches(form, run.seed)).is_complete
    ):
        if not continuous:
            return _solve_switches(switches, run, options)
        if links(form) or switches.count <= _FEW or not _has_integer_features(form):
            return _solve_edits(switches, run, options)
    alternate(form, run, options.max_refits)
    status = Status.FEASIBLE if run.best else Status.NOT_FOUND
    return Proposal(status, run.best, certificate=Certificate({}, None))


def _solve_switches(switches: Switches, run: Run, options: Options) -> Proposal:
    """Run the cheap steps first, and stop as soon as the bound meets the best choice."""
    trials = Trials(switches, run)
    search, proof = Search(trials, options.max_refits), Proof(trials)
    proof.by_cells()
    if not proof.is_closed():
        starts = [run.start] if run.has_own_start else []
        if _has_integer_features(switches.form) and trials.takes_fractions:
            starts.append(relaxed_point(switches.form, run))
        search.begin(*(switches.nearest(start) for start in starts))
    proof.by_leverage(paired=False)
    proof.by_enumeration(options.max_subsets, effort=0.1)
    proof.by_program(relaxed=True)
    proof.by_program(relaxed=False)
    search.improve(proof.is_closed)
    proof.by_leverage(paired=True)
    proof.by_enumeration(options.max_subsets)
    return _proposal(search, proof)


def _solve_edits(switches: Switches, run: Run, options: Options) -> Proposal:
    """Search over the switches, with a continuous solve for each choice."""
    trials = EditTrials(switches, run)
    search, proof = Search(trials, options.max_refits), Proof(trials)
    if run.has_own_start:
        trials.refine(trials.gates.needed(run.start) | switches.choice(run.start), run.start)
    if (corners := Corners.read(trials)) is not None:
        proof.by_corners(corners, options.max_subsets)
    # A relaxation is scaled by the best attack so far, and often closes the gap before any search.
    is_early = trials.best is not None and trials.best is not trials.origin
    if is_early:
        proof.by_program(relaxed=True)
    if not proof.is_closed():
        search.begin()
    if not trials.gates.is_gate.any() and not run.expired:
        trials.refine(switches.nearest(relaxed := relaxed_point(switches.form, run)), relaxed)
    if is_convex(trials) and not proof.is_closed():
        trials.polish(restarts=0)
        if not is_early:
            proof.by_program(relaxed=True)
        proof.by_program(relaxed=False)
    search.improve(proof.is_closed)
    if not proof.is_closed():
        trials.sweep(2 * search.max_refits if options.max_subsets is None else options.max_subsets)
        trials.polish(restarts=0 if is_convex(trials) else search.max_refits // 8)
    return _proposal(search, proof)


def _has_integer_features(form: Form) -> bool:
    """Whether some integer variable is more than a label, a weight or a gate."""
    inputs = [f.X.variables if isinstance(f, Learner) else f.inputs for f in form.followers]
    return any(variable in form.integers for variables in inputs for variable in variables)


def _proposal(search: Search, proof: Proof) -> Proposal:
    best, bound = search.trials.best, proof.bound
    reason = proof.reason if bound > -np.inf else None
    certificate = Certificate(search.switches.locate(search.order(best)) if best else {}, reason)
    if bound == np.inf:
        return Proposal(Status.INFEASIBLE, notes=(f"This is proved by {reason}.",), certificate=certificate)
    notes = (f"The bound rests on {reason}.",) if reason else ()
    status = Status.FEASIBLE if best else Status.NOT_FOUND
    return Proposal(status, best.point if best else None, bound, notes=notes, certificate=certificate)


METHOD = Method(
    name="discrete",
    summary="relax, round, refit and exchange; with a bound where one is proved",
    obstacle=obstacle,
    solve=solve,
    options=Options,
    reservation=reservation,
    takes_start=True,
)
