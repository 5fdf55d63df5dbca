"""The setting that weighs a learner's penalty against its loss: `alpha`, or its reciprocal `C`."""

from collections.abc import Mapping
from typing import Any

import cvxpy as cp
import numpy as np

from bilevel.arrays import Array, Point
from bilevel.errors import InputError, ModelError, NoResponseError
from bilevel.expressions.derivatives import gradient_at
from bilevel.expressions.regions import attribute_box
from bilevel.expressions.values import value_at
from bilevel.followers.learners.data import read_number


class Strength:
    """A number, or a scalar cvxpy expression of parameters or of the leader's variables.

    Attributes:
        is_C: Whether the setting multiplies the loss. Otherwise it multiplies the penalty.
        variables: The variables that move it.
    """

    def __init__(self, alpha: Any, C: Any, *, infinity: bool) -> None:
        if alpha is not None and C is not None:
            raise InputError("alpha and C are both given, and one is the reciprocal of the other. Pass one.")
        self.is_C = C is not None
        self.name, given = ("C", C) if self.is_C else ("alpha", 1.0 if alpha is None else alpha)
        self._limits = {"zero": not self.is_C, "infinity": self.is_C and infinity, "parameter": True}
        self.variables: list[cp.Variable] = []
        if isinstance(given, cp.Expression):
            if given.size != 1 or given.is_complex():
                raise ModelError(f"{self.name} has shape {given.shape}. Pass one real number or variable.")
            self._given, self.variables = (
                given.reshape((), order="C") if given.ndim else given,
                given.variables(),
            )
        else:
            self._given = read_number(given, self.name, **self._limits)

    @property
    def setting(self) -> Any:
        """`alpha` or `C`: an expression if it holds a variable, else its present value."""
        return self._given if self.variables else read_number(self._given, self.name, **self._limits)

    @property
    def definition(self) -> str:
        """The setting, as it is printed."""
        value = self._given.name() if self.variables else f"{self.setting:g}"
        return f"{'C' if self.is_C else 'α'} = {value}"

    @property
    def domain(self) -> list[cp.Constraint]:
        """What a variable setting must meet."""
        return [self._given >= 0] if self.variables and self._given.is_affine() else []

    def start(self) -> Point:
        """Suggest a start for a plain variable: the geometric middle of its bounds, or else 1."""
        if not isinstance(self._given, cp.Variable):
            return {}
        lower, upper = attribute_box(self._given)
        return {self._given: np.asarray(np.sqrt(lower * upper) if 0 < lower <= upper < np.inf else 1.0)}

    def value(self, point: Mapping[cp.Variable, Array]) -> float:
        """Return `alpha`, or 1/C.

        Raises:
            NoResponseError: A variable setting is out of range.
        """
        setting = self.setting
        if self.variables:
            setting = float(value_at(self._given, point))
            if not (0 < setting < np.inf or (setting == 0 and not self.is_C)):
                raise NoResponseError(f"{self.name} is {setting:g}. Give it a positive lower bound.")
        return float(1 / setting if self.is_C else setting)

    def gradient(self, point: Mapping[cp.Variable, Array]) -> Point:
        """Return the gradient of `value`."""
        if not self.variables:
            return {}
        return gradient_at(self._given, point, -(self.value(point) ** 2) if self.is_C else 1.0)
