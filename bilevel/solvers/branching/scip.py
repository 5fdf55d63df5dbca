"""One run of SCIP on a program, with each complementary pair as an SOS1 constraint."""

import ctypes
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyscipopt as scip

from bilevel.expressions.lifting.columns import PRODUCT, SQUARE, Rows
from bilevel.solvers.branching.program import Program
from bilevel.solvers.branching.runs import Claim, Limits, Stop, run_interruptibly

_SETTINGS: dict[str, Any] = {
    "misc/catchctrlc": False,
    "numerics/feastol": 1e-7,
    # SoPlex prints a warning when it is asked for less than 1e-10, and SCIP retries at 1e-3 of a tolerance.
    "constraints/nonlinear/tightenlpfeastol": False,
    "propagating/obbt/dualfeastol": 1e-7,
    # Substituting into a square expands it, and SCIP may then fail to see that it is convex.
    "presolving/donotmultaggr": True,
    "presolving/donotaggr": True,
    # These take longer than the rest of a small search.
    "heuristics/multistart/freq": -1,
    "heuristics/mpec/freq": -1,
}
_STOPS = {
    **dict.fromkeys(("optimal", "infeasible", "gaplimit"), Stop.FINISHED),
    "totalnodelimit": Stop.NODE_LIMIT,
    "timelimit": Stop.TIME_LIMIT,
}
_KEPT_POINTS = 5
#: A factor on the cost, which divides SCIP's absolute tolerance on it.
_MAGNIFICATION = 100.0
#: The weight of a convex cost's constraint, and the gap that SCIP's cuts can be relied on to close.
_SHARPNESS, _CUT_ACCURACY = 8.0, 2e-7
#: SCIP prunes a node whose bound is within its epsilon, 1e-9, of the best value.
_RESOLUTION = 1e-8


class Window(NamedTuple):
    """The values that SCIP looks at, in the units of `Program.cost` less its constant.

    Attributes:
        floor: SCIP minimises max(cost, `floor`), so that no relaxation is unbounded.
        ceiling: Nothing above it is sought.
    """

    floor: float = -np.inf
    ceiling: float = np.inf


def run_scip(
    program: Program, limits: Limits, window: Window, report: Callable[[float], None] = lambda value: None
) -> Claim:
    """Solve, and `report` SCIP's best value now and then."""
    _silence_errors()
    model, variables = _model(program, window)
    _configure(model, program, limits)
    factor, best = program.unit / _MAGNIFICATION, [np.inf]

    def note(*_: Any) -> None:
        best[0] = model.getSolObjVal(model.getBestSol()) * factor

    model.attachEventHandlerCallback(note, [scip.SCIP_EVENTTYPE.BESTSOLFOUND])
    stop = run_interruptibly(model.optimizeNogil, model.interruptSolve, lambda: report(best[0]))
    stop = stop or _STOPS.get(model.getStatus(), Stop.FAILED)
    points = tuple(
        program.completed(np.array([1.0, *(0.0 if v is None else found[v] for v in variables[1:])]))
        for found in model.getSols()[:_KEPT_POINTS]
    )
    claim = Claim(stop, points, -np.inf, model.getNTotalNodes())
    if stop != Stop.FAILED and not model.isInfinity(-(dual := model.getDualbound())):
        bound = np.inf if model.isInfinity(dual) else (dual - _RESOLUTION) * factor
        floor, ceiling = ((end + program.cost[0]) * program.unit for end in window[:2])
        if floor == -np.inf or bound - floor > 1e-6 * abs(window.floor) * program.unit:
            claim = claim._replace(bound=min(bound, ceiling))
    model.free()
    return claim


def _silence_errors() -> None:
    """Remove SCIP's printer of errors, which is one for the whole process. A status says the same.

    Any solve by SCIP through cvxpy leaves a printer that calls Python without taking the interpreter's lock,
    so the next error in a thread would crash the process. PySCIPOpt has no call to undo that.
    """
    with suppress(AttributeError):  # Windows does not look for a name in a library's dependencies.
        ctypes.CDLL(scip.scip.__file__).SCIPmessageSetErrorPrinting(None, None)


def _model(program: Program, window: Window) -> tuple[scip.Model, list[Any]]:
    model = scip.Model()
    model.hideOutput()
    defined = {0, *(item.column for item in program.definitions)}
    variables = [
        None
        if k in defined
        else model.addVar(lb=_finite(lower), ub=_finite(upper), vtype="I" if whole else "C")
        for k, (lower, upper, whole) in enumerate(
            zip(program.lower, program.upper, program.integer, strict=True)
        )
    ]
    terms = [1.0, *variables[1:]]
    for column, function, arguments in program.definitions:
        terms[column] = function.formula(scip, *(terms[k] for k in arguments))

    def expressions(rows: Rows) -> list[Any]:
        columns, weights, starts = rows.indices.tolist(), rows.data.tolist(), rows.indptr.tolist()
        return [
            scip.quicksum(weights[k] * terms[columns[k]] for k in range(start, stop) if weights[k])
            for start, stop in pairwise(starts)
        ]

    for row in expressions(program.zeros):
        model.addCons(row == 0)
    for row in expressions(program.negatives):
        model.addCons(row <= 0)
    for first, second in program.pairs.tolist():
        if first == second:
            model.chgVarUb(variables[first], 0.0)
        else:
            model.addConsSOS1([variables[first], variables[second]])
    weight = _MAGNIFICATION
    top = model.addVar(lb=_finite(window.floor * weight), ub=_finite(window.ceiling * weight), obj=1.0)
    (cost,) = expressions(Rows(program.cost - np.eye(1, len(terms)) * program.cost[0]))
    # Asked for more digits than its cuts can give, SCIP branches on a convex function without end.
    sharpness = weight if cost.degree() <= 1 or program.nonconvex else _SHARPNESS
    model.addCons(sharpness * cost <= sharpness / weight * top)
    model.addObjoffset(weight * program.cost[0])
    return model, variables


def _configure(model: scip.Model, program: Program, limits: Limits) -> None:
    # On products of unbounded variables, conflict analysis derives infinite bounds and then fails.
    model.setParam("conflict/enable", not program.nonconvex)
    if not program.nonconvex:
        model.setParam("nlp/disable", True)
        if program.definitions:
            model.setParam("limits/absgap", _CUT_ACCURACY * _MAGNIFICATION)
    elif all(item.function in (PRODUCT, SQUARE) for item in program.nonconvex):
        # The envelope of a product is only as tight as its factors' bounds, so tighten them at every node.
        model.setParam("propagating/obbt/freq", 1)
    model.setParams(_SETTINGS | {"limits/gap": limits.gap})
    if limits.seconds is not None:
        model.setParam("limits/time", min(limits.seconds, model.infinity()))
    if limits.nodes is not None:
        model.setParam("limits/totalnodes", limits.nodes)


def _finite(end: float) -> float | None:
    return float(end) if np.isfinite(end) else None
