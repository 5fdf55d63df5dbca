"""The bilevel problem that users write."""

import time
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import cvxpy as cp
import numpy as np

from bilevel.arrays import Point
from bilevel.errors import MethodError, ModelError
from bilevel.expressions.values import current_values, store_value
from bilevel.followers.base import Follower
from bilevel.methods.base import Method, Run
from bilevel.methods.choice import automatic_methods, explain, named_method
from bilevel.methods.local.scp import first_step_problem
from bilevel.methods.running import run_methods
from bilevel.modelling.evaluation import FEASIBILITY_TOLERANCE, evaluate
from bilevel.modelling.form import Form
from bilevel.modelling.preflight import check_start, scaled_to_shortfall, unchanged
from bilevel.modelling.reading import read_problem
from bilevel.modelling.reformulation.export import to_cvxpy
from bilevel.modelling.responses import Responses
from bilevel.modelling.single_level import SingleLevelProgram
from bilevel.modelling.start import into_region, read_point, unattacked
from bilevel.result import Evaluation, Result, Status
from bilevel.solvers import installed_solver


class _Text(str):
    """A string that a prompt or a notebook shows without quotes."""

    def __repr__(self) -> str:
        return str(self)


class Problem:
    """A cvxpy problem whose constraint list may also hold followers.

    A follower constrains its variables to be its own optimal response. Every other variable is the leader's.

    Attributes:
        value, status: Those of the last result, as in cvxpy; None before a solve.
    """

    def __init__(self, objective: cp.Minimize | cp.Maximize, constraints: Iterable[Any] = ()) -> None:
        is_listed = isinstance(constraints, Iterable) and not isinstance(constraints, cp.Expression)
        self._constraints = list(constraints) if is_listed else constraints
        self._objective = objective
        self._form = read_problem(objective, self._constraints)
        self.value: float | None = None
        self.status: Status | None = None

    @property
    def objective(self) -> cp.Minimize | cp.Maximize:
        """The objective, as given."""
        return self._objective

    @property
    def constraints(self) -> list[Any]:
        """The constraints and followers, as given."""
        return list(self._constraints)

    @property
    def followers(self) -> list[Follower]:
        """The followers."""
        return list(self._form.followers)

    def leader_variables(self) -> list[cp.Variable]:
        """Return the variables that the leader chooses."""
        return list(self._form.leaders)

    def variables(self) -> list[cp.Variable]:
        """Return the leader's variables, then the followers'."""
        return [*self._form.leaders, *self.normal_form().model_variables]

    def normal_form(self) -> Form:
        """Return the problem as methods see it, with parameters at their present values."""
        return self._form.refreshed()

    def unattacked(self, seed: int = 0) -> Point:
        """Return the default start: the data as they are before any attack."""
        return {variable: np.array(value) for variable, value in unattacked(self.normal_form(), seed).items()}

    def solve(
        self,
        method: str = "auto",
        *,
        solver: str | None = None,
        start: Mapping[cp.Variable, Any] | None = None,
        warm_start: bool = False,
        time_limit: float | None = None,
        seed: int = 0,
        verbose: bool = False,
        prove: bool | Literal["thorough"] = True,
        gap_tolerance: float = 1e-6,
        feasibility_tolerance: float = FEASIBILITY_TOLERANCE,
        **options: Any,
    ) -> Result:
        """Solve, check the answer by solving the followers afresh, and set each variable's `.value`.

        Args:
            method: "auto", or a name that `explain` lists.
            solver: A cvxpy solver for the convex subproblems, in place of the built-in fast paths.
            start: Values for some leader variables. The rest start at `unattacked(seed)`.
            warm_start: Start from the variables' present values.
            time_limit: Seconds after which the best point so far is checked and returned, as on Ctrl-C.
            verbose: Print each iterate to standard error.
            prove: False skips the search for a bound, and "thorough" spends longer on it.
            gap_tolerance: The relative gap up to which the status is "optimal".
            feasibility_tolerance: The relative violation up to which a constraint is met.
            **options: The method's own. One that it would ignore is an error.
        """
        began = time.perf_counter()
        if time_limit is not None and not time_limit >= 0:
            raise MethodError(f"time_limit is {time_limit!r}. Give a number of seconds, or None.")
        if prove not in (True, False, "thorough"):
            raise MethodError(f"prove is {prove!r}. Give True, False or 'thorough'.")
        if not (gap_tolerance >= 0 and feasibility_tolerance > 0):
            raise MethodError("gap_tolerance must be at least 0, and feasibility_tolerance above 0.")
        form = self.normal_form()
        solver = None if solver is None else installed_solver(solver)
        given = current_values(form.leaders) if warm_start else {}
        given |= {} if start is None else read_point(form, start, "start")
        first = unattacked(form, seed, given)
        # Before it is pulled into range, which would hide labels that were never -1 and 1.
        check_start(form, first)
        first = into_region(form, first)
        if method == "auto":
            methods: Iterable[Method] = automatic_methods(form, solver, options)
        else:
            methods = [named_method(method, form, solver, start is not None, options)]
        limit = None if time_limit == np.inf else time_limit
        run = Run(first, bool(given), solver, seed, limit, gap_tolerance, feasibility_tolerance, verbose)
        run.is_automatic, run.prove = method == "auto", prove
        result = run_methods(form, methods, run, options, began)
        self.restore(result)
        return result

    def restore(self, result: Result) -> None:
        """Set `value`, `status` and each variable's `.value` from one of this problem's results."""
        for variable in self.variables():
            store_value(
                variable, np.array(result.solution[variable]) if variable in result.solution else None
            )
        self.value, self.status = result.value, result.status

    def evaluate(
        self, point: Mapping[cp.Variable, Any] | None = None, *, tolerance: float = FEASIBILITY_TOLERANCE
    ) -> Evaluation:
        """Return the checked value and violations of anyone's point; by default, of the current values.

        `point` needs every leader variable. An `Argmin`'s values, if given, stand if optimal for it.
        No variable's `.value` changes.
        """
        form = self.normal_form()
        values = current_values(self.variables()) if point is None else read_point(form, point, "The point")
        needed = (*form.leaders, *(form.model_variables if form.is_cyclic else ()))
        if missing := [variable.name() for variable in needed if variable not in values]:
            raise ModelError(
                f"The point has no value for {', '.join(missing)}. Pass {{variable: array}} for each."
            )
        found = evaluate(form, values, tolerance)
        if found.feasible and found.residuals["goals"] > 0:
            # Only a narrow miss can depend on how far the unattacked data are from the goals.
            finer = scaled_to_shortfall(form, unchanged(form, 0, tolerance))
            return found if finer is form else evaluate(finer, values, tolerance)
        return found

    def gradient(self) -> Point:
        """Return the total derivative of the objective in each leader variable, at the current values.

        It is ∂F/∂v + (dθ/dv)ᵀ ∂F/∂θ, with dθ/dv from the implicit function theorem on the followers' whole
        KKT systems. A variable with no value is taken at `unattacked()`.
        """
        return self._responses().total_gradient(self._objective.expr)

    def convexify(self, proximal: float | None = None) -> cp.Problem:
        """Return the sequential method's step at the current values, as a plain cvxpy problem.

        The followers become θ + J(v - v₀); convex terms stay and the others are linearised. The term
        `proximal`/2 ‖v - v₀‖² is added; by default it has the weight of the method's first step.
        """
        return first_step_problem(self._responses(), proximal)

    def kkt(self) -> SingleLevelProgram:
        """Return the single-level program, with each follower replaced by its KKT conditions."""
        return SingleLevelProgram(self.normal_form())

    def to_cvxpy(self, **bounds: Any) -> cp.Problem:
        """Return the single-level program as a plain convex or mixed-integer `cp.Problem`, or raise.

        The keywords are those of `method="big_m"`, for bounds that do not follow from the model.
        """
        return to_cvxpy(self.normal_form(), **bounds)

    def explain(self) -> str:
        """Return the structure that was recognised, the method that "auto" takes, and why not each other."""
        return _Text(explain(self.normal_form()))

    def _responses(self) -> Responses:
        form = self.normal_form()
        if form.is_cyclic:
            raise ModelError(
                "The followers depend on each other, so they have no joint derivative. Use 'global'."
            )
        return Responses(form, unattacked(form, given=current_values(form.leaders)))
