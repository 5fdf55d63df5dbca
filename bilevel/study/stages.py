"""What happens inside a run's processes: build a problem, then survey it, solve it or check an answer.

An answer is checked in another process than the one that found it, on a problem built anew. So nothing that a
method does to its problem, or to this package, reaches its grade.
"""

import inspect
import json
import os
import pickle
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from time import perf_counter, process_time
from typing import Any, NamedTuple, Protocol

import numpy as np

from bilevel.errors import InputError, MethodError
from bilevel.expressions.values import store_value
from bilevel.modelling.start import read_point
from bilevel.problem import Problem
from bilevel.result import Result, Step
from bilevel.study.cases import Case, as_answer
from bilevel.study.fingerprint import fingerprint
from bilevel.study.machine import peak_memory

#: A longer history is thinned to this many steps.
HISTORY_STEPS = 200


class RunLimits(NamedTuple):
    """What all runs of a study share."""

    time_limit: float
    repeats: int
    feasibility_tolerance: float


@dataclass(frozen=True)
class Job:
    """One run. `source` and `method` are pickled; a job with no method only surveys its problem."""

    source: bytes
    method: bytes | None
    seed: int
    limits: RunLimits


class Report(Protocol):
    """Sends fields of the run's row to the launcher. A `phase` restarts the clock."""

    def __call__(self, **fields: Any) -> None: ...


def survey(job: Job, scratch: Path, report: Report) -> None:
    """Report a hash of the problem as built, which covers whatever data the factory read."""
    case = _build(job, scratch)
    report(fingerprint=fingerprint(case))


def solve(job: Job, scratch: Path, report: Report) -> None:
    """Time the method, and leave its point in `scratch`."""
    builds, times = [], []
    for _ in range(job.limits.repeats):
        report(phase="build")
        case = method = work = returned = None  # The last repeat's arrays must not add to the peak.
        method = pickle.loads(job.method or b"")
        case, seconds = _timed(partial(_build, job, scratch))
        builds.append(seconds[0])
        problem = case.subject if isinstance(case.subject, Problem) else None
        variables = problem.variables() if problem else []
        work = _bind(method, case.subject, job)
        report(build_time=min(builds), instance=problem and fingerprint(problem), optimum=_text(case.optimum))
        report(phase="solve", sense=problem and problem.normal_form().sense)
        try:
            returned, seconds = _timed(work)
        except (MethodError, NotImplementedError) as error:
            report(outcome="not_applicable", reason=str(error))
            return
        times.append(seconds)
        wall, cpu = map(min, zip(*times, strict=True))
        report(phase="check", solve_time=wall, cpu_time=cpu, peak_memory=peak_memory())
        if wall >= job.limits.time_limit:
            break
    if problem:
        _hand_in(as_answer(returned, problem), problem, variables, scratch, report)
    elif case and case.check:
        measures, seconds = _timed(partial(case.check, returned))
        measures = _plain(measures)
        report(value=_text(measures.pop("value", None)), measures=measures, check_time=seconds[0])
    if case and case.reference:
        references = []
        for _ in range(job.limits.repeats):
            report(phase="reference")
            references.append(_timed(case.reference)[1][1])
        report(reference_time=min(references))


def check(job: Job, scratch: Path, report: Report) -> None:
    """Grade the point in `scratch`."""
    case = _build(job, scratch)
    problem: Any = case.subject
    report(phase="check", instance=fingerprint(problem))
    variables = problem.variables()
    with np.load(scratch / "point.npz", allow_pickle=False) as saved:
        point = {variables[int(position)]: saved[position] for position in saved.files}
    try:
        found, seconds = _timed(partial(problem.evaluate, point, tolerance=job.limits.feasibility_tolerance))
    except InputError as error:
        report(feasible=False, reason=str(error))
        return
    report(feasible=found.feasible, violation=_text(found.violation), check_time=seconds[0])
    if not found.feasible:
        report(reason=f"Its point fails the check. {found.reasons[0]}")
        return
    report(value=_text(found.value))
    if case.check:
        for variable, value in found.solution.items():
            store_value(variable, np.array(value))
        report(measures=_plain(case.check(found)))


def _build(job: Job, scratch: Path) -> Case:
    random.seed(job.seed)
    np.random.seed(job.seed)
    source = pickle.loads(job.source)
    factory = source.load(scratch)
    built = _call(factory, {"seed": job.seed}, **source.arguments)()
    if not isinstance(built, Problem | Case):
        raise InputError(
            f"The factory returned a {type(built).__name__}, not a bl.Problem or a bl.study.Case."
        )
    return built if isinstance(built, Case) else Case(built)


def _call(function: Any, offered: Mapping[str, Any], /, *args: Any, **given: Any) -> Callable[[], Any]:
    """Bind the arguments, and those of the `offered` keywords that `function` names and lacks."""
    names = inspect.signature(function).parameters.keys() - getattr(function, "keywords", {}).keys()
    keywords = {name: value for name, value in offered.items() if name in names} | given
    try:
        inspect.signature(function).bind(*args, **keywords)
    except TypeError as error:
        raise InputError(
            f"Cannot call your function: {error}. A study passes only, by name: {', '.join(offered)}."
        ) from error
    return partial(function, *args, **keywords)


def _bind(method: Any, subject: Any, job: Job) -> Callable[[], Any]:
    common = {
        "seed": job.seed,
        "time_limit": job.limits.time_limit,
        "feasibility_tolerance": job.limits.feasibility_tolerance,
    }
    if callable(method):
        return _call(method, common, subject)
    return (
        partial(subject.solve, **(common | method))
        if isinstance(subject, Problem)
        else partial(subject, **method)
    )


def _timed(work: Callable[[], Any]) -> tuple[Any, tuple[float, float]]:
    """Return what `work` returns, and its seconds on the clock and on the CPU, finished children included."""

    def clocks() -> np.ndarray:
        return np.array([perf_counter(), process_time() + sum(os.times()[2:4])])

    began = clocks()
    returned = work()
    wall, cpu = (clocks() - began).tolist()
    return returned, (wall, cpu)


def _hand_in(answer: Any, problem: Problem, variables: list[Any], scratch: Path, report: Report) -> None:
    steps = [Step(*step) for step in answer.history]
    # Spaced evenly in the logarithm, since most of the progress comes early.
    kept = np.geomspace(1, max(len(steps), 1), HISTORY_STEPS).round().astype(int) - 1
    steps = steps if len(steps) <= HISTORY_STEPS else [steps[k] for k in np.unique(kept)]
    report(
        status=str(answer.status),
        claimed_value=_text(answer.value),
        bound=_text(answer.bound),
        history=[[_text(float(x)) for x in (s.iteration, s.time, s.value, s.violation)] for s in steps],
    )
    if isinstance(answer, Result):
        report(algorithm=answer.method, solver=answer.solver, notes=" ".join(answer.notes))
    else:
        report(measures=_plain(answer.measures))
    if not answer.solution or answer.status in ("infeasible", "unbounded"):
        return
    names = [variable.name() for variable in variables]
    by_name = {name: v for name, v in zip(names, variables, strict=True) if names.count(name) == 1}
    given = {by_name.get(key, key) if isinstance(key, str) else key: x for key, x in answer.solution.items()}
    try:
        point = read_point(problem.normal_form(), given, "Its answer")
    except InputError as error:
        report(feasible=False, reason=str(error))
        return
    arrays: dict[str, Any] = {str(k): point[v] for k, v in enumerate(variables) if v in point}
    np.savez(scratch / "point.npz", **arrays)


def _text(number: Any) -> float | str | None:
    """Return a number that JSON can hold: NaN is None, and infinity a string that `float` reads."""
    if number is None or np.isnan(number := float(number)):
        return None
    return number if np.isfinite(number) else str(number)


def _plain(measures: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(measures, Mapping):
        raise InputError(f"The measures are a {type(measures).__name__}. Return a dict, {{name: number}}.")
    text = json.dumps(
        {str(name): x for name, x in measures.items()}, default=lambda x: np.asarray(x).tolist()
    )
    return dict(json.loads(text, parse_constant=lambda name: None))
