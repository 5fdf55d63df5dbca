"""Run problems by methods by seeds, skipping what a folder already holds."""

import contextlib
import itertools
import os
import sys
from collections import Counter
from collections.abc import Iterable
from datetime import UTC, datetime
from numbers import Integral, Real
from typing import Any, NamedTuple

from tqdm.auto import tqdm

from bilevel.errors import InputError, TooLargeError
from bilevel.files import atomic_write
from bilevel.modelling.evaluation import FEASIBILITY_TOLERANCE
from bilevel.study import machine
from bilevel.study.fingerprint import fingerprint
from bilevel.study.folder import Folder
from bilevel.study.grading import ATOL, RTOL, with_outcome
from bilevel.study.inputs import read_methods, read_problems
from bilevel.study.results import Study, with_earlier_runs
from bilevel.study.shipping import pack
from bilevel.study.stages import Job, RunLimits
from bilevel.study.workers import Workers

MOST_SEEDS = 10_000


class _Label(NamedTuple):
    problem: str
    method: str
    seed: int


def run(
    problems: Any,
    methods: Any = None,
    *,
    solvers: Iterable[str | None] | None = None,
    seeds: Iterable[int] | int = 1,
    time_limit: float = 60.0,
    out: str | os.PathLike[str] | None = None,
    rerun: bool | str | Iterable[str] = False,
    n_jobs: int | None = None,
    cluster: Any = None,
    threads: int = 1,
    repeats: int = 1,
    rtol: float = RTOL,
    atol: float = ATOL,
    feasibility_tolerance: float = FEASIBILITY_TOLERANCE,
) -> Study:
    """Run every method on every problem with every seed, each in a fresh process, and grade the answers.

    Args:
        problems: `{name: factory}`, where a factory is a function that returns a `Problem` or a `Case`, the
            path of a problem script, or either in a pair with a dict of arguments. Or one or more paths of
            scripts, folders of scripts and JSON files. A factory that has a `seed` argument gets the seed.
        methods: `{name: method}` or a list; "auto" by default. A method is a name or a dict of keywords for
            `Problem.solve`, or a function of the problem that returns `{variable: array}`, a `Result` or an
            `Answer`. It gets `seed`, `time_limit` and `feasibility_tolerance` if it has those arguments.
        solvers: Run each built-in method that names no solver with each of these; None is its default.
        seeds: The seeds, or how many; at most `MOST_SEEDS`.
        time_limit: Seconds for each solve. A second later its process is killed.
        out: A folder to save each run in as it ends. Running again does only what is new, changed or crashed.
        rerun: Do not reuse saved runs: all of them if True, or those of the problems and methods so named.
        n_jobs: Runs at a time: by default one, or as many as the cluster has threads.
        cluster: A dask scheduler's address, a `Client` or a cluster object.
        threads: The threads of each run's linear algebra and solvers.
        repeats: Build and solve this many times in a run, and keep the least times.
        rtol, atol: A value counts as equal to the best if it is within `atol + rtol * abs(best)`.
        feasibility_tolerance: The relative violation up to which any method's point is feasible.
    """
    seeds = _read_seeds(seeds)
    _require_positive(
        Real, time_limit=time_limit, atol=atol, rtol=rtol, feasibility_tolerance=feasibility_tolerance
    )
    _require_positive(
        Integral, threads=threads, repeats=repeats, n_jobs=1 if n_jobs in (None, -1) else n_jobs
    )
    sources = read_problems(problems)
    named = read_methods({"auto": {}} if methods is None else methods, solvers)
    stale = _read_rerun(rerun, [*sources, *named])
    limits = RunLimits(float(time_limit), int(repeats), float(feasibility_tolerance))
    settings = limits._asdict() | {"threads": int(threads), "versions": machine.versions()}
    packed_sources = {name: pack(source, f"Problem {name!r}") for name, source in sources.items()}
    packed_methods = {name: pack(method, f"Method {name!r}") for name, method in named.items()}
    source_hashes = {name: fingerprint(name, source.code()) for name, source in sources.items()}
    method_hashes = {name: fingerprint(name, method, settings) for name, method in named.items()}
    folder = None if out is None else Folder(out)

    with (
        folder.claimed() if folder else contextlib.nullcontext(),
        Workers(n_jobs, threads, cluster) as workers,
    ):
        rows = folder.rows() if folder else {}
        # Each problem is built once beforehand, since a factory may read data that have changed.
        surveys = {(p, seed): Job(packed_sources[p], None, seed, limits) for p in sources for seed in seeds}
        built = dict(_progress(workers.run(surveys), "building", len(surveys)))
        keys = {
            _Label(p, m, seed): fingerprint(
                source_hashes[p], built[p, seed].get("fingerprint"), method_hashes[m], seed
            )
            for (p, seed), m in itertools.product(surveys, named)
        }
        plan = {"problems": list(sources), "methods": list(named), "seeds": seeds, **settings}
        plan |= {"rtol": float(rtol), "atol": float(atol), "keys": list(keys.values())}
        if folder:
            folder.write_plan(plan)

        jobs, unbuilt, reused = {}, [], []
        for label, key in keys.items():
            if key in rows and rows[key]["outcome"] != "crashed" and stale.isdisjoint(label[:2]):
                reused.append(label)
            elif "outcome" in (survey := built[label.problem, label.seed]):
                unbuilt.append((label, survey))
            else:
                jobs[label] = Job(
                    packed_sources[label.problem], packed_methods[label.method], label.seed, limits
                )
        notes = [*folder.notes(), *_reuse_notes(reused, len(keys))] if folder else []
        for note in notes:
            print(note, file=sys.stderr)
        ended = itertools.chain(unbuilt, workers.run(jobs))
        for label, found in _progress(ended, "running", len(unbuilt) + len(jobs)):
            stamp = {"key": keys[label], "finished": datetime.now(UTC).isoformat(timespec="seconds")}
            rows[keys[label]] = row = label._asdict() | with_outcome(found, time_limit) | stamp
            if folder:
                folder.append(row)
        if folder:
            whole = Study(with_earlier_runs(plan, rows), rows)
            atomic_write(folder.path / "results.csv", whole.table(per="run", format="csv"))
    return Study(plan, rows, notes)


def _reuse_notes(reused: list[_Label], total: int) -> list[str]:
    counts = ", ".join(f"{n} of {name!r}" for name, n in Counter(label.method for label in reused).items())
    note = (
        f"Reused {len(reused)} of {total} runs from the folder: {counts}. A file that a method reads is not "
        "watched for changes. To run them again, pass rerun=True or rerun=[names] (--rerun in the command)."
    )
    return [note] if reused else []


def _read_rerun(rerun: Any, names: list[str]) -> set[str]:
    if isinstance(rerun, bool):
        return set(names if rerun else ())
    given = list(rerun) if isinstance(rerun, Iterable) and not isinstance(rerun, str) else [rerun]
    if unknown := [name for name in given if name not in names]:
        raise InputError(f"rerun names {unknown[0]!r}. Give True, or problems and methods among {names}.")
    return set(given)


def _progress(items: Iterable[Any], label: str, total: int) -> Any:
    return tqdm(items, label, total, leave=False, disable=None, delay=1)


def _read_seeds(seeds: Any) -> list[int]:
    given = range(seeds) if isinstance(seeds, Integral) else seeds
    listed = list(itertools.islice(given, MOST_SEEDS + 1)) if isinstance(given, Iterable) else []
    if len(listed) > MOST_SEEDS:
        raise TooLargeError(f"A study takes at most {MOST_SEEDS:,} seeds. Give fewer, or split it.")
    if not listed or not all(isinstance(seed, Integral) and 0 <= int(seed) < 2**32 for seed in listed):
        raise InputError(
            f"seeds is {seeds!r}. Give a count, or integers from 0 to 2**32 - 1 such as range(5)."
        )
    return list(dict.fromkeys(map(int, listed)))


def _require_positive(kind: type, **values: Any) -> None:
    for name, value in values.items():
        if not (isinstance(value, kind) and 0 < float(value) < float("inf")):  # type: ignore[arg-type]
            noun = "whole" if kind is Integral else "finite"
            raise InputError(f"{name} is {value!r}. Give a {noun} number above 0.")
