"""A `RowProblem` as a certificate, and its check. The check derives the bound again from the data."""

from dataclasses import fields
from typing import Any

from bilevel.bounds.base import Certificate, require_checksums
from bilevel.bounds.rows.floors import Floors, floors
from bilevel.bounds.rows.statement import RowProblem
from bilevel.errors import DataError, InputError
from bilevel.followers.learners.data import as_array
from bilevel.followers.learners.labels import encode, find_classes

NAME = "changed_rows"
#: The inner products in a pass over pairs, which take about a second: all pairs of up to 12,000 units.
PAIRS = 1.5e8
#: The same under `prove="thorough"`.
THOROUGH_PAIRS = 30 * PAIRS


def as_certificate(problem: RowProblem, found: Floors, sense: int = 1) -> Certificate:
    """Return the problem with its bound."""
    data = {field.name: getattr(problem, field.name) for field in fields(problem)}
    return Certificate(NAME, found.proof, float(found.values.min()), sense, data)


def check(certificate: Certificate, X: Any, y: Any) -> float:
    """Return the bound for the problem that the certificate states."""
    problem, X = RowProblem(**certificate.data), as_array(X, "X", 2)
    if not problem.is_well_formed:
        raise InputError("The arrays in this certificate do not fit together. Use one that a solve returned.")
    classes = find_classes(y) if problem.loss == "logistic" and not problem.has_soft_labels else None
    if classes is not None and len(classes) != 2:
        raise DataError(
            f"y has {len(classes)} classes, and the certificate is for two. Pass the clean labels."
        )
    y = as_array(y, "y", 1) if classes is None else encode(y, classes)
    shape = len(problem.weights), problem.goals.shape[1] - 1 - problem.intercept
    if X.shape != shape or len(y) != len(X):
        raise DataError(
            f"X has shape {X.shape} and y has {len(y)} rows, but the certificate is for the shape {shape}. "
            "Pass the unattacked data."
        )
    require_checksums(certificate.checksums, X, y)
    return float(floors(problem, X, y).values.min())
