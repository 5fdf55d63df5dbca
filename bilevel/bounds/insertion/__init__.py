"""Rows inserted anywhere in convex regions, for any learner whose loss is never negative.

`objective` states the mathematics, `regions` bounds a row's score, `reading` recognises a problem,
and `proof` bounds it.
"""

from bilevel.bounds.insertion.proof import BOUND, most_training_loss

__all__ = ["BOUND", "most_training_loss"]
