"""Exact drops for a saturated regression, such as one on a single binary regressor.

Such a fit is a list of cell means, and a linear function of it is Σ a_c mean_c. The best j rows to drop from
a cell are its most extreme, so all that is left is to share k drops among the cells. For two cells this is
the algorithm of Freund and Hopkins (2023), "Towards Practical Robustness Auditing for Linear Regression".
"""

import numpy as np

from bilevel.arrays import Array
from bilevel.bounds.rows.statement import RowProblem
from bilevel.followers.learners.influence import Influence

#: The most numbers that unequal weights, or more than two cells, may cost.
_MOST_WORK = 1e8


class _Cell:
    """The least weighted mean of `values` after dropping at most j rows; one row always stays."""

    def __init__(self, values: Array, weights: Array, units: Array) -> None:
        order = np.lexsort((-values, units < 0))
        self.values, self.weights, self.units = values[order], weights[order], units[order]
        self.values -= np.average(values, weights=weights)
        self.most = min(int(np.count_nonzero(units >= 0)), len(values) - 1)
        self.is_even = bool((weights == weights[0]).all())
        self._means = [0.0]
        if self.is_even:
            means = np.cumsum(self.values[::-1])[::-1] / np.arange(len(values), 0, -1)
            self._even_means = np.minimum.accumulate(means[: self.most + 1])

    def curve(self, most: int) -> Array:
        """Return the change in the mean for j = 0, ..., `most`, or as far as there are rows."""
        if self.is_even:
            return self._even_means[: most + 1]
        while len(self._means) <= min(most, self.most):
            # Dinkelbach's iteration: drop what lies furthest above the mean, until the mean stays.
            mean = self._means[-1]
            while (lower := self._mean_without(self._above(mean, len(self._means)))) < mean:
                mean = lower
            self._means.append(mean)
        return np.array(self._means[: most + 1])

    def dropped(self, count: int) -> Array:
        """Return the units that attain `curve(count)[-1]`."""
        return self.units[self._above(self.curve(count)[-1], count)]

    def _above(self, mean: float, count: int) -> Array:
        excess = self.weights * (self.values - mean) * (self.units >= 0)
        top = np.arange(count) if self.is_even else np.argpartition(-excess, count)[:count]
        return top[excess[top] > 0]

    def _mean_without(self, rows: Array) -> float:
        weights = self.weights.copy()
        weights[rows] = 0.0
        return float(weights @ self.values / weights.sum())


class Saturated:
    """The largest fall of `contrast @ θ` by at most k drops, and the drops that attain it.

    `cell` has each row's cell, and `units` its unit, or -1 if it cannot be dropped.
    """

    def __init__(self, influence: Influence, y: Array, cell: Array, units: Array, contrast: Array) -> None:
        weights = influence.weights
        members = np.split(order := np.argsort(cell, kind="stable"), np.flatnonzero(np.diff(cell[order])) + 1)
        shares = np.bincount(cell, weights * influence.along(contrast))
        present = [rows[weights[rows] > 0] for rows in members]
        self._cells = [
            _Cell(share * y[rows], weights[rows], units[rows])
            for share, rows in zip(shares, present, strict=True)
        ]
        self._joined_to, self._joined_curves = -1, [np.zeros(1)]
        uneven = sum(len(cell.values) for cell in self._cells if not cell.is_even)
        #: The largest k that is affordable: uneven cells cost their rows for each k, and joins cost k².
        self.horizon = len(y)
        if uneven:
            self.horizon = min(self.horizon, int(_MOST_WORK / (4 * uneven)))
        if len(members) > 2:
            self.horizon = min(self.horizon, int(np.sqrt(4 * _MOST_WORK / (len(members) - 2))))

    def fall(self, k: int) -> float:
        """Return the largest fall."""
        return -float(np.min(_totals(self._joined(k)[-1], self._cells[-1].curve(k), k)))

    def dropped(self, k: int) -> Array:
        """Return the units that attain `fall(k)`."""
        units = []
        for cell, rest in zip(self._cells[::-1], self._joined(k)[::-1], strict=True):
            taken = int(np.argmin(_totals(rest, cell.curve(k), k)))
            units.append(cell.dropped(taken))
            k -= taken
        return np.concatenate(units)

    def _joined(self, k: int) -> list[Array]:
        """Return, for each cell, the curve of all the cells before it, as far as k at least."""
        if k > self._joined_to:
            self._joined_to, self._joined_curves = k, [np.zeros(1)]
            for cell in self._cells[:-1]:
                self._joined_curves.append(_join(self._joined_curves[-1], cell.curve(k), k))
        return self._joined_curves


def _totals(rest: Array, curve: Array, k: int) -> Array:
    """Return the change if j of k drops go to `curve` and the others to `rest`, for each j."""
    return curve + rest[np.minimum(k - np.arange(len(curve)), len(rest) - 1)]


def _join(first: Array, second: Array, k: int) -> Array:
    """Return the min-plus convolution of two falling curves, up to k."""
    short, long = sorted((first, second), key=len)
    joined = np.full(min(k + 1, len(first) + len(second) - 1), np.inf)
    for j, value in enumerate(short):
        part = joined[j : j + len(long)]
        np.minimum(part, value + long[: len(part)], out=part)
    return joined


def find_cells(problem: RowProblem, X: Array) -> Array | None:
    """Return each row's cell, if single rows are dropped from a fit with no more cells than coefficients."""
    most = X.shape[1] + problem.intercept
    is_plain = problem.loss == "squared" and problem.only_drops and not len(problem.effect_codes)
    if (
        not (is_plain and np.bincount(problem.units).max() == 1)
        or len(np.unique(X[: 4 * most], axis=0)) > most
    ):
        return None
    cell = np.zeros(len(X), dtype=int)
    for column in X.T:
        values, codes = np.unique(column, return_inverse=True)
        names, cell = np.unique(cell * len(values) + codes, return_inverse=True)
        if len(names) > most:
            return None
    return cell if np.bincount(cell, problem.weights).all() else None
