"""Which problems "global" takes, and which of those "auto" gives it."""

import cvxpy as cp

from bilevel.errors import TooLargeError
from bilevel.expressions.lifting.columns import PRODUCT, SQUARE
from bilevel.expressions.rewriting import walk
from bilevel.followers.base import Follower
from bilevel.modelling.form import Form
from bilevel.modelling.reformulation.assembly import all_pairs, assemble, conditions, leader_box
from bilevel.modelling.reformulation.obstacles import (
    nonconvex_leader,
    oversize,
    size,
    unqualified,
    untranslatable,
)
from bilevel.solvers.branching.blocks import independent_blocks
from bilevel.solvers.branching.program import Program

#: The most scalar variables and complementary pairs that "auto" branches on.
_MAX_SIZE, _MAX_PAIRS = 500, 120
#: The same where it must also branch on products, and the most scalar variables of the leader's.
_MAX_SPATIAL_SIZE, _MAX_SPATIAL_PAIRS, _MAX_SPATIAL_LEADERS = 100, 40, 12
#: The most pairs and integers in each independent block of a larger problem.
_MAX_BLOCK = 30
#: SCIP follows a curved term by its tangents. Past this many entries, it ends behind a local method.
_MAX_CURVED = 60
#: Nodes times coefficients, which SCIP gets without a time limit if "auto" began the search or if it may
#: never end: with convex pieces, with products, and with other terms, whose gap closes soon or hardly ever.
_PATIENCE, _SPATIAL_PATIENCE, _CURVED_PATIENCE = 4e7, 5e5, 1e5
#: No node is cheaper than one with this many coefficients.
_FIXED_WORK = 100


def obstacle(form: Form) -> str | None:
    """Name what cannot be branched on."""
    return oversize(form) or unqualified(form) or untranslatable(form)


def reservation(form: Form) -> str | None:
    """Keep what branching is likely to finish in seconds, and what no other method takes."""
    if form.is_cyclic:
        return None
    nonlinear = [f for f in form.followers if not all(part.is_affine() for part in conditions(f.kkt()))]
    for follower in nonlinear:
        if not follower.is_optimistic:
            return f"the KKT system of {follower.name} is not linear, and local methods are far quicker on it"
    count, pairs = size(form), sum(pair.slack.size for pair in all_pairs(form))
    if (count > _MAX_SIZE or pairs > _MAX_PAIRS) and (nonlinear or not _has_small_blocks(form)):
        return f"branching may take long on {count} variables and {pairs} complementary pairs"
    if (terms := max(map(_widest_term, nonlinear), default=0)) > _MAX_SPATIAL_SIZE:
        return f"spatial branching may take long on {terms} nonlinear terms"
    for variable in form.leaders:
        if any(variable in set(f.inputs) for f in nonlinear) and not leader_box(form, variable).is_bounded:
            return f"spatial branching may never end, as {variable.name()} has no finite bounds"
    leaders = sum(variable.size for variable in form.leaders)
    is_tiny = count <= _MAX_SPATIAL_SIZE and pairs <= _MAX_SPATIAL_PAIRS and leaders <= _MAX_SPATIAL_LEADERS
    if not is_tiny and (nonlinear or (nonconvex_leader(form) and assemble(form).nonconvex)):
        return f"spatial branching may take long on {count} variables, of which {leaders} are the leader's"
    only_learners = form.followers and not any(follower.is_optimistic for follower in form.followers)
    if only_learners and not form.integers and is_widely_curved(form):
        return f"branching is slow on a curved term in {leaders} entries of a learner's data; scp is quick"
    return None


def _has_small_blocks(form: Form) -> bool:
    """Whether the program falls apart into small blocks whose pieces are convex. A learner's never does."""
    if not all(follower.is_optimistic for follower in form.followers):
        return False
    try:
        program = assemble(form)
    except TooLargeError:
        return False
    blocks, choices = independent_blocks(program), program.integer.copy()
    choices[program.pairs[:, 0]] = True
    is_split = len(blocks) > 1 and not program.nonconvex
    return is_split and max(choices[block].sum() for block in blocks) <= _MAX_BLOCK


def _widest_term(follower: Follower) -> int:
    nodes = (node for part in conditions(follower.kkt()) for node in walk(part))
    return max(node.size for node in nodes if not node.is_affine())


def patience(program: Program) -> int:
    """Return the nodes after which a search without a time limit gives up."""
    work = _SPATIAL_PATIENCE if program.nonconvex else _PATIENCE
    if any(item.function not in (PRODUCT, SQUARE) for item in program.nonconvex):
        work = _CURVED_PATIENCE
    return 1 + int(work / max(program.zeros.nnz + program.negatives.nnz, _FIXED_WORK))


def is_widely_curved(form: Form) -> bool:
    """Whether the leader has a term that is not piecewise linear, and too many entries for tangents."""
    if sum(variable.size for variable in form.leaders) <= _MAX_CURVED:
        return False
    nodes = (node for root in (form.objective, *form.limits, *form.goals) for node in walk(root))
    return any(isinstance(node, cp.Expression) and not (node.is_pwl() and node.is_dcp()) for node in nodes)
