"""Build the `Program` of a problem: the leader's own part, and each follower's KKT conditions."""

import cvxpy as cp
import numpy as np

from bilevel.expressions.lifting import Lifter
from bilevel.expressions.regions import Box, attribute_box, read_box
from bilevel.expressions.rewriting import freeze_parameters
from bilevel.followers.kkt import KKTSystem, Pair
from bilevel.modelling.form import Form
from bilevel.modelling.reformulation.cost import convex_where_possible
from bilevel.solvers.branching.program import Program
from bilevel.solvers.branching.units import equilibrated


def conditions(system: KKTSystem) -> list[cp.Expression]:
    """Return every expression in a KKT system."""
    return equations(system) + [side for pair in system.pairs for side in (pair.slack, pair.multiplier)]


def equations(system: KKTSystem) -> list[cp.Expression]:
    """Return the expressions that a KKT system sets to 0."""
    return [equation.expression for equation in (*system.stationarity, *system.equalities)]


def all_pairs(form: Form) -> list[Pair]:
    """Return the followers' complementary pairs, in the order of `Program.pairs`."""
    return [pair for follower in form.followers for pair in follower.kkt().pairs]


def leader_box(form: Form, variable: cp.Variable) -> Box:
    """Return the variable's own box, cut down to the one around each of its budgets."""
    box = form.region.boxes[variable]
    for distance, radius in form.region.balls:
        if distance.variable is variable:
            with np.errstate(divide="ignore", invalid="ignore"):
                reach = np.where(distance.weights > 0, radius / distance.weights, np.inf)
            box &= Box(distance.centre - reach, distance.centre + reach)
    return box


def assemble(form: Form) -> Program:
    """Return the equilibrated program. Nothing in the problem may be `untranslatable`."""
    z, systems = Lifter(), [follower.kkt() for follower in form.followers]
    for variable in form.leaders:
        z.declare(variable, leader_box(form, variable), form.integers.get(variable, False))
    inner = [v for system in systems for part in conditions(system) for v in part.variables()]
    for variable in (*form.model_variables, *inner):
        if variable not in z.places:
            z.declare(variable, attribute_box(variable))
    _add_pairs(z, [pair for system in systems for pair in system.pairs])
    z.zeros += [z.rows(expression) for system in systems for expression in equations(system)]
    for follower in form.followers:
        for variable, box in follower.solution_boxes(lambda data: Box(*z.interval(z.rows(data)))).items():
            z.narrow(z.places[variable], *box)
    for constraint in (*(limit for limit in form.limits if read_box(limit) is None), *form.goals):
        z.require(freeze_parameters(constraint))
    cost = convex_where_possible(z, z.rows(freeze_parameters(form.objective), 1), form.followers)
    return equilibrated(Program.lifted(z, cost, (*form.leaders, *form.model_variables)))


def _add_pairs(z: Lifter, pairs: list[Pair]) -> None:
    sides = [(z.rows(pair.slack), z.rows(pair.multiplier)) for pair in pairs]
    # Atoms such as abs may have made pairs of their own, which go last.
    from_atoms, z.pairs = z.pairs, []
    for pair, rows in zip(pairs, sides, strict=True):
        bounds = pair.slack_bound, pair.multiplier_bound
        for columns, bound in zip(z.complementary(*rows), bounds, strict=True):
            z.narrow(columns.reshape(pair.slack.shape), 0.0, np.inf if bound is None else bound)
    z.pairs += from_atoms
