r"""Tell from its solutions that a follower behaves as a linear SVM, however it is spelt.

In the primal, the dual and every form between, an SVM's Lagrangian moves with the features X as

.. math:: G = \partial L / \partial X = \kappa\, a w^\top, \qquad w = X^\top a, \qquad a_i = \alpha_i y_i,

where κ is the scale of the objective. So one solution reveals w, the labels and C. The guess stands if the
built-in SVM then has the follower's solution at every trial point. That is evidence and not proof.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

import cvxpy as cp
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from bilevel.arrays import Array, Point, flatten
from bilevel.errors import InputError, SolverError
from bilevel.expressions.derivatives import gradient_at
from bilevel.expressions.nodes import shaped
from bilevel.expressions.regions import attribute_box
from bilevel.expressions.rewriting import substitute, walk
from bilevel.expressions.values import dense, value_at
from bilevel.followers.argmin.follower import Argmin
from bilevel.followers.learners import SVM

#: How far the trial points lie from the start, in units of its spread. Noise pushes rows over the margin.
_NOISE = (0.0, 0.3, 1.0)
_MOST_CANDIDATES = 8


class Twin(NamedTuple):
    """A built-in SVM, and those of the follower's variables that can be written in terms of its own."""

    svm: SVM
    meanings: dict[cp.Variable, cp.Expression]


class _Features(NamedTuple):
    """A guess at X, and the parts of the Lagrangian whose slopes, stacked, are its slope in X."""

    matrix: cp.Expression
    blocks: list[cp.Expression]


def svm_twin(follower: Argmin, start: Mapping[cp.Variable, Array]) -> Twin | None:
    """Return the SVM that has the follower's solutions at some points around `start`, if there is one."""
    program = follower.program
    if not (program.is_qp and program.cones.is_polyhedral and program.cones.has_kinks and follower.inputs):
        return None
    nodes = list({id(node): node for node in walk(program.lagrangian)}.values())
    if not (candidates := list(islice(_candidates(nodes, set(follower.inputs)), _MOST_CANDIDATES))):
        return None
    try:
        solved = [follower.respond(point).point for point in _trial_points(follower.inputs, start)]
        for candidate in candidates:
            for svm in _guesses(follower, candidate, nodes, solved):
                if meanings := _meanings(follower, svm, solved):
                    return Twin(svm, meanings)
    except (InputError, SolverError):
        pass  # An SVM has a solution for any features, so this is something else.
    return None


def _candidates(nodes: list[cp.Expression], inputs: set[cp.Variable]) -> Iterator[_Features]:
    """Yield what the features may be: blocks of rows stacked, X0 + Δ from X0 w + Δ w, or one matrix."""
    given = [e for e in nodes if e.ndim == 2 and set(e.variables()) <= inputs and e.is_affine()]
    whole = sorted((e for e in given if set(e.variables()) == inputs), key=lambda e: -e.size)
    known = {id(matrix) for matrix in given}
    products = [e for e in nodes if type(e) is cp.MulExpression and id(e) not in known]
    factors = list({id(e.args[0]): e.args[0] for e in products if id(e.args[0]) in known}.values())
    if len(factors) > 1 and len({factor.shape[1] for factor in factors}) == 1:
        yield _Features(cp.vstack(factors), factors)
        if len({factor.shape for factor in factors}) == 1:
            yield _Features(cp.AddExpression(factors), factors[:1])
    yield from (_Features(matrix, [matrix]) for matrix in whole)


def _trial_points(inputs: Sequence[cp.Variable], start: Mapping[cp.Variable, Array]) -> Iterator[Point]:
    rng = np.random.default_rng(0)
    for noise in _NOISE:
        moved = {v: start[v] + noise * (np.std(start[v]) or 1.0) * rng.normal(size=v.shape) for v in inputs}
        yield {variable: attribute_box(variable).clip(value) for variable, value in moved.items()}


def _guesses(
    follower: Argmin, candidate: _Features, nodes: list[cp.Expression], solved: list[Point]
) -> Iterator[SVM]:
    """Yield the SVMs on these features, or their transpose, whose multipliers explain the slopes of L."""
    stand_ins = {block: cp.Variable(block.shape) for block in candidate.blocks}
    lagrangian = substitute(follower.program.lagrangian, stand_ins)
    seen = []
    for point in solved:
        values = point | {new: value_at(block, point) for block, new in stand_ins.items()}
        slopes = gradient_at(lagrangian, values, wrt=stand_ins.values())
        slope = np.vstack([slopes.get(new, np.zeros(new.shape)) for new in stand_ins.values()])
        seen.append((slope, value_at(candidate.matrix, point), flatten(point, follower.decisions)))
    for features, axes in ((candidate.matrix, (0, 1)), (candidate.matrix.T, (1, 0))):
        readings = [_read(slope.transpose(axes), X.transpose(axes), own) for slope, X, own in seen]
        if not (known := [reading for reading in readings if reading is not None]):
            continue
        labels, pulls = known[0][0], np.array([pulls for _, pulls in known])
        is_balanced = bool(np.all(np.abs(pulls.sum(axis=1)) <= 1e-7 * np.abs(pulls).sum(axis=1)))
        largest = np.abs(pulls).max(axis=0)
        for weights in _row_weights(labels, largest, nodes):
            C = float(f"{np.max(largest / (1.0 if weights is None else weights)):.9g}")
            yield SVM(features, labels, C, fit_intercept=is_balanced, sample_weight=weights)


def _read(slope: Array, X: Array, decisions: Array) -> tuple[Array, Array] | None:
    """Return the labels and a, if `slope` is κ a wᵀ for some run w of the follower's entries."""
    direction = slope[np.argmax(np.abs(slope).sum(axis=1))]
    if len(direction) > len(decisions) or not direction.any():
        return None
    runs = sliding_window_view(decisions, len(direction))
    w = runs[np.argmax(np.abs(runs @ direction) / np.maximum(np.linalg.norm(runs, axis=1), 1e-300))]
    scores, pulls = X @ w, slope @ w
    pulls = pulls * (w @ w) / (pulls @ scores or np.inf)
    is_support = np.abs(pulls) > 1e-7 * np.abs(pulls).max()
    positive, negative = scores[is_support & (pulls > 0)], scores[is_support & (pulls < 0)]
    if not (len(positive) and len(negative) and _agree(X.T @ pulls, w)):
        return None
    # A row without a multiplier lies beyond its own margin, and the support rows reach to both margins.
    labels = np.sign(np.where(is_support, pulls, scores - (positive.max() + negative.min()) / 2))
    return labels, pulls


def _row_weights(labels: Array, largest: Array, nodes: list[cp.Expression]) -> Iterator[Array | None]:
    """Yield no weights, each positive constant that has an entry a row, and one weight a class."""
    yield None
    for node in nodes:
        if isinstance(node, cp.Constant | cp.Parameter) and node.size == len(labels):
            weights = np.abs(dense(node.value)).ravel()
            if weights.min() > 0 and np.ptp(weights) > 0:
                yield weights
    yield np.where(labels > 0, largest[labels > 0].max(), largest[labels < 0].max())


def _meanings(follower: Argmin, svm: SVM, solved: list[Point]) -> dict[cp.Variable, cp.Expression]:
    """Return the variables that equal w, ±b or both joined at every trial point; none unless w is there."""
    fits = [svm.respond(point).values for point in solved]
    w, b = svm.coef, shaped(svm.intercept, (1,))
    options = [w, b, -b, cp.hstack([w, b]), cp.hstack([b, w])] if svm.fit_intercept else [w]
    meanings = {}
    for variable in follower.decisions:
        own = np.array([point[variable].ravel() for point in solved])
        for option in (option for option in options if option.size == variable.size):
            if _agree(np.array([value_at(option, fit) for fit in fits]), own):
                meanings[variable] = shaped(option, variable.shape)
    return meanings if any(w in set(meaning.variables()) for meaning in meanings.values()) else {}


def _agree(one: Array, other: Array) -> bool:
    return bool(np.abs(one - other).max() <= 1e-6 * np.abs(other).max())
