"""The penalty's part of a KKT system."""

from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np

from bilevel.expressions.values import value_at
from bilevel.followers.learners.conditions.writer import Writer, largest
from bilevel.followers.learners.penalties import Penalty, factor
from bilevel.followers.learners.strength import Strength


class Penalised(NamedTuple):
    """Parameters on which a penalty acts.

    Attributes:
        name: "coef" or "intercept".
        letter, value: What the penalty is a function of: the parameters times `spread`, if there is one.
        loss_text, loss_gradient: The loss's gradient in the parameters.
    """

    name: str
    letter: str
    value: cp.Expression
    spread: cp.Expression | None
    loss_text: str
    loss_gradient: cp.Expression


class PenaltyWriter:
    """Writes stationarity for penalised parameters."""

    def __init__(self, writer: Writer, penalty: Penalty, strength: Strength, is_mean: bool) -> None:
        penalty.require_matching_forms()
        self._writer, self._penalty, self._is_mean = writer, penalty, is_mean
        self._alpha: Any = 1.0 if strength.is_C else strength.setting
        self._symbol = "" if strength.is_C else "α "
        writer.definitions.append(strength.definition)

    def add(self, block: Penalised, bound: float | None = None) -> str:
        """Add the conditions, and return the penalty as text. `bound` is one on each |value|."""
        writer, penalty, letter = self._writer, self._penalty, block.letter
        outer = cp.sum(writer.model.sample_weight.expression) if self._is_mean else cp.Constant(1.0)
        outer = outer if block.spread is None else outer * block.spread
        outer_text = "(Σᵢ sᵢ) " * self._is_mean + "D " * (block.spread is not None)
        values, slopes, slope = [], [], cp.Constant(np.zeros(block.value.shape))
        if penalty.l2 != 0:
            values.append(self._symbol + penalty.formulas[0].replace("w", letter))
            slopes.append(self._symbol + penalty.formulas[1].replace("w", letter + writer.k))
            slope = self._alpha * penalty.derivative_expression(block.value)
        if penalty.l1:
            values.append(f"{factor(penalty.l1)}{self._symbol}‖{letter}‖₁")
            slopes.append("λ" if block.name == "coef" else "ν")
            slope = slope + self._subgradient(block, slopes[-1], -block.loss_gradient / outer - slope, bound)
        text = " + ".join(slopes)
        if outer_text:
            text, slope = outer_text + (f"({text})" if len(slopes) > 1 else text), cp.multiply(outer, slope)
        writer.stationary(f"{text} {block.loss_text}", slope + block.loss_gradient)
        return " + ".join(values)

    def _subgradient(
        self, block: Penalised, symbol: str, stationary: cp.Expression, bound: float | None
    ) -> cp.Variable:
        """Split the value by sign, and return the ℓ1 term's subgradient, which is `stationary` at a fit."""
        writer, letter, limit = self._writer, block.letter, self._penalty.l1 * self._alpha
        multiplier = writer.variable(
            f"{block.name}_lambda", block.value.shape, lambda _, known: value_at(stationary, known)
        )
        most = largest(2 * limit) if isinstance(limit, cp.Expression) else 2 * limit
        limit_text, parts = f"{factor(self._penalty.l1)}{self._symbol}".strip() or "1", []
        for side, mark, operator, sign in (("positive", "⁺", "-", 1), ("negative", "⁻", "+", -1)):
            parts.append(writer.positive_part(f"{block.name}_{side}", sign * block.value))
            name = f"{side} part" + " of the intercept" * (block.name == "intercept")
            room = limit - sign * multiplier, f"{limit_text} {operator} {symbol}ⱼ"
            writer.pair(name, (parts[-1], f"{letter}ⱼ{mark}"), room, bound, most)
        writer.equal(f"{letter} = {letter}⁺ - {letter}⁻", block.value - parts[0] + parts[1])
        return multiplier
