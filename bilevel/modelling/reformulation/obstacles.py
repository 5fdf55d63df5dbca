"""What keeps the single-level program out of a class. Each check gives a clause naming the term, or None."""

from collections.abc import Callable
from typing import Any

import cvxpy as cp

from bilevel.expressions.lifting import unliftable
from bilevel.expressions.printing import Printer
from bilevel.expressions.rewriting import freeze_parameters
from bilevel.expressions.terms import Term
from bilevel.modelling.form import Form
from bilevel.modelling.reformulation.assembly import conditions

#: Scalar variables, multipliers included, past which no method branches.
MAX_SIZE = 5000


def size(form: Form) -> int:
    """Return the number of scalar variables and multipliers."""
    auxiliary = [variable for follower in form.followers for variable in follower.kkt().auxiliary]
    return sum(variable.size for variable in (*form.leaders, *form.model_variables, *auxiliary))


def oversize(form: Form) -> str | None:
    """Count the variables. Nothing is built for a problem that is far too large."""
    # Such a learner has a multiplier or a nonlinear term for each row.
    rows = sum(f.training_rows for f in form.followers if not f.is_affine())
    count = max(rows, sum(variable.size for variable in (*form.leaders, *form.model_variables)))
    if count > MAX_SIZE or (count := size(form)) > MAX_SIZE:
        return f"it has at least {count} scalar variables and multipliers, and the limit is {MAX_SIZE}"
    return None


def unqualified(form: Form) -> str | None:
    """Find a follower whose KKT conditions are not known to be necessary."""
    for follower in form.followers:
        if not follower.is_affine() and not follower.kkt().qualified:
            return (
                f"{follower.name} has a constraint that is not affine in its variables, "
                "so its KKT conditions may miss optimal responses"
            )
    return None


def nonlinear_follower(form: Form) -> str | None:
    """Find a term that is not affine in a KKT system, apart from complementarity."""
    for follower in form.followers:
        for part in () if follower.is_affine() else conditions(follower.kkt()):
            if not part.is_affine():
                term = _innermost(part, lambda node: node.is_affine())
                return f"the KKT system of {follower.name} has {_quoted(term)}, which is not affine"
    return None


def nonconvex_leader(form: Form) -> str | None:
    """Find a term of the objective, or a constraint, that is not convex by the DCP rules."""
    for weight, expression in (*form.risk_terms, *form.effort_terms):
        if not Term(weight, frozen := freeze_parameters(expression)).is_convex:
            term = _quoted(_innermost(frozen, lambda node: node.is_dcp()))
            return f"the objective's term {term} is not {'convex' if form.sense * weight > 0 else 'concave'}"
    for constraint in (*form.limits, *form.goals):
        if not freeze_parameters(constraint).is_dcp():
            return f"the constraint {_quoted(constraint)} is not convex"
    return None


def untranslatable(form: Form) -> str | None:
    """Find an atom, cone or kind of variable that `assemble` has no rule for."""
    places = [
        ("the objective", form.objective),
        *(("a constraint", item) for item in (*form.limits, *form.goals)),
    ]
    places += [(f"the KKT system of {f.name}", part) for f in form.followers for part in conditions(f.kkt())]
    for place, root in places:
        if isinstance(node := unliftable(root), cp.Variable):
            return f"{place} has {node.name()}, a matrix with a structure that cannot be branched on"
        if node is not None:
            return f"{place} has {_quoted(node)}, and there is no rule for {type(node).__name__}"
    return None


def _innermost(node: Any, passes: Callable[[Any], bool]) -> Any:
    return next((_innermost(arg, passes) for arg in node.args if not passes(arg)), node)


def _quoted(node: Any) -> str:
    return str(Printer().formula(node).text)
