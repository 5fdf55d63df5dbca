"""A NumPy function as a cvxpy atom, for a function that cvxpy cannot write."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy.sparse as sp
from cvxpy.atoms.elementwise.elementwise import Elementwise

from bilevel.arrays import Array


class NumericFunction(Elementwise):
    """`function(*args)` entry by entry, for arguments of one shape, with one of `partials` for each.

    It has values and derivatives, which is what local and discrete methods need. No solver can take it, so
    it claims no curvature, and the methods that hand a problem to a solver refuse it. `constants` are passed
    to each function after the arguments.
    """

    def __init__(
        self,
        symbol: str,
        function: Callable[..., Array],
        partials: Sequence[Callable[..., Array]],
        *args: Any,
        constants: Sequence[Array] = (),
        is_nonnegative: bool = False,
    ) -> None:
        self.symbol, self._function, self._partials = symbol, function, partials
        self._constants, self._is_nonnegative = constants, is_nonnegative
        super().__init__(*args)

    def name(self) -> str:
        return f"{self.symbol}({', '.join(arg.name() for arg in self.args)})"

    def copy(self, args: Any = None, id_objects: Any = None) -> "NumericFunction":
        args = self.args if args is None else args
        return NumericFunction(
            self.symbol,
            self._function,
            self._partials,
            *args,
            constants=self._constants,
            is_nonnegative=self._is_nonnegative,
        )

    def has_function_of(self, other: "NumericFunction") -> bool:
        """Whether both apply one function, with equal constants."""
        is_equal = map(np.array_equal, self._constants, other._constants)
        return self._function == other._function and all(is_equal)

    def numeric(self, values: list[Array]) -> Array:
        return self._function(*map(np.ravel, values), *self._constants).reshape(self.shape)

    def _grad(self, values: list[Array]) -> list[Any]:
        flat = [np.ravel(value, order="F") for value in values]
        return [sp.diags_array(partial(*flat, *self._constants), format="csc") for partial in self._partials]

    def sign_from_args(self) -> tuple[bool, bool]:
        return self._is_nonnegative, False

    def is_atom_convex(self) -> bool:
        return False

    def is_atom_concave(self) -> bool:
        return False

    def is_incr(self, idx: int) -> bool:
        return False

    def is_decr(self, idx: int) -> bool:
        return False
