"""A study's graded runs, with their tables and pictures."""

import os
import re
import warnings
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bilevel.errors import InputError
from bilevel.extras import needs_extra
from bilevel.files import atomic_open
from bilevel.modelling.evaluation import FEASIBILITY_TOLERANCE
from bilevel.plots import studies as plots
from bilevel.study.folder import Folder
from bilevel.study.grading import ATOL, OUTCOMES, RTOL, Row, graded

with needs_extra("study"):
    import pandas as pd

from bilevel.study import formats

_NUMBERS = (
    *("value", "claimed_value", "bound", "best", "excess", "violation"),
    *("build_time", "solve_time", "check_time", "cpu_time", "reference_time", "cost", "memory_mb"),
)
_COLUMNS = (
    *("problem", "method", "seed", "outcome", "status", "false_claim", "reached", *_NUMBERS),
    *("algorithm", "solver", "reason", "notes"),
)
_DETAILS = ("history", "traceback", "versions", "hardware", "finished")
# Clocks do not tell shorter times apart reliably.
_LEAST_TIME = 1e-4


class Study:
    """The runs of a study.

    Attributes:
        runs: A DataFrame with a row for each run. A measure whose name is taken gets the prefix `measure_`.
        plan: What was asked: the names, seeds, limits and tolerances.
        missing: How many of the planned runs have not ended.
        notes: What was reused from the study's folder, or found damaged in it.
    """

    def __init__(self, plan: Mapping[str, Any], rows: Mapping[str, Row], notes: Iterable[str] = ()) -> None:
        self.plan, self.notes = dict(plan), list(notes)
        ended = graded([rows[key] for key in plan["keys"] if key in rows], plan["rtol"], plan["atol"])
        self.missing = len(plan["keys"]) - len(ended)
        taken = {*_COLUMNS, *_DETAILS, *OUTCOMES, "runs", "false_claims"}
        measures = [
            {f"measure_{name}" if name in taken else name: x for name, x in row.get("measures", {}).items()}
            for row in ended
        ]
        self._measures = list(dict.fromkeys(name for found in measures for name in found))
        records = [
            row | found | {"memory_mb": row.get("peak_memory", np.nan) / 1e6}
            for row, found in zip(ended, measures, strict=True)
        ]
        runs = pd.DataFrame(records, columns=[*_COLUMNS, *self._measures, *_DETAILS])
        self.runs = runs.astype(dict.fromkeys(_NUMBERS, float))
        self.runs["cost"] = self.runs.cpu_time / self.runs.reference_time.clip(lower=1e-9)

    def __repr__(self) -> str:
        waiting = [f"{self.missing} runs have not ended."] if self.missing else []
        return "\n".join([self.summary(format="text"), *waiting, *self.notes])

    def report(self) -> str:
        """Return the table, the summary and the troubles, if there are any, as text."""
        troubles = [self.troubles("text")] if len(self.troubles()) else []
        return "\n\n".join([self.table("text"), repr(self), *troubles])

    def table(self, format: str | None = None, *, per: str = "problem") -> Any:
        """Return a row for each problem and method, with means and standard deviations over the seeds.

        Args:
            format: "text", "csv" or "latex" for a string; by default a DataFrame.
            per: "run" gives a row for each seed too.
        """
        if per not in ("problem", "run"):
            raise InputError(f"per is {per!r}. Use 'problem' or 'run'.")
        if per == "run":
            return _written(self.runs.drop(columns=list(_DETAILS)), format)
        groups = self.runs.groupby(["problem", "method"], sort=False)
        columns = {name: groups[name].agg(_tally) for name in ("outcome", "status")}
        columns["false_claims"] = groups.false_claim.sum()
        for name in ("value", "bound", "solve_time", "cost", "memory_mb", *self._measures):
            if self.runs[name].isna().all() and name not in ("value", "solve_time"):
                continue
            if self.runs[name].dtype.kind in "fi":
                columns |= {name: groups[name].mean(), f"{name}_std": groups[name].std()}
            else:
                columns[name] = groups[name].agg(_tally)
        return _written(pd.DataFrame(columns).reset_index(), format)

    def summary(self, format: str | None = None, *, shift: float = 1.0) -> Any:
        """Return a row for each method: its outcomes, its false claims, and its shifted geometric mean time.

        That mean is exp(mean(log(t + shift))) - shift. A run that did not reach the best value counts with
        the time limit, so that giving up early does not pay.
        """
        if not shift > 0:
            raise InputError(f"shift is {shift!r}. Give a number of seconds above 0.")
        runs = self.runs
        counts = {"runs": 1, **{name: runs.outcome == name for name in OUTCOMES}}
        counts |= {"reached": runs.reached, "false_claims": runs.false_claim}
        table = pd.DataFrame(counts).groupby(runs.method, sort=False).sum()
        logs = np.log1p(runs.solve_time.where(runs.reached, self.plan["time_limit"]) / shift)
        table["geomean_time"] = shift * np.expm1(logs.groupby(runs.method).mean())
        return _written(table.reset_index(), format)

    def troubles(self, format: str | None = None) -> Any:
        """Return the runs that were not solved or that claim something false: a row for each reason."""
        rows = self.runs[(self.runs.outcome != "solved") | self.runs.false_claim]
        groups = rows.groupby(["problem", "method", "outcome", "reason"], sort=False, dropna=False)
        table = groups.seed.agg(lambda seeds: " ".join(map(str, seeds))).reset_index(name="seeds")
        return _written(table[["problem", "method", "seeds", "outcome", "reason"]], format)

    def ratios(self, by: str = "time", *, within: float | None = None) -> pd.DataFrame:
        """Return Dolan and Moré's (2002) ratios: a row for each problem and seed, a column for each method.

        By "time" they are solve times over the least, among runs that reached the best value or came `within`
        that relative excess of it. By "quality" they are 1 + excess. Any other run has ratio infinity.
        """
        runs = self.runs
        if by == "time":
            good = runs.reached
            if within is not None:
                good = good | ((runs.outcome == "solved") & ~runs.false_claim & (runs.excess <= within))
            scores = runs.solve_time.clip(lower=_LEAST_TIME).where(good)
            scores = scores / scores.groupby([runs.problem, runs.seed]).transform("min")
        elif by == "quality":
            scores = 1 + runs.excess.mask(runs.reached, 0.0)
        else:
            raise InputError(f"There is no profile by {by!r}. Use 'time' or 'quality'.")
        table = runs.assign(ratio=scores).pivot(index=["problem", "seed"], columns="method", values="ratio")
        return table.reindex(columns=self.plan["methods"]).fillna(np.inf)

    def profile(self, by: str = "time", *, within: float | None = None, ax: Any = None) -> Any:
        """Draw the share of problems on which each method's `ratios` are at most τ, and return the axes."""
        table = self.ratios(by, within=within)
        ratios = {formats.printable(name): column.to_numpy() for name, column in table.items()}
        if by == "time":
            return plots.performance_profile(ratios, ax=ax)
        return plots.quality_profile({name: r - 1 for name, r in ratios.items()}, self.plan["rtol"], ax=ax)

    def convergence(self, problem: str | None = None, *, by: str = "time", ax: Any = None) -> Any:
        """Draw each run's iterates on one problem against "time" or "iteration", and return the axes.

        The curves are the methods' own figures, pale where an iterate breaks a constraint. The dot that ends
        each is the checked value.
        """
        names = self.plan["problems"]
        problem = names[0] if problem is None and len(names) == 1 else problem
        if problem not in names or by not in ("time", "iteration"):
            raise InputError(f"Name one of the problems {names}, and by='time' or 'iteration'.")
        curves: dict[str, list[Any]] = {name: [] for name in self.plan["methods"]}
        for run in self.runs[(self.runs.problem == problem) & self.runs.value.notna()].itertuples():
            steps = np.array(run.history if isinstance(run.history, list) else [], float).reshape(-1, 4)
            iterations, times, values, violations = steps.T
            x = times if by == "time" else iterations + 1
            end = run.solve_time if by == "time" else x.max(initial=1)
            feasible = np.append(violations <= self.plan["feasibility_tolerance"], True)
            curves[run.method].append((np.append(x, end), np.append(values, run.value), feasible))
        label = "seconds" if by == "time" else "iterate"
        named = {formats.printable(name): runs for name, runs in curves.items()}
        return plots.convergence_curves(named, label=label, title=formats.printable(problem), ax=ax)

    def save_plots(self, folder: str | os.PathLike[str]) -> Path:
        """Write both profiles, and the convergence curves of each problem that has iterates, as PNG files."""
        with needs_extra("plots"):
            import matplotlib.pyplot as plt

        pictures = {f"profile-{by}": partial(self.profile, by) for by in ("time", "quality")}
        iterated = set(self.runs.problem[[isinstance(h, list) and len(h) > 1 for h in self.runs.history]])
        for k, name in enumerate(self.plan["problems"], start=1):
            if name in iterated:
                stem = re.sub(r"\W+", "_", name)[:50]
                pictures[f"convergence-{k}-{stem}"] = partial(self.convergence, name)
        Path(folder).mkdir(parents=True, exist_ok=True)
        for stem, draw in pictures.items():
            figure = draw().figure
            with atomic_open(Path(folder, f"{stem}.png")) as file:
                figure.savefig(file, format="png", dpi=150)
            plt.close(figure)
        return Path(folder)


def load(folder: str | os.PathLike[str], *, everything: bool = False) -> Study:
    """Open a saved study, finished or not.

    It holds the runs of the folder's latest request; with `everything`, those of earlier requests too.
    """
    saved = Folder(folder)
    plan, rows, notes = saved.plan(), saved.rows(), saved.notes()
    if not rows:
        raise InputError(f"No run of the study in {folder} has ended. Wait for it, or run it again.")
    if plan is None:
        longest = max(row.get("solve_time") or 0.0 for row in rows.values())
        plan = {"rtol": RTOL, "atol": ATOL, "feasibility_tolerance": FEASIBILITY_TOLERANCE}
        plan = with_earlier_runs(plan | {"keys": [], "time_limit": longest}, rows)
        notes.append(
            f"study.json in {folder} is damaged or missing. These are all the saved runs, graded with the "
            "default tolerances and the longest solve as the time limit. Run the study again to restore it."
        )
    for note in notes:
        warnings.warn(note, stacklevel=2)
    whole = with_earlier_runs(plan, rows)
    if everything:
        return Study(whole, rows, notes)
    if earlier := len(whole["keys"]) - len(plan["keys"]):
        notes.append(f"{earlier} runs of earlier requests are left out; load(..., everything=True) has them.")
    if not any(key in rows for key in plan["keys"]):
        raise InputError(" ".join([f"No run of the latest request in {folder} has ended.", *notes]))
    return Study(plan, rows, notes)


def with_earlier_runs(plan: Mapping[str, Any], rows: Mapping[str, Row]) -> dict[str, Any]:
    """Widen the plan to every problem, method and seed in `rows`: by its own run, or else by the latest."""
    planned = [rows[key] for key in plan["keys"] if key in rows]
    chosen = {(row["problem"], row["method"], row["seed"]): row["key"] for row in (*rows.values(), *planned)}
    names = {
        field: list(dict.fromkeys([*plan.get(field, ()), *(label[k] for label in chosen)]))
        for k, field in enumerate(("problems", "methods", "seeds"))
    }
    return {**plan, **names, "keys": list(dict.fromkeys([*plan["keys"], *chosen.values()]))}


def _written(table: pd.DataFrame, format: str | None) -> Any:
    return table if format is None else formats.write(table, format)


def _tally(cells: pd.Series) -> str | None:
    counts = cells.dropna().astype(str).value_counts()
    if list(counts) == [len(cells)]:
        return str(counts.index[0])
    return ", ".join(f"{count} {name}" for name, count in counts.items()) or None
