"""Write a result, the data that it changed and its certificate, for other programs."""

import csv
import io
import json
import math
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from bilevel.arrays import Array
from bilevel.bounds import Certificate
from bilevel.errors import InputError
from bilevel.files import as_cell, atomic_open
from bilevel.followers.learners import Learner, as_learner
from bilevel.problem import Problem
from bilevel.result import Result

#: Version 2 of the archive added the certificate.
JSON_VERSION, ARCHIVE_VERSION = 1, 2

#: `as_json` lists a variable's values up to this size; larger ones belong in a file.
_MOST_LISTED = 10_000


def as_json(result: Result) -> dict[str, Any]:
    """Return the result in plain types. Strict JSON has no infinity, so such a value is None."""
    numbers = ("value", "bound", "gap", "risk", "effort", "build_time", "solve_time", "check_time")
    return {
        "format_version": JSON_VERSION,
        "status": str(result.status),
        **{
            key: x if (x := getattr(result, key)) is not None and math.isfinite(x) else None
            for key in numbers
        },
        "method": result.method,
        "solver": result.solver,
        "iterations": max(0, len(result.history) - 1),
        "residuals": dict(result.residuals),
        "notes": list(result.notes),
        "solution": {
            name: x.tolist() if x.size <= _MOST_LISTED else None for name, x in _named(result).items()
        },
    }


def check_destination(problem: Problem, path: Path) -> None:
    """Raise unless `save_solution` could write to `path`, so that a long solve is not wasted."""
    if path.suffix.lower() not in (".npz", ".csv"):
        raise InputError(f"Cannot tell a format from {path.name!r}. End the name in .npz or .csv.")
    if path.exists() or path.is_symlink():
        raise InputError(f"{path} exists, and is never overwritten. Choose another name, or delete it.")
    if not path.parent.is_dir():
        raise InputError(f"There is no folder {path.parent}. Create it first.")
    if path.suffix.lower() == ".csv" and len(_learners(problem)) != 1:
        raise InputError(
            "A .csv file holds one learner's training set, and this problem has none or several. Use .npz."
        )


def save_solution(problem: Problem, result: Result, path: str | Path) -> None:
    """Save the changed data to a new file, whole or not at all. Names that would repeat are numbered.

    A `.csv` file holds the learner's attacked training set: its features, `y`, and `sample_weight` if any is
    not 1. A `.npz` file holds every variable by name, `format_version`, each learner's attacked set as
    `train_X`, `train_y` and `train_sample_weight` (`train2_X` and so on for further learners), and the
    certificate for `load_certificate`. For an infeasible problem it holds the certificate alone.
    """
    check_destination(problem, path := Path(path))
    is_archive = path.suffix.lower() == ".npz"
    certificate = result.certificate if result.certificate and result.certificate.proof else None
    if not (result.solution or (is_archive and certificate and certificate.bound == np.inf)):
        raise InputError(f"There are no data to save: the status is {result.status!r}.")
    sets = [_training_set(learner, result) for learner in _learners(problem) if result.solution]
    with atomic_open(path, overwrite=False) as file:
        if is_archive:
            _write_archive(file, _archive(result, sets, certificate))
        else:
            _write_table(file, _learners(problem)[0].feature_names, *sets[0])


def load_certificate(path: str | Path) -> Certificate:
    """Return the certificate in an archive from `save_solution`, for `check_bound`. Nothing in it is run."""
    try:
        with np.load(path, allow_pickle=False) as archive:
            version = int(archive["format_version"])
            if version == ARCHIVE_VERSION and "certificate" in archive:
                fields = json.loads(archive["certificate"].item())
                arrays = {name: archive[f"certificate.{name}"] for name in fields.pop("arrays")}
                return Certificate(data=fields.pop("data") | arrays, **fields)
    except (AttributeError, EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is not a whole .npz file from save_solution: {error}") from error
    if version > ARCHIVE_VERSION:
        raise InputError(f"{path} has format version {version}. Upgrade bilevel to read it.")
    raise InputError(f"{path} holds no certificate. Solve again; one is saved whenever a bound is proved.")


def _archive(
    result: Result, sets: Iterable[tuple[Array, ...]], certificate: Certificate | None
) -> dict[str, Any]:
    arrays: dict[str, Any] = {"format_version": ARCHIVE_VERSION}
    for count, parts in enumerate(sets, start=1):
        names = (f"train{count if count > 1 else ''}_{name}" for name in ("X", "y", "sample_weight"))
        arrays |= zip(names, parts, strict=True)
    if certificate is not None:
        large = {name: part for name, part in certificate.data.items() if isinstance(part, np.ndarray)}
        small = {name: part for name, part in certificate.data.items() if name not in large}
        fields = {name: getattr(certificate, name) for name in ("name", "proof", "bound", "sense")}
        arrays["certificate"] = json.dumps(
            fields | {"data": small, "arrays": list(large)}, default=np.generic.item
        )
        arrays |= {f"certificate.{name}": part for name, part in large.items()}
    return arrays | _named(result, taken={*arrays, "certificate"})


def _write_archive(file: Any, arrays: dict[str, Any]) -> None:
    """`np.savez` would take a variable named "file" for its own argument, and would pickle objects."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, value in arrays.items():
            array = np.asarray(value)
            array = np.array(array.tolist()) if array.dtype == object else array
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array.astype(str) if array.dtype == object else array)


def _write_table(file: Any, names: list[str] | None, X: Array, y: Array, weights: Array) -> None:
    tails = {"y": y} if np.all(weights == 1) else {"y": y, "sample_weight": weights}
    text = io.TextIOWrapper(file, encoding="utf-8", newline="")
    writer = csv.writer(text)
    writer.writerow(map(as_cell, [*_numbered(names or [f"x{j}" for j in range(X.shape[1])], tails), *tails]))
    for row, *ends in zip(X, *(tail.tolist() for tail in tails.values()), strict=True):
        writer.writerow([*row.tolist(), *map(as_cell, ends)])
    text.detach()


def _named(result: Result, taken: Iterable[str] = ()) -> dict[str, Array]:
    names = _numbered([variable.name() for variable in result.solution], taken)
    return dict(zip(names, result.solution.values(), strict=True))


def _numbered(names: Iterable[str], taken: Iterable[str]) -> list[str]:
    """Return the names, with _2, _3 and so on after those that are taken or repeat."""
    used, unique = set(taken), []
    for name in names:
        free, count = name, 1
        while free in used:
            free = f"{name}_{(count := count + 1)}"
        used.add(free)
        unique.append(free)
    return unique


def _learners(problem: Problem) -> list[Learner]:
    return [learner for learner in map(as_learner, problem.followers) if learner is not None]


def _training_set(learner: Learner, result: Result) -> tuple[Array, Array, Array]:
    """The attacked data, with the user's own class labels."""
    X, y, weights = learner.data(result.solution)
    if learner.classes is not None and np.all(y == np.rint(y)):
        y = learner.classes[(y > 0).astype(int) if len(learner.classes) == 2 else y.astype(int)]
    return X, y, weights
