"""Pictures. Each function draws on the axes that it is given, or on new ones, and returns them."""

from bilevel.plots.attacks import change_by_feature, progress, regression_lines
from bilevel.plots.online import poison_images, stream_curves
from bilevel.plots.reaction import reaction
from bilevel.plots.studies import convergence_curves, performance_profile, quality_profile
from bilevel.plots.suspects import suspect_ranking
from bilevel.plots.tradeoffs import tradeoff_curve

__all__ = [
    "change_by_feature",
    "convergence_curves",
    "performance_profile",
    "poison_images",
    "progress",
    "quality_profile",
    "reaction",
    "regression_lines",
    "stream_curves",
    "suspect_ranking",
    "tradeoff_curve",
]
