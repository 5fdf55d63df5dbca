r"""The convex model of a bilevel problem around one point.

With v₀ the leader's point, a step solves

    minimise  kept(v, z) + slope·(v - v₀) + ρ/2 Σ m (v - v₀)² + μ Σ violation(v, z)
    where     z = z₀ + M (v - v₀),  and v is in its boxes and balls.

The outputs z are the few quantities through which the followers enter; M is their total derivative.
"""

from copy import copy
from functools import cached_property
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np

from bilevel.arrays import Array, Point, accumulate
from bilevel.expressions.penalties import read_norm
from bilevel.expressions.regions import read_relation
from bilevel.expressions.rewriting import affine_parts, freeze_parameters, rewrite, substitute, walk
from bilevel.expressions.terms import Term
from bilevel.modelling.form import Form

#: Convex terms that would need more outputs than this are linearised: (if quadratic, otherwise).
_MOST_OUTPUTS = (2000, 300)
#: The most entries of a constraint on log-losses that is linearised. Each is a dense row of M.
_FEW = 20


class Requirement(NamedTuple):
    """A constraint `expression <= 0` (or `== 0`) that is neither a box nor a ball.

    `is_convex` says that a step keeps it as it is. Otherwise the whole expression is an output.
    """

    expression: cp.Expression
    is_equality: bool
    is_convex: bool
    is_goal: bool

    @property
    def is_soft(self) -> bool:
        """Whether it is linearised in some way, so that a step must be free to break it at a price."""
        return self.is_goal or not self.is_convex

    def excess(self, value: Array) -> Array:
        """Return the violation of each entry."""
        return np.abs(value) if self.is_equality else np.maximum(value, 0.0)


class Model:
    """Which terms and constraints a step keeps, and which it linearises. It holds for a whole solve.

    `keep` is "all" for every convex term, "none" for a projected gradient step, or "cheap", which also
    linearises log-losses: they are smooth, and a conic solve a step would cost more than it saves.
    """

    def __init__(self, form: Form, keep: str = "cheap") -> None:
        self.form, self.keep, self.risk_terms = form, keep, form.risk_terms
        general = [*form.risk_terms, *(form.effort_terms if keep == "none" else form.effort.others)]
        self.kept: list[Term] = []
        self.linearised: list[Term] = []
        for term in general:
            if self._keeps(term):
                self.kept.append(Term(term.weight, freeze_parameters(term.expression)))
            else:
                self.linearised.append(term)
        self.requirements: list[Requirement] = []
        self.cones: list[cp.Constraint] = []
        for constraint in map(freeze_parameters, (*form.goals, *form.region.others)):
            if (relation := read_relation(constraint)) is None:
                self.cones.append(constraint)
            else:
                is_dear = keep == "cheap" and constraint.size <= _FEW and _is_exponential(constraint)
                is_kept = constraint.is_dcp() and not is_dear
                self.requirements.append(Requirement(*relation, is_kept, form.involves_model(constraint)))

    def rounded(self, width: float) -> "Model":
        """Return the model with each hinge of the linearised risk as a softplus of this width.

        A maximised hinge loss has no slope from the rows that it has yet to reach. The softplus has.
        """

        def softplus(node: Any) -> Any:
            if not isinstance(node, cp.maximum) or len(node.args) != 2:
                return node
            return node.args[1] + width * cp.logistic((node.args[0] - node.args[1]) / width)

        model = copy(self)
        swaps = {
            id(term): Term(term.weight, rewrite(term.expression, softplus))
            for term in self.linearised
            if self.form.involves_model(term.expression)
        }
        model.risk_terms = [swaps.get(id(term), term) for term in self.risk_terms]
        model.linearised = [swaps.get(id(term), term) for term in self.linearised]
        return model

    def _keeps(self, term: Term) -> bool:
        if self.keep != "cheap":
            return self.keep == "all" and not term.expression.is_affine()
        expression = term.expression
        if expression.is_affine() or _is_exponential(expression):
            return False
        if not Term(term.weight, freeze_parameters(expression)).is_convex:
            return False
        if not self.form.involves_model(expression):
            return True
        is_quadratic = (norm := read_norm(expression)) is not None and norm.kind == "squared"
        return (
            sum(part.size for part in self.follower_outputs([expression])) <= _MOST_OUTPUTS[not is_quadratic]
        )

    @cached_property
    def convex_nodes(self) -> list[Any]:
        """The expressions and cone constraints that a step keeps."""
        requirements = [item.expression for item in self.requirements if item.is_convex]
        return [*(term.expression for term in self.kept), *requirements, *self.cones]

    def follower_outputs(self, nodes: list[Any]) -> list[cp.Expression]:
        """Return the followers' variables in `nodes`, or the affine parts around them if those are fewer."""
        parts = [part for node in nodes for part in affine_parts(node) if self.form.involves_model(part)]
        used = {variable.id for part in parts for variable in part.variables()}
        variables = [variable for variable in self.form.model_variables if variable.id in used]
        return parts if sum(part.size for part in parts) < sum(v.size for v in variables) else variables

    @property
    def nonconvex_outputs(self) -> list[cp.Expression]:
        """The requirements that a step linearises."""
        return [item.expression for item in self.requirements if not item.is_convex]

    def over(
        self, stand_ins: dict[Any, cp.Expression]
    ) -> tuple[list[Term], list[cp.Expression], list[cp.Constraint]]:
        """Return the kept terms, the requirements' expressions and the cones, with outputs replaced."""
        return (
            [Term(term.weight, substitute(term.expression, stand_ins)) for term in self.kept],
            [substitute(item.expression, stand_ins) for item in self.requirements],
            [substitute(cone, stand_ins) for cone in self.cones],
        )

    @cached_property
    def metric(self) -> Point:
        """The proximal term's weights m: the shape of the effort, else of the budget, else of the box."""
        metric = {variable: np.ones(()) for variable in self.form.leaders}
        if self.keep == "none":
            return metric
        for variable, box in self.form.region.boxes.items():
            if box.is_bounded:
                metric[variable] = 1 / np.where(box.upper > box.lower, box.upper - box.lower, 1.0) ** 2
        for distance in (*(ball.distance for ball in self.form.region.balls), *self.form.effort.penalties):
            weights = distance.weights if distance.kind == "squared" else distance.weights**2
            if weights.any():
                metric[distance.variable] = (
                    np.where(weights > 0, weights, weights[weights > 0].min()) / weights.max()
                )
        return metric

    @cached_property
    def curvature(self) -> Point:
        """The second derivative of the squared efforts in each entry."""
        curvature = {variable: np.zeros(()) for variable in self.form.leaders}
        for penalty in self.form.effort.penalties if self.keep != "none" else ():
            accumulate(
                curvature, {penalty.variable: 2 * penalty.weights} if penalty.kind == "squared" else {}
            )
        return curvature


def _is_exponential(root: cp.Expression | cp.Constraint) -> bool:
    return any(isinstance(node, cp.logistic | cp.log_sum_exp) for node in walk(root))
