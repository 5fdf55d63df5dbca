"""Replace the atoms that have kinks by new variables and constraints, so that what is left is smooth.

In a convex problem each new variable can be lowered (for a concave atom, raised) to the value of its atom
at no cost, so the solutions in the old variables are the same.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import cvxpy as cp
import numpy as np
from scipy.linalg import polar
from scipy.linalg.lapack import dpotrf

from bilevel.arrays import Array, Point
from bilevel.expressions.atoms import Atom, nonneg_wrap
from bilevel.expressions.convexity.degrees import degree, sign_of
from bilevel.expressions.nodes import holds, is_euclidean, number, shaped, spread
from bilevel.expressions.regions import read_relation
from bilevel.expressions.rewriting import rewrite, substitute, walk
from bilevel.expressions.values import value_at


def domain_edges(node: cp.Expression, ids: Collection[int]) -> list[cp.Expression]:
    """Return expressions that must be negative for the atoms over these variables to have a slope."""
    atoms = [
        item for item in walk(node) if isinstance(item, Atom) and holds(item, ids) and not _ends_gently(item)
    ]
    edges = [read_relation(edge) for atom in atoms for edge in atom._domain() if edge.variables()]
    return [edge.expression for edge in edges if edge is not None]


def _ends_gently(node: Any) -> bool:
    return isinstance(node, cp.xexp) or (isinstance(node, cp.Power) and (number(node.p) or 0) > 1)


class Epigraphs:
    """Lifts expressions that are DCP in the given variables.

    Attributes:
        added: The new variables, each with the rule that gives its best value from the earlier ones.
        meanings: The expression that a new variable stands for, where there is one.
        constraints: Inequalities and cones, in the order of their making.
        nonneg: The ids of new variables that the constraints keep at or above 0.
        ids: Those of the given and the new variables.
    """

    def __init__(self, variables: Iterable[cp.Variable], new_name: Callable[[str], str]) -> None:
        self.ids = {variable.id for variable in variables}
        self.added: dict[cp.Variable, Callable[[Mapping[cp.Variable, Array]], Array]] = {}
        self.meanings: dict[cp.Variable, cp.Expression] = {}
        self.constraints: list[cp.Constraint] = []
        self.nonneg: set[int] = set()
        self._new_name = new_name

    def lift(self, node: cp.Expression) -> cp.Expression:
        """Return the smooth expression that takes the place of `node`."""
        return rewrite(node, lambda item: self._lifted(item) if item.args and holds(item, self.ids) else item)

    def completed(self, point: Mapping[cp.Variable, Array]) -> Point:
        """Return `point` with the best value of each new variable that it lacks."""
        point = dict(point)
        for variable, rule in self.added.items():
            if variable not in point:
                point[variable] = np.reshape(rule(point), variable.shape)
        return point

    def _new(self, meaning: cp.Expression, letter: str = "t") -> cp.Variable:
        variable = cp.Variable(meaning.shape, name=self._new_name(letter))
        self.added[variable] = lambda point: value_at(meaning, point)
        self.meanings[variable] = meaning
        self.ids.add(variable.id)
        if self._is_nonneg(meaning):
            self.nonneg.add(variable.id)
        return variable

    def _above(self, meaning: cp.Expression, *floors: cp.Expression) -> cp.Variable:
        variable = self._new(meaning)
        is_reduction = any(floor.size > meaning.size for floor in floors)
        self.constraints += [(spread(meaning, variable) if is_reduction else variable) >= f for f in floors]
        return variable

    def _magnitude(self, arg: cp.Expression) -> cp.Expression:
        if self._is_nonneg(arg):
            return arg
        return -arg if self._is_nonneg(-arg) else self._above(cp.abs(arg), arg, -arg)

    def _is_nonneg(self, node: cp.Expression) -> bool:
        signed = [v for v in node.variables() if v.id in self.nonneg or sign_of(v) > 0]
        return bool(substitute(node, {v: nonneg_wrap(v) for v in signed}).is_nonneg())

    def _lifted(self, node: Any) -> cp.Expression:
        arg = node.args[0]
        if isinstance(node, cp.maximum):
            return self._above(node, *node.args)
        if isinstance(node, cp.minimum):
            return -self._above(-node, *(-item for item in node.args))
        if isinstance(node, cp.max | cp.norm_inf | cp.min):
            return self._extreme(node)
        if isinstance(node, cp.abs):
            return self._magnitude(arg)
        if isinstance(node, cp.norm1):
            return cp.sum(self._magnitude(arg), axis=node.axis, keepdims=node.keepdims)
        if isinstance(node, cp.sum_largest):
            return self._sum_largest(node)
        if type(node) in (cp.lambda_max, cp.sigma_max, cp.normNuc):
            return self._spectral(node)
        if isinstance(node, cp.log_det):
            return self._log_det(arg)
        if isinstance(node, cp.cummax):
            height = self._above(node, arg)
            self.constraints += [cp.diff(height, axis=node.axis) >= 0] if node.shape[node.axis] > 1 else []
            return height
        if isinstance(node, cp.HuberAtom):
            arg = self._affine(arg)
            inside = self._new(cp.minimum(cp.maximum(arg, -node.M), node.M), "u")
            return cp.square(inside) + 2 * node.M * self._magnitude(arg - inside)
        if is_euclidean(node):
            height = self._new(node)
            self.constraints.append(cone_under(height, node, self._affine(arg)))
            return height
        if isinstance(node, cp.Pnorm) and node.p > 1:
            return node.copy([self._magnitude(arg)])
        if _ends_gently(node) and node._domain() and not self._is_nonneg(arg):
            self.constraints.append(arg >= 0)  # With a finite slope at its edge, the domain can bind.
        return node

    def _affine(self, arg: cp.Expression) -> cp.Expression:
        """Bound the size of a curved argument of an even function by a new variable."""
        if degree(arg, self.ids).total <= 1:
            return arg
        return self._above(-arg, -arg) if self._is_nonneg(-arg) else self._above(arg, arg)

    def _extreme(self, node: Any) -> cp.Expression:
        arg = node.args[0]
        if arg.size == node.size:
            return shaped(self._magnitude(arg) if isinstance(node, cp.norm_inf) else arg, node.shape)
        if isinstance(node, cp.min):
            return -self._above(cp.max(-arg, axis=node.axis, keepdims=node.keepdims), -arg)
        if isinstance(node, cp.max):
            return self._above(node, arg)
        arg = self._affine(arg)
        return self._above(node, arg, -arg)

    def _spectral(self, node: Any) -> cp.Expression:
        """Bound eigenvalues or singular values by a matrix inequality."""
        arg = node.args[0]
        if isinstance(node, cp.normNuc):
            left, right = (self._gram_root(side) for side in (arg, arg.T))
            self.constraints.append(cp.bmat([[left, arg], [arg.T, right]]) >> 0)
            return (cp.trace(left) + cp.trace(right)) / 2
        height = self._new(node)
        left, right = (height * np.eye(size) for size in arg.shape)
        is_eigenvalue = isinstance(node, cp.lambda_max)
        self.constraints.append(
            (left - arg if is_eigenvalue else cp.bmat([[left, arg], [arg.T, right]])) >> 0
        )
        return height

    def _gram_root(self, matrix: cp.Expression) -> cp.Variable:
        """Return a new variable whose best value is (A Aᵀ)^½."""
        variable = cp.Variable((matrix.shape[0],) * 2, name=self._new_name("U"))
        self.added[variable] = lambda point: polar(value_at(matrix, point), "left")[1]
        self.ids.add(variable.id)
        return variable

    def _log_det(self, matrix: cp.Expression) -> cp.Expression:
        """log det A is the greatest Σ log Uᵢᵢ over upper triangles U with A ⪰ Uᵀ diag(U)⁻¹ U."""
        upper = np.triu_indices(matrix.shape[0])
        entries = cp.Variable(len(upper[0]), name=self._new_name("u"))

        def best(point: Mapping[cp.Variable, Array]) -> Array:
            root, failure = dpotrf(value_at(matrix, point))
            return np.full(entries.size, np.nan) if failure else (np.diag(root)[:, None] * root)[upper]

        self.added[entries] = best
        self.ids.add(entries.id)
        triangle, pivots = cp.vec_to_upper_tri(entries), entries[np.flatnonzero(upper[0] == upper[1])]
        self.constraints.append(cp.bmat([[cp.diag(pivots), triangle], [triangle.T, matrix]]) >> 0)
        return cp.sum(cp.log(pivots))

    def _sum_largest(self, node: Any) -> cp.Expression:
        """The sum of the k largest is the least k q + Σ (a - q)₊, reached where q is the kth largest."""
        arg, reduce = node.args[0], {"axis": node.axis, "keepdims": node.keepdims}
        if node.k >= arg.size // node.size:
            return cp.sum(arg, **reduce)
        level, rank = self._new(node, "q"), int(np.ceil(node.k))
        self.nonneg.discard(level.id)
        del self.meanings[level]
        self.added[level] = lambda point: np.sort(value_at(arg, point), node.axis).take(-rank, node.axis or 0)
        return node.k * level + cp.sum(self._lifted(cp.pos(arg - spread(node, level))), **reduce)


def cone_under(height: cp.Expression, norm: Any, arg: cp.Expression) -> cp.SOC:
    """Return `norm <= height` as a cone constraint, with `arg` as the norm's argument."""
    if norm.size == 1:
        return cp.SOC(shaped(height, ()), shaped(arg, (arg.size,)))
    return cp.SOC(shaped(height, (norm.size,)), arg, axis=norm.axis)
