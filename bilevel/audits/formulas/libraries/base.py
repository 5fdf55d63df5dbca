"""What a library returns, and the small-sample rules that the fast model must share with it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from bilevel.arrays import Array
from bilevel.audits.formulas.design import ModelMatrices
from bilevel.audits.formulas.sample import Sample
from bilevel.followers.learners.influence import Influence


class LibraryFit(NamedTuple):
    """Coefficients by name, their covariance, and a test's degrees of freedom, which may be infinite."""

    coef: pd.Series
    covariance: Array
    freedom: float
    remarks: tuple[str, ...] = ()


class Counts(NamedTuple):
    """A library's numbers of rows, of parameters, and of clusters in each of `Sample.clusters`."""

    rows: Any
    parameters: Any
    clusters: tuple[Any, ...]


@dataclass(frozen=True)
class ErrorConvention:
    """How a library scales a variance.

    Attributes:
        kind: "classical", "robust" or "cluster".
        estimates_noise: Whether the variance is multiplied by the residual sum of squares over n - 1.
        adjusts_rows: Whether by (n - 1) / (n - k), or n / (n - k) if robust.
        adjusts_clusters: Whether by G / (G - 1).
        uses_fewest_clusters: Whether G is the smaller of two ways' numbers, in all three terms.
        leverage_power: Each score is divided by this power of 1 - h: ½ for HC2 and 1 for HC3.
        uses_t: Whether tests use the t distribution.
        expects_curvature: Whether a probit's Hessian is replaced by its expectation.
    """

    kind: str
    estimates_noise: bool
    adjusts_rows: bool
    adjusts_clusters: bool
    uses_fewest_clusters: bool
    leverage_power: float
    uses_t: bool
    expects_curvature: bool

    def factors(self, counts: Counts) -> list[Any]:
        """Return the factor of each term of the variance; NaN where too few rows or clusters remain."""
        n, freedom = counts.rows, _positive(counts.rows - counts.parameters)
        factor = (n - (self.kind != "robust")) / freedom if self.adjusts_rows else freedom / freedom
        if self.kind != "cluster":
            return [factor / _positive(n - 1) if self.estimates_noise else factor]
        sizes = [np.min(counts.clusters, axis=0)] * 3 if self.uses_fewest_clusters else counts.clusters
        return [
            sign * factor * (size - (not self.adjusts_clusters)) / _positive(size - 1)
            for sign, size, _ in zip((1, 1, -1), sizes, counts.clusters, strict=False)
        ]

    def freedom(self, counts: Counts) -> Any:
        """Return the degrees of freedom of a test."""
        if not self.uses_t:
            return np.inf
        return np.min(counts.clusters, axis=0) - 1 if counts.clusters else counts.rows - counts.parameters


class Library(ABC):
    """statsmodels or pyfixest, set up for one regression."""

    name: str
    convention: ErrorConvention

    @abstractmethod
    def fit(self, table: pd.DataFrame, design: ModelMatrices) -> LibraryFit:
        """Fit the table. `design` has the matrices of its first rows; any others are incomplete."""

    @abstractmethod
    def count(self, sample: Sample, is_present: Array, influence: Influence, aliased: int) -> Counts:
        """Return what the library would count in these rows."""


def critical_value(freedom: Any, alpha: float) -> Any:
    """Return the number of standard errors that a two-sided test takes for significant."""
    return stdtrit(freedom, 1 - alpha / 2)


def kind_of(se: str) -> str:
    """Return `ErrorConvention.kind` for a value of `se`."""
    return "robust" if se.startswith("HC") else se


LEVERAGE_POWERS = {"HC2": 0.5, "HC3": 1.0}


def _positive(number: Any) -> Any:
    return np.where(np.asarray(number) > 0, number, np.nan)
