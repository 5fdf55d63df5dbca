"""Effort against risk, by sweeping one parameter of one problem."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import cvxpy as cp
import numpy as np
from tqdm.auto import tqdm

from bilevel.arrays import Array
from bilevel.errors import InputError
from bilevel.expressions.rewriting import substitute
from bilevel.expressions.values import value_at
from bilevel.modelling.form import Form, total
from bilevel.modelling.start import unattacked
from bilevel.problem import Problem
from bilevel.result import Result


@dataclass(frozen=True)
class Tradeoff:
    """One checked result for each of `values`. Where it has no point, both measures are NaN."""

    parameter: str
    values: Array
    effort: Array
    risk: Array
    results: tuple[Result, ...]

    def __str__(self) -> str:
        rows = zip(self.values, self.effort, self.risk, self.results, strict=True)
        lines = [
            f"{value:12.5g} {effort:12.6g} {risk:12.6g}  {result.status}"
            for value, effort, risk, result in rows
        ]
        return "\n".join([f"{self.parameter:>12} {'effort':>12} {'risk':>12}  status", *lines])


def tradeoff(
    problem: Problem,
    parameter: cp.Parameter,
    values: Iterable[float],
    *,
    effort: cp.Expression | None = None,
    risk: cp.Expression | None = None,
    **solve_options: Any,
) -> Tradeoff:
    """Solve at each of `values` in turn, each time from the last answer, then put the parameter's value back.

    Args:
        parameter: A scalar: a weight in the objective, a budget, or the level of a goal.
        effort, risk: Expressions to measure at each answer. By default they are those parts of the objective,
            without the parameter where it is their weight, and in the objective's own sense for the risk.
            Where the objective lacks one, as it lacks the effort under a budget, the parameter stands for it.
        **solve_options: For each `Problem.solve`; `start` is for the first only. Ctrl-C ends the sweep.
            `prove` is False unless it is given.
    """
    if not isinstance(parameter, cp.Parameter) or parameter.shape != ():
        raise InputError("A sweep needs a scalar cp.Parameter. Make the weight or the budget one.")
    points = np.array(list(values), dtype=float)
    if points.ndim != 1 or not points.size or not np.isfinite(points).all():
        raise InputError("A sweep needs one or more finite numbers as its values.")
    if refused := [point for point in points if parameter.project(point) != point]:
        raise InputError(f"{parameter.name()} cannot be {refused[0]:g}. Keep to its sign and its bounds.")
    for name, measure in {"effort": effort, "risk": risk}.items():
        if measure is not None and not (isinstance(measure, cp.Expression) and measure.size == 1):
            raise InputError(f"{name} must be a scalar cvxpy expression in the problem's variables.")

    def measured(result: Result) -> tuple[float, float]:
        if not result.solution:
            return np.nan, np.nan
        own_effort, own_risk = _unweighted(problem.normal_form(), parameter, result)
        return (
            own_effort if effort is None else value_at(effort, result.solution).item(),
            own_risk if risk is None else value_at(risk, result.solution).item(),
        )

    results, measures, before = list[Result](), [], parameter.value
    try:
        for point in tqdm(points, desc="sweep", delay=1.5, leave=False, disable=None):
            parameter.value = point
            results.append(problem.solve(**{"warm_start": bool(results), "prove": False, **solve_options}))
            measures.append(measured(results[-1]))
            solve_options.pop("start", None)
            if results[-1].interrupted:
                break
    finally:
        parameter.value = before
    efforts, risks = np.array(measures).T
    return Tradeoff(parameter.name(), points[: len(results)], efforts, risks, tuple(results))


def _unweighted(form: Form, parameter: cp.Parameter, result: Result) -> tuple[float, float]:
    """Return the effort and the risk with the parameter at 1, if it is only ever their weight."""
    terms, forms = (*form.effort_terms, *form.risk_terms), [form]
    if not any(used is parameter for term in terms for used in term.expression.parameters()):
        # In (1 - λ) risk + λ effort, the risk has weight 1 at λ = 0.
        forms = [replace(form, objective=substitute(form.objective, {parameter: x})) for x in (1.0, 0.0)]
    efforts = (_effort(f, result) for f in forms if f.effort_terms)
    risks = (f.sense * total(f.risk_terms, result.solution) for f in forms if f.risk_terms)
    return next(efforts, float(parameter.value)), next(risks, float(parameter.value))


def _effort(form: Form, result: Result) -> float:
    """Return the effort. A reward, as in Maximize(sum(keep)), is counted down from the unattacked data."""
    spent, idle = (total(form.effort_terms, at) + form.constant for at in (result.solution, unattacked(form)))
    return spent - min(idle, 0.0)
