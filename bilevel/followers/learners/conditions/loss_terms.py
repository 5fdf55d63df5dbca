"""The loss's part of a KKT system."""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import cvxpy as cp
import numpy as np

from bilevel.arrays import Array
from bilevel.expressions.values import value_at
from bilevel.followers.learners.conditions.writer import Writer, largest
from bilevel.followers.learners.losses import MarginLoss
from bilevel.followers.learners.losses.piecewise import PiecewiseLinear
from bilevel.followers.learners.solution import Solution


class LossTerms(NamedTuple):
    """Σᵢ sᵢ `loss` has the derivatives `gradients` in the scores.

    Their sum is printed as `prefix` Σᵢ `gradient`, where `prefix` is a sign and perhaps a factor.
    """

    loss: str
    prefix: str
    gradient: str
    gradients: cp.Expression


def loss_terms(
    writer: Writer, C: Any = None, slack_bound: Array | None = None, letter: str = "α"
) -> LossTerms:
    """Return the terms of the loss, times `C` if there is one.

    A piecewise linear loss adds its pairs to the system, with multipliers that are printed as `letter`.
    """
    loss = writer.model.row_loss
    if not loss.has_kinks:
        return _smooth_terms(writer, C)
    hinges = _HingeWriter(writer, C, slack_bound, letter)
    if not loss.is_classification:
        return hinges.quantile(cast(PiecewiseLinear, loss).tilt)
    return hinges.mixture() if writer.model.y.variables else hinges.plain()


def _smooth_terms(writer: Writer, C: Any) -> LossTerms:
    loss = writer.model.row_loss
    loss.require_matching_forms()
    text, slope = loss.formula, loss.derivative_formula
    if loss.is_classification and writer.model.y.variables:
        writer.definitions.append(f"ℓ(fᵢ, yᵢ) = {text}")
        text = "((1 + yᵢ) ℓ(fᵢ, 1) + (1 - yᵢ) ℓ(fᵢ, -1))/2"
        slope = "((1 + yᵢ) φ'(fᵢ) - (1 - yᵢ) φ'(-fᵢ))/2" if isinstance(loss, MarginLoss) else slope
    gradients = writer.weighted(loss.derivative_expression(writer.scores, writer.labels))
    if C is None:
        return LossTerms(text, "+", f"sᵢ {slope}", gradients)
    return LossTerms(text, "+ C", f"sᵢ {slope}", C * gradients)


class _HingeWriter:
    """Writes max(0, -margin) as a slack ξ, with a multiplier between 0 and the row's weight times C."""

    def __init__(self, writer: Writer, C: Any, slack_bound: Array | None, letter: str) -> None:
        self._writer, self._slack_bound, self._letter = writer, slack_bound, letter
        self._C = C if isinstance(C, cp.Expression) else cp.Constant(1.0 if C is None else C)
        self._weights = writer.model.sample_weight.expression
        self._cap_words = ["C"] * (C is not None) + ["sᵢ"] * writer.model.is_weighted

    def plain(self) -> LossTerms:
        y = self._writer.labels
        margins = cp.multiply(y, self._writer.scores) - 1
        alpha = self._add(margins, "yᵢ fᵢ - 1", lambda fresh: -fresh.data.y * fresh.loss_gradients)
        return LossTerms("ξᵢ,  ξᵢ ≥ 1 - yᵢ fᵢ,  ξᵢ ≥ 0", "-", f"{self._letter}ᵢ yᵢ", -cp.multiply(y, alpha))

    def mixture(self) -> LossTerms:
        """Write a variable label as two hinges, which keeps the conditions affine in it."""
        f, letter = self._writer.scores, self._letter
        up = self._add(f - 1, "fᵢ - 1", lambda fresh: _mixed_multipliers(fresh, 1), 1)
        down = self._add(-f - 1, "-fᵢ - 1", lambda fresh: _mixed_multipliers(fresh, -1), -1)
        text = "((1 + yᵢ) ξᵢ⁺ + (1 - yᵢ) ξᵢ⁻)/2,  ξᵢ⁺ ≥ 1 - fᵢ,  ξᵢ⁻ ≥ 1 + fᵢ,  ξᵢ⁺ ≥ 0,  ξᵢ⁻ ≥ 0"
        return LossTerms(text, "-", f"({letter}ᵢ⁺ - {letter}ᵢ⁻)", down - up)

    def quantile(self, tilt: float) -> LossTerms:
        self._writer.definitions.append(f"τ = {1 - tilt:g}")
        margins = self._writer.scores - self._writer.labels
        alpha = self._add(margins, "fᵢ - yᵢ", lambda fresh: tilt * fresh.data.weights - fresh.loss_gradients)
        text = "(ξᵢ + (1 - τ) (fᵢ - yᵢ)),  ξᵢ ≥ yᵢ - fᵢ,  ξᵢ ≥ 0"
        gradient = f"({' '.join(['(1 - τ)', *self._cap_words])} - {self._letter}ᵢ)"
        return LossTerms(text, "+", gradient, tilt * self._C * self._weights - alpha)

    def _add(
        self, margins: cp.Expression, text: str, multipliers: Callable[[Solution], Array], sign: int = 0
    ) -> cp.Variable:
        """Add the two pairs of each row, and return the multipliers. `sign` is the class in a mixture."""
        writer, caps, words = self._writer, self._C * self._weights, self._cap_words
        mark, suffix = {0: ("", ""), 1: ("⁺", "_positive"), -1: ("⁻", "_negative")}[sign]
        if sign:
            caps = cp.multiply(caps, (1 + sign * writer.labels) / 2)
            words = [*words, f"(1 {'+' if sign > 0 else '-'} yᵢ)/2"]
        alpha = writer.variable(
            f"alpha{suffix}",
            margins.shape,
            lambda fresh, known: value_at(self._C, known) * multipliers(fresh),
        )
        xi, symbol = writer.positive_part(f"xi{suffix}", -margins), f"{self._letter}ᵢ{mark}"
        most_C, most_weights = largest(self._C), largest(self._weights)
        bounds = self._slack_bound, None if most_C is None or most_weights is None else most_C * most_weights
        writer.pair(f"margin{suffix}", (margins + xi, f"{text} + ξᵢ{mark}"), (alpha, symbol), *bounds)
        room = caps - alpha, f"{' '.join(words) or 1} - {symbol}"
        writer.pair(f"hinge{suffix}", (xi, f"ξᵢ{mark}"), room, *bounds)
        return alpha


def _mixed_multipliers(fresh: Solution, sign: int) -> Array:
    """Return the multipliers of the hinges of class `sign`, for C = 1."""
    _, y, weights = fresh.data
    # At most one of a row's two hinges is at its kink, and the other is at a bound.
    own, other = (weights * (1 + s * y) / 2 * (s * fresh.scores < 1) for s in (sign, -sign))
    return np.where(sign * fresh.scores > 0, other - sign * fresh.loss_gradients, own)
