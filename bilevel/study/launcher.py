"""A process that starts each stage of a run, watches its clock, and kills it with its children.

It runs no user code. On Linux it imports the libraries once and forks, so a fresh process costs milliseconds.
"""

import contextlib
import ctypes
import importlib
import json
import multiprocessing
import os
import pickle
import pkgutil
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable
from multiprocessing import resource_tracker
from pathlib import Path
from typing import IO, Any

import cvxpy as cp
import psutil

from bilevel import bounds, expressions, followers, methods, modelling, solvers
from bilevel.solvers.branching import limit_threads
from bilevel.study import machine, stages
from bilevel.study.stages import Job

#: Seconds past the limit in which a method that watches the clock can hand in its best point.
GRACE = 1.0
#: Seconds past the limit for building and checking, which may have to import libraries.
ALLOWANCE = 10.0

_TICK = 0.05
_LIBRARIES_SAFE_TO_FORK = (
    "bilevel",
    "cvxpy",
    "numpy",
    "scipy",
    "sklearn",
    "pandas",
    "statsmodels",
    "formulaic",
)
_PR_SET_CHILD_SUBREAPER = 36


class Launcher:
    """Serves jobs for the study with process id `parent`, and ends when that does."""

    def __init__(self, parent: int, start_method: str, threads: int) -> None:
        self._parent = psutil.Process(parent)
        self._context: Any = multiprocessing.get_context(start_method)
        self._forks, self._threads = start_method == "fork", threads
        # Whatever a library prints must not land among the replies.
        self._jobs, self._replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
        with open(os.devnull, "r+b") as nowhere:
            os.dup2(nowhere.fileno(), 0)
            os.dup2(nowhere.fileno(), 1)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
        if sys.platform == "linux":
            # A run's descendants then come back to this process when their parents die, and can be found.
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        if self._forks:
            _warm_up(threads)
        elif os.name == "posix":
            resource_tracker.ensure_running()
        self._helpers = psutil.Process().children()

    def serve(self) -> None:
        """Answer each job with its row."""
        with contextlib.suppress(EOFError, BrokenPipeError):
            self._replies.write(b"ready")
            self._replies.flush()
            while True:
                job = pickle.load(self._jobs)
                with tempfile.TemporaryDirectory(prefix="bilevel-", ignore_cleanup_errors=True) as scratch:
                    row = self._run(job, Path(scratch))
                pickle.dump(row, self._replies)
                self._replies.flush()

    def _run(self, job: Job, scratch: Path) -> dict[str, Any]:
        if job.method is None:
            return self._watch(stages.survey, job, scratch)
        row = self._watch(stages.solve, job, scratch)
        for graded in ("value", "violation") if row.get("instance") else ():
            row.pop(graded, None)
        if "outcome" not in row and (scratch / "point.npz").exists():
            checked = self._watch(stages.check, job, scratch)
            if checked.get("instance", row["instance"]) != row["instance"]:
                checked = {
                    "outcome": "crashed",
                    "reason": "The factory builds a different problem each time, so the answer cannot be "
                    "checked. Give it a `seed` argument and draw all random numbers from that.",
                }
            row |= checked | {"measures": row.get("measures", {}) | checked.get("measures", {})}
        return row | {"versions": machine.versions(), "hardware": machine.hardware()}

    def _watch(self, stage: Callable[..., None], job: Job, scratch: Path) -> dict[str, Any]:
        """Run one stage in a new process, and return what it reported."""
        inbox, outbox = self._context.Pipe(duplex=False)
        inherited = (self._jobs, self._replies) if self._forks else ()
        process = self._context.Process(
            target=_enter, args=(stage, job, scratch, outbox, inherited, self._threads)
        )
        row: dict[str, Any] = {"phase": "build"}
        began, memory, late = time.monotonic(), 0, False
        try:
            process.start()
            outbox.close()
            watched = psutil.Process(process.pid)
            while "modules" not in row and not late:
                alive = process.is_alive()
                if inbox.poll(_TICK):
                    try:
                        fields = json.loads(inbox.recv_bytes())
                    except (EOFError, OSError):
                        process.join(GRACE)
                        break
                    row |= fields
                    began = time.monotonic() if "phase" in fields else began
                elif not alive:
                    break
                with contextlib.suppress(psutil.Error):
                    memory = max(memory, watched.memory_info().rss)
                if not _is_running(self._parent):
                    sys.exit(1)
                spare = GRACE if row["phase"] == "solve" else ALLOWANCE
                late = time.monotonic() - began > job.limits.time_limit + spare
        finally:
            seconds, code = time.monotonic() - began, process.exitcode
            self._kill_all(process)
            inbox.close()
        phase, modules = row.pop("phase"), row.pop("modules", None)
        if modules is None:
            cause = f"was killed after {seconds:.1f} s" if late else _death(code, scratch / "output")
            row |= {"outcome": "timed_out" if late else "crashed", "reason": f"The {phase} {cause}."}
            row |= {"solve_time": seconds, "peak_memory": memory} if phase == "solve" else {}
        if modules and self._forks:
            _preload(modules)
        return row

    def _kill_all(self, process: Any) -> None:
        while found := [p for p in psutil.Process().children(recursive=True) if p not in self._helpers]:
            for member in found:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
            process.join()
            psutil.wait_procs([p for p in found if p.pid != process.pid], timeout=GRACE)


def _enter(
    stage: Callable[..., None],
    job: Job,
    scratch: Path,
    outbox: Any,
    inherited: tuple[IO[bytes], ...],
    threads: int,
) -> None:
    """Run a stage, in its own process."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for pipe in inherited:
        pipe.close()
    with (scratch / "output").open("wb") as output:
        os.dup2(output.fileno(), 2)
    known = set(sys.modules)

    def report(**fields: Any) -> None:
        outbox.send_bytes(json.dumps(fields, allow_nan=False).encode())

    try:
        limit_threads(threads)
        stage(job, scratch, report)
    except BaseException as error:
        reason = f"{type(error).__name__}: {error}"
        report(outcome="crashed", reason=reason[:2000], traceback=traceback.format_exc()[-8000:])
    new = (name for name in list(sys.modules) if name not in known)
    report(modules=[name for name in new if name.partition(".")[0] in _LIBRARIES_SAFE_TO_FORK])


def _warm_up(threads: int) -> None:
    """Do the imports that the first solve would do, so that no method is charged for them."""
    for layer in (expressions, solvers, followers, modelling, bounds, methods):
        found = pkgutil.walk_packages(layer.__path__, f"{layer.__name__}.", onerror=lambda name: None)
        _preload(module.name for module in found)
    if threads == 1:  # More would start threads, which do not survive a fork.
        limit_threads(threads)
    machine.versions()
    x = cp.Variable(2)
    cp.Problem(cp.Minimize(cp.sum_squares(x)), [x >= 1]).get_problem_data("CLARABEL")


def _preload(names: Iterable[str]) -> None:
    for name in names:
        with contextlib.suppress(Exception):  # The run that needs the module will report the error.
            importlib.import_module(name)


def _is_running(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


def _death(code: int | None, output: Path) -> str:
    how = f"signal {-code} ({signal.strsignal(-code)})" if code and code < 0 else f"exit code {code}"
    printed = ""
    if output.is_file():
        with output.open("rb") as file:
            file.seek(max(0, output.stat().st_size - 300))
            printed = file.read().decode(errors="replace").strip()
    return f"died with {how}" + (f", after printing: {printed}" if printed else "")
