"""Keep an attack on an SVM within the boxes, budgets and other limits that the dual leaves out."""

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from bilevel.arrays import Point
from bilevel.expressions.regions import read_box
from bilevel.expressions.rewriting import freeze_parameters, sound_problem, substitute
from bilevel.expressions.values import current_values
from bilevel.methods.decomposition.attack import Attack
from bilevel.methods.decomposition.reading import Reading
from bilevel.methods.local.steps.general import MOST_VARIABLES, box_constraints
from bilevel.solvers.calls import SOLVED, solve_accurately


def within_limits(reading: Reading, attack: Attack, time_limit: float | None) -> Point | None:
    """Return the cheapest edits within the limits that keep the attack's θ and α, if any are found.

    With those held, the SVM's KKT conditions are linear in X, so this is one convex program.
    """
    form, table, alpha = reading.form, reading.table, attack.alpha
    if sum(variable.size for variable in form.leaders) > MOST_VARIABLES or not attack.cost:
        return None
    w, b = attack.theta[:-1], attack.theta[-1]
    copies = {variable: cp.Variable(variable.shape) for variable in form.leaders}
    # Sparse products with the flat X compile several times faster than X @ w and α @ X.
    flat = cp.vec(freeze_parameters(substitute(reading.learner.X.map.expression, copies)), order="C")
    margins = sp.kron(sp.diags_array(table.signs), w[None], format="csr") @ flat + table.signs * b
    # Rows on the margin determine the intercept. If none has 0 < α < c, others were put there for that.
    on_margin = (alpha > 0) & (alpha < table.caps)
    if not on_margin.any():
        on_margin = np.isclose(table.margins(attack.theta) + attack.shift * table.inner(w, w), 1)
    may_grow = ~on_margin & (alpha < table.caps)
    constraints = [
        sp.kron((alpha * table.signs)[None], sp.eye_array(len(w)), format="csr") @ flat == w,
        margins[on_margin] == 1,
        margins[may_grow] >= 1,
        margins[~on_margin & (alpha > 0)] <= 1,
        *(freeze_parameters(substitute(limit, copies)) for limit in form.limits if read_box(limit) is None),
    ]
    for variable, box in form.region.boxes.items():
        constraints += box_constraints(copies[variable], box)
    effort = sum(freeze_parameters(substitute(term.scaled(), copies)) for term in form.effort_terms)
    problem = sound_problem(cp.Minimize(effort / attack.cost), [c for c in constraints if c.size])
    if not problem.is_dcp() or solve_accurately(problem, "CLARABEL", time_limit) not in SOLVED:
        return None
    found = current_values(copies.values())
    return {variable: found.get(copy, reading.centre[variable]) for variable, copy in copies.items()}
