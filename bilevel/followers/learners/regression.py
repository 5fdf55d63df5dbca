"""Where `Lasso` was."""

from bilevel.followers.learners.presets import Lasso

__all__ = ["Lasso"]
