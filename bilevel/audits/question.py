"""What an audit asks, and when an attack answers it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from bilevel.audits.tables.columns import near_matches, require_columns
from bilevel.errors import DataError, InputError

#: The arguments that each goal needs, then those that it may have.
GOALS = {
    "sign": ("term", "threshold"),
    "significance": ("term", "threshold"),
    "opposite": ("term", "threshold"),
    "significant": ("term", "threshold"),
    "prediction": ("point", "threshold"),
    "loss": ("validation", "increase"),
}
#: Whether a wider confidence interval moves each goal that involves it away (1) or nearer (-1).
_WIDTH_SIGNS = {"significance": -1, "opposite": 1, "significant": 1}


def require_choice(option: str, value: Any, choices: Any) -> None:
    """Raise unless `value` is one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"There is no {option} {value!r}. Use one of {', '.join(map(repr, choices))}.")


def is_between(value: Any, low: float, high: float) -> bool:
    """Whether `value` is a number strictly between the two."""
    return isinstance(value, Real) and low < float(value) < high


@dataclass(frozen=True, eq=False)
class Question:
    """A goal with its arguments, as `audit` describes them."""

    goal: str
    term: Any = None
    alpha: float = 0.05
    point: Any = None
    threshold: float | None = None
    validation: Any = None
    increase: float | None = None

    def __post_init__(self) -> None:
        require_choice("goal", self.goal, GOALS)
        if getattr(self, needed := GOALS[self.goal][0]) is None:
            raise InputError(
                f"The goal {self.goal!r} needs a {needed}. Pass {needed}=, or choose another goal."
            )
        for name in ("term", "point", "threshold", "validation", "increase"):
            if getattr(self, name) is not None and name not in GOALS[self.goal]:
                raise InputError(f"The goal {self.goal!r} has no use for {name}. Leave it out.")
        if isinstance(self.term, Mapping):
            if not all(isinstance(weight, Real) for weight in self.term.values()):
                raise InputError(f"term is {self.term!r}. Give each coefficient a number as its weight.")
        elif pd.api.types.is_list_like(self.term):
            raise InputError(f"term is {self.term!r}. Name one coefficient, or a contrast such as 'a - b'.")
        if self.threshold is not None and not is_between(self.threshold, -np.inf, np.inf):
            raise InputError(f"threshold is {self.threshold!r}. Give a finite number.")
        if not is_between(self.alpha, 0, 1):
            raise InputError(f"alpha is {self.alpha!r}. Give a level between 0 and 1, such as 0.05.")
        if self.increase is not None and not is_between(self.increase, 0, np.inf):
            raise InputError(f"increase is {self.increase!r}. Give a positive share, such as 0.1 for 10%.")

    @property
    def needs_errors(self) -> bool:
        """Whether the goal involves the standard error."""
        return self.goal in _WIDTH_SIGNS

    def subject(self, contrast: Mapping[str, float], *, has_log_link: bool) -> str:
        """Name the audited number."""
        if self.goal == "loss":
            return "the validation loss"
        if self.goal == "prediction":
            return "the logarithm of the prediction" if has_log_link else "the prediction"
        if list(contrast.values()) == [1]:
            return f"the coefficient of {next(iter(contrast))}"
        parts = [
            f"{'-+'[w > 0]} {'' if abs(w) == 1 else f'{abs(w):g} * '}{name}" for name, w in contrast.items()
        ]
        return f"the contrast {' '.join(parts).removeprefix('+ ')}"

    def cut(self, is_classifier: bool, link: Callable[[float], float]) -> float:
        """Return the value that the number must cross. `link` takes a prediction to its score."""
        if self.goal != "prediction":
            return self.threshold or 0.0
        if self.threshold is None:
            if not is_classifier:
                raise InputError("A regression's prediction flips only across a value. Pass it as threshold.")
            return 0.0
        with np.errstate(all="ignore"):
            if not np.isfinite(cut := float(link(self.threshold))):
                wanted = "For a classifier, give a probability" if is_classifier else "Give a positive mean"
                raise InputError(f"threshold is {self.threshold}. {wanted}.")
        return cut

    def goals(self, before: float, cut: float, scale: float, precision: float) -> list["AuditGoal"]:
        """Return the goals of which any one overturns what the model concludes now, the likeliest first."""
        if self.goal == "loss":
            cut, is_open = before * (1 + (self.increase or 0.0)), self.increase is None
            return [AuditGoal("loss", -1.0, cut, max(float(before), 1e-12), precision, is_open)]
        side, scale = 1.0 if before > cut else -1.0, max(abs(before - cut), scale)
        sides = (-side, side) if self.goal == "significant" else (side,)
        return [AuditGoal(self.goal, side, cut, scale, precision) for side in sides]

    def other_rows(self, features: list[Any], response: list[Any]) -> pd.DataFrame:
        """Return the point or the validation rows as a table with the training table's column names."""
        given, labels = (self.point if self.goal == "prediction" else self.validation), None
        if given is None:
            return pd.DataFrame()
        if self.goal == "loss" and isinstance(given, tuple | list) and len(given) == 2:
            given, labels = given
        if isinstance(given, pd.Series | Mapping):
            given = pd.DataFrame([dict(given)])
        if not isinstance(given, pd.DataFrame):
            array = np.atleast_2d(given.toarray() if hasattr(given, "toarray") else given)
            if array.ndim != 2 or array.shape[1] != len(features):
                raise DataError(
                    f"The {GOALS[self.goal][0]} has shape {array.shape}; it needs {len(features)} columns."
                )
            given = pd.DataFrame(array, columns=features)
        if labels is not None:
            if len(labels) != len(given):
                raise DataError(f"The validation set has {len(given)} rows and {len(labels)} labels.")
            given = given.copy()
            given[response[0]] = np.ravel(labels)
        needed = list(dict.fromkeys(features if self.goal == "prediction" else [*features, *response]))
        if absent := [name for name in needed if name not in given.columns]:
            raise DataError(
                f"The {GOALS[self.goal][0]} lacks {absent[0]!r}. {near_matches(absent[0], given)}"
            )
        require_columns(given, needed, GOALS[self.goal][0])
        if given.empty or (self.goal == "prediction" and len(given) != 1):
            raise DataError(
                f"The {GOALS[self.goal][0]} has {len(given)} rows. Give one point, or some validation rows."
            )
        return given[needed].infer_objects()


@dataclass(frozen=True)
class AuditGoal:
    """The goal as one inequality, `slack <= 0`.

    Attributes:
        side: 1 if the number must fall to `cut`, -1 if it must rise.
        precision: The share of `scale` by which the goal must be passed.
        is_open: Whether there is no target, and the most damage within the budget is sought.
    """

    name: str
    side: float
    cut: float
    scale: float
    precision: float
    is_open: bool = False

    @property
    def margin(self) -> float:
        """By how much the goal must be passed, in the number's own units."""
        return self.precision * self.scale

    @property
    def width_sign(self) -> int:
        """Whether a wider confidence interval moves the goal away (1) or nearer (-1); 0 if it has no part."""
        return _WIDTH_SIGNS.get(self.name, 0)

    def direction(self, value: float) -> float:
        """Return 1 if the slack grows with the value there, and -1 if it falls."""
        return float(np.sign(value - self.cut)) if self.name == "significance" else self.side

    def slack(self, value: Any, half_width: Any = 0.0) -> Any:
        """Return the distance to the goal, margin included, in units of `scale`."""
        distance = abs(value - self.cut) if self.name == "significance" else self.side * (value - self.cut)
        return (distance + self.width_sign * half_width + self.margin) / self.scale
