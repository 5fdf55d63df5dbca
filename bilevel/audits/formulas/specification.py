"""The settings of a regression, beside its formula."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from scipy.special import logit, ndtri

from bilevel.audits.question import require_choice
from bilevel.errors import InputError
from bilevel.followers.learners.losses import Logistic, Loss, Poisson, Probit, Squared


class Family(NamedTuple):
    """A kind of regression: the loss of a row, and the function from a prediction to its score."""

    loss: Loss
    link: Callable[[Any], Any]


FAMILIES = {
    "linear": Family(Squared(), float),
    "logit": Family(Logistic(), logit),
    "probit": Family(Probit(), ndtri),
    "poisson": Family(Poisson(), np.log),
}
ERRORS = ("classical", "HC0", "HC1", "HC2", "HC3", "cluster")


@dataclass(frozen=True)
class Specification:
    """A regression as `audit` describes it. Weights, clusters and the offset are names or values.

    Attributes:
        is_fixest: Whether pyfixest fits it even if the formula has no `|`.
        options: Settings of the library that a fitted result was made with.
    """

    formula: str
    model: str = "linear"
    se: str = "classical"
    weights: Any = None
    clusters: tuple[Any, ...] = ()
    offset: Any = None
    context: Mapping[str, Any] = field(default_factory=dict)
    is_fixest: bool = False
    options: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require_choice("se", self.se, ERRORS)
        require_choice("model", self.model, FAMILIES)
        if (self.se == "cluster") != bool(self.clusters):
            raise InputError(
                "Clustered errors, and no others, need a column of clusters. Pass cluster=COLUMN alone."
            )
        if len(self.clusters) > 2:
            raise InputError("Errors are clustered one way or two. Give one or two columns as cluster.")

    @property
    def family(self) -> Family:
        """The loss and the link."""
        return FAMILIES[self.model]

    @property
    def is_linear(self) -> bool:
        """Whether it is least squares, in one stage or two."""
        return self.model == "linear"
