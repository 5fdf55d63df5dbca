"""What a solve, or the check of one point, reports."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from enum import StrEnum
from typing import Any, NamedTuple

import cvxpy as cp

from bilevel.arrays import Array


class Status(StrEnum):
    """How much is known about the returned point. Members compare equal to their strings."""

    OPTIMAL = "optimal"
    LOCAL = "local"
    FEASIBLE = "feasible"
    INFEASIBLE = "infeasible"
    UNBOUNDED = "unbounded"
    NOT_FOUND = "not_found"

    def __repr__(self) -> str:
        return repr(self.value)


class Step(NamedTuple):
    """One iterate, as the method saw it. `risk` and `effort` sum to the minimised objective."""

    iteration: int
    time: float
    value: float
    risk: float
    effort: float
    violation: float


def relative_gap(value: float, bound: float, resolution: float = 0.0) -> float:
    """Return |value - bound| / |value|, or 1 for a value of 0; but 0 where both are within `resolution` of 0.

    An optimum of 0 has no relative gap to close. `resolution` must follow the objective's units, and is of
    no help to a lower bound above 0, which proves that the optimum is not 0.
    """
    if value == bound or (bound <= 0 and max(abs(value), abs(bound)) <= resolution):
        return 0.0
    return abs(value - bound) / abs(value) if value else 1.0


@dataclass(frozen=True, eq=False)
class Evaluation:
    """A point, graded by solving the followers afresh.

    Attributes:
        value: The objective in the problem's own sense; NaN where a follower has no solution.
        risk: The part of the minimised objective that involves the followers.
        effort: The rest of it.
        violations: The worst relative violation of each constraint, by its description.
        residuals: The worst of each kind: "constraints", "goals", and "follower" (its KKT residual).
        reasons: Why the point does not count; empty if it does.
        solution: The leader's values and the followers' responses.
        scales: The size of each follower variable, against which the goals were judged.
    """

    value: float
    risk: float
    effort: float
    violations: Mapping[str, float]
    residuals: Mapping[str, float]
    reasons: tuple[str, ...]
    solution: Mapping[cp.Variable, Array] = field(repr=False)
    scales: Mapping[cp.Variable, Array] = field(default_factory=dict, repr=False)

    @property
    def feasible(self) -> bool:
        """Whether every constraint holds within the tolerance and the data determine the goal."""
        return not self.reasons

    @property
    def violation(self) -> float:
        """The worst of `violations`."""
        return max(self.violations.values(), default=0.0)


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """The checked answer of `Problem.solve`.

    Attributes:
        status: See `Status`.
        value: The objective after solving the followers afresh on `solution`. As in cvxpy it is infinite
            for an infeasible or unbounded problem; it is None if no point was found.
        bound: A proved bound on the global optimum (an upper one under `Maximize`), or None.
        gap: `relative_gap(value, bound)`, or None.
        solution: Read-only copies of the leader's values and the followers' responses.
        history: The method's iterates.
        residuals: See `Evaluation.residuals`.
        certificate: What `bound` or "infeasible" rests on, where the method can hand it over.
        build_time, solve_time, check_time: Seconds spent reading the problem, in the method, and on the
            refit and the proofs.
        interrupted: Whether Ctrl-C ended the solve. A loop over solves should then end too.
    """

    status: Status
    value: float | None
    bound: float | None
    gap: float | None
    solution: Mapping[cp.Variable, Array]
    method: str
    solver: str | None
    history: tuple[Step, ...]
    residuals: Mapping[str, float]
    notes: tuple[str, ...]
    build_time: float
    solve_time: float
    check_time: float
    risk: float | None = None
    effort: float | None = None
    certificate: Any = None
    interrupted: bool = False

    def __repr__(self) -> str:
        return (
            f"Result(status={self.status!r}, value={self.value}, bound={self.bound}, method={self.method!r})"
        )

    def __str__(self) -> str:
        rows = [
            ("status", str(self.status)),
            ("value", "none" if self.value is None else f"{self.value:.8g}"),
        ]
        if self.risk and self.effort:
            rows.append(("made of", f"risk {self.risk:.6g}, effort {self.effort:.6g}"))
        gap = "" if self.gap is None else f" (gap {self.gap:.2g})"
        rows.append(("bound", "none proved" if self.bound is None else f"{self.bound:.8g}{gap}"))
        if self.value is not None and self.bound is not None and self.status != Status.OPTIMAL:
            rows.append(("known", _in_words(self.value, self.bound)))
        solver = f" with {self.solver}" if self.solver else ""
        steps = f", {self.history[-1].iteration} iterations" if len(self.history) > 1 else ""
        rows.append(("method", f"{self.method}{solver}{steps}"))
        if self.residuals:
            worst = ", ".join(f"{kind} {size:.1e}" for kind, size in self.residuals.items())
            rows.append(("check", f"by refit; residuals: {worst}"))
        times = (self.build_time, self.solve_time, self.check_time)
        rows.append(("time", "{:.3f} s build, {:.3f} s solve, {:.3f} s check".format(*times)))
        rows += [("note", note) for note in self.notes]
        return "\n".join(f"{label:<8} {text}" for label, text in rows)


def _in_words(value: float, bound: float) -> str:
    """Say what a gap means, with the bound rounded away from the value so that the sentence stays true."""
    digits = next((k for k in range(4, 17) if f"{value:.{k}g}" != f"{bound:.{k}g}"), 17)
    is_lower = bound <= value
    limit = float(Context(digits, ROUND_FLOOR if is_lower else ROUND_CEILING).create_decimal(repr(bound)))
    if is_lower:
        return f"an attack costs {value:.{digits}g}; none costs less than {limit:.{digits}g}"
    return f"an attack reaches {value:.{digits}g}; none reaches more than {limit:.{digits}g}"
