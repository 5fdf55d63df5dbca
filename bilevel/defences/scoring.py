"""Score defences on clean data, against a naive attacker, and against one who knows the defence."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
from tqdm.auto import tqdm

from bilevel.defences.attackers import Game, Rows, mean_loss
from bilevel.defences.base import Defence, read_pair
from bilevel.defences.guarantees import Guarantee, guarantee
from bilevel.errors import DataError, InputError
from bilevel.followers.learners import TableModel
from bilevel.followers.learners.data import as_array
from bilevel.followers.learners.fit import read_rows
from bilevel.followers.learners.labels import as_labels
from bilevel.online.inputs import read_box

_ASSUMPTIONS = (
    "The bound is on the mean loss of the clean training rows that are kept, not on the test rows. It holds\n"
    "for any inserted rows within the bounds, with any labels, if the filter's centres and radii stay\n"
    "those of the clean data. In the table above the poison moves them."
)


class Score(NamedTuple):
    """One defence against one attack. Two figures are shares of the rows, and two are on test data.

    `accuracy` is R² for a regression. `poison_caught` is NaN where there is no poison.
    """

    defence: str
    attack: str
    poison_caught: float
    clean_lost: float
    accuracy: float
    loss: float


@dataclass(frozen=True, repr=False)
class Scores:
    """A table of `Score`s. `scores[defence, attack]` is one, and `pandas.DataFrame(scores.rows)` all.

    Attributes:
        poison: The inserted (X, y), by (defence, attack).
        guarantees: What no attacker can pass, for "none" and each defence for which that is proved.
    """

    rows: list[Score]
    poison: Mapping[tuple[str, str], Rows]
    is_regression: bool
    guarantees: Mapping[str, Guarantee] = field(default_factory=dict)

    def __getitem__(self, names: tuple[str, str]) -> Score:
        return {row[:2]: row for row in self.rows}[names]

    def __repr__(self) -> str:
        width = max(len("defence"), *(len(row.defence) for row in self.rows))
        line = f"{{:<{width}}}  {{:<8}}  {{:>13}}  {{:>10}}  {{:>8}}  {{:>9}}".format
        quality, form = ("R²", ".3f") if self.is_regression else ("accuracy", ".1%")
        lines = [line("defence", "attack", "poison caught", "clean lost", quality, "loss")]
        for defence, attack, caught, lost, accuracy, loss in self.rows:
            shares = ("-" if np.isnan(share) else f"{share:.1%}" for share in (caught, lost))
            lines.append(line(defence, attack, *shares, format(accuracy, form), f"{loss:.4g}"))
        if self.guarantees:
            lines += ["", f"{'defence':<{width}}  training loss  after any attack, at most"]
            for name, (clean, most) in self.guarantees.items():
                lines.append(f"{name:<{width}}  {clean:>13.4g}  {most:>25.4g}")
            lines.append(_ASSUMPTIONS)
        return "\n".join(lines)


def score(
    defences: Defence | Iterable[Defence] | Mapping[str, Defence],
    learner: Callable[[Any, Any], TableModel],
    train: tuple[Any, Any],
    test: tuple[Any, Any],
    *,
    poison: float | int = 0.03,
    target: tuple[Any, Any] | None = None,
    bounds: tuple[Any, Any] | None = None,
    seed: int = 0,
) -> Scores:
    """Run each defence, and "none", on the attacks "clean", "naive" and "informed"; then refit and test.

    The naive attacker inserts the rows that hurt an undefended learner the most. The informed one also keeps
    to `defence.constraints`. Both search locally, so only `Scores.guarantees` proves that a defence holds.

    Args:
        defences: One defence, several, or several by name.
        learner: `(X, y) -> Learner`, such as `bl.SVM` or `lambda X, y: bl.SVM(X, y, C=0.1)`.
        train, test: Clean (X, y). No attacker or defence sees `test`.
        poison: The rows to insert: an integer, or a fraction of the training rows; at most as many as those.
        target: The (X, y) on which the attacker raises the loss; by default `train`.
        bounds: (lower, upper) for the inserted features; by default each column's range in `train`.
    """
    named = _by_name(defences)
    if not callable(learner):
        raise InputError(
            f"learner is {learner!r}. Pass a function of (X, y), such as bl.SVM or, for a scikit-learn "
            "estimator, lambda X, y: bl.from_sklearn(estimator, X, y)."
        )
    model = learner(*read_pair(train, "train"))
    if not isinstance(model, TableModel):
        raise InputError(f"learner(X, y) gave a {type(model).__name__}. Return a learner, such as bl.SVM.")
    clean, held_out = _rows(model, train, "train"), _rows(model, test, "test")
    aim = clean if target is None else _rows(model, target, "target")
    game = Game(
        learner, clean, aim, model.classes, _count(poison, len(clean.y)), read_box(bounds, clean.X), seed
    )

    # Before any attack is solved, so that a defence that does not apply is refused at once.
    nothing = clean.take(np.arange(0))
    unattacked = {name: _measure(game, defence, nothing, held_out) for name, defence in named.items()}
    naive, table, inserted = game.naive(), [], {}
    for name, defence in tqdm(named.items(), "defences", leave=False, disable=None, delay=1):
        table.append(Score(name, "clean", *unattacked[name]))
        attacks = {"naive": naive[0]} | ({"informed": game.informed(defence, naive)} if defence else {})
        for attack, rows in attacks.items():
            table.append(Score(name, attack, *_measure(game, defence, rows, held_out)))
            inserted[name, attack] = rows
    proved = {name: found for name, defence in named.items() if (found := guarantee(game, defence))}
    return Scores(table, inserted, model.classes is None, proved)


def _measure(
    game: Game, defence: Defence | None, poison: Rows, test: Rows
) -> tuple[float, float, float, float]:
    """Return the figures of a `Score`."""
    keep, model = game.defended(defence, poison)
    clean, inserted = np.split(~keep, [len(game.train.y)])
    fit = model.fit()
    loss = mean_loss(model, fit, test)
    if model.classes is None:
        accuracy = 1 - np.mean((fit.predict(test.X) - test.y) ** 2) / test.y.var() if test.y.var() else np.nan
    else:
        accuracy = np.mean(fit.predict(test.X) == test.y)
    caught = inserted.mean() if inserted.size else np.nan
    return float(caught), float(clean.mean()), float(accuracy), loss


def _by_name(defences: Any) -> dict[str, Defence | None]:
    listed = defences if isinstance(defences, Iterable) and not isinstance(defences, str) else [defences]
    pairs = list(defences.items()) if isinstance(defences, Mapping) else [(repr(d), d) for d in listed]
    named: dict[str, Defence | None] = {"none": None}
    for name, defence in pairs:
        if not isinstance(defence, Defence):
            raise InputError(f"{defence!r} is not a defence. Pass one such as bl.defences.Slab(0.05).")
        if str(name) in named:
            raise InputError(f"The name {name!r} is taken. Pass a dict that gives each defence its own.")
        named[str(name)] = defence
    return named


def _rows(model: TableModel, pair: Any, name: str) -> Rows:
    X, y = read_pair(pair, name)
    X = np.atleast_2d(read_rows(X, model.X.shape[1], model.feature_names))
    if len(model.encode(y)) != len(X):
        raise DataError(f"{name} has {len(X)} rows in X and {len(y)} in y. Give them the same length.")
    return Rows(X, as_array(y, "y", 1) if model.classes is None else as_labels(y))


def _count(poison: Any, rows: int) -> int:
    if isinstance(poison, Integral) and 0 < int(poison) <= rows:
        return int(poison)
    if isinstance(poison, Real) and 0 < float(poison) < 1:
        return max(1, round(float(poison) * rows))
    raise InputError(f"poison is {poison!r}. Pass a number of rows from 1 to {rows}, or a fraction below 1.")
