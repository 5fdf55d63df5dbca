"""The mixed-integer entry point, against enumeration."""

import _thread
import itertools
import subprocess
import sys
import threading

import cvxpy as cp
import numpy as np
import pytest

from bilevel.solvers.branching import mixed_integer, runs, solve_mixed_integer
from bilevel.solvers.branching.runs import Claim, Limits, Stop

CHOICES = np.array(list(itertools.product((0.0, 1.0), repeat=8)))


def selection(seed, norm, unit=1.0, weight=1.0):
    """Return the choice of at most three columns whose sum is nearest a target, and its optimum."""
    rng = np.random.default_rng(seed)
    A, target = rng.normal(size=(4, 8)), rng.normal(size=4)
    on, miss = cp.Variable(8, boolean=True), cp.Variable(4)
    objective = cp.Minimize(weight / unit * cp.norm(miss, norm) + weight)
    problem = cp.Problem(objective, [miss == unit * (A @ on - target), cp.sum(on) <= 3])
    misses = CHOICES[CHOICES.sum(axis=1) <= 3] @ A.T - target
    return problem, weight * (np.linalg.norm(misses, norm, axis=1).min() + 1)


def market_split(rows=5):
    """Return equations in booleans that no solver settles quickly (Cornuéjols and Dawande, 1999)."""
    A = np.random.default_rng(0).integers(0, 100, (rows, 10 * (rows - 1)))
    on = cp.Variable(A.shape[1], boolean=True)
    return on, A @ on - A.sum(axis=1) // 2


@pytest.mark.parametrize("norm", [1, 2])
@pytest.mark.parametrize(("unit", "weight"), [(1, 1), (1e9, 1e-9), (1e-9, 1e7)])
def test_the_optimum_is_proved_in_any_units(norm, unit, weight):
    problem, best = selection(0, norm, unit, weight)
    found = solve_mixed_integer(problem)
    assert found.is_checked
    assert [found.value, found.bound] == pytest.approx([best, best], rel=1e-7, abs=0)


def test_infeasibility_is_proved():
    count = cp.Variable(2, integer=True, bounds=[0, 5])
    found = solve_mixed_integer(cp.Problem(cp.Minimize(count[0]), [2 * cp.sum(count) == 5]))
    assert (found.point, found.bound, found.is_checked) == ({}, np.inf, True)


@pytest.mark.parametrize("lie", [np.inf, 100.0])
def test_a_false_claim_of_the_solver_is_caught(monkeypatch, lie):
    monkeypatch.setattr(mixed_integer, "run_solver", lambda *_: Claim(Stop.FINISHED, (), lie))
    problem, best = selection(1, 1)
    found = solve_mixed_integer(problem)
    assert [found.value, found.bound] == pytest.approx([best, best], rel=1e-7)


@pytest.mark.parametrize("solver", ["HIGHS", "SCIP"])
def test_a_node_limit_before_any_point_is_no_error(solver):
    on, miss = market_split()
    problem = cp.Problem(cp.Minimize(cp.sum(on)), [miss == 0])
    claim = mixed_integer.run_solver(mixed_integer.as_program(problem), solver, Limits(np.inf, 1))
    assert (claim.stop, claim.points) == (Stop.NODE_LIMIT, ())
    assert 0 < claim.bound < on.size


@pytest.mark.parametrize("solver", ["HIGHS", "SCIP"])
def test_ctrl_c_stops_the_solver(monkeypatch, solver):
    def press(jobs, seconds, wait=runs.wait):
        if seconds == runs._TICK:
            _thread.interrupt_main()
        return wait(jobs, seconds)

    monkeypatch.setattr(runs, "wait", press)
    with pytest.raises(KeyboardInterrupt):
        solve_mixed_integer(cp.Problem(cp.Minimize(cp.norm1(market_split()[1]))), solver)


def test_searches_share_their_threads():
    """SCIP crashes the process once 64 threads have differentiated an expression."""
    threads = set()
    for _ in range(70):
        runs.run_interruptibly(lambda: threads.add(threading.current_thread()), lambda: None)
    assert len(threads) <= 16


def test_an_error_in_scip_after_a_solve_through_cvxpy_neither_crashes_nor_prints():
    code = """
import ctypes, pyscipopt
from bilevel.solvers.branching import scip
pyscipopt.Model().redirectOutput()  # As cvxpy does.
scip._silence_errors()
ctypes.CDLL(pyscipopt.scip.__file__).SCIPmessagePrintError(b"an error, without the interpreter's lock")
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, check=False)
    assert (done.returncode, done.stderr) == (0, b"")
