"""Compare methods and solvers on problem scripts or a JSON file, or show a saved study."""

import argparse
import contextlib
import runpy
import sys
from pathlib import Path
from typing import Any

from bilevel.cli.values import literal
from bilevel.errors import InputError

#: Options that go as they are to `study.run`.
_OPTIONS = ("solvers", "seeds", "time_limit", "out", "n_jobs", "cluster", "threads", "repeats")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    add = parser.add_argument
    add(
        "problems",
        nargs="+",
        help="problem scripts, folders of them or JSON files; or a saved study's folder",
    )
    add(
        "--method",
        "--methods",
        nargs="+",
        action="extend",
        help="a method, with options as in scp,max_iterations=50; or your function, as FILE.py:NAME",
    )
    add(
        "--solver",
        "--solvers",
        dest="solvers",
        metavar="SOLVER",
        nargs="+",
        action="extend",
        help="run each method with each of these solvers",
    )
    add("--seeds", type=int, help="how many seeds, from 0 (default: 1)")
    add("--time-limit", type=float, help="seconds for each solve (default: 60)")
    add("--out", help="a folder to save the runs in, and to resume from")
    add(
        "--rerun",
        nargs="*",
        metavar="NAME",
        help="do not reuse the saved runs of these problems and methods (default: of any)",
    )
    add(
        "--jobs",
        dest="n_jobs",
        metavar="JOBS",
        type=int,
        help="runs at a time (default: 1, or all that the cluster takes)",
    )
    add("--cluster", metavar="ADDRESS", help="the address of a dask scheduler")
    add("--threads", type=int, help="threads for each run (default: 1)")
    add("--repeats", type=int, help="solves in each run, of which the fastest counts (default: 1)")
    add("--format", choices=("text", "csv", "latex"), default="text", help="how to print the table")
    add("--plots", action="store_true", help="draw profiles and convergence curves in the study's folder")


def run(arguments: argparse.Namespace) -> int:
    """Run or open the study and print it. A run that fails is a row of the table, not an error."""
    from bilevel import study

    first = Path(arguments.problems[0])
    is_saved = len(arguments.problems) == 1 and any(
        (first / n).is_file() for n in ("study.json", "runs.jsonl")
    )
    folder = first if is_saved else arguments.out
    if arguments.plots and folder is None:
        raise InputError("--plots draws in the study's folder. Name one with --out.")
    options = {name: x for name in _OPTIONS if (x := getattr(arguments, name)) is not None}
    if arguments.rerun is not None:
        options["rerun"] = arguments.rerun or True
    if is_saved and (arguments.method or options):
        raise InputError(f"{first} is a saved study. To add to it, name the problems, with --out {first}.")
    methods = {text: _method(text) for text in arguments.method or ["auto"]}
    found = study.load(first) if is_saved else study.run(arguments.problems, methods, **options)
    rest = sys.stdout
    if arguments.format != "text":
        # Another program is to read standard output, so it gets the table alone.
        print(found.table(arguments.format).rstrip().replace("\r\n", "\n"))
        rest = sys.stderr
    print(found.report(), file=rest)
    if arguments.plots:
        print(f"\nPictures are in {found.save_plots(Path(folder, 'plots'))}.", file=rest)
    return 0


def _method(text: str) -> Any:
    path, _, name = text.rpartition(":")
    if path.endswith(".py"):
        try:
            sys.path.append(str(Path(path).absolute().parent))  # It may import its neighbours.
            with contextlib.redirect_stdout(sys.stderr):
                function = runpy.run_path(path).get(name)
        except Exception as error:
            raise InputError(f"{path} cannot be run: {type(error).__name__}: {error}") from error
        if not callable(function):
            raise InputError(f"{path} has no function {name!r}. Add `def {name}(problem):` to it.")
        return function
    method, *options = text.split(",")
    if not all("=" in option for option in options):
        raise InputError(
            f"Cannot read {text!r}. Separate methods by spaces, and write options as NAME=VALUE."
        )
    return {"method": method} | {key: literal(x) for key, _, x in (o.partition("=") for o in options)}
