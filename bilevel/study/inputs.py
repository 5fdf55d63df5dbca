"""Read the problems and methods that a study is given."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from bilevel import textbook
from bilevel.errors import DataError, InputError
from bilevel.scripts import check_script, load_factory
from bilevel.study.cases import Case

_COMMON_OPTIONS = {"seed": "seeds", "time_limit": "time_limit"}


@dataclass(frozen=True)
class ProblemSource:
    """A recipe for a problem: a factory, or the path and text of a script, and its arguments."""

    factory: Callable[..., Any] | tuple[str, bytes]
    arguments: Mapping[str, Any] = field(default_factory=dict)

    def code(self) -> Any:
        """Return what the problem depends on, which does not include where its script lies."""
        return self.factory if callable(self.factory) else self.factory[1], self.arguments

    def load(self, scratch: Path) -> Callable[..., Any]:
        """Return the factory. A script that is missing here, or has changed since, runs from a copy."""
        if callable(self.factory):
            return self.factory
        path, text = Path(self.factory[0]), self.factory[1]
        sys.path.append(str(path.parent))  # As under `python script.py`, it may import its neighbours.
        if not (path.is_file() and path.read_bytes() == text):
            path = scratch / path.name
            path.write_bytes(text)
        return load_factory(path)


def read_problems(problems: Any) -> dict[str, ProblemSource]:
    """Return each problem's recipe by its name."""
    if isinstance(problems, Mapping):
        named = [(str(name), _source(name, given)) for name, given in problems.items()]
    else:
        is_listed = isinstance(problems, Iterable) and not isinstance(problems, str)
        named = [pair for item in (problems if is_listed else [problems]) for pair in _expand(item)]
    return _by_name(named, "problem")


def read_methods(methods: Any, solvers: Iterable[str | None] | None) -> dict[str, Any]:
    """Return each method by its name: a function, or keywords for `Problem.solve`."""
    if not isinstance(methods, Mapping):
        listed = [methods] if isinstance(methods, str) or callable(methods) else methods
        methods = _by_name([(getattr(m, "__name__", str(m)), m) for m in listed], "method")
    solvers = [solvers] if isinstance(solvers, str) else list(solvers or [None])
    named = []
    for name, given in methods.items():
        method = {"method": given} if isinstance(given, str) else given
        if not (callable(method) or isinstance(method, Mapping)):
            raise InputError(
                f"Method {name!r} is a {type(given).__name__}. "
                "Give a method's name, a dict of keywords for Problem.solve, or a function of the problem."
            )
        for option, argument in _COMMON_OPTIONS.items():
            if not callable(method) and option in method:
                raise InputError(f"Method {name!r} sets {option}. Pass {argument}= to the study instead.")
        if callable(method) or "solver" in method:
            named.append((str(name), method if callable(method) else dict(method)))
        else:
            named += [
                (f"{name}/{s}", {**method, "solver": s}) if s else (str(name), dict(method)) for s in solvers
            ]
    return _by_name(named, "method")


def _by_name(named: list[tuple[str, Any]], kind: str) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, item in named:
        if name in found:
            raise InputError(f"Two {kind}s are named {name!r}. Pass a dict that gives each its own name.")
        found[name] = item
    if not found:
        raise InputError(f"The study has no {kind}s. Give at least one.")
    return found


def _source(name: Any, given: Any) -> ProblemSource:
    match given:
        case (factory, Mapping() as arguments):
            return ProblemSource(_source(name, factory).factory, dict(arguments))
        case str() | os.PathLike():
            check_script(Path(given))
            return ProblemSource((str(Path(given).absolute()), Path(given).read_bytes()))
        case _ if callable(given):
            return ProblemSource(given)
    raise InputError(
        f"Problem {name!r} is a {type(given).__name__}. Each run builds its own problem, "
        "so give a function that returns a new bl.Problem, or the path of a script."
    )


def _expand(item: Any) -> Iterator[tuple[str, ProblemSource]]:
    if not isinstance(item, str | os.PathLike):
        name = getattr(item, "__name__", "problem")
        yield name, _source(name, item)
    elif (path := Path(item)).is_dir():
        yield from ((p.stem, _source(p.stem, p)) for p in sorted(path.glob("[!_.]*.py")))
    elif path.suffix.lower() == ".json" and path.is_file():
        factories: dict[str, Any] = textbook.load(path)
        for name, factory in factories.items():
            (record,) = factory.args
            yield name, ProblemSource(_textbook_case, {"record": record, "optimum": _known_optimum(record)})
    else:
        yield path.stem, _source(path.stem, path)


def _textbook_case(record: Mapping[str, Any], optimum: float | None) -> Case:
    return Case(textbook.from_record(record), optimum=optimum)


def _known_optimum(record: Mapping[str, Any]) -> float | None:
    """Read a record's `status` and `verified.F`. Claims are judged by them, so a doubtful one is refused."""
    match record.get("status"), record.get("verified"):
        case "infeasible", None:
            return np.inf
        case "unbounded", None:
            return -np.inf
        case "optimal" | None, None | {"F": None}:
            return None
        case "optimal" | None, {"F": int() | float() as value} if np.isfinite(value):
            return float(value)
    raise DataError(
        f"Problem {record['name']!r} has status {record.get('status')!r} and verified "
        f"{record.get('verified')!r}. Give the status 'optimal' with a finite number as verified.F, "
        "'infeasible' or 'unbounded' with verified null, or leave both out."
    )
