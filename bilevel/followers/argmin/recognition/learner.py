"""Put the rows, the loss and the penalty together as a `Learner`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cvxpy as cp
import numpy as np

from bilevel.arrays import Array
from bilevel.errors import InputError
from bilevel.expressions.atoms import Wrap
from bilevel.expressions.convexity.spellings import simplify
from bilevel.expressions.nodes import holds, is_same, shaped
from bilevel.expressions.rewriting import rewrite, substitute
from bilevel.expressions.values import value_at
from bilevel.followers.argmin.recognition.losses import RowLoss, ScoreTerm, row_loss
from bilevel.followers.argmin.recognition.rows import (
    AffineRows,
    Part,
    RowReader,
    UnreadableError,
    agree,
    require,
    scaled,
)
from bilevel.followers.argmin.recognition.slacks import without_slacks
from bilevel.followers.argmin.recognition.terms import LossTerm, PenaltyTerm, Weight, split
from bilevel.followers.argmin.signs import StatedRegion
from bilevel.followers.learners import Learner
from bilevel.followers.learners.penalties import L1L2

#: A total weight under this share of a row's counts as no row at all.
_NO_ROW = 1e-6


@dataclass(frozen=True, eq=False)
class WrittenLearner:
    """The learner that a follower was written to be.

    Attributes:
        meanings: Each of the follower's variables, in terms of the learner's and the leader's.
        slacks: Those that are no parameter of the model.
    """

    learner: Learner
    meanings: dict[cp.Variable, cp.Expression]
    slacks: frozenset[cp.Variable]

    def describe(self) -> str:
        """Return the loss and the penalty, in a phrase."""
        penalty = self.learner.penalty
        kinds = [name for name, weight in (("ℓ1", penalty.l1), ("ℓ2", penalty.l2)) if weight]
        described = f"an {' and '.join(kinds)} penalty" if kinds else "no penalty"
        return f"a learner with the {type(self.learner.row_loss).__name__} loss and {described}"

    def shares_proofs(self, uses: Sequence[Any], limits: Sequence[cp.Constraint]) -> bool:
        """Whether what is proved of the learner holds for the follower, whose ties go to the leader.

        It does if the learner has a fit wherever the follower has, and the variables in `uses` are unique.
        """
        learner = self.learner
        name = learner.row_loss.facts.name
        if not (learner.is_ridge and learner.ridge > 0) or any(
            holds(e, {v.id for v in self.slacks}) for e in uses
        ):
            return False
        if learner.fit_intercept and name not in ("squared", "logistic"):
            restated = (simplify(substitute(node, self.meanings)) for node in uses)
            if any(holds(node, {learner.intercept.id}) for node in restated):
                return False
        weights, y = learner.sample_weight.expression, learner.y.expression
        if y.variables() and not (learner.row_loss.is_classification or learner.row_loss.is_residual):
            return False  # The leader's counts may be negative.
        # Without one of the classes, a logistic loss with an intercept has no minimum either.
        needs_both = learner.row_loss.is_classification and not (name == "logistic" and learner.fit_intercept)
        totals = [weights @ (1 + y), weights @ (1 - y)] if needs_both else [cp.sum(weights)]
        return all(StatedRegion(limits).is_nonneg(total - _NO_ROW) for total in totals)


def read_learner(
    cost: cp.Expression, constraints: Sequence[cp.Constraint], decisions: Sequence[cp.Variable], name: str
) -> WrittenLearner | None:
    """Return the learner with the minimisers of this problem, which holds no parameter; or None."""
    try:
        cost, slacks = without_slacks(cost, constraints, decisions)
        cost = rewrite(cost, lambda node: node.args[0] if isinstance(node, Wrap) else node)
        cost = simplify(cost) if slacks else cost
        require(parameters := [variable for variable in decisions if variable not in slacks])
        reader = RowReader(parameters)
        with np.errstate(all="ignore"):
            learner, theta = _learner(list(split(cost, Weight(np.ones(1)), reader)), reader.size, name)
    except (UnreadableError, InputError):  # A learner refuses some data that a follower may hold.
        return None
    meanings = {v: shaped(simplify(theta[reader.places[v].astype(int).ravel()]), v.shape) for v in parameters}
    meanings |= {variable: substitute(meaning, meanings) for variable, meaning in slacks.items()}
    return WrittenLearner(
        learner, {variable: meanings[variable] for variable in decisions}, frozenset(slacks)
    )


def _learner(terms: list[LossTerm | PenaltyTerm], size: int, name: str) -> tuple[Learner, cp.Expression]:
    """Return the learner, and θ in terms of its variables."""
    losses = [term for term in terms if isinstance(term, LossTerm)]
    require(losses and all(term.rows.products for term in losses))
    strengths, strength = _penalty([term for term in terms if isinstance(term, PenaltyTerm)], size)
    is_free = ~strengths.any(axis=0)
    candidates = (
        j for j in np.flatnonzero(is_free)[::-1] if all(_column(t.rows, j) is not None for t in losses)
    )
    intercept = next(candidates, None)
    columns = np.delete(np.arange(size), [] if intercept is None else intercept)
    require(len(columns) and agree(strengths[:, columns], strengths[:, columns[:1]]))

    unit = 1.0 if intercept is None else _intercept_unit(losses[0].rows, intercept)
    groups = _groups(losses, intercept, unit)
    fits = [row_loss(group) for group in groups]
    require(all(fit.loss == fits[0].loss for fit in fits))
    weights, level, loss_factor = _weights(fits)
    X = _joined(cp.vstack, [_design(group[0].term.rows, columns) for group in groups])
    require(X.shape[0] > 1)
    l1, l2 = strengths[:, columns[0]] / level
    setting = {} if not (l1 or l2) else _setting(loss_factor, strength)
    y = _joined(cp.hstack, [fit.y for fit in fits])
    if fits[0].loss.is_classification and not y.variables() and np.ptp(y.value) == 0:
        # The labels are folded into the data, as in 1 - Z @ w. An intercept would have no best value.
        require(intercept is None)
        setting["classes"] = (-1.0, 1.0)
    learner = Learner(
        X,
        y,
        loss=fits[0].loss,
        penalty=L1L2(l1, 2 * l2) if l1 or l2 else None,
        fit_intercept=intercept is not None,
        sample_weight=weights,
        name=name,
        **setting,
    )
    if intercept is None:
        return learner, cp.hstack([learner.coef])
    b = shaped(learner.intercept if unit == 1 else unit * learner.intercept, (1,))
    if intercept in (0, size - 1):
        return learner, cp.hstack([learner.coef, b] if intercept else [b, learner.coef])
    return learner, cp.hstack([learner.coef[:intercept], b, learner.coef[intercept:]])


def _penalty(terms: list[PenaltyTerm], size: int) -> tuple[Array, cp.Expression | None]:
    """Return the weights of |θ| and θ², shape (2, p), and the leader's factor of both."""
    strengths = np.zeros((2, size))
    for power, columns, weight in terms:
        require(weight.vector is None and is_same(weight.scalar, terms[0].weight.scalar))
        strengths[power - 1] += np.bincount(columns, weight.constant, size)
    return strengths, terms[0].weight.scalar if terms else None


def _setting(loss_factor: cp.Expression | None, strength: cp.Expression | None) -> dict[str, Any]:
    if strength is None:
        return {} if loss_factor is None else {"C": loss_factor}
    return {"alpha": strength if loss_factor is None else strength / loss_factor}


def _column(rows: AffineRows, j: int) -> Array | None:
    """Return the coefficients of θ[j], if it can be the intercept: its data are constant, and of one size."""
    parts = [part for part in rows.products if j in part.columns]
    if len(parts) != 1 or parts[0].data.variables() or parts[0].columns.count(j) > 1:
        return None
    data = value_at(parts[0].data[:, parts[0].columns.index(j)], {})
    return parts[0].factor * data if data[0] and agree(np.abs(data), abs(data[0])) else None


def _intercept_unit(rows: AffineRows, intercept: int) -> float:
    """Return θ[intercept] over the learner's intercept, so that `X @ w - b` keeps X as it is."""
    others = [part.factor[0] for part in rows.products if part.columns != (intercept,)]
    require(others)
    return float(others[0] / np.asarray(_column(rows, intercept))[0])


def _groups(terms: list[LossTerm], intercept: int | None, unit: float) -> list[list[ScoreTerm]]:
    """Divide each term's rows by their slope in the scores, and gather those that then have the same."""
    groups: list[list[ScoreTerm]] = []
    for term in terms:
        rows = term.rows
        slope = rows.products[0].factor if intercept is None else unit * np.asarray(_column(rows, intercept))
        require(np.all(np.isfinite(slope) & (slope != 0)))
        item = ScoreTerm(term._replace(rows=rows.times(1 / slope)), slope)
        if group := next((g for g in groups if g[0].term.rows.has_scores_of(item.term.rows)), None):
            group.append(item)
        else:
            groups.append([item])
    return groups


def _design(rows: AffineRows, columns: Array) -> cp.Expression:
    """Return X, whose columns are those of θ[columns]."""
    blocks: dict[tuple[int, ...], cp.Expression] = {}
    for part in filter(None, (_within(part, set(columns.tolist())) for part in rows.products)):
        data = scaled(part.factor, part.data)
        blocks[part.columns] = blocks[part.columns] + data if part.columns in blocks else data
    places = sorted(blocks)
    order = np.array([j for place in places for j in place])
    require(np.array_equal(np.sort(order), columns))
    X = _joined(cp.hstack, [blocks[place] for place in places])
    return X if np.array_equal(order, columns) else X[:, np.argsort(order)]


def _within(part: Part, columns: set[int]) -> Part | None:
    """Return the part without the intercept's column."""
    kept = [k for k, j in enumerate(part.columns) if j in columns]
    if len(kept) == len(part.columns):
        return part
    return Part(part.factor, part.data[:, kept], tuple(part.columns[k] for k in kept)) if kept else None


def _weights(fits: list[RowLoss]) -> tuple[Any, float, cp.Expression | None]:
    """Return the weights over their level (None if all are 1), that level, and the leader's common factor."""
    weights = [fit.weight for fit in fits]
    level = max(float(weight.constant.max()) for weight in weights)
    require(level > 0)
    is_common = all(is_same(weight.scalar, weights[0].scalar) for weight in weights)
    parts: list[Any] = []
    for constant, scalar, vector in weights:
        part = constant / level if vector is None else scaled(constant / level, vector)
        parts.append(part if is_common or scalar is None else scalar * part)
    joined = _joined(cp.hstack, parts)
    is_uniform = not joined.variables() and agree(value_at(joined, {}), 1.0)
    return None if is_uniform else joined, level, weights[0].scalar if is_common else None


def _joined(stack: Any, parts: list[Any]) -> cp.Expression:
    return cp.Expression.cast(parts[0]) if len(parts) == 1 else stack(parts)
