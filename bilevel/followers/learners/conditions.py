"""The KKT conditions of a learner, as a textbook writes them."""

from typing import Any

import cvxpy as cp
import numpy as np

from bilevel.arrays import Array
from bilevel.expressions.elementwise import NumericFunction
from bilevel.expressions.values import value_at
from bilevel.followers.kkt import KKTSystem, Pair
from bilevel.followers.learners.data import Data
from bilevel.followers.learners.kkt_writer import Writer, largest
from bilevel.followers.learners.losses import score_expression
from bilevel.followers.learners.penalties import Penalty, factor
from bilevel.followers.learners.preprocessing import Scaler, Standardisation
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
    C = strength.setting if is_penalised and strength.is_C else None
    if not model.row_loss.has_kinks:
        rows = writer.smooth_terms(C)
    elif strength.is_C and not (strength.variables or is_mean or scaler or intercept_scaling or penalty.l1):
        rows = writer.kinked_terms(
            C, _hinge_bound(model, C / penalty.l2) if is_penalised and penalty.l2 else None
        )
    else:
        rows = writer.kinked_terms(C, letter="α" if strength.is_C else "μ")
    balance, gradient = cp.sum(rows.gradients, axis=0), writer.total(rows.gradients)
    row, offset, offset_text, u, spread = "xᵢ", b, f"b{k}", w, None
    if scaler is not None:
        shift, spread = standardisation_expressions(model, scaler)
        writer.has_intercept |= scaler.with_mean
        writer.definitions += ["m = " + ("the mean of each column" if scaler.with_mean else "0")]
        writer.definitions += [
            "D = " + ("diag(the standard deviation of each column)" if scaler.with_std else "I")
        ]
        gradient = gradient - (cp.outer(balance, shift) if k else balance * shift)
        spread = cp.outer(np.ones(w.shape[0]), spread) if k else spread
        row, offset, offset_text, u = "(xᵢ - m)", b + w @ shift, f"(b{k} + m·w{k})", cp.multiply(spread, w)
    terms = _PenaltyTerms(writer, penalty, strength, is_mean) if is_penalised else None
    sums = f"{rows.prefix} Σᵢ {rows.gradient}"
    loss = f"{'' if C is None else 'C '}{'(1/(Σᵢ sᵢ)) ' * is_mean}Σᵢ sᵢ {rows.loss}"
    if terms is None:
        problem = loss
        writer.stationary(f"{sums} {row}".removeprefix("+ "), gradient)
    else:
        if scaler is not None:
            writer.definitions.append(f"u{k} = D w{k}")
        is_plain = scaler is None and intercept_scaling is None
        bound = terms.weight_bound() if is_plain else None
        problem = terms.add(
            "coef", "w" if scaler is None else "u", u, spread, f"{sums} {row}", gradient, bound
        )
        if intercept_scaling is not None:
            writer.definitions.append(f"v{k} = {offset_text}/{intercept_scaling:g}")
            stated = f"{rows.prefix} {factor(intercept_scaling)}Σᵢ {rows.gradient}"
            v, pulled = offset / intercept_scaling, intercept_scaling * balance
            problem += " + " + terms.add("intercept", "v", v, None, stated, pulled, None)
        problem += f" + {loss}"
    if not model.fit_intercept:
        writer.equal(f"{offset_text} = 0", offset)
    elif terms is None or intercept_scaling is None:
        writer.stationary(f"Σᵢ {rows.gradient}", balance)
    if k and model.fit_intercept and (terms is None or intercept_scaling is None):
        writer.equal(f"Σₖ {offset_text} = 0", cp.sum(offset))
    if k and terms is None:
        writer.equal("Σₖ wₖ = 0", cp.sum(w, axis=0))
    return writer.finish(f"minimise {problem}")


class _PenaltyTerms:
    """Writes stationarity for parameters that the penalty acts on."""

    def __init__(self, writer: Writer, penalty: Penalty, strength: Strength, is_mean: bool) -> None:
        self._writer, self._penalty, self._is_mean = writer, penalty, is_mean
        self._alpha, self._symbol = (1.0, "") if strength.is_C else (strength.setting, "α ")
        self._strength = strength
        writer.definitions.append(strength.definition)

    def add(
        self,
        name: str,
        letter: str,
        u: cp.Expression,
        spread: cp.Expression | None,
        loss_text: str,
        loss_gradient: cp.Expression,
        bound: float | None,
    ) -> str:
        """Add the conditions on u = spread · parameters, and return the penalty on it as text."""
        writer, penalty, k = self._writer, self._penalty, "ₖ" * (self._writer.model.coef.ndim - 1)
        outer = cp.sum(writer.model.sample_weight.expression) if self._is_mean else cp.Constant(1.0)
        outer = outer if spread is None else outer * spread
        values, slopes, slope = [], [], cp.Constant(np.zeros(u.shape))
        if penalty.l2 != 0:
            values.append(self._symbol + penalty.formula.replace("w", letter))
            slopes.append(self._symbol + penalty.derivative_formula.replace("w", letter + k))
            slope = self._alpha * penalty.derivative_expression(u)
        if penalty.l1:
            values.append(f"{factor(penalty.l1)}{self._symbol}‖{letter}‖₁")
            slopes.append(symbol := "ν" if name == "intercept" else "λ")
            balancing = -loss_gradient / outer - slope
            multiplier = writer.variable(
                f"{name}_lambda", u.shape, lambda _, known: value_at(balancing, known)
            )
            self._split(name, letter, symbol, u, multiplier, bound)
            slope = slope + multiplier
        before = "(Σᵢ sᵢ) " * self._is_mean + "D " * (spread is not None)
        text = (
            f"{before}({' + '.join(slopes)})" if before and len(slopes) > 1 else before + " + ".join(slopes)
        )
        writer.stationary(
            f"{text} {loss_text}", (cp.multiply(outer, slope) if before else slope) + loss_gradient
        )
        return " + ".join(values)

    def weight_bound(self) -> float | None:
        """Bound each |w_j| under an ℓ1 penalty, which is at most the objective at w = 0."""
        model, penalty = self._writer.model, self._penalty
        y, weights = model.y.constant, model.sample_weight.constant
        is_known = penalty.l1 and penalty.l2 is not None and model.row_loss.facts.is_nonnegative
        if not is_known or y is None or weights is None or self._strength.variables:
            return None
        level = np.average(y, weights=weights) if model.fit_intercept and model.row_loss.is_residual else 0.0
        at_zero = weights @ model.row_loss.value(np.full(self._writer.scores.shape, level), y)
        return float(
            at_zero / (weights.sum() if self._is_mean else 1.0) / (self._strength.value({}) * penalty.l1)
        )

    def _split(
        self,
        name: str,
        letter: str,
        symbol: str,
        u: cp.Expression,
        multiplier: cp.Variable,
        bound: float | None,
    ) -> None:
        """Split u by sign, with `multiplier` for the subgradient of its ℓ1 norm."""
        writer, limit, parts = self._writer, self._penalty.l1 * self._alpha, []
        most = largest(2 * limit) if isinstance(limit, cp.Expression) else 2 * limit
        limit_text = f"{factor(self._penalty.l1)}{self._symbol}".strip() or "1"
        for side, mark, sign in (("positive", "⁺", 1), ("negative", "⁻", -1)):
            parts.append(writer.positive_part(f"{name}_{side}", sign * u))
            texts = f"{letter}ⱼ{mark}", f"{limit_text} {'-' if sign > 0 else '+'} {symbol}ⱼ"
            title = f"{side} part" + " of the intercept" * (name == "intercept")
            writer.pairs.append(
                Pair(title, parts[-1], limit - sign * multiplier, *map(writer.say, texts), bound, most)
            )
        writer.equal(f"{letter} = {letter}⁺ - {letter}⁻", u - parts[0] + parts[1])


def standardisation_expressions(model: TableModel, scaler: Scaler) -> tuple[Any, Any]:
    """Return the shift and the spread of each column, as numbers where the data allow."""
    X, weights, d = model.X, model.sample_weight, model.X.shape[1]
    if X.constant is not None and weights.constant is not None:
        found = Standardisation(scaler, Data(X.value({}), np.zeros(0), weights.constant))
        return cp.Constant(found.shift), cp.Constant(found.spread)
    counts = weights.expression / scaler.class_factors
    mean = counts @ X.expression / cp.sum(counts)
    variance = counts @ cp.square(X.expression - cp.outer(np.ones(X.shape[0]), mean)) / cp.sum(counts)

    def spread(variance: Array) -> Array:
        return np.sqrt(np.where(variance > 0, variance, 1.0))

    # A column that becomes constant jumps to the spread 1, which no solver can be told.
    spreads = NumericFunction("spread", spread, [lambda v: 0.5 / spread(v)], variance)
    return mean if scaler.with_mean else cp.Constant(
        np.zeros(d)
    ), spreads if scaler.with_std else cp.Constant(np.ones(d))


def _hinge_bound(model: TableModel, C: float) -> Array | None:
    """Bound |1 - y f| of an SVM on constant X, by |w|² ≤ Σ α ≤ C Σ s.

    Each class has a row with α > 0, which is not beyond its margin, and that ties down the intercept.
    """
    weights = largest(model.sample_weight.expression)
    if model.X.constant is None or weights is None or not model.row_loss.is_classification:
        return None
    X, length = model.X.value({}), np.sqrt(C * weights.sum())
    if not model.fit_intercept:
        return 1 + length * np.linalg.norm(X, axis=1)
    distances = np.linalg.norm(X - X.mean(axis=0), axis=1)
    return 2 + length * (distances + distances.max())
