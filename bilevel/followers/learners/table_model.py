"""A follower that fits a table: its data, its `coef` and `intercept`, and their checks."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import cvxpy as cp
import numpy as np

from bilevel.arrays import Array, Point
from bilevel.errors import DataError, NoResponseError
from bilevel.expressions.printing.formula import Formula
from bilevel.expressions.printing.printer import Printer
from bilevel.expressions.values import current_values
from bilevel.followers.base import Follower, OwnedVariable, Response
from bilevel.followers.kkt import KKTSystem
from bilevel.followers.learners.data import Data, Source, as_array, require_finite
from bilevel.followers.learners.fit import Fit
from bilevel.followers.learners.labels import encode
from bilevel.followers.learners.losses import Loss
from bilevel.followers.learners.response import FitResponse
from bilevel.followers.learners.unattacked import check_labels, suggest_start

#: How far a solver's rounding may take a weight below 0, or a label out of its range.
_SLIP = 1e-5


class TableModel(Follower):
    """A follower that turns training data into a score for any row.

    Attributes:
        coef: w, a cvxpy variable of shape (d,), or (K, d) for K > 2 classes; or `width` in place of d.
        intercept: b, a cvxpy variable of shape () or (K,). It is 0 without `fit_intercept`.
        classes: The labels in sort order, or None for a regression.
        row_loss: The loss of one row.
        is_weighted: Whether `sample_weight` was given.
    """

    is_weighted: bool

    def __init__(
        self,
        name: str,
        row_loss: Loss,
        sources: tuple[Source, Source, Source],
        classes: Array | None,
        fit_intercept: bool,
        feature_names: list[str] | None,
        width: int | None = None,
    ) -> None:
        self.name, self.row_loss, self.classes = name, row_loss, classes
        self.fit_intercept, self.feature_names = bool(fit_intercept), feature_names
        self.X, self.y, self.sample_weight = self.sources = sources
        for part, source in (("y", self.y), ("sample_weight", self.sample_weight)):
            if source.shape[0] != self.X.shape[0]:
                raise DataError(
                    f"X has {self.X.shape[0]} rows and {part} has {source.shape[0]}. "
                    "Give them the same length."
                )
        if classes is None and self.y.constant is not None:
            _require_range(self.y.constant, row_loss, 0.0)
        outputs = () if classes is None or len(classes) <= 2 else (len(classes),)
        self.coef = OwnedVariable((*outputs, width or self.X.shape[1]), f"{name}.coef", owner=self)
        self.intercept = OwnedVariable(outputs, f"{name}.intercept", owner=self)
        self._inputs = tuple({v.id: v for source in sources for v in source.variables}.values())

    def __repr__(self) -> str:
        return f"<{self.name} on {self.X.shape[0]} rows and {self.X.shape[1]} columns>"

    @property
    def variables(self) -> tuple[cp.Variable, ...]:
        return self.coef, self.intercept

    @property
    def inputs(self) -> tuple[cp.Variable, ...]:
        return self._inputs

    @property
    def takes_fractions(self) -> bool:
        return True

    @property
    def training_rows(self) -> int:
        return self.X.shape[0]

    @property
    def domain(self) -> list[cp.Constraint]:
        y, (least, most) = self.y, self.row_loss.label_range
        rules = [self.sample_weight.expression >= 0] if self.sample_weight.variables else []
        rules += [y.expression >= least] if y.variables and least > -np.inf else []
        return rules + ([y.expression <= most] if y.variables and most < np.inf else [])

    @abstractmethod
    def loss(self, X: Any, y: Any) -> cp.Expression:
        """Return the mean loss on other, constant data."""

    @abstractmethod
    def decision_function(self, X: Any) -> cp.Expression:
        """Return the scores of constant rows, or of one row."""

    @abstractmethod
    def reweighted(self, sample_weight: Any) -> "TableModel":
        """Return a new follower with the same settings, X and y, and these weights."""

    def fit(self) -> Fit:
        """Return the fit at the current values of the data."""
        point = current_values(self.inputs, required=True)
        self._check_labels(point, is_start=False)
        values = self.respond(point).values
        return Fit(values[self.coef], values[self.intercept], self.classes, self.feature_names, self.row_loss)

    def encode(self, y: Any) -> Array:
        """Return constant labels or responses as `row_loss` takes them."""
        if self.classes is not None:
            return encode(y, self.classes)
        return _require_range(as_array(y, "y", 1, copy=True), self.row_loss, 0.0)

    def data(self, point: Mapping[cp.Variable, Array], *, sparse: bool = False) -> Data:
        """Return the training data at `point`. With `sparse`, a large, sparse X is not made dense.

        Raises:
            NoResponseError: A weight or a label is out of range, or an entry is not finite.
        """
        X, y, weights = (source.stored(point) if sparse else source.value(point) for source in self.sources)
        try:
            for name, source, value in zip(
                ("X", "y", "sample_weight"), self.sources, (X, y, weights), strict=True
            ):
                if source.constant is None:
                    require_finite(value, name)
            if self.sample_weight.constant is None:
                weights = nonnegative_weights(weights, _SLIP)
            if self.classes is None and self.y.constant is None:
                y = _require_range(y, self.row_loss, _SLIP)
        except DataError as error:
            raise NoResponseError(str(error)) from None
        if self.classes is not None and self.y.constant is None:
            if not self.y.variables:
                y = encode(y, self.classes)
            elif np.abs(y).max() > 1 + 10 * _SLIP:
                row = np.abs(y).argmax()
                raise NoResponseError(f"y is {y[row]:g} at row {row}. Constrain variable labels to [-1, 1].")
        return Data(X, y, weights)

    @abstractmethod
    def respond(
        self, point: Mapping[cp.Variable, Array], *, warm: Response | None = None, smoothing: float = 0.0
    ) -> FitResponse:
        """See `Follower.respond`."""

    def kkt_in(self, printer: Printer) -> KKTSystem:
        system, lines = self.kkt(), []
        for letter, part, source in zip("xys", ("row", "entry", "entry"), self.sources, strict=True):
            if source.variables:
                text, latex = printer.formula(source.expression)
                lines.append(
                    Formula(
                        f"{letter}ᵢ = {part} i of {text}",
                        rf"{letter}_i = \text{{{part} }} i \text{{ of }} {latex}",
                    )
                )
        return replace(system, preamble={**system.preamble, "data": lines + printer.symbols.legend()})

    def unattacked(self, known: Mapping[cp.Variable, Array], rng: np.random.Generator) -> Point:
        return suggest_start(self.sources, self.classes is not None, known, rng)

    def validate(self, point: Mapping[cp.Variable, Array]) -> None:
        self._check_labels(point, is_start=True)

    def notes(self) -> list[str]:
        if self.classes is None or len(self.classes) < 2:
            return []
        if len(self.classes) > 2:
            return [f"The rows of {self.coef.name()} are the classes {self.classes.tolist()}, in that order."]
        negative, positive = self.classes.tolist()
        return [
            f"For {self.name}, the positive class is {positive!r} and the negative class is {negative!r}."
        ]

    def _check_labels(self, point: Mapping[cp.Variable, Array], *, is_start: bool) -> None:
        if self.classes is not None and self.y.variables:
            check_labels(self.y, self.name, point, is_start=is_start)

    def _read_labels(self, y: Any, count: int) -> Array:
        labels = self.encode([y] if np.isscalar(y) else y)
        if len(labels) != count:
            raise DataError(f"X has {count} rows and y has {len(labels)}. Give them the same length.")
        return labels


def _require_range(y: Array, loss: Loss, slip: float) -> Array:
    """Check a regression's responses, and clip any that leave the loss's range by no more than `slip`."""
    least, most = loss.label_range
    if least <= y.min() and y.max() <= most:
        return y
    clipped = np.clip(y, least, most)
    if (excess := np.abs(y - clipped)).max() > slip * max(np.abs(y).max(), 1.0):
        raise DataError(
            f"y is {y[excess.argmax()]:g} at row {excess.argmax()}, and the {type(loss).__name__} loss takes "
            f"values from {least:g} to {most:g}. Keep y in that range."
        )
    return clipped


def nonnegative_weights(weights: Array, slip: float = 0.0) -> Array:
    """Check sample weights, and round to 0 any that are negative by no more than `slip`."""
    least, most = weights.min(), weights.max()
    if least < -slip * max(most, 1.0):
        raise DataError(f"sample_weight is {least:g} at row {weights.argmin()}. Keep weights nonnegative.")
    if most <= 0:
        raise DataError("Every sample_weight is 0, which leaves no rows to fit. Keep some rows.")
    return weights if least >= 0 else np.maximum(weights, 0)
