"""An affine cvxpy expression as a matrix-free linear map."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import cvxpy as cp
import numpy as np

from bilevel.arrays import Array, Point, flatten, unflatten
from bilevel.expressions.atoms import DivExpression, NegExpression, Promote
from bilevel.expressions.derivatives import gradient_at
from bilevel.expressions.values import dense, value_at

_PRODUCTS = (cp.MulExpression, DivExpression, cp.kron, cp.conv, cp.convolve)


class Entrywise(NamedTuple):
    """Each entry is a constant or `scale[j] * (variable[j] - centre[j])`, each j at most once.

    `scale` and `centre` broadcast to the variable's shape; `scale` is 0 where an entry is unused.
    `aligned` says that the expression has the variable's own layout.
    """

    variable: cp.Variable
    scale: Array
    centre: Array
    aligned: bool


class AffineMap:
    """The map v -> L v + c of an affine expression.

    The products read parameters at each call. `entrywise` and `offset` are cached, so make a new map
    after a parameter changes.
    """

    def __init__(self, expression: cp.Expression) -> None:
        self.expression = expression
        self.variables: list[cp.Variable] = expression.variables()

    def value(self, point: Mapping[cp.Variable, Array]) -> Array:
        """Return L v + c. It may alias an input."""
        return value_at(self.expression, point)

    def push(self, direction: Mapping[cp.Variable, Array]) -> Array | None:
        """Return L dv, or None if `direction` moves none of the variables. It may alias an input."""
        return _linear_part(self.expression, direction)

    def pull(self, cotangent: Array) -> Point:
        """Return Lᵀ r. It may alias `cotangent`."""
        return gradient_at(self.expression, {}, cotangent)

    def matrix(self, variables: Sequence[cp.Variable]) -> Array:
        """Return L, dense, of shape (expression.size, p) for the `variables` flattened by rows."""
        size, width = self.expression.size, sum(variable.size for variable in variables)
        if size <= width or not self.variables:
            seeds = np.eye(size).reshape(size, *self.expression.shape)
            return np.array([flatten(self.pull(seed), variables) for seed in seeds])
        return np.array([dense(self.push(unflatten(unit, variables))).ravel() for unit in np.eye(width)]).T

    @cached_property
    def offset(self) -> Array:
        """The constant c."""
        return self.value({v: np.broadcast_to(0.0, v.shape) for v in self.variables})

    @cached_property
    def entrywise(self) -> Entrywise | None:
        """The expression as a scaled, shifted selection of one variable's entries, if it is one."""
        if len(self.variables) != 1:
            return None
        (variable,) = self.variables
        if (shift := _as_shift(self.expression)) is not None:
            scale, parts = shift
            if np.all(scale != 0):
                return Entrywise(variable, np.asarray(scale), _centre(scale, parts), True)
        return self._probe(variable)

    def spread(self, weights: Mapping[cp.Variable, Array | float]) -> Array | float | None:
        """Return the diagonal of L diag(weights) Lᵀ where that matrix is diagonal, else None.

        A variable that `weights` lacks has weight 0. The result broadcasts to the expression's shape.
        """
        total: Array | float = 0.0
        for variable in self.variables:
            if variable not in weights:
                continue
            part = self._along(variable).entrywise
            if part is None:
                return None
            if part.aligned:
                total = total + weights[variable] * part.scale**2
            else:
                seed = np.broadcast_to(weights[variable] * part.scale, variable.shape)
                total = total + dense(self.push({variable: seed}))
        return total

    @cached_property
    def _slices(self) -> dict[cp.Variable, "AffineMap"]:
        return {}

    def _along(self, variable: cp.Variable) -> "AffineMap":
        """The map with every other variable at zero."""
        if len(self.variables) == 1:
            return self
        if variable not in self._slices:
            zeros = {id(v): cp.Constant(np.zeros(v.shape)) for v in self.variables if v is not variable}
            zeros[id(variable)] = variable
            self._slices[variable] = AffineMap(self.expression.tree_copy(zeros))
        return self._slices[variable]

    def _probe(self, variable: cp.Variable) -> Entrywise | None:
        """L selects and scales iff LᵀL = diag(Lᵀ1)² and L diag(u) Lᵀ is diagonal for a random u."""
        rng, shape = np.random.default_rng(0), self.expression.shape
        u, r = rng.uniform(1, 2, variable.shape), rng.uniform(1, 2, shape)
        scale = self.pull(np.ones(shape))[variable]
        image = dense(self.push({variable: u * scale}))
        mixed = dense(self.push({variable: u * self.pull(r)[variable]}))
        if not np.allclose(mixed, r * image, rtol=1e-10, atol=0):
            return None
        if not np.allclose(self.pull(image)[variable], u * scale**3, rtol=1e-10, atol=0):
            return None
        if not np.array_equal(image != 0, dense(self.push({variable: u})) != 0):
            return None
        used = scale != 0
        # Reading c through a signed selection of ones keeps `X - X0` centred at X0 to the last bit.
        ones = np.sign(dense(self.push({variable: np.ones(variable.shape)})))
        constant = self.pull(ones * self.offset)[variable] / np.where(used, np.abs(scale), 1.0)
        return Entrywise(variable, np.array(scale), -constant / np.where(used, scale, 1.0) + 0.0, False)


def _linear_part(node: cp.Expression, direction: Mapping[cp.Variable, Array]) -> Array | None:
    if isinstance(node, cp.Variable):
        return direction.get(node)
    if not any(variable in direction for variable in node.variables()):
        return None
    parts = [_linear_part(arg, direction) for arg in node.args]
    if isinstance(node, cp.AddExpression):
        moved = [part for part in parts if part is not None]
        return np.broadcast_to(sum(moved[1:], moved[0]), node.shape)
    values = [
        part if part is not None else _factor(arg) if isinstance(node, _PRODUCTS) else np.zeros(arg.shape)
        for arg, part in zip(node.args, parts, strict=True)
    ]
    return dense(node.numeric(values)).reshape(node.shape)


def _factor(node: cp.Expression) -> Array:
    return node.value if isinstance(node, cp.Constant) else constant_value(node)


def constant_value(node: cp.Expression) -> Array:
    """Return the value of an expression without variables; a promoted scalar stays a scalar."""
    return value_at(node.args[0] if isinstance(node, Promote) else node, {})


def _as_shift(node: cp.Expression) -> tuple[Array | float, list[tuple[Array | float, Array]]] | None:
    """Read `scale * variable + sum(factor * array)` off the tree, without a copy of any large constant."""
    if isinstance(node, cp.Variable):
        return 1.0, []
    factor: Array | float
    if isinstance(node, NegExpression):
        factor, inner = -1.0, node.args[0]
    elif not node.variables():
        return 0.0, [(1.0, constant_value(node))]
    elif isinstance(node, cp.AddExpression):
        parts = [part for arg in node.args if arg.shape == node.shape and (part := _as_shift(arg))]
        if len(parts) < len(node.args):
            return None
        return sum(scale for scale, _ in parts), [item for _, items in parts for item in items]
    elif isinstance(node, cp.multiply):
        inner, other = node.args if node.args[0].variables() else node.args[::-1]
        factor = constant_value(other)
    elif isinstance(node, DivExpression):
        factor, inner = 1 / constant_value(node.args[1]), node.args[0]
    else:
        return None
    shift = _as_shift(inner) if inner.shape == node.shape else None
    return shift and (factor * shift[0], [(factor * weight, array) for weight, array in shift[1]])


def _centre(scale: Array | float, parts: list[tuple[Array | float, Array]]) -> Array:
    if len(parts) == 1 and np.all(parts[0][0] == -scale):
        return parts[0][1]
    centre = np.asarray(sum(-factor / scale * array for factor, array in parts), dtype=float)
    return centre if centre.any() else np.zeros(())
