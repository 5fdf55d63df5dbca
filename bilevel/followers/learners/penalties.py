"""Penalties on a learner's weights."""

from abc import ABC, abstractmethod

import cvxpy as cp
import numpy as np

from bilevel.arrays import Array
from bilevel.expressions.elementwise import NumericFunction
from bilevel.expressions.values import value_at
from bilevel.followers.learners.data import read_number
from bilevel.followers.learners.subclassing import mismatch, reset_inherited

__all__ = ["L1", "L1L2", "L2", "Penalty"]


class Penalty(ABC):
    """P(w) = Σ_j p(w_j) + l1 |w|₁, for a smooth, convex p. The methods give p, entry by entry.

    P must grow without limit in every direction.
    """

    l1 = 0.0

    def __init_subclass__(cls) -> None:
        descriptions = "l2", "derivative_expression", "formulas"
        reset_inherited(cls, ("value", "derivative", "curvature"), descriptions)

    @property
    def formulas(self) -> tuple[str, str]:
        """How Σ p(w_j) and its gradient are printed."""
        return "Σⱼ p(wⱼ)", "p'(w)"

    @property
    def l2(self) -> float | None:
        """The factor if p(w) is exactly l2 w²/2, as proofs may then assume; else None."""
        return None

    @abstractmethod
    def value(self, w: Array) -> Array:
        """Return p(w)."""

    @abstractmethod
    def derivative(self, w: Array) -> Array:
        """Return p'(w)."""

    @abstractmethod
    def curvature(self, w: Array) -> Array:
        """Return p″(w)."""

    def derivative_expression(self, w: cp.Expression) -> cp.Expression:
        """Return p'(w) in cvxpy, for the KKT system. By default no solver can take it."""
        return NumericFunction(f"{type(self).__name__}'", self.derivative, [self.curvature], w)

    def require_matching_forms(self) -> None:
        """Refuse a cvxpy form that is another function's; see `Loss.require_matching_forms`."""
        w = np.linspace(-3.1, 2.9, 12)
        if not np.allclose(value_at(self.derivative_expression(cp.Constant(w)), {}), self.derivative(w)):
            raise mismatch(self)


class L1L2(Penalty):
    """The elastic net, l1 |w|₁ + l2 |w|²/2."""

    def __init__(self, l1: float, l2: float) -> None:
        self.l1, self._l2 = read_number(l1, "l1", zero=True), read_number(l2, "l2", zero=True)

    def __repr__(self) -> str:
        return f"L1L2(l1={self.l1:g}, l2={self._l2:g})"

    @property
    def l2(self) -> float | None:
        return self._l2

    @property
    def formulas(self) -> tuple[str, str]:
        return "½ ‖w‖²" if self._l2 == 1 else f"{factor(self._l2 / 2)}‖w‖²", f"{factor(self._l2)}w"

    def value(self, w: Array) -> Array:
        return self._l2 * w**2 / 2

    def derivative(self, w: Array) -> Array:
        return self._l2 * w

    def curvature(self, w: Array) -> Array:
        return np.full(w.shape, self._l2)

    def derivative_expression(self, w: cp.Expression) -> cp.Expression:
        return self._l2 * w


class L1(L1L2):
    """weight |w|₁."""

    def __init__(self, weight: float = 1.0) -> None:
        super().__init__(weight, 0.0)


class L2(L1L2):
    """weight |w|²/2."""

    def __init__(self, weight: float = 1.0) -> None:
        super().__init__(0.0, weight)


def factor(number: float) -> str:
    """Return a number as it is printed before a symbol."""
    return "" if number == 1 else f"{number:g} "
