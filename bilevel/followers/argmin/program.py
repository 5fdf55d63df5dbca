"""A follower as a smooth conic program: minimise f(z) subject to s(z) ∈ K, with L = f - ⟨λ, s⟩."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import cvxpy as cp
import numpy as np

from bilevel.arrays import Array
from bilevel.errors import ModelError
from bilevel.expressions.atoms import Equality, Inequality, NegExpression
from bilevel.expressions.convexity.degrees import degree
from bilevel.expressions.convexity.epigraphs import Epigraphs, cone_under, domain_edges
from bilevel.expressions.convexity.restriction import Restriction
from bilevel.expressions.derivatives.forward import Differentiator, identity_seeds
from bilevel.expressions.derivatives.symbolic import NoRuleError, Seed, gradients
from bilevel.expressions.nodes import holds, is_euclidean, number
from bilevel.expressions.printing import text_of
from bilevel.expressions.regions import read_relation
from bilevel.expressions.values import dense
from bilevel.followers.argmin.attributes import attribute_constraints
from bilevel.followers.argmin.cones import ConeRows

Kind = Literal["zero", "nonneg", "soc", "psd"]


@dataclass(frozen=True, eq=False)
class ConstraintBlock:
    """One constraint of the program. A second-order cone has two slacks, (t, v); the others have one.

    Attributes:
        smooth: The constraint in the program's variables.
        source: The user's constraint behind it, if there is one.
        width: An upper bound on the slack, if one is known.
    """

    kind: Kind
    slacks: tuple[cp.Expression, ...]
    multipliers: tuple[cp.Variable, ...]
    smooth: cp.Constraint
    source: cp.Constraint | None = None
    width: Array | None = None

    def products(self) -> list[cp.Expression]:
        """Return the terms of ⟨λ, s⟩; for an equality a = b, the term ⟨ν, a - b⟩."""
        sides = [self.smooth.expr] if self.kind == "zero" else self.slacks
        return [
            multiplier @ side if side.ndim == 1 else cp.sum(cp.multiply(multiplier, side))
            for multiplier, side in zip(self.multipliers, sides, strict=True)
        ]


class SmoothProgram:
    """The structure of a follower, which holds for every leader point.

    z is the flat `unknowns`: the user's variables, then those that stand for atoms with kinks.
    λ is the flat `multipliers`, which have cvxpy's sign. `objective` and `constraints` are a `ConvexForm`'s.

    Attributes:
        gradient: ∇L in each unknown.
        equations: `gradient`, then the slacks.
        edges: Expressions that are negative inside the domain of atoms such as log.
        is_qp: Whether f is quadratic and s affine, in z. The cones may still be curved.
    """

    def __init__(
        self,
        objective: cp.Expression,
        constraints: Mapping[cp.Constraint, cp.Constraint],
        decisions: Sequence[cp.Variable],
        new_multiplier: Callable[[tuple[int, ...], str], cp.Variable],
    ) -> None:
        leaves = [leaf for e in (objective, *constraints) for leaf in (*e.variables(), *e.parameters())]
        self.names = {leaf.name() for leaf in leaves}
        self._counts: Counter[str] = Counter()
        self._new_multiplier = new_multiplier
        self.decisions = tuple(decisions)
        self.epigraphs = Epigraphs(decisions, self._new_name)
        self.objective = self.epigraphs.lift(objective)
        self.blocks = [
            replace(self._block(self._smooth(item)), source=source) for source, item in constraints.items()
        ]
        self.blocks += [
            replace(self._block(item), width=width)
            for v in decisions
            for item, width in attribute_constraints(v)
        ]
        stated = list(self.blocks)
        self.blocks += [self._block(item) for item in self.epigraphs.constraints]
        self.unknowns = (*decisions, *self.epigraphs.added)
        self.slacks = [slack for block in self.blocks for slack in block.slacks]
        self.multipliers = [multiplier for block in self.blocks for multiplier in block.multipliers]
        self.size = sum(variable.size for variable in self.unknowns)
        self.cones = self._cones()
        ids = self.epigraphs.ids
        is_linear = all(degree(slack, ids).total <= 1 for slack in self.slacks)
        self.is_qp = is_linear and degree(self.objective, ids).total <= 2
        self.edges = [edge for e in (self.objective, *self.slacks) for edge in domain_edges(e, ids)]
        self.is_qualified = self._is_qualified(stated)
        roots = [(s, Seed(-1.0, m)) for s, m in zip(self.slacks, self.multipliers, strict=True)]
        try:
            self.gradient = gradients([(self.objective, Seed(1.0)), *roots], self.unknowns)
        except NoRuleError as error:
            raise ModelError(
                f"The follower has {text_of(error.node)}, whose optimality conditions cannot "
                "be derived. Use affine, quadratic and piecewise-linear atoms, norms, huber, powers, exp, "
                "log, logistic, log_sum_exp, entropies, lambda_max or log_det, or write the atom's epigraph "
                "with cp.SOC or >> constraints."
            ) from None
        self.equations = [*self.gradient, *self.slacks]
        self.differentiator = Differentiator()
        self.seeds = identity_seeds(self.unknowns)

    @cached_property
    def lagrangian(self) -> cp.Expression:
        """L, as one expression."""
        terms = [
            term if block.kind == "zero" else -term for block in self.blocks for term in block.products()
        ]
        return cp.AddExpression([self.objective, *terms])

    @cached_property
    def restriction(self) -> Restriction:
        """Rewrites the program's expressions for cvxpy."""
        return Restriction(self.unknowns, self.epigraphs.nonneg)

    def rows_of(self, multipliers: Sequence[cp.Variable]) -> Array:
        """Return the positions in λ of some of the multipliers."""
        starts = dict(
            zip(self.multipliers, np.cumsum([0, *(m.size for m in self.multipliers)]), strict=False)
        )
        return np.concatenate([np.zeros(0, int), *(starts[m] + np.arange(m.size) for m in multipliers)])

    def convex_constraint(self, block: ConstraintBlock, point: Mapping[cp.Variable, Array]) -> cp.Constraint:
        """Return the block as a DCP constraint on the `restriction`'s stand-ins, at the leader's point."""
        slacks = [self.restriction.at(self.restriction.concave(slack), point) for slack in block.slacks]
        if block.kind == "soc":
            return cp.SOC(*slacks, axis=block.smooth.axis)
        (slack,) = slacks
        return -slack == 0 if block.kind == "zero" else slack >= 0 if block.kind == "nonneg" else slack >> 0

    def _is_qualified(self, stated: list[ConstraintBlock]) -> bool:
        """Whether Slater's condition holds wherever the program is feasible.

        Affine constraints need no interior point, and the epigraphs of the objective's atoms have one.
        The domain of an atom such as log need not: the constraints may leave only its edge.
        """
        ids = self.epigraphs.ids
        if any(holds(edge, ids) for edge in self.edges):
            return False
        if self.cones.is_polyhedral and all(degree(slack, ids).total <= 1 for slack in self.slacks):
            return True
        added = {variable.id for variable in self.epigraphs.added}
        return all(
            block.kind in ("zero", "nonneg") and degree(slack, ids).total <= 1 and not holds(slack, added)
            for block in stated
            for slack in block.slacks
        )

    def _new_name(self, letter: str) -> str:
        self._counts[letter] += 1
        name = f"{letter}{self._counts[letter]}"
        if name in self.names:
            return self._new_name(letter)
        self.names.add(name)
        return name

    def _smooth(self, constraint: cp.Constraint) -> cp.Constraint:
        args = constraint.args
        lift, ids = self.epigraphs.lift, self.epigraphs.ids
        if isinstance(constraint, Inequality):
            norm, height = args = _without_infinities(*args)
            is_cone = is_euclidean(norm) and holds(norm, ids) and norm.shape == constraint.shape
            if is_cone and degree(norm.args[0], ids).total <= 1 and degree(height, ids).total <= 1:
                height = cp.promote(height, norm.shape) if height.size < norm.size else height
                return cone_under(height, norm, norm.args[0])
        return constraint.copy([lift(arg) for arg in args])

    def _block(self, constraint: cp.Constraint) -> ConstraintBlock:
        kind: Kind
        if isinstance(constraint, cp.SOC):
            kind, letters, slacks = "soc", "λμ", tuple(constraint.args)
        elif isinstance(constraint, cp.PSD):
            kind, letters, slacks = "psd", "Z", ((constraint.expr + constraint.expr.T) / 2,)
        else:
            expression, is_equality = read_relation(constraint)  # type: ignore[misc]
            slacks = (
                _difference(constraint) if isinstance(constraint, Inequality | Equality) else -expression,
            )
            kind, letters = ("zero", "ν") if is_equality else ("nonneg", "λ")
        multipliers = [
            self._new_multiplier(slack.shape, self._new_name(letter))
            for slack, letter in zip(slacks, letters, strict=True)
        ]
        return ConstraintBlock(kind, slacks, tuple(multipliers), constraint)

    def _cones(self) -> ConeRows:
        free, second_order, semidefinite = [np.zeros(0, int)], [], []
        start = 0
        for block in self.blocks:
            rows = start + np.arange(sum(slack.size for slack in block.slacks))
            start += len(rows)
            if block.kind == "zero":
                free.append(rows)
            elif block.kind == "psd":
                semidefinite.append(rows.reshape(block.slacks[0].shape))
            elif block.kind == "soc":
                count, body = block.slacks[0].size, block.slacks[1]
                by_column = body.ndim == 2 and block.smooth.axis == 0
                tails = rows[count:].reshape(body.shape).T if by_column else rows[count:].reshape(count, -1)
                second_order.append(np.column_stack([rows[:count], tails]))
        return ConeRows(start, np.concatenate(free), second_order, semidefinite)


def _difference(constraint: cp.Constraint) -> cp.Expression:
    left, right = constraint.args
    if number(left) == 0 and right.shape == constraint.shape:
        return right
    if isinstance(left, NegExpression):
        return right + left.args[0]
    return -left if number(right) == 0 and left.shape == constraint.shape else right - left


def _without_infinities(left: cp.Expression, right: cp.Expression) -> list[cp.Expression]:
    """Turn the rows of `left <= right` that have an infinite bound into 0 <= 1."""
    sides = [left, right]
    for position, sign in ((0, -1.0), (1, 1.0)):
        bound = sides[position]
        if not bound.variables() and not bound.parameters():
            is_open = dense(bound.value) == sign * np.inf
            if is_open.any():
                sides[position] = cp.Constant(np.where(is_open, sign, dense(bound.value)))
                sides[1 - position] = cp.multiply(1.0 * ~is_open, sides[1 - position])
    return sides
