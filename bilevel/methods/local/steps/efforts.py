"""Recognise the efforts with a proximal map that are no weighted norm: largest changes, and Huber's."""

import cvxpy as cp
import numpy as np

from bilevel.expressions.atoms import HuberAtom
from bilevel.expressions.penalties import read_penalty
from bilevel.expressions.rewriting import substitute, walk
from bilevel.expressions.terms import Term
from bilevel.methods.local.steps.prox import HuberEffort, LargestEntry, LargestGroup, ProxTerm


def read_effort(term: Term) -> ProxTerm | None:
    """Return the term, if it is exactly an ℓ∞ distance, a largest row or column norm, or a Huber distance."""
    return _read_largest(term) or _read_huber(term)


def _read_largest(term: Term) -> ProxTerm | None:
    """Read max(sizes) from sum(sizes), which has the same weights, centre and groups."""
    sizes, is_absolute = term.expression, False
    if not isinstance(sizes, cp.max | cp.norm_inf):
        return None
    while isinstance(sizes, cp.max | cp.norm_inf | cp.reshape):
        sizes, is_absolute = (
            sizes.args[0],
            isinstance(sizes, cp.norm_inf) or (is_absolute and isinstance(sizes, cp.reshape)),
        )
    if is_absolute and sizes.is_affine():
        sizes = cp.abs(sizes)
    if (distance := read_penalty(Term(term.weight, cp.sum(sizes)))) is None:
        return None
    used = np.broadcast_to(distance.weights > 0, distance.variable.shape)
    if distance.kind == "l1" and not any(isinstance(node, cp.norm1 | cp.Sum) for node in walk(sizes)):
        return LargestEntry(distance)
    if distance.axis is not None and sizes.size >= np.count_nonzero(used.any(axis=distance.axis)):
        return LargestGroup(distance)
    return None


def _read_huber(term: Term) -> ProxTerm | None:
    """Read Σ c huber(σδ, M) from Σ c (σδ)², which it is up to |δ| = M/σ."""
    atoms = [node for node in walk(term.expression) if isinstance(node, HuberAtom)]
    if len(atoms) != 1 or not term.is_convex or atoms[0].M.variables():
        return None
    (argument,) = atoms[0].args
    is_linear_in_it = substitute(term.expression, {atoms[0]: cp.Variable(argument.shape)}).is_affine()
    squares = read_penalty(Term(term.weight, substitute(term.expression, {atoms[0]: cp.square(argument)})))
    scales = read_penalty(Term(1.0, cp.sum(cp.abs(argument))))
    if not is_linear_in_it or squares is None or scales is None or scales.kind != "l1":
        return None
    return HuberEffort(squares, atoms[0].M.value / np.where(scales.weights > 0, scales.weights, 1.0))
