"""Complementarity as booleans and bounds, in a mixed-integer program for any installed solver."""

from dataclasses import replace

import cvxpy as cp
import numpy as np

from bilevel.arrays import Array
from bilevel.methods.base import Method, Proposal, Run
from bilevel.methods.exact.incumbent import Incumbent
from bilevel.modelling.form import Form
from bilevel.modelling.reformulation import obstacles
from bilevel.modelling.reformulation.assembly import assemble
from bilevel.modelling.reformulation.export import with_switches
from bilevel.modelling.reformulation.pair_bounds import GivenBounds, pair_bounds
from bilevel.result import Status
from bilevel.solvers.branching.mixed_integer import as_program, default_solver, run_solver
from bilevel.solvers.branching.pieces import piece_at
from bilevel.solvers.branching.program import Program
from bilevel.solvers.branching.runs import Limits, Stop
from bilevel.solvers.branching.tree import Tree, unchecked_note


def obstacle(form: Form) -> str | None:
    """Name what keeps the single-level program from being mixed-integer convex."""
    if all(follower.is_affine() for follower in form.followers):
        return "no follower has an inequality, so there is no complementarity to encode"
    return (
        obstacles.oversize(form)
        or obstacles.unqualified(form)
        or obstacles.nonlinear_follower(form)
        or obstacles.nonconvex_leader(form)
        or obstacles.untranslatable(form)
    )


def solve(form: Form, run: Run, options: GivenBounds) -> Proposal:
    """Bound each pair and solve, then hold the claim against a tree that needs no big-M.

    Nothing is proved, bar unboundedness, if one of the bounds is a guess.
    """
    limits, is_guess, guessed = pair_bounds(form, options, lambda: run.expired)
    if run.expired:
        return Proposal(Status.NOT_FOUND)
    program = _within(assemble(form), np.where(is_guess, limits, np.inf))
    problem, is_active = with_switches(form, limits)
    encoded = as_program(cp.Problem(cp.Minimize(form.sense * problem.objective.expr), problem.constraints))
    solver, best = run.solver or default_solver(encoded), Incumbent(form, program, run)
    claim = run_solver(encoded, solver, Limits(run.seconds_left, gap=run.gap_tolerance / 2))
    for found in claim.points[:1]:
        z = program.columns(point := encoded.point(found))
        best.offer(piece_at(program, z, point[is_active] > 0.5), z)
    if claim.stop == Stop.INTERRUPTED:
        raise KeyboardInterrupt
    tree = Tree(program, best, lambda: run.expired)
    bound = tree.challenge(claim)
    if guessed:
        note = (
            f"The bounds given for {', '.join(map(repr, guessed))} are not proved, and may cut off better "
            "points. method='global' needs none."
        )
        return best.proposal(-np.inf, solver, note)
    notes = ["Every bound that was used follows from the model."]
    if bound > tree.bound:
        notes.append(unchecked_note(solver))
    elif bound < best.cutoff <= claim.bound:
        notes.append(f"{solver}'s claim is withdrawn: a search with checked bounds does not bear it out.")
    return best.proposal(bound, solver, *notes)


def _within(program: Program, limits: Array) -> Program:
    upper, sides = program.upper.copy(), program.pairs[: len(limits)]
    np.minimum.at(upper, sides, limits / program.scale[sides])
    return replace(program, upper=upper)


METHOD = Method(
    name="big_m",
    summary="complementarity as booleans, for any mixed-integer solver; global if its bounds are proved",
    obstacle=obstacle,
    solve=solve,
    options=GivenBounds,
    reservation=lambda form: "'global' solves the same program, and needs no bounds",
    takes_solver=True,
)
