"""What an attack relies on: its rows, its columns, and how the estimate moves along the way."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from bilevel.arrays import Array
from bilevel.audits.model import AuditedModel, Estimate
from bilevel.audits.question import AuditGoal
from bilevel.audits.search.moves import CandidateMoves
from bilevel.errors import NoResponseError

_CURVE_POINTS = 20
#: The leading rows of an attack by which its columns are ranked.
_MOST_ROWS = 500


def curve(moves: CandidateMoves, chosen: Array, before: Estimate, after: Estimate | None) -> pd.DataFrame:
    """Return the estimate and its interval after the first so many moves."""
    points = {0: (float(before), before.half_width)}
    for count in np.unique(np.linspace(0, len(chosen), _CURVE_POINTS + 1).round().astype(int))[1:-1]:
        with suppress(NoResponseError):
            fit = moves.fit(moves.indicator(chosen[:count]))
            variance, critical = fit.spread()
            points[int(count)] = fit.value, critical * np.sqrt(variance)
    if after is not None:
        points[len(chosen)] = float(after), after.half_width
    value, width = np.transpose(list(points.values()))
    width = np.nan if before.se is None else width
    return pd.DataFrame(
        {"estimate": value, "low": value - width, "high": value + width}, pd.Index(points, name="count")
    )


def rank_moves(moves: CandidateMoves, goal: AuditGoal, chosen: Array) -> pd.DataFrame:
    """Return the moves `chosen`, then the rest by the share of the slack that each takes away alone.

    Where the goal is open, the share is the growth of the loss.
    """
    clean = moves.respond(goal)
    share = (clean.slack - clean.toggled(clean.follower.pick)[:, 0]) / (1.0 if goal.is_open else clean.slack)
    rest = np.argsort(-share, kind="stable")
    order = np.r_[chosen, rest[~np.isin(rest, chosen)]]
    in_attack, estimate = np.arange(moves.size) < len(chosen), clean.fit.value + clean.effects[0]
    return pd.DataFrame({"in_attack": in_attack, "share": share[order], "estimate": estimate[order]}, order)


def rank_columns(
    moves: CandidateMoves,
    goal: AuditGoal,
    chosen: Array,
    edited: list[Any] | None,
    consistent: Callable[[Any], Any],
) -> pd.Series:
    """Return the share of the moves' one-row effects that is lost when each column in turn is made ordinary.

    An `edited` column gets its old values back. Otherwise it gets its median, or its commonest value.
    """
    model, table = moves.model, moves.model.table
    names = edited or [name for name in table.columns if name not in model.bookkeeping]
    shares = pd.Series(0.0, pd.Index(names, name="column"), name="share")
    if not len(chosen):
        return shares.iloc[:0]
    chosen = chosen[:_MOST_ROWS]
    rows = (
        table.iloc[moves.matrix[:, chosen].indices[:_MOST_ROWS]]
        if moves.new is None
        else moves.new.iloc[chosen]
    )
    versions = [rows]
    for name in names:
        version = rows.copy()
        if edited:
            version[name] = table[name].iloc[rows.index].array
        elif table[name].notna().any():
            version[name] = pd.array([typical(model, table[name])] * len(rows), dtype=table[name].dtype)
        versions.append(consistent(version) if edited else version)
    gains = moves.respond(goal).gains(pd.concat(versions), -1.0 if moves.new is None else 1.0, damped=False)
    totals = np.where(np.isfinite(gains), gains, 0.0).reshape(len(versions), -1).sum(axis=1)
    if totals[0]:
        shares[:] = (totals[0] - totals[1:]) / abs(totals[0])
    return shares.sort_values(ascending=False, kind="stable")


def typical(model: AuditedModel, column: pd.Series) -> Any:
    """Return the middle value of some cells of a number, or else the commonest; None if all are missing."""
    name, cells = column.name, column.dropna()
    is_label = name in model.categories or (model.is_classifier and name in model.response)
    if cells.dtype.kind in "iuf" and not is_label and model.table[name].nunique() > 2:
        return cells.sort_values().iloc[len(cells) // 2] if len(cells) else None
    return cells.value_counts().index[0] if len(cells) else None
