"""What every run of a branching solver shares: its limits, its answer, and how Ctrl-C reaches it."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from enum import Enum, auto
from functools import cache
from typing import NamedTuple

import numpy as np

from bilevel.arrays import Array

#: Seconds between reports of progress.
_TICK = 0.5


class Limits(NamedTuple):
    """When a search stops: after seconds or nodes, None for no limit, or at a relative gap."""

    seconds: float | None = None
    nodes: int | None = None
    gap: float = 0.0


class Stop(Enum):
    """Why a search stopped."""

    FINISHED = auto()
    NODE_LIMIT = auto()
    TIME_LIMIT = auto()
    INTERRUPTED = auto()
    FAILED = auto()


class Claim(NamedTuple):
    """What a solver says, unchecked: its points, best first, and a lower bound on the true objective."""

    stop: Stop
    points: tuple[Array, ...] = ()
    bound: float = -np.inf
    nodes: int = 0


def run_interruptibly(
    solve: Callable[[], object], interrupt: Callable[[], object], tick: Callable[[], None] = lambda: None
) -> Stop | None:
    """Solve in a thread, so that this one can `tick` and hear Ctrl-C. Return None after a normal end."""
    job = _workers(os.getpid()).submit(solve)
    try:
        while not wait([job], _TICK).done:
            tick()
    except KeyboardInterrupt:
        return Stop.INTERRUPTED
    finally:
        while not job.done():
            # SCIP refuses the call between two stages. PySCIPOpt raises plain Exceptions.
            with suppress(Exception, KeyboardInterrupt):
                interrupt()
                wait([job], 0.05)
    return Stop.FAILED if job.exception() else None


@cache
def _workers(process: int) -> ThreadPoolExecutor:
    """Threads are reused, as SCIP's CppAD crashes in the 64th that it meets. A fork needs its own."""
    return ThreadPoolExecutor(16, f"bilevel-branching-{process}")
