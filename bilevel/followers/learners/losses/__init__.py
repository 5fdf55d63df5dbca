"""The losses of one row, one to a file."""

from bilevel.followers.learners.losses.base import Facts, Loss, loss_gradient, score_expression
from bilevel.followers.learners.losses.hinge import Hinge
from bilevel.followers.learners.losses.huber import Huber
from bilevel.followers.learners.losses.logistic import Logistic, Multinomial
from bilevel.followers.learners.losses.poisson import Poisson
from bilevel.followers.learners.losses.probit import Probit
from bilevel.followers.learners.losses.quantile import Quantile
from bilevel.followers.learners.losses.scalar import MarginLoss, ResidualLoss
from bilevel.followers.learners.losses.squared import Squared
from bilevel.followers.learners.losses.squared_hinge import SquaredHinge

__all__ = [
    "Facts",
    "Hinge",
    "Huber",
    "Logistic",
    "Loss",
    "MarginLoss",
    "Multinomial",
    "Poisson",
    "Probit",
    "Quantile",
    "ResidualLoss",
    "Squared",
    "SquaredHinge",
    "loss_gradient",
    "named",
    "score_expression",
]


def named(name: str) -> Loss:
    """Return the loss with this `facts.name`."""
    return {loss.facts.name: loss for loss in (Squared(), Logistic(), Multinomial(), Hinge())}[name]
