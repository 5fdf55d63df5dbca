"""Try every set of k switches, for each k that is affordable and would raise the bound."""

from collections.abc import Iterator
from math import comb

import numpy as np

from bilevel.arrays import Array
from bilevel.bounds.rows.categories import find_categories, lone_rows
from bilevel.methods.discrete.batch_fits import BatchFitter, batch_fitter
from bilevel.methods.discrete.prediction import toggled_models
from bilevel.methods.discrete.trials import Trials, is_better
from bilevel.modelling.switches.outputs import shortfall

#: The operations that enumeration may take to close the gap, and to narrow it. A second is about 3e8.
_TO_CLOSE, _TO_NARROW = 6e8, 5e7
#: Every set of this many switches is tried, if the data are small too.
_FEW = 14
#: Choosing more than this many of twice as many switches is past any budget.
_LARGEST = 40
#: The operations in one batch of sets, and the sets in one that are refitted one by one.
_BATCH_WORK, _BATCH_REFITS = 2e7, 1000
#: The most refits in a batch for sets that seem to tie with the best one.
_MOST_TIES = 30
#: The share of their natural size to which the outputs of a follower's own exact toggles are trusted.
_TOGGLE_ACCURACY = 1e-7


def subsets(count: int, size: int, batch: int) -> Iterator[Array]:
    """Yield all sets of `size` numbers below `count` in batches, by the combinatorial number system."""
    total = comb(count, size)
    tables = [np.array([min(comb(top, k), total) for top in range(count)]) for k in range(size, 1, -1)]
    for first in range(0, total, batch):
        ranks, columns = np.arange(first, min(first + batch, total)), []
        for table in tables:
            columns.append(np.searchsorted(table, ranks, side="right") - 1)
            ranks = ranks - table[columns[-1]]
        yield np.stack([ranks, *columns[::-1]], axis=1)


def enumerate_sets(trials: Trials, max_subsets: int | None, effort: float = 1.0) -> None:
    """Take the open sizes in turn, smallest first, within a share `effort` of the budget."""
    if trials.is_closed() or max_subsets == 0 or trials.run.expired:
        return
    active, bounds = _active(trials), trials.bounds
    count, fitter = len(active), batch_fitter(trials.rows) if trials.rows else None
    singles = fitter or _own_toggles(trials)
    bounds.raise_to(np.where(np.arange(len(bounds.floors)) > count, np.inf, -np.inf), "the limits alone")
    to_close, to_narrow = (
        effort * (own if max_subsets is None else max_subsets) for own in (_TO_CLOSE, _TO_NARROW)
    )
    if max_subsets is None and count <= _FEW and trials.is_small and effort >= 1:
        to_close = np.inf

    def work(size: int) -> float:
        way = singles if size == 1 else fitter
        each = 1 if max_subsets else trials.work if way is None else way.work(size) + trials.outputs.work
        return np.inf if min(size, count - size) > _LARGEST else float(comb(count, size)) * each

    tried = [0]
    while (sizes := np.setdiff1d(trials.open_sizes(), tried)).size:
        size = int(sizes[0])
        can_close = sum(map(work, sizes[: 2 * _LARGEST].tolist())) <= to_close
        raises_bound = bounds.floors[sizes[1:]].min(initial=np.inf) > bounds.floors[size]
        # Screened single changes get more room, and most where they may settle the matter.
        room = to_close * (20 if len(sizes) <= 2 else 2) if size == 1 and singles else to_narrow
        if not (can_close or (raises_bound and trials.run.prove and work(size) <= room)):
            return
        last_refit = trials.refits + max(max_subsets or to_close / trials.work, 10) + 1
        if not _try_all(trials, active, size, singles if size == 1 else fitter, last_refit):
            return
        to_close, to_narrow = to_close - work(size), to_narrow - work(size)
        tried.append(size)
        if trials.is_reliable:
            proof = f"trying every set of up to {size} change{'s' * (size > 1)}"
            bounds.raise_to(np.append(np.full(size, -np.inf), np.inf), proof)


def _active(trials: Trials) -> Array:
    """Return the switches that can matter. Dropping a row that is alone in a level changes nothing else."""
    rows, switches = trials.rows, trials.switches
    if not (
        rows and rows.is_quadratic and rows.is_one_row_each and not rows.learner.ridge and switches.is_plain
    ):
        return np.arange(switches.count)
    weights = rows.base.data.weights
    if (rows.weight_steps != -weights[rows.row]).any():
        return np.arange(switches.count)
    found = find_categories(rows.X, np.ones(rows.X.shape[1], dtype=bool), rows.learner.fit_intercept)
    return np.flatnonzero(~lone_rows([effect for effect, _ in found], weights)[rows.row])


def _own_toggles(trials: Trials) -> BatchFitter | None:
    """Return the fits after single toggles, if the follower knows them exactly."""
    if trials.origin is None or (toggled := toggled_models(trials, trials.origin)) is None or not toggled[1]:
        return None
    return BatchFitter(
        lambda sets: toggled[0][sets[:, 0]], lambda size: toggled[0].shape[1], _TOGGLE_ACCURACY
    )


def _try_all(trials: Trials, active: Array, size: int, fitter: BatchFitter | None, last_refit: float) -> bool:
    """Refit each set of `size` of the `active` switches that might beat the best one; say if all were seen.

    `fitter` screens the sets. It stops at the time limit, or when `trials.refits` passes `last_refit`.
    """
    switches, outputs = trials.switches, trials.outputs
    work = len(switches.room) + (fitter.work(size) + outputs.work if fitter else _BATCH_WORK / _BATCH_REFITS)
    for places in subsets(len(active), size, int(_BATCH_WORK // work) + 1):
        sets = active[places]
        costs = switches.costs[sets].sum(axis=1)
        is_open = (costs + outputs.floor < trials.value) & switches.allows_sets(sets)
        sets, values, doubt = sets[is_open], costs[is_open] + outputs.floor, 0.0
        if fitter is not None and len(sets):
            guessed = outputs.of_models(fitter.fit(sets))
            is_known = np.isfinite(guessed.sum(axis=1))
            doubt = fitter.accuracy * np.max(np.abs(guessed[is_known, 0] - switches.offset), initial=0)
            values = np.where(is_known, guessed[:, 0] + costs[is_open], values)
            shortfalls = shortfall(guessed)
            order = np.lexsort((shortfalls, values))
            order = order[~is_known[order] | (shortfalls[order] <= fitter.accuracy)]
        else:
            order = np.argsort(values, kind="stable")
        ties = 0
        for chosen, value in zip(sets[order], values[order], strict=True):
            ties += value >= trials.value
            if ties > _MOST_TIES or (value > -np.inf and not is_better(value - doubt, trials.value)):
                break
            if trials.run.expired or trials.refits >= last_refit:
                return False
            trials.fit(switches.indicator(chosen))
        if trials.run.expired:
            return False
    return True
