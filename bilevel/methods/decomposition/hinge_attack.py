"""From the dual's prices to an attack on the SVM: round the multipliers, then search near them."""

from collections.abc import Callable, Iterator

import numpy as np
import scipy.sparse as sp
from scipy.linalg import orth
from scipy.optimize import minimize

from bilevel.arrays import Array
from bilevel.bounds.pinned.dual import Dual, choices
from bilevel.bounds.pinned.hinge import multiplier_range
from bilevel.bounds.pinned.rows import RowProblems
from bilevel.bounds.table import EditTable
from bilevel.methods.decomposition.moves import RowMoves
from bilevel.methods.decomposition.placement import Placement
from bilevel.solvers import ConeProgram, Cones, solve_cone_program

#: How many rows, besides those on the margin, a round of the local search may use.
_CANDIDATES = 12
#: The most pairs of rows that one exchange compares.
_PAIRS = 250
#: The shares of the longest possible exchange that are tried.
_SHARES = np.array([1, 0.5, 0.15, 0.02])


def attacks(
    table: EditTable, dual: Dual, unique: bool, seed: int, stop: Callable[[], bool]
) -> Iterator[RowMoves | None]:
    """Yield local minima without end: from the rounded dual, then from the best so far, perturbed.

    None stands for a try that found no attack. With `unique`, the data must determine the intercept.
    """
    search = _MultiplierDescent(table, dual, unique, np.random.default_rng(seed), stop)
    best, least, start = search.share * table.caps, np.inf, search.rounded()
    while True:
        alpha, merit = search.descend(start)
        if merit < least and search.whole.is_balanced(alpha):
            best, least = alpha, merit
        yield search.whole.attack(alpha)
        start = search.perturbed(best)


class _MultiplierDescent:
    """A local search over α at one θ. `regret` is what the dual says a row loses on its other branch."""

    def __init__(
        self, table: EditTable, dual: Dual, unique: bool, rng: np.random.Generator, stop: Callable[[], bool]
    ) -> None:
        self.table, self.rng, self.stop, self.bound = table, rng, stop, dual.hard
        self.whole = whole = Placement(table, dual.theta, unique)
        low, high, self.share = choices(
            table, RowProblems.of(table, dual.theta, dual.prices), dual.temperature
        )
        least, greatest = multiplier_range(whole.margins, table.caps)
        self.is_open = whole.movable | (least < greatest)
        self.regret = np.where(self.is_open, np.abs(high.value - low.value), np.inf)
        self.by_regret = np.argsort(self.regret, kind="stable")[: self.is_open.sum()]
        self.locked_prices = dual.prices[np.append(table.inverse_column_cost == 0, table.has_intercept)]

    def rounded(self) -> Array:
        """Return the α of the soft minimum, rounded to 0 or c in all but the most doubtful rows."""
        caps, share = self.table.caps, np.rint(self.share)
        doubtful = self.by_regret[: 3 * len(self.whole.theta)]
        doubtful = doubtful[np.abs(self.share - share)[doubtful] * caps[doubtful] > 1e-4 * self._typical()]
        share[doubtful] = self.share[doubtful]
        return self.balanced(share * caps, self.by_regret)

    def _typical(self) -> float:
        """The size of a multiplier: C, unless the margin is all but hard."""
        return float(min(self.table.caps.max(), self.whole.support or np.inf))

    def perturbed(self, alpha: Array) -> Array:
        """Return α with a few rows given new values at random."""
        work = self.rng.permutation(self.working_set(alpha))
        rows, alpha = work[: self.rng.integers(1, 4)], alpha.copy()
        wanted = self.rng.choice([0.0, 0.3, 0.6, np.inf], len(rows)) * self._typical()
        alpha[rows] = np.minimum(wanted, self.table.caps[rows])
        return self.balanced(
            alpha, np.concatenate([work[len(rows) :], np.setdiff1d(self.by_regret, work), rows])
        )

    def balanced(self, alpha: Array, order: Array) -> Array:
        """Meet the equations that involve no edit by changing as few rows as it takes, in the given order."""
        table, alpha = self.table, _round_to_limits(alpha, self.table.caps)
        if not table.inverse_column_cost.all():
            return self._balanced_by_program(alpha, order)
        excess = alpha @ table.signs * table.has_intercept
        ends = np.where(table.signs[order] * excess > 0, 0.0, table.caps[order])
        room = np.abs(ends - alpha[order])
        left = np.maximum(abs(excess) - (np.cumsum(room) - room), 0)
        alpha[order] += np.sign(ends - alpha[order]) * np.minimum(left, room)
        return _round_to_limits(alpha, table.caps)

    def _balanced_by_program(self, alpha: Array, order: Array) -> Array:
        """Fixed columns give several equations, which a linear program over the first rows meets."""
        table, unit = self.table, self._typical()
        sizes = np.abs(table.locked).max(axis=0, initial=1e-300)
        missing = (table.locked_sums(self.whole.theta) - alpha @ table.locked) / (unit * sizes)
        for rows in (order[: 10 * len(sizes)], order[: 200 * len(sizes)]) if order.size else ():
            matrix, ranks = (table.locked[rows] / sizes).T, 1.0 + np.arange(len(rows))
            room = np.concatenate([table.caps[rows] - alpha[rows], alpha[rows]]) / unit
            A = sp.vstack([np.hstack([matrix, -matrix]), sp.eye_array(len(room)), -sp.eye_array(len(room))])
            b, cones = np.concatenate([missing, room, 0 * room]), Cones(len(missing), 2 * len(room))
            # The simplex method ends at a vertex, where few multipliers have changed.
            found = solve_cone_program(ConeProgram(None, np.tile(ranks, 2), A, b, cones), "HIGHS")
            if found.is_solved and found.x is not None:
                alpha[rows] += unit * np.subtract(*found.x.reshape(2, -1))
                break
        return _round_to_limits(alpha, table.caps)

    def working_set(self, alpha: Array) -> Array:
        """Return the rows on the margin, and those that the dual's prices or α's own would change first."""
        table, whole = self.table, self.whole
        interior, placed = whole.interior(alpha), whole.place(alpha)
        slopes = whole.slopes(alpha, placed)
        slopes += table.locked @ self.locked_prices
        slopes -= table.locked @ np.linalg.lstsq(table.locked[interior], slopes[interior])[0]
        step = np.minimum(table.caps, self._typical() / 2) * np.where(alpha > 0, -1, 1)
        promise = whole.margin_cost * (1 - placed.margins) ** 2 / 2 + slopes * step
        lists = [np.where(self.is_open & ~interior, key, np.inf) for key in (promise, self.regret)]
        count = min(_CANDIDATES // 2, len(alpha) - 1)
        picked = [np.argpartition(key, count)[:count] for key in lists]
        work = np.unique(np.concatenate([np.flatnonzero(interior), *picked]))
        return self.by_regret if len(self.by_regret) <= _CANDIDATES else work[self.is_open[work]]

    def descend(self, alpha: Array) -> tuple[Array, float]:
        """Optimise the multipliers on the margin and exchange between pairs of rows, while that helps."""
        merit = float(self.whole.merit(alpha))
        for _ in range(20):
            if self.stop() or not self.by_regret.size:
                break
            work = self.working_set(alpha)
            part, trial = self.whole.among(work, alpha), alpha.copy()
            trial[work] = _optimised_on_margin(
                part, self._exchanged(part, _optimised_on_margin(part, alpha[work]))
            )
            gain = merit - float(self.whole.merit(trial))
            if gain > 0:
                alpha, merit = trial, merit - gain
            if not gain > 1e-2 * (merit - self.bound) + 1e-9 * merit:
                break
        return alpha, float(self.whole.merit(alpha))

    def _exchanged(self, part: Placement, alpha: Array) -> Array:
        """Make up to three moves of two multipliers each, which keep Σ α y, as in Platt's SMO.

        Without them, `test_the_svm_search_on_its_own` misses by almost a half.
        """
        if not part.table.inverse_column_cost.all():
            return alpha  # No pair keeps the equations of fixed columns too.
        size, caps = len(alpha), part.table.caps
        moves = np.diag(part.table.signs)
        if not part.table.has_intercept:
            moves = np.vstack([np.eye(size), np.zeros(size)])
        for _ in range(3):
            room = [np.sum(np.where(m > 0, caps - alpha, alpha) * abs(m), axis=1) for m in (moves, -moves)]
            for side in room:
                side[size:] = np.inf
            longest = np.minimum.outer(*room)
            np.fill_diagonal(longest, 0)
            up, down = self.rng.permutation(np.argwhere(longest > 0))[:_PAIRS].T
            if not up.size:
                break
            direction, longest = moves[up] - moves[down], longest[up, down]
            # With no row inside the margin, Σ α = |w|² must hold exactly; and a large C is no guide to α.
            exact = np.abs(part.place(alpha).slack) / np.maximum(np.abs(direction.sum(axis=1)), 1)
            capped = np.multiply.outer(_SHARES[1:], np.minimum(longest, self._typical()))
            lengths = np.vstack([longest, np.minimum(exact, longest), capped])
            trials = _round_to_limits(alpha + lengths[..., None] * direction, caps).reshape(-1, size)
            merits = part.merit(trials)
            if not merits.min() < part.merit(alpha) * (1 - 1e-10):
                break
            alpha = trials[merits.argmin()]
        return alpha


def _round_to_limits(alpha: Array, caps: Array) -> Array:
    tiny = 1e-12 * alpha.max(initial=0)
    return np.where(alpha <= tiny, 0.0, np.where(alpha >= caps - tiny, caps, alpha))


def _optimised_on_margin(part: Placement, alpha: Array) -> Array:
    """Minimise over the interior multipliers, with every row staying on its side of the margin.

    With fixed columns there are no exchanges, and `test_the_svm_search_on_its_own` needs this.
    """
    table, held = part.table, part.interior(alpha)
    if held.sum() <= table.locked.shape[1]:
        return alpha
    start, unit = part.place(alpha, held), alpha[held].max()
    scale = float(start.cost) or 1.0

    def filled(x: Array) -> Array:
        whole = alpha.copy()
        whole[held] = x * unit
        return whole

    def cost(x: Array) -> tuple[float, Array]:
        placed = part.place(filled(x), held)
        return float(placed.cost) / scale, part.slopes(filled(x), placed)[held] * unit / scale

    def linear(kind: str, row: Array, value: float) -> dict:
        return {"type": kind, "fun": lambda x: value / unit + row @ (x - x0), "jac": lambda x: row}

    x0, kept = alpha[held] / unit, orth(table.locked[held]).T
    constraints = [linear("eq", row, 0.0) for row in kept]
    can_move_inside = part.others.compliance > 0 or np.any(part.movable & ~held & (alpha > 0))
    # Σ α p may already be fixed by those equations, as it is among rows of one class.
    if part.ww and not np.allclose(kept @ start.margins[held] @ kept, start.margins[held]):
        constraints.append(
            linear("ineq" if can_move_inside else "eq", start.margins[held], float(start.slack))
        )
    bounds = np.column_stack([np.zeros(len(x0)), table.caps[held] / unit])
    options = {"ftol": 1e-11, "maxiter": 30}
    x = minimize(
        cost, x0, jac=True, method="SLSQP", bounds=bounds, constraints=constraints, options=options
    ).x
    trial = _round_to_limits(filled(x), table.caps)
    is_balanced = np.all(np.abs(kept @ (trial - alpha)[held]) <= 1e-10 * unit)
    return trial if is_balanced and part.merit(trial) < part.merit(alpha) else alpha
