from types import SimpleNamespace

import cvxpy as cp
import numpy as np
import osqp
import pytest

from bilevel.solvers.calls import WarmOSQP, solve_accurately


def test_osqp_tells_small_coefficients_from_a_contradiction():
    x = cp.Variable(3)
    effort, goal = cp.Minimize(cp.norm1(x)), x[0] + 2 * x[1]
    assert solve_accurately(cp.Problem(effort, [1e-5 * goal >= 1]), "OSQP") != "infeasible"
    assert solve_accurately(cp.Problem(effort, [goal >= 4, x <= 1]), "OSQP") == "infeasible"


@pytest.mark.parametrize("solve", [WarmOSQP().solve, lambda problem: solve_accurately(problem, "OSQP")])
def test_the_interrupt_that_osqp_catches_is_raised_again(solve, monkeypatch):
    info = SimpleNamespace(
        status="interrupted", status_val=osqp.SolverStatus.OSQP_SIGINT, run_time=0.0, iter=1
    )
    monkeypatch.setattr(
        osqp.OSQP, "solve", lambda *_, **__: SimpleNamespace(info=info, prim_inf_cert=np.zeros(2))
    )
    with pytest.raises(KeyboardInterrupt):
        solve(cp.Problem(cp.Minimize(cp.sum_squares(cp.Variable(2) - 1))))
