"""Keep cvxpy's implicit domains from cutting into the leader's problem."""

from collections.abc import Sequence
from typing import Any

import cvxpy as cp

from bilevel.errors import ModelError
from bilevel.expressions.convexity.domains import is_reciprocal, unconfined, unstated_domain
from bilevel.expressions.printing import text_of
from bilevel.expressions.rewriting import walk
from bilevel.followers.argmin.signs import StatedRegion


def as_written(
    objective: cp.Expression, constraints: Sequence[cp.Constraint]
) -> tuple[cp.Expression, list[cp.Constraint]]:
    """Return the leader's objective and constraints, with u**3 and its like defined for u < 0 too.

    The domains that stay become constraints, so that every method and the check see the same problem.

    Raises:
        ModelError: The stated bounds let the divisor in `inv_pos` or `quad_over_lin` be negative.
    """
    region = StatedRegion(constraints)

    def may_stay(atom: Any, arg: cp.Expression) -> bool:
        if not is_reciprocal(atom):
            return region.is_nonneg(arg)
        if region.is_cut_by_sign(arg):
            term, divisor = text_of(atom), text_of(arg)
            raise ModelError(
                f"cvxpy defines {term} only for {divisor} > 0, and the stated bounds allow less. Add the "
                f"constraint {divisor} >= 0, or divide with / to allow either sign."
            )
        return True

    objective, written = unconfined(objective, may_stay), [unconfined(item, may_stay) for item in constraints]
    atoms = {id(node): node for root in (objective, *written) for node in walk(root)}
    domains = (item for atom in atoms.values() for item in unstated_domain(atom) if item.variables())
    return objective, written + [item for item in domains if not region.implies(item)]
