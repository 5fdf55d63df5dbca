"""Whatever the units and the solver, a convex solve gives the right value, and only true claims."""

import os
import signal
import threading
from types import SimpleNamespace

import cvxpy as cp
import numpy as np
import osqp
import pytest
from scipy.optimize import linprog

from bilevel import solvers
from bilevel.errors import MethodError
from bilevel.solvers import ConeProgram, Cones, Outcome, Verdict, backends, convex, evidence

OBJECTIVES = {
    "l1": (lambda x, u: cp.norm1(x), 1),
    "l2": (lambda x, u: cp.norm2(x), 1),
    "squares": (lambda x, u: cp.sum_squares(x), 2),
    "squared l1": (lambda x, u: cp.square(cp.norm1(x)), 2),
    "fourth powers": (lambda x, u: cp.sum(cp.power(x, 4)), 4),
    "power cones": (lambda x, u: cp.sum(cp.power(cp.abs(x), 2.5, approx=False)), 2.5),
    "l3": (lambda x, u: cp.pnorm(x, 3), 1),
    "exponential": (lambda x, u: cp.log_sum_exp(x / u) + cp.norm1(x) / u, 0),
    "semidefinite": (lambda x, u: cp.sigma_max(cp.reshape(x, (2, 3), order="C")), 1),
}


def least_change(name, unit):
    rng, x = np.random.default_rng(0), cp.Variable(6)
    rows = rng.normal(size=(2, 6))
    goal = [rows[0] @ x >= unit, rows[1] @ x == 2 * unit, x <= 1e6 * unit]
    return cp.Problem(cp.Minimize(OBJECTIVES[name][0](x, unit)), goal)


@pytest.mark.parametrize("name", OBJECTIVES)
def test_value_and_bound_follow_the_units(name):
    expected = least_change(name, 1.0).solve("SCS", eps=1e-10)
    for unit in (1e-7, 1.0, 1e7):
        found, size = solvers.solve(least_change(name, unit), prove=True), unit ** OBJECTIVES[name][1]
        assert found.value / size == pytest.approx(expected, rel=1e-7)
        assert expected * (1 - 1e-7) <= found.bound / size <= expected * (1 + 1e-9)


@pytest.mark.parametrize(
    ("solver", "name"),
    [("OSQP", "squares"), ("OSQP", "l1"), ("HIGHS", "l1"), ("HIGHS", "squares")]
    + [("SCS", name) for name in ("l2", "exponential", "semidefinite", "power cones")],
)
def test_every_solver_gets_the_same_scaling_and_check(solver, name):
    plain, ours = least_change(name, 1.0), least_change(name, 1e-6)
    expected, size = plain.solve("CLARABEL"), 1e-6 ** OBJECTIVES[name][1]
    found = solvers.solve(ours, solver, prove=True)
    assert [found.bound / size, ours.value / size] == pytest.approx([expected] * 2, rel=1e-6)
    assert ours.constraints[1].dual_value * 1e-6 / size == pytest.approx(
        plain.constraints[1].dual_value, rel=1e-3
    )


def test_a_solver_that_cannot_take_the_cones_is_refused_by_name():
    for solver in ("OSQP", "HIGHS"):
        with pytest.raises(MethodError, match=f"{solver} does not take"):
            solvers.solve(least_change("l2", 1.0), solver)


def random_linear_program(seed):
    """Return small whole-number data, and the same program in units from 1e-8 to 1e8."""
    rng = np.random.default_rng(seed)
    n, m, zero = rng.integers(1, 6), rng.integers(2, 8), rng.integers(0, 2)
    q, A, b = rng.integers(-3, 4, n), rng.integers(-3, 4, (m, n)), rng.integers(-2, 6, m)
    rows, columns, cost = (10.0 ** rng.integers(-8, 9, size) for size in (m, n, None))
    program = ConeProgram(
        None, cost * q * columns, rows[:, None] * A * columns, rows * b, Cones(zero, m - zero)
    )
    return (A[zero:], b[zero:], A[:zero], b[:zero], (None, None)), q, program, cost


def test_random_linear_programs_get_their_true_verdict_in_any_units():
    seen = set()
    for seed in range(150):
        constraints, q, program, cost = random_linear_program(seed)
        found, plain = solvers.solve_cone_program(program, prove=True), linprog(q, *constraints)
        seen.add(found.status)
        if linprog(0 * q, *constraints).status == 2:
            assert found.status == "infeasible", seed
        elif plain.status != 0:
            assert found.status == "unbounded", seed
        else:
            assert plain.fun - 1e-7 <= found.bound / cost <= plain.fun + 1e-12, seed
    assert seen == {"solved", "infeasible", "unbounded"}


@pytest.mark.parametrize("solver", ["CLARABEL", "OSQP", "SCS", "HIGHS"])
def test_a_ray_without_a_feasible_point_is_not_unbounded(solver):
    x, y = cp.Variable(), cp.Variable()
    for top, verdict in ((0, "infeasible"), (2, "unbounded")):
        assert solvers.solve(cp.Problem(cp.Minimize(x), [y >= 1, y <= top]), solver).status == verdict


def test_rows_that_meet_far_away_are_not_called_infeasible():
    program = ConeProgram(None, np.zeros(2), [[-1, 1], [1, -1 - 1e-10]], np.array([-1.0, 0]), Cones(0, 2))
    assert solvers.solve_cone_program(program).status != "infeasible"


@pytest.mark.parametrize("verdict", [Verdict.SOLVED, Verdict.INFEASIBLE, Verdict.UNBOUNDED])
def test_a_solver_that_lies_is_never_believed(verdict, monkeypatch):
    rng = np.random.default_rng(0)

    def lie(solver, program, *_):
        m, n = program.A.shape
        return Outcome(verdict, rng.normal(size=n), rng.exponential(size=m))

    monkeypatch.setattr(convex, "call", lie)
    for seed in range(40):
        constraints, q, program, cost = random_linear_program(seed)
        if (plain := linprog(q, *constraints)).status == 0:
            found = solvers.solve_cone_program(program, prove=True)
            assert found.status in ("solved", "failed") and found.bound / cost <= plain.fun + 1e-12


def test_limits_of_nothing_and_of_infinity():
    assert solvers.solve(least_change("l1", 1.0), seconds=0.0).status == "limit"
    for solver in ("CLARABEL", "OSQP", "SCS", "HIGHS", "SCIP"):
        assert solvers.solve(least_change("l1", 1.0), solver, np.inf).is_solved


def test_a_solver_that_never_looks_up_is_left_at_the_limit_and_on_ctrl_c(monkeypatch):
    monkeypatch.setattr(backends, "_clarabel", lambda program, accuracy, seconds, stop: stop.wait())
    program = random_linear_program(0)[2]
    assert solvers.solve_cone_program(program, seconds=0.05).status == "limit"
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        solvers.solve_cone_program(program)


def test_the_interrupt_that_osqp_catches_is_raised_again(monkeypatch):
    interrupted = SimpleNamespace(info=SimpleNamespace(status="interrupted"))
    monkeypatch.setattr(osqp.OSQP, "solve", lambda *_, **__: interrupted)
    with pytest.raises(KeyboardInterrupt):
        solvers.solve(least_change("squares", 1.0), "OSQP")


def test_huge_multipliers_that_cancel_prove_no_bound_on_an_unbounded_program():
    units = np.array([0.5, 0.673, 0.743])
    row, flat = np.array([2, -2, -1]) * units, np.array([1, 1, 0]) * units
    program = ConeProgram(
        2 * np.outer(flat, flat), [-1, -2, 0] * units, [row, -row, row], np.zeros(3), Cones(0, 3)
    )
    assert solvers.solve_cone_program(program, prove=True).status == "unbounded"
    assert evidence.dual_bound(program, np.zeros(3), 1e14 * np.array([1.0, 2, 1])) == -np.inf


def test_a_conflict_is_found_under_an_objective_with_exponential_cones():
    x = cp.Variable(3)
    assert (
        solvers.solve(cp.Problem(cp.Minimize(cp.sum(cp.exp(x))), [x[0] >= 50, x[0] <= 49])).status
        == "infeasible"
    )


def test_a_constant_that_is_rounding_error_does_not_set_the_scale():
    x = cp.Variable(2)
    found = solvers.solve(cp.Problem(cp.Minimize(cp.sum(x**4)), [x[0] >= 1e-3, x[1] >= 1e-19]), prove=True)
    assert found.bound == pytest.approx(1e-12, rel=1e-7, abs=0)


def test_a_parabola_has_no_ray():
    y = cp.Variable()
    found = solvers.solve(cp.Problem(cp.Minimize(1e-9 * y - cp.sqrt(y)), [y >= 1]), prove=True)
    assert found.value == pytest.approx(-2.5e8) and found.bound <= -2.5e8


def test_a_parabola_that_falls_without_end_has_no_bound():
    # Minimise -x + 1000 s, with x² ≤ t and s ≥ 0. The multipliers of t cancel to 1e-10 of their size.
    A = np.array([[0, 0, -1], [0, -1, 0], [0, -1, 0], [-2, 0, 0]])
    program = ConeProgram(None, np.array([-1, 0, 1e3]), A, np.array([0, 1, -1, 0]), Cones(0, 1, (3,)))
    z = np.array([1e3, np.hypot(1e5, 0.5), -1e5, -0.5])
    assert evidence.dual_bound(program, np.ones(3), z) == -np.inf


def test_a_column_of_rounding_error_does_not_hide_the_objective():
    rng = np.random.default_rng(0)
    root, target = rng.normal(size=(6, 6)) * [1e-9, 1e-9, 1, 1, 1, 1], rng.normal(size=6)
    u, z = cp.Variable(6), cp.Variable(6)
    link = z - target - root @ u == 0
    assert solvers.solve(cp.Problem(cp.Minimize(cp.sum_squares(u) + cp.sum_squares(z)), [link])).is_solved
    expected = np.linalg.solve(np.eye(6) + root @ root.T, target)
    assert [*z.value, *link.dual_value] == pytest.approx([*expected, *(-2 * expected)], abs=1e-7)
