"""One row's problem and the dual's derivatives, against direct evaluation."""

import numpy as np
import pytest
from scipy.special import expit

from bilevel.bounds.pinned import dual, hinge, logistic
from bilevel.bounds.pinned.rows import RowProblems
from bilevel.bounds.table import EditTable
from tests.methods.decomposition.oracles import blobs


def random_rows(seed, count=60):
    """Return row problems over many scales, and the w and v behind them."""
    rng = np.random.default_rng(seed)
    w, v = rng.normal(size=(2, 3)) * 10 ** rng.uniform(-1, 1, (2, 1))
    margin, score = rng.normal(size=(2, count)) * 10 ** rng.uniform(-1, 1.3, (2, count))
    cap, inverse_cost = 10 ** rng.uniform(-2, 1, (2, count))
    return RowProblems(margin, score, cap, inverse_cost, w @ w, v @ w, v @ v), w, v


def lagrangian(rows, w, v, p, alpha):
    """Return |u|²/2κ + α(s + v·u) for the best move u to margin p, which is -καv projected onto it."""
    free = -(rows.inverse_cost * alpha)[..., None] * v
    u = free + (p - rows.margin - free @ w)[..., None] * w / (w @ w)
    return np.sum(u**2, axis=-1) / (2 * rows.inverse_cost) + alpha * (rows.score + u @ v)


@pytest.mark.parametrize("seed", range(12))
def test_the_logistic_bound_is_below_every_margin_and_tight(seed):
    rows, w, v = random_rows(seed)
    least = np.inf
    # Zoom in on each side of 0 separately, since each may hold a well.
    for side in (-1, 1):
        grid = np.repeat(side * np.sinh(np.linspace(-0.1, 10, 1500))[:, None], len(rows.margin), axis=1)
        for _ in range(9):
            values = lagrangian(rows, w, v, grid, rows.cap * expit(-grid))
            best, each = np.clip(values.argmin(axis=0), 1, len(grid) - 2), np.arange(grid.shape[1])
            grid = np.linspace(grid[best - 1, each], grid[best + 1, each], 41)
        least = np.minimum(least, values.min(axis=0))
    bounds, size = logistic.lower_bounds(rows, 0.0), np.abs(least) + np.abs(rows.cap * rows.score)
    assert np.all(bounds <= least + 1e-13 * size)
    assert np.all(bounds >= least - 1e-9 * size)


def test_the_logistic_bound_does_not_rely_on_the_search_for_wells(monkeypatch):
    rows = random_rows(3, 500)[0]
    proper = logistic.lower_bounds(rows, 0.0)
    staying = logistic._expand(rows, rows.margin)[0]
    monkeypatch.setattr(logistic, "branches", lambda rows: (staying, staying))
    np.testing.assert_allclose(logistic.lower_bounds(rows, 0.0), proper, rtol=1e-8, atol=1e-8)


@pytest.mark.parametrize("seed", range(6))
def test_the_hinge_bound_is_below_every_state_of_a_row(seed):
    rows, w, v = random_rows(seed)
    steps = np.sinh(np.linspace(0, 10, 3000))[:, None]
    states = [(1 + steps, 0.0), (1 - steps, 1.0), (1.0, np.linspace(0, 1, 50)[:, None])]
    least = np.min([lagrangian(rows, w, v, p, share * rows.cap).min(axis=0) for p, share in states], axis=0)
    assert np.all(hinge.lower_bounds(rows, 0.0) <= least + 1e-12 * (1 + np.abs(least)))


@pytest.mark.parametrize("loss", ["hinge", "logistic"])
@pytest.mark.parametrize("columns", [[1, 1, 1], [1, 0.2, 0]])
def test_the_duals_derivatives_match_finite_differences(loss, columns):
    (X, y), rng = blobs(0, 50, 3), np.random.default_rng(1)
    inverse_cost = rng.uniform(0.5, 2, 50) * (np.arange(50) > 5)
    table = EditTable(loss, X, y, rng.uniform(0.5, 2, 50), inverse_cost, np.array(columns, dtype=float), True)
    theta, prices = rng.normal(size=(2, 4))
    here = dual.evaluate(table, theta, prices, 0.3)
    for j, step in enumerate(1e-6 * np.eye(4)):
        up, down = (dual.evaluate(table, theta, prices + side * step, 0.3) for side in (1, -1))
        assert (up.value - down.value) / 2e-6 == pytest.approx(here.gradient[j], rel=1e-5)
        np.testing.assert_allclose((down.gradient - up.gradient) / 2e-6, here.curvature[j], rtol=1e-4)
        up, down = (dual.evaluate(table, theta + side * step, prices, 0.3) for side in (1, -1))
        assert (up.value - down.value) / 2e-6 == pytest.approx(here.by_theta[j], rel=1e-5)
