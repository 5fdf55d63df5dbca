"""The KKT conditions of a learner, as a textbook writes them."""

from typing import Any, cast

import cvxpy as cp
import numpy as np

from bilevel.arrays import Array
from bilevel.expressions.elementwise import NumericFunction
from bilevel.followers.kkt import KKTSystem
from bilevel.followers.learners.conditions.loss_terms import loss_terms
from bilevel.followers.learners.conditions.penalty_terms import Penalised, PenaltyWriter
from bilevel.followers.learners.conditions.writer import Writer, largest
from bilevel.followers.learners.data import Data
from bilevel.followers.learners.losses import score_expression
from bilevel.followers.learners.penalties import Penalty, factor
from bilevel.followers.learners.preprocessing import Scaler, Standardisation, varies
from bilevel.followers.learners.strength import Strength
from bilevel.followers.learners.table_model import TableModel


def optimality_conditions(
    model: TableModel,
    penalty: Penalty,
    strength: Strength,
    is_mean: bool,
    scaler: Scaler | None,
    intercept_scaling: float | None,
) -> KKTSystem:
    """Return the conditions of the learner with these settings; see `Learner`."""
    w, b, k = model.coef, model.intercept, "ₖ" * (model.coef.ndim - 1)
    writer = Writer(model, score_expression(model.X.expression, w, b), f"fᵢ{k} = w{k}·xᵢ + b{k}")
    is_penalised = bool(penalty.l1 or penalty.l2 != 0) and bool(strength.variables or strength.value({}))
    is_plain = is_penalised and scaler is None and intercept_scaling is None and not strength.variables
    C = strength.setting if is_penalised and strength.is_C else None
    slack_bound = None
    if is_plain and C is not None and penalty.l2 and not (is_mean or penalty.l1):
        slack_bound = _hinge_bound(model, C / penalty.l2)
    rows = loss_terms(writer, C, slack_bound, "α" if strength.is_C else "μ")
    balance, sums = cp.sum(rows.gradients, axis=0), f"Σᵢ {rows.gradient}"
    weights = Penalised("coef", "w", w, None, f"{rows.prefix} {sums} xᵢ", writer.total(rows.gradients))
    offset, offset_text = cast(cp.Expression, b), f"b{k}"
    if scaler is not None:
        weights, shift = _standardised(writer, scaler, weights, balance)
        offset, offset_text = b + w @ shift, f"(b{k} + m·w{k})"
    terms = [f"{'' if C is None else 'C '}{'(1/(Σᵢ sᵢ)) ' * is_mean}Σᵢ sᵢ {rows.loss}"]
    if is_penalised:
        penalties = PenaltyWriter(writer, penalty, strength, is_mean)
        bound = _l1_bound(model, penalty, strength.value({}), is_mean) if is_plain else None
        terms.insert(0, penalties.add(weights, bound))
    else:
        writer.stationary(weights.loss_text.removeprefix("+ "), weights.loss_gradient)
        if k:
            writer.equal("Σₖ wₖ = 0", cp.sum(w, axis=0))
    if is_penalised and (h := intercept_scaling) is not None:
        writer.definitions.append(f"v{k} = {offset_text}" + f"/{h:g}" * (h != 1))
        text = f"{rows.prefix} {factor(h)}{sums}"
        terms.insert(1, penalties.add(Penalised("intercept", "v", offset / h, None, text, h * balance)))
    elif model.fit_intercept:
        writer.stationary(sums, balance)
        if k:
            writer.equal(f"Σₖ {offset_text} = 0", cp.sum(offset))
    else:
        writer.equal(f"{offset_text} = 0", offset)
    return writer.finish("minimise " + " + ".join(terms))


def _standardised(
    writer: Writer, scaler: Scaler, weights: Penalised, balance: cp.Expression
) -> tuple[Penalised, cp.Expression]:
    """Return the weights as the penalty sees them after a scaler, and the scaler's shift m."""
    (shift, spread), k = standardisation_expressions(writer.model, scaler), writer.k
    writer.has_intercept |= scaler.with_mean
    writer.definitions += [
        "m = " + ("the mean of each column" if scaler.with_mean else "0"),
        "D = " + ("diag(the standard deviation of each column)" if scaler.with_std else "I"),
        f"u{k} = D w{k}",
    ]
    gradient = weights.loss_gradient - (cp.outer(balance, shift) if k else balance * shift)
    spread = cp.outer(np.ones(balance.size), spread) if k else spread
    text = weights.loss_text.removesuffix("xᵢ") + "(xᵢ - m)"
    return Penalised("coef", "u", cp.multiply(spread, weights.value), spread, text, gradient), shift


def standardisation_expressions(model: TableModel, scaler: Scaler) -> tuple[Any, Any]:
    """Return the shift and the spread of each column, as numbers where the data allow."""
    X, weights, d = model.X, model.sample_weight, model.X.shape[1]
    if X.constant is not None and weights.constant is not None:
        found = Standardisation(scaler, Data(X.value({}), np.zeros(0), weights.constant))
        return cp.Constant(found.shift), cp.Constant(found.spread)
    counts = weights.expression / scaler.class_factors
    mean = counts @ X.expression / cp.sum(counts)
    variance = counts @ cp.square(X.expression - cp.outer(np.ones(X.shape[0]), mean)) / cp.sum(counts)

    def spread(variance: Array, mean: Array) -> Array:
        return np.sqrt(np.where(varies(variance, mean, X.shape[0]), variance, 1.0))

    # A column that becomes constant jumps to the spread 1, which no solver can be told.
    partials = (lambda v, m: 0.5 / spread(v, m)), (lambda v, m: 0 * m)
    shift = mean if scaler.with_mean else cp.Constant(np.zeros(d))
    if not scaler.with_std:
        return shift, cp.Constant(np.ones(d))
    return shift, NumericFunction("spread", spread, partials, variance, mean)


def _l1_bound(model: TableModel, penalty: Penalty, alpha: float, is_mean: bool) -> float | None:
    """Bound each |w_j| under an ℓ1 penalty, which is at most the objective at w = 0."""
    loss, y, weights = model.row_loss, model.y.constant, model.sample_weight.constant
    if (
        not (penalty.l1 and penalty.l2 is not None and loss.facts.is_nonnegative)
        or y is None
        or weights is None
    ):
        return None
    level = np.average(y, weights=weights) if model.fit_intercept and loss.is_residual else 0.0
    at_zero = weights @ loss.value(np.full((len(y), *model.intercept.shape), level), y)
    return float(at_zero / (weights.sum() if is_mean else 1.0) / (alpha * penalty.l1))


def _hinge_bound(model: TableModel, C: float) -> Array | None:
    """Bound |1 - y f| of an SVM on constant X, by |w|² ≤ Σ α ≤ C Σ s.

    Each class has a row with α > 0, which is not beyond its margin, and that ties down the intercept.
    """
    weights = largest(model.sample_weight.expression)
    if model.X.constant is None or weights is None or model.row_loss.facts.name != "hinge":
        return None
    X, length = model.X.value({}), np.sqrt(C * weights.sum())
    if not model.fit_intercept:
        return 1 + length * np.linalg.norm(X, axis=1)
    distances = np.linalg.norm(X - X.mean(axis=0), axis=1)
    return 2 + length * (distances + distances.max())
