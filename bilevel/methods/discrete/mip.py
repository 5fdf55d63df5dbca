"""A follower whose KKT system is affine, as under response edits, leaves a mixed-integer program."""

from typing import Any

import cvxpy as cp
import numpy as np
from cvxpy.atoms.pnorm import Pnorm

from bilevel.arrays import Array, Point
from bilevel.expressions.penalties import Penalty, read_penalty
from bilevel.expressions.regions import STRUCTURES, Box, read_relation
from bilevel.expressions.rewriting import freeze_parameters, rewrite, sound_problem, substitute
from bilevel.expressions.terms import Term
from bilevel.methods.discrete.edits import EditTrials
from bilevel.methods.discrete.gates import Gates, links
from bilevel.methods.discrete.switches import SLACK
from bilevel.methods.discrete.trials import Trials
from bilevel.modelling.violations import natural_size
from bilevel.solvers.calls import SOLVED, solve_accurately

#: The most switches for the relaxation, and for branching on a linear and on a conic program.
_MOST_RELAXED, _MOST_LINEAR, _MOST_CONIC = 20_000, 3000, 300
#: The nodes of a search tree, times the number of switches.
_NODE_WORK = 100_000
#: A solver's bound is trusted to this share of the objective's unit: its tolerances are tighter.
_ACCURACY = 1e-7
#: The largest M of a link, in natural edits, that a solver is given. Past it, solvers prove false bounds.
_WIDEST = 1e4


def is_convex(trials: Trials) -> bool:
    """Whether the problem is convex but for its integers, and small enough to write out."""
    form, switches = trials.form, trials.switches
    return (
        switches.count <= _MOST_RELAXED
        and switches.is_complete
        and all(follower.is_affine() for follower in form.followers)
        and not any(v.attributes[name] for v in form.leaders for name in STRUCTURES)
        and trials.outputs.blocks[0].is_convex()
        and all(freeze_parameters(item).is_dcp() for item in (*form.goals, *switches.other_limits))
    )


class Program:
    """The single-level program in the switches, in units that suit a solver.

    A squared effort wδ² on an entry that is 0 while its gate z is closed is written as the perspective wδ²/z.
    That is the same on booleans, and it makes the relaxation all but exact (Günlük and Linderoth, 2010).

    Attributes:
        bound: A lower bound on the objective, after `solve`; infinite if the program is infeasible.
    """

    def __init__(self, trials: Trials, *, relaxed: bool) -> None:
        self.trials, self.is_relaxed, self.bound = trials, relaxed, -np.inf
        self.gates = trials.gates if isinstance(trials, EditTrials) else None
        switches, form, reference = trials.switches, trials.form, trials.best or trials.origin
        self._unit = (abs(reference.value - switches.offset) if reference else 0.0) or 1.0
        self._on = cp.Variable(switches.count, boolean=not relaxed, bounds=[0, 1])
        self._values: dict[cp.Variable, Any] = switches.centre | switches.expressions(self._on)
        self._constraints = [switches.uses @ self._on <= switches.room - SLACK] if len(switches.room) else []
        self._limits = list(trials.inner_limits)
        if self.gates is not None:
            for variable in self.gates.variables:
                self._add_edits(self.gates, variable)
        for variable in form.model_variables:
            size = trials.outputs.scales.get(variable, 1.0)
            self._values[variable] = cp.multiply(size, cp.Variable(variable.shape))
        terms = [self._term(term) for term in (*form.risk_terms, *switches.other_terms)]
        equations = [item for follower in form.followers for item in follower.affine_constraints()]
        self._constraints += [self._written(item) for item in trials.outputs.constraints]
        self._constraints += [self._scaled(self._written(item)) for item in (*equations, *self._limits)]
        objective = cp.Minimize(sum(terms) + switches.costs / self._unit @ self._on)
        self._problem = sound_problem(objective, self._constraints)

    def _written(self, node: Any) -> Any:
        """Put a node in the program's variables. A norm's argument is scaled, and so cvxpy's slack for it."""

        def in_units(atom: Any) -> Any:
            if not (isinstance(atom, cp.abs | cp.norm1 | cp.norm_inf | Pnorm) and atom.variables()):
                return atom
            size = float(np.max(self._size(atom.args[0])))
            return size * atom.copy([atom.args[0] / size])

        return rewrite(freeze_parameters(substitute(node, self._values)), in_units)

    def _scaled(self, limit: cp.Constraint) -> cp.Constraint:
        """Return a limit in units of the edits, since a solver's tolerances are absolute."""
        if (relation := read_relation(limit)) is None:
            return limit
        level = cp.multiply(1 / self._size(relation.expression), relation.expression)
        return level == 0 if relation.is_equality else level <= 0

    def _size(self, node: cp.Expression) -> Array:
        """Return about how far each entry moves with the continuous variables, whose own size is 1."""
        return natural_size(node, {v: np.zeros(v.shape) for v in node.variables()}, {self._on: np.zeros(())})

    def _add_edits(self, gates: Gates, variable: cp.Variable) -> None:
        """Stand in for a continuous variable. A link with a huge M is left out, or given a smaller one."""
        trials, centre = self.trials, self.trials.switches.centre[variable]
        natural = _natural_edit(trials, variable)
        reach = np.max(np.abs(trials.best.point[variable] - centre)) if trials.best else 0.0
        change = (min(reach, _WIDEST * natural) or natural) * cp.Variable(variable.shape)
        self._values[variable] = centre + change
        self._constraints += map(self._scaled, _within(centre + change, trials.form.region.boxes[variable]))
        region = gates.open.region
        sizes = [np.abs(end - centre) for end in region.boxes[variable]]
        sizes += [ball.radius for ball in region.balls if ball.distance.variable is variable]
        if max(np.max(size, where=np.isfinite(size), initial=0) for size in sizes) <= _WIDEST * natural:
            return
        wide = {link.id for link in links(trials.form) if variable in set(link.variables())}
        self._limits = [limit for limit in self._limits if limit.id not in wide]
        if (largest := self._affordable(variable)) <= _WIDEST * natural:
            gate = self._on[gates.owners[variable].ravel()]
            self._constraints.append(cp.abs(cp.vec(change, "C") / natural) <= largest / natural * gate)

    def _affordable(self, variable: cp.Variable) -> float:
        """Return a gated change of one entry past which the effort alone exceeds the best value."""
        trials, largest = self.trials, np.inf
        spare = trials.value - trials.outputs.floor - np.minimum(trials.switches.costs, 0).sum()
        for penalty in trials.form.effort.penalties:
            if penalty.variable is variable and self._is_gated(penalty) and penalty.weights.min() > 0:
                size = (1 + 1e-3) * spare / penalty.weights.min()
                largest = min(largest, np.sqrt(size) if penalty.kind == "squared" else size)
        return float(largest)

    def _is_gated(self, penalty: Penalty) -> bool:
        """Whether each entry has a gate, and is at the penalty's centre while that is closed."""
        gates, variable = self.gates, penalty.variable
        if gates is None or variable not in gates.owners:
            return False
        is_centred = np.all(penalty.centre == self.trials.switches.centre[variable])
        return bool(is_centred and (gates.owners[variable] >= 0).all() and gates.pinned[variable].all())

    def _term(self, term: Term) -> cp.Expression:
        penalty = read_penalty(term)
        if not (self.gates and penalty and penalty.kind == "squared" and self._is_gated(penalty)):
            return term.weight / self._unit * self._written(term.expression)
        variable, root = penalty.variable, np.sqrt(penalty.weights / self._unit)
        change = cp.vec(cp.multiply(root, self._values[variable] - penalty.centre), "C")
        effort, gate = cp.Variable(variable.size, nonneg=True), self._on[self.gates.owners[variable].ravel()]
        self._constraints.append(cp.SOC(effort + gate, cp.vstack([2 * change, effort - gate]), axis=0))
        return cp.sum(effort)

    def solve(self) -> tuple[Array, Point] | None:
        """Set `bound`, and return the switches and the continuous values that the solver found."""
        switches, is_linear = self.trials.switches, self._problem.is_lp()
        if not self.is_relaxed and switches.count > (_MOST_LINEAR if is_linear else _MOST_CONIC):
            return None
        status, lowest = self._relax() if self.is_relaxed else self._branch(is_linear)
        if status == cp.INFEASIBLE and self.trials.best is None:
            self.bound = np.inf
        elif np.isfinite(lowest):
            self.bound = switches.offset + self._unit * (lowest - _ACCURACY * max(1.0, abs(lowest)))
        if self._on.value is None:
            return None
        variables = self.gates.variables if self.gates else []
        return self._on.value, {variable: self._values[variable].value for variable in variables}

    def _relax(self) -> tuple[str, float]:
        status = solve_accurately(self._problem, "CLARABEL", self.trials.run.seconds_left)
        return status, self._problem.value if status == cp.OPTIMAL else -np.inf

    def _branch(self, is_linear: bool) -> tuple[str, float]:
        """Return the status and the dual bound. A solver's own objective lacks cvxpy's constant."""
        problem, seconds = self._problem, self.trials.run.seconds_left
        nodes = max(_NODE_WORK // self.trials.switches.count, 50)
        if is_linear:
            settings = {"mip_max_nodes": nodes, "mip_feasibility_tolerance": 1e-9, "mip_abs_gap": 1e-9}
            status = solve_accurately(problem, "HIGHS", seconds, **settings)
            if problem.value is None or not np.isfinite(problem.value):
                return status, -np.inf
            info = problem.solver_stats.extra_stats
            return status, problem.value - (info.objective_function_value - info.mip_dual_bound)
        settings = {"limits/nodes": nodes // 4, "numerics/feastol": 1e-8}
        if (status := solve_accurately(problem, "SCIP", seconds, scip_params=settings)) not in SOLVED:
            return status, -np.inf
        model = problem.solver_stats.extra_stats["model"]
        return status, problem.value - (model.getPrimalbound() - model.getDualbound())


def _natural_edit(trials: Trials, variable: cp.Variable) -> float:
    """Return about the change of one entry that moves the followers by their own scale."""
    if trials.origin is None:
        return 1.0
    responses = trials.origin.responses
    mix = np.random.default_rng(0).uniform(0.5, 1, len(responses.theta)) / responses.scale()
    return float(1 / (np.max(np.abs(responses.pull(mix).get(variable, 0.0))) or 1.0))


def _within(value: cp.Expression, box: Box) -> list[cp.Constraint]:
    flat, constraints = cp.vec(value, "C"), []
    for sign, end in zip((-1, 1), box, strict=True):
        ends = np.broadcast_to(end, value.shape).ravel()
        if (finite := np.flatnonzero(np.isfinite(ends))).size:
            constraints.append(sign * (flat[finite] - ends[finite]) <= 0)
    return constraints
