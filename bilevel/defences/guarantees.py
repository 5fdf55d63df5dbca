"""The most harm that any attacker can do behind a fixed filter (Steinhardt, Koh and Liang 2017)."""

from typing import NamedTuple

import cvxpy as cp

from bilevel.bounds.insertion import most_training_loss
from bilevel.defences.attackers import Game, mean_loss
from bilevel.defences.base import Defence
from bilevel.followers.learners import as_learner


class Guarantee(NamedTuple):
    """The mean loss on the clean rows that a filter keeps: with no attack, and at most after any."""

    clean: float
    most: float


def guarantee(game: Game, defence: Defence | None) -> Guarantee | None:
    """Bound the loss after any `game.count` rows that the filter passes, with any labels; None if unknown."""
    whole = game.learner(*game.train)
    # Weights that balance the classes would change with the new rows.
    if whole.is_weighted:
        return None
    y = game.train.y
    regions = []
    for label in [cp.Variable(bounds=[y.min(), y.max()])] if game.classes is None else game.classes:
        x = cp.Variable(len(game.bounds[0]), bounds=list(game.bounds))
        if (limits := [] if defence is None else defence.fixed_region(whole, x, label)) is None:
            return None
        regions.append((label, x, limits))
    kept = game.train if defence is None else game.train.take(defence.keep(whole))
    model = game.learner(*kept)
    most = most_training_loss(learner, regions, game.count) if (learner := as_learner(model)) else None
    return None if most is None else Guarantee(mean_loss(model, model.fit(), kept), float(most))
