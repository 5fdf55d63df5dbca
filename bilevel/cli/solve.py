"""Solve a problem script, and print the checked result."""

import argparse
import contextlib
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np

from bilevel.cli.values import literal
from bilevel.errors import InputError
from bilevel.problem import Problem
from bilevel.result import Result, Status
from bilevel.saving import as_json, check_destination, save_solution
from bilevel.scripts import build_problem


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments."""
    parser.add_argument("script", type=Path, help="a file with `def problem() -> bl.Problem`")
    parser.add_argument(
        "--method", default="auto", help="auto (the default), or a method that --explain lists"
    )
    parser.add_argument("--solver", help="a cvxpy solver for the convex subproblems")
    parser.add_argument(
        "--time-limit", type=float, metavar="SECONDS", help="then return the best point so far"
    )
    parser.add_argument("--seed", type=int, default=0)
    pair = {"action": "append", "default": [], "type": _assignment, "metavar": "NAME=VALUE"}
    parser.add_argument("--set", **pair, help="an argument of the script's problem()")  # type: ignore[arg-type]
    parser.add_argument("--option", **pair, help="an option of the method")  # type: ignore[arg-type]
    parser.add_argument(
        "--out", type=Path, metavar="FILE", help="save the changed data to a new .npz or .csv file"
    )
    parser.add_argument("--verbose", action="store_true", help="print every iterate")
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--json", action="store_true", help="print the result as JSON")
    output.add_argument(
        "--explain", action="store_true", help="print the structure and the methods; do not solve"
    )
    output.add_argument("--kkt", action="store_true", help="print the single-level program; do not solve")


def run(arguments: argparse.Namespace) -> int:
    """Return 0, or 1 if no point was found and nothing was proved."""
    # What the script prints must not end up in the JSON.
    with contextlib.redirect_stdout(sys.stderr if arguments.json else sys.stdout):
        problem = build_problem(arguments.script, **dict(arguments.set))
    if arguments.explain or arguments.kkt:
        print(problem.explain() if arguments.explain else problem.kkt())
        return 0
    if arguments.out:
        check_destination(problem, arguments.out)
    settings = {
        name: getattr(arguments, name) for name in ("method", "solver", "time_limit", "seed", "verbose")
    }
    if repeated := settings.keys() & dict(arguments.option):
        raise InputError(f"{min(repeated)} has its own flag. Use that in place of --option.")
    result = problem.solve(**settings, **dict(arguments.option))
    if arguments.json:
        print(json.dumps(as_json(result), indent=2))
    else:
        print("\n".join([str(result), *_changes(problem, result, arguments.seed)]))
    if arguments.out:
        # An archive can hold the proof that there is no point.
        has_proof = arguments.out.suffix.lower() == ".npz" and result.certificate and result.certificate.proof
        if is_saved := result.solution or (has_proof and result.status == Status.INFEASIBLE):
            save_solution(problem, result, arguments.out)
        print(f"saved    {arguments.out if is_saved else 'nothing: there is no point'}", file=sys.stderr)
    return int(result.status == Status.NOT_FOUND)


def _assignment(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    return name, literal(value)


def _changes(problem: Problem, result: Result, seed: int) -> list[str]:
    """One line for each variable: its value if it is small, else how far the leader moved it."""
    lines, before = [], problem.unattacked(seed)
    for variable, value in result.solution.items():
        if value.size <= 12:
            text = np.array2string(value.ravel() if value.ndim else value, precision=5, max_line_width=200)
        elif variable in before:
            change = (value - before[variable]).reshape(len(value), -1)
            rows = np.flatnonzero(change.any(axis=1))
            which = f" ({', '.join(map(str, rows))})" if 0 < len(rows) <= 15 else ""
            text = (
                f"{len(rows)} of {len(value)} rows changed{which}; "
                f"squared change {np.vdot(change, change):.6g}, ℓ1 change {np.abs(change).sum():.6g}"
            )
        else:
            continue
        lines.append(f"{variable.name():<8} {text}")
    return lines
