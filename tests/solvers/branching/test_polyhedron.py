"""A bound from the simplex method holds whatever the solver says."""

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.optimize import linprog

from bilevel.solvers.branching.polyhedron import Polyhedron


@pytest.mark.parametrize("seed", range(10))
def test_no_duals_give_a_bound_above_the_optimum(seed):
    rng = np.random.default_rng(seed)
    rows, cost = rng.normal(size=(6, 5)), rng.normal(size=5)
    lower = np.array([1, -np.inf if seed % 2 else -9, -9, -9, -9])
    upper = np.array([1.0, 9, 9, 9, 9])
    oracle = linprog(cost, rows[1:], np.zeros(5), rows[:1], [0], np.column_stack([lower, upper]))
    best = {0: oracle.fun, 2: np.inf, 3: -np.inf}[oracle.status]
    polyhedron = Polyhedron(sp.csr_array(rows[:1]), sp.csr_array(rows[1:]))
    assert polyhedron.minimise(cost, lower, upper)[0] == pytest.approx(best)
    for duals in rng.normal(size=(50, 6)):
        assert polyhedron._dual_terms(cost, duals, lower, upper).sum() <= best + 1e-9


def test_a_row_that_has_overflowed_proves_nothing():
    polyhedron = Polyhedron(sp.csr_array([[np.inf, np.inf]]), sp.csr_array((0, 2)))
    assert polyhedron.minimise(np.ones(2), np.ones(2), np.full(2, 2.0)) == (-np.inf, None)


def test_a_coefficient_that_the_solver_drops_gives_no_false_claim():
    """1 ≤ 1e-13 x holds for a large x. HiGHS sees 1 ≤ 0. And x cannot rise for ever if 1e-13 x ≤ 1."""
    lower, upper, cost = np.array([1.0, 0.0]), np.array([1.0, np.inf]), np.array([0.0, 1.0])
    row, nothing = sp.csr_array([[1.0, -1e-13]]), sp.csr_array((0, 2))
    assert Polyhedron(nothing, row).minimise(cost, lower, upper)[0] <= 1e13
    assert Polyhedron(nothing, -row).ray(-cost, lower, upper) is None
