"""One run of HiGHS on a mixed-integer linear program."""

from typing import Any

import highspy
import numpy as np
import scipy.sparse as sp

from bilevel.solvers.branching.program import Program
from bilevel.solvers.branching.runs import Claim, Limits, Stop, run_interruptibly

_SETTINGS = {
    "output_flag": False,
    "primal_feasibility_tolerance": 1e-9,
    "dual_feasibility_tolerance": 1e-9,
    "mip_feasibility_tolerance": 1e-9,
    "mip_abs_gap": 1e-9,
    # HiGHS drops smaller coefficients, and refuses larger ones. These are the widest limits that it allows.
    "small_matrix_value": 1e-12,
    "large_matrix_value": np.inf,
}
_STATUS = highspy.HighsModelStatus
_STOPS = {
    _STATUS.kOptimal: Stop.FINISHED,
    _STATUS.kInfeasible: Stop.FINISHED,
    _STATUS.kSolutionLimit: Stop.NODE_LIMIT,
    _STATUS.kTimeLimit: Stop.TIME_LIMIT,
}


def new_highs(**settings: Any) -> highspy.Highs:
    """Return a silent, accurate solver. A setting of None keeps its default."""
    highs = highspy.Highs()
    for name, value in (_SETTINGS | settings).items():
        if value is not None:
            highs.setOptionValue(name, value)
    return highs


def limit_threads(threads: int) -> None:
    """HiGHS reads no environment variable, but keeps the thread pool of its first run."""
    new_highs(threads=threads).run()


def run_highs(program: Program, limits: Limits) -> Claim:
    """Solve a program that has neither pairs nor definitions."""
    seconds = None if limits.seconds is None else float(limits.seconds)
    highs = new_highs(threads=1, time_limit=seconds, mip_max_nodes=limits.nodes, mip_rel_gap=limits.gap)
    rows = sp.vstack([program.zeros, program.negatives], format="csr")
    (count, width), whole = rows.shape, np.flatnonzero(program.integer)
    floors = np.where(np.arange(count) < program.zeros.shape[0], 0.0, -np.inf)
    highs.addVars(width, program.lower, program.upper)
    highs.changeColsCost(width, np.arange(width), program.cost)
    highs.changeColsIntegrality(len(whole), whole, np.ones(len(whole), dtype=np.uint8))
    highs.addRows(count, floors, np.zeros(count), rows.nnz, rows.indptr, rows.indices, rows.data)
    highs.HandleUserInterrupt = True
    stop = run_interruptibly(highs.run, highs.cancelSolve) or _STOPS.get(highs.getModelStatus(), Stop.FAILED)
    found, info = highs.getSolution(), highs.getInfo()
    if highs.getModelStatus() == _STATUS.kInfeasible:
        bound = np.inf
    else:
        bound = program.unit * info.mip_dual_bound if len(whole) and stop != Stop.FAILED else -np.inf
    points = (np.array(found.col_value),) if found.value_valid else ()
    return Claim(stop, points, bound, max(info.mip_node_count, 0))
