"""Show that a follower is convex as it was written, or refuse it by naming the term."""

from collections.abc import Mapping, Sequence
from typing import Any

import cvxpy as cp
import numpy as np

from bilevel.arrays import Array
from bilevel.errors import ModelError
from bilevel.expressions.atoms import Atom, Inequality
from bilevel.expressions.convexity.assumptions import Assumption, Assumptions
from bilevel.expressions.convexity.degrees import sign_of
from bilevel.expressions.derivatives import gradient_at
from bilevel.expressions.nodes import holds
from bilevel.expressions.printing import text_of
from bilevel.expressions.regions import read_relation
from bilevel.expressions.rewriting import walk
from bilevel.expressions.values import value_at
from bilevel.followers.argmin.signs import StatedRegion

#: How far rounding in a leader's constraint may take an assumed sign past 0, beside the terms that cancel.
_SIGN_TOLERANCE = 1e-6


class ConvexForm:
    """A follower's problem, rewritten so that DCP rules see it to be convex in `decisions`.

    Attributes:
        cost: What is minimised.
        constraints: The rewritten constraint for each of the user's.

    Raises:
        ModelError: The problem is not real and convex, whatever the leader's constraints are.
    """

    def __init__(
        self,
        objective: cp.Minimize | cp.Maximize,
        constraints: Sequence[cp.Constraint],
        decisions: Sequence[cp.Variable],
    ) -> None:
        self._names, self._ids = ", ".join(v.name() for v in decisions), {v.id for v in decisions}
        self._assumptions = Assumptions(decisions)
        for root in (objective, *constraints):
            _require_real_atoms(root)
        sense = 1 if isinstance(objective, cp.Minimize) else -1
        goal = self._assumptions.marked(objective.expr, sense)
        self.cost = goal if sense == 1 else -goal
        complaint = "is not convex" if sense == 1 else "is maximised but is not concave"
        self._require_convex(self.cost, objective.expr, f"objective, {{}}, {complaint}")
        self.constraints = {item: self._convex_constraint(item) for item in constraints}

        own = StatedRegion(constraints)
        self._unproved = [item for item in self._assumptions.made if not own.is_nonneg(_signed(item))]
        self._unproved += [item for item in self._assumptions.divisors if own.is_cut_by_sign(item.part)]
        for item in self._unproved:
            if {v.id for node in (item.part, *constraints) for v in node.variables()} <= self._ids:
                raise self._refusal(item)

    def require_signs(self, limits: Sequence[cp.Constraint]) -> None:
        """Raise a `ModelError` unless the leader's constraints ensure the signs that convexity depends on."""
        region = StatedRegion([*self.constraints, *limits])
        for item in self._unproved:
            if not region.is_nonneg(_signed(item)):
                raise self._refusal(item)

    def is_convex_at(self, inputs: Mapping[cp.Variable, Array]) -> bool:
        """Whether the signs that are left to the leader hold. Methods also try points outside its limits."""
        for item in self._unproved:
            if not holds(item.part, self._ids) and np.any((value := value_at(_signed(item), inputs)) < 0):
                slopes = gradient_at(item.part, inputs, 1.0 * (value == value.min()))
                terms = sum(np.abs(slope * inputs[v]).sum() for v, slope in slopes.items())
                if value.min() < -_SIGN_TOLERANCE * terms:
                    return False
        return True

    def _convex_constraint(self, constraint: cp.Constraint) -> cp.Constraint:
        relation = read_relation(constraint)
        if relation is not None and not relation.is_equality:
            curvatures = (1, -1) if isinstance(constraint, Inequality) else (1,)
            curvatures = (-1,) if isinstance(constraint, cp.NonNeg) else curvatures
            marked = constraint.copy(list(map(self._assumptions.marked, constraint.args, curvatures)))
            excess = -marked.expr if isinstance(constraint, cp.NonNeg) else marked.expr
            self._require_convex(excess, constraint, "constraint {} is not convex")
            return marked
        marked = constraint.copy([self._assumptions.marked(arg, 0) for arg in constraint.args])
        for side in marked.args if relation is None else [marked.expr]:
            self._require_convex(side, constraint, "constraint {} is not affine")
            self._require_convex(-side, constraint, "constraint {} is not affine")
        return marked

    def _require_convex(self, node: cp.Expression, shown: Any, complaint: str) -> None:
        restriction, concave = self._assumptions.restriction, -node
        if restriction.concave(concave).is_concave():
            return
        culprit = restriction.culprit(concave)
        message = f"The follower's {complaint.format(text_of(shown))} in {self._names}"
        if culprit is not concave:
            message += f", as far as can be shown: see {text_of(culprit)}"
        fixed = [arg for arg in culprit.args if not holds(arg, self._ids) and not sign_of(arg)]
        if unsigned := [leaf.name() for arg in fixed for leaf in arg.parameters()]:
            message += f". If the sign of {', '.join(unsigned)} is known, say nonneg=True"
        raise ModelError(
            f"{message}. Write it by cvxpy's DCP rules, with the leader's variables as constants, or move "
            "the variables that make it non-convex to the leader."
        )

    def _refusal(self, item: Assumption) -> ModelError:
        part = text_of(item.part)
        rule = f"{part} {'>=' if item.sign > 0 else '<='} 0"
        return ModelError(
            f"The follower's term {text_of(item.term)} makes it convex in {self._names} only where {rule}, "
            f"and the stated constraints do not fix the sign of {part} so. Add the constraint {rule}, or say "
            "nonneg=True or bounds=. A follower that is not convex cannot be solved."
        )


def _signed(item: Assumption) -> cp.Expression:
    return item.part if item.sign > 0 else -item.part


def _require_real_atoms(root: Any) -> None:
    if any(leaf.is_complex() for leaf in (*root.variables(), *root.parameters(), *root.constants())):
        raise ModelError(f"The follower has complex numbers in {text_of(root.args[0])}. Use real ones.")
    for node in walk(root):
        if isinstance(node, cp.Expression) and node.args and not isinstance(node, Atom):
            raise ModelError(
                f"A follower cannot hold cvxpy's {type(node).__name__}. "
                "Give what is inside it to Argmin, as constraints and variables."
            )
