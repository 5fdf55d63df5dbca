"""Give each run its outcome, and hold its claims against everything that the study knows."""

from collections import defaultdict
from collections.abc import Callable
from math import inf, isfinite, isnan, nan
from typing import Any

OUTCOMES = ("solved", "failed", "timed_out", "crashed", "not_applicable")

#: By default a value counts as equal to the best if it is within ATOL + RTOL |best|.
RTOL, ATOL = 1e-4, 1e-6

Row = dict[str, Any]


def with_outcome(row: Row, time_limit: float) -> Row:
    """Return the row with the outcome that it has on its own."""
    if "outcome" in row:
        return row
    if row["solve_time"] >= time_limit:
        return row | {"outcome": "timed_out", "reason": "It returned at or after the time limit."}
    if row.get("feasible") or row.get("status") in ("infeasible", "unbounded") or not row["instance"]:
        return row | {"outcome": "solved"}
    reason = row.get("reason") or f"It returned no point. {row.get('notes', '')}".strip()
    return row | {"outcome": "failed", "reason": reason}


def graded(rows: list[Row], rtol: float, atol: float) -> list[Row]:
    """Add `best`, `excess`, `reached` and `false_claim`, which depend on the other runs of the same problem.

    The best is the known optimum or the best checked value, over all seeds that built the same problem.
    """
    rows = [
        row | {name: _number(row.get(name)) for name in ("value", "claimed_value", "bound", "optimum")}
        for row in rows
    ]
    known = defaultdict(list)
    for row in rows:
        for value in (row["value"], row["optimum"]):
            if row.get("instance") and not isnan(value):
                known[row["instance"]].append(row["sense"] * value)

    def beats(better: float, worse: float) -> bool:
        return worse - better > (atol + rtol * abs(better) if isfinite(better) else 0.0)

    # No point refutes a claim of unboundedness, but a bound that `Problem.solve` has proved does.
    bounded = {
        row["instance"]
        for row in rows
        if row.get("instance") and row.get("algorithm") and isfinite(row["bound"])
    }
    for row in rows:
        row |= {"false_claim": False, "reached": row["outcome"] == "solved"}
        if not row.get("instance"):
            continue
        sense, best = row["sense"], min(known[row["instance"]], default=nan)
        value = {"infeasible": inf, "unbounded": -inf}.get(row.get("status", ""), sense * row["value"])
        if objection := _objection(row, best, row["instance"] in bounded, beats):
            row |= {"false_claim": True, "reason": objection}
            if row["outcome"] == "solved" and not row.get("feasible"):
                row["outcome"] = "failed"
        row["reached"] = row["outcome"] == "solved" and not objection and not beats(best, value)
        row["best"] = sense * best
        if isfinite(value):
            row["excess"] = (value - best) / max(abs(best), atol / rtol) if isfinite(best) else inf
        elif row["reached"]:
            row["excess"] = 0.0
    return rows


def _objection(row: Row, best: float, is_bounded: bool, beats: Callable[[float, float], bool]) -> str | None:
    """Say which claim is refuted. All comparisons are of minimised values, and false for NaN."""
    sense, status = row["sense"], row.get("status")
    value, claimed, bound, optimum = (sense * row[k] for k in ("value", "claimed_value", "bound", "optimum"))
    better = f"{sense * best:.8g} is reachable" if best > -inf else "the problem is unbounded"
    if status == "optimal" and row["outcome"] == "failed":
        return f"It claims optimality. {row['reason']}"
    if status == "optimal" and beats(best, value):
        return f"It claims that {row['value']:.8g} is optimal, but {better}."
    if status == "infeasible" and best < inf:
        return f"It claims infeasibility, but {better}."
    if status == "unbounded" and optimum > -inf:
        return f"It claims unboundedness, but the optimum is {row['optimum']:.8g}."
    if status == "unbounded" and is_bounded and isnan(optimum):
        return "It claims unboundedness, but another run proved a bound."
    if beats(best, bound):
        return f"It claims the bound {row['bound']:.8g}, but {better}."
    if beats(claimed, value):
        return f"It claims the value {row['claimed_value']:.8g}, but the check gives {row['value']:.8g}."
    return None


def _number(stored: Any) -> float:
    return nan if stored is None else float(stored)
