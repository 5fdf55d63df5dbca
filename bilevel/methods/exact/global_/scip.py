"""One run of SCIP on a program, with each complementary pair as an SOS1 constraint."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyscipopt as scip

from bilevel.arrays import Array
from bilevel.expressions.lifting.columns import PRODUCT, SQUARE, Rows
from bilevel.modelling.reformulation.program import Program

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
#: Seconds between reports of progress.
_TICK = 0.5
_KEPT_POINTS = 5
#: The weight of a convex cost's constraint, and the gap that SCIP's cuts can be relied on to close.
_SHARPNESS, _CUT_ACCURACY = 8.0, 2e-7
#: SCIP prunes a node whose bound is within its epsilon, 1e-9, of the best value.
_RESOLUTION = 1e-8


@dataclass(frozen=True)
class Request:
    """What to ask of SCIP. It minimises max(cost, `floor`), so that no relaxation is unbounded.

    Attributes:
        floor, ceiling: In the units of `Program.cost`, less its constant. Nothing above `ceiling` is sought.
        magnification: A factor on the cost, which divides SCIP's absolute tolerance on it.
        tangents: Linear costs that are nowhere above the true one.
        is_plain: Whether to do without presolving, for a second opinion.
        is_proof: Whether `ceiling` is below the best known point, so that there is probably nothing to find.
    """

    floor: float
    ceiling: float = np.inf
    magnification: float = 100.0
    tangents: tuple[Array, ...] = ()
    gap: float = 0.0
    seconds: float | None = None
    nodes: int | None = None
    is_plain: bool = False
    is_proof: bool = False


class Outcome(NamedTuple):
    """SCIP's status, its points, best first, and its lower bound on the true objective."""

    status: str
    points: list[Array]
    bound: float
    nodes: int


def branch_and_bound(program: Program, request: Request, report: Callable[[float, float], bool]) -> Outcome:
    """Solve. `report(value, bound)` is called as the search goes on, and stops it by returning True.

    Ctrl-C stops it too, with the status "interrupted".
    """
    model, variables = _model(program, request)
    _configure(model, program, request)
    factor, floor = program.unit / request.magnification, request.floor * request.magnification
    offset = program.cost[0] * request.magnification

    def bound() -> float:
        dual = model.getDualbound()
        if dual - offset <= floor + 1e-6 * abs(floor):
            return -np.inf
        unsought = (request.ceiling + program.cost[0]) * program.unit
        return unsought if model.isInfinity(dual) else min(unsought, (dual - _RESOLUTION) * factor)

    state = [np.inf, -np.inf]

    def note(*_: Any) -> None:
        state[:] = model.getSolObjVal(model.getBestSol()) * factor if model.getNSols() else np.inf, bound()

    events = scip.SCIP_EVENTTYPE
    model.attachEventHandlerCallback(note, [events.BESTSOLFOUND, events.DUALBOUNDIMPROVED])
    status = _optimise(model, lambda: report(*state)) or model.getStatus()
    points = [
        program.completed(np.array([1.0, *(0.0 if v is None else found[v] for v in variables[1:])]))
        for found in model.getSols()[:_KEPT_POINTS]
    ]
    outcome = Outcome(status, points, -np.inf if status == "failed" else bound(), model.getNTotalNodes())
    model.free()
    return outcome


@cache
def _workers(process: int) -> ThreadPoolExecutor:
    """Threads are reused, as SCIP's CppAD crashes in the 64th that it meets. A fork needs its own."""
    return ThreadPoolExecutor(16, f"bilevel-scip-{process}")


def _optimise(model: scip.Model, tick: Callable[[], bool]) -> str | None:
    """SCIP works in a thread, so that this one is free to show progress and to hear Ctrl-C."""
    status = None
    job = _workers(os.getpid()).submit(model.optimizeNogil)
    try:
        while not wait([job], _TICK).done and not tick():
            pass
    except KeyboardInterrupt:
        status = "interrupted"
    finally:
        while not job.done():
            # SCIP refuses the call between two stages. PySCIPOpt raises plain Exceptions.
            with suppress(Exception, KeyboardInterrupt):
                model.interruptSolve()
                wait([job], 0.05)
    return status or ("failed" if job.exception() else None)


def _model(program: Program, request: Request) -> tuple[scip.Model, list[Any]]:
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
    weight = request.magnification
    top = model.addVar(lb=request.floor * weight, ub=_finite(request.ceiling * weight), obj=1.0)
    costs = np.array([program.cost, *request.tangents]) - np.eye(1, len(terms)) * program.cost[0]
    for row in expressions(Rows(costs)):
        # Asked for more digits than its cuts can give, SCIP branches on a convex function without end.
        sharpness = weight if row.degree() <= 1 or program.nonconvex else _SHARPNESS
        model.addCons(sharpness * row <= sharpness / weight * top)
    model.addObjoffset(weight * program.cost[0])

    return model, variables


def _configure(model: scip.Model, program: Program, request: Request) -> None:
    if request.is_plain:
        model.setPresolve(scip.SCIP_PARAMSETTING.OFF)
    if request.is_proof:
        model.setHeuristics(scip.SCIP_PARAMSETTING.OFF)
        model.setParam("heuristics/subnlp/freq", 1)
    # On products of unbounded variables, conflict analysis derives infinite bounds and then fails loudly.
    model.setParam("conflict/enable", not program.nonconvex)
    if not program.nonconvex:
        model.setParam("nlp/disable", True)
        if program.definitions and not request.tangents:
            model.setParam("limits/absgap", _CUT_ACCURACY * request.magnification)
    elif all(item.function in (PRODUCT, SQUARE) for item in program.nonconvex):
        # The envelope of a product is only as tight as its factors' bounds, so tighten them at every node.
        model.setParam("propagating/obbt/freq", 1)
    limits = {"limits/gap": request.gap, "limits/time": request.seconds, "limits/totalnodes": request.nodes}
    model.setParams(_SETTINGS | {name: limit for name, limit in limits.items() if limit is not None})


def _finite(end: float) -> float | None:
    return float(end) if np.isfinite(end) else None
