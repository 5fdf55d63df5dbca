"""Redraw both figures of Collinge, Lupu and Muñoz-González (ESANN 2019) on MNIST.

python examples/online_figures.py [FOLDER] [--digits] [--seeds N] [--points N]
"""

import argparse
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits
from tqdm.auto import trange

import bilevel as bl
from bilevel.online import Attack, Combine, Poison, Reject, SGDClassifier, Trace

WARM_UP_ROWS, BATCH = 10_000, 32
START, STOP, STEPS = 100, 300, 600
PAIR = (6, 9)


def load(digits: bool = False) -> tuple[Any, Any]:
    """Return the training and the test pair, with pixels in [0, 1]."""
    if not digits:
        return bl.datasets.mnist()
    X, y = load_digits(return_X_y=True)
    is_test = np.arange(len(y)) % 5 >= 3
    return (X[~is_test] / 16, y[~is_test]), (X[is_test] / 16, y[is_test])


@dataclass
class Experiment:
    """One seed's victim, warmed up on 10,000 rows, and the stream that follows."""

    train: Any
    test: Any
    seed: int
    n_points: int = 100

    def __post_init__(self) -> None:
        rng = np.random.default_rng(self.seed)
        (X, y), order = self.train, rng.permutation(len(self.train[1]))
        held, rest = order[:200], order[200:]
        # The attacker, the defender and the stream each have their own rows, where there are enough.
        parts = np.split(rest, [WARM_UP_ROWS, 2 * WARM_UP_ROWS, 4 * WARM_UP_ROWS])[:3]
        warm_up, known, stream = parts if len(parts[2]) else [rest] * 3
        self.validation, self.known, self.stream = ((X[rows], y[rows]) for rows in (held, known, stream))
        self.model = SGDClassifier(rate=0.1)
        for batch in bl.online.batches(X[warm_up], y[warm_up], steps=WARM_UP_ROWS // BATCH, seed=self.seed):
            self.model.partial_fit(*batch, classes=range(10))

    def craft(self, victim: Any = None, **settings: Any) -> Poison:
        """Return the poison. The attacker sees neither the stream nor the test rows."""
        return bl.online.compounding_attack(
            victim or self.model,
            train=self.known,
            target=self.known,
            bounds=(0, 1),
            seed=self.seed,
            n_points=self.n_points,
            **settings,
        )

    def flips(self, confuse: tuple[int, int] | None, mixed_labels: bool = False) -> Poison:
        """Return honest images under wrong labels; by default under one label, as the attack's are."""
        return bl.online.flipped_labels(
            self.known, self.n_points, confuse=confuse, mixed_labels=mixed_labels, seed=self.seed
        )

    def run(
        self,
        models: dict[str, Any],
        poison: Poison | None = None,
        concentration: float = 0.1,
        **settings: Any,
    ) -> Trace:
        """Send the stream, with any poison in batches `START` to `STOP`."""
        stream = bl.online.batches(*self.stream, BATCH, steps=STEPS, seed=self.seed)
        attacks = [] if poison is None else [Attack(poison, START, STOP, concentration)]
        # Only the two digits are scored when only their error is wanted.
        scored = np.isin(self.test[1], settings["confuse"]) if settings.get("confuse") else slice(None)
        test = self.test[0][scored], self.test[1][scored]
        return bl.online.simulate(models, stream, test=test, attacks=attacks, seed=self.seed, **settings)


def rejection_runs(trial: Experiment) -> tuple[Poison, list[Trace]]:
    """6 against 9 at p = 0.1: the attack, its baselines, rejection, and an attacker who knows of it."""
    plain, guarded, poison = trial.model, Reject(trial.model, 0.1), trial.craft(confuse=PAIR)
    runs: Iterable[tuple[dict[str, Any], Poison | None]] = [
        ({"no attack": plain}, None),
        ({"compounding attack": plain, "compounding attack, with rejection": guarded}, poison),
        ({"greedy attack": plain}, trial.craft(confuse=PAIR, compound=False)),
        ({"attacker who knows the rule, with rejection": guarded}, trial.craft(guarded, confuse=PAIR)),
        ({"flipped labels": plain}, trial.flips(PAIR)),
    ]
    return poison, [trial.run(models, points, confuse=PAIR) for models, points in runs]


def combination_run(trial: Experiment, poison: Poison | None) -> Trace:
    """The fast learner, the slow one and their combination, at p = 0.17."""
    combined = Combine(trial.model, slow_rate=1e-4, validation=trial.validation)
    models = {"fast, η = 0.1": trial.model, "slow, η = 0.0001": combined.slow, "combined": combined}
    return trial.run(models, poison, 0.17, every=20)


def draw_rejection(poison: Poison, traces: list[list[Trace]], title: str) -> Any:
    """Draw the first figure, with some of the first seed's poison below it."""
    figure = plt.figure(figsize=(8, 5.6), layout="constrained")
    top, bottom = figure.subfigures(2, height_ratios=(4, 1))
    ax = top.subplots()
    for seeds in zip(*traces, strict=True):
        bl.plots.stream_curves(seeds, "pair_error", ax=ax)
    ax.set(title=f"6 against 9, 10% poison\n{title}", ylabel="test error on 6s and 9s")
    side = round(poison.X.shape[1] ** 0.5)
    bl.plots.poison_images(poison, (side, side), axes=bottom.subplots(1, 8))
    return figure


def draw_combination(traces: list[Trace], title: str) -> Any:
    """Draw the second figure."""
    figure, (top, bottom) = plt.subplots(
        2, figsize=(8, 5.6), sharex=True, height_ratios=(2, 1), layout="constrained"
    )
    bl.plots.stream_curves(traces, "error", ax=top).set(
        title=f"Error-generic, 17% poison\n{title}", xlabel=""
    )
    bl.plots.stream_curves(traces, "weight", ax=bottom, color="C2").get_legend().remove()
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", default="figures", type=Path, help="where the pictures go")
    parser.add_argument("--digits", action="store_true", help="use scikit-learn's small digits, not MNIST")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--points", type=int, default=100, help="poison points in each attack")
    arguments = parser.parse_args()
    if min(arguments.seeds, arguments.points) < 1:
        parser.error("--seeds and --points must be at least 1")
    try:
        train, test = load(arguments.digits)
    except bl.DataError as error:
        sys.exit(f"MNIST is not available. {error}\nOr pass --digits, which needs no download.")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    rejection, combination = [], []
    for seed in trange(arguments.seeds, desc="seeds", disable=None):
        trial = Experiment(train, test, seed, arguments.points)
        rejection.append(rejection_runs(trial))
        combination.append(combination_run(trial, trial.craft(concentration=0.17)))
    data = "digits" if arguments.digits else "MNIST"
    title = f"{data}: mean and range over {arguments.seeds} seeds"
    figures = {
        "rejection": draw_rejection(rejection[0][0], [traces for _, traces in rejection], title),
        "combination": draw_combination(combination, title),
    }
    for name, figure in figures.items():
        figure.savefig(path := arguments.folder / f"online_{name}_{data.lower()}.png", dpi=130)
        print(path)


if __name__ == "__main__":
    main()
