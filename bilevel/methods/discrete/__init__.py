"""Boolean and integer leaders: flips, drops, edits of at most B rows, and integer features."""

from bilevel.methods.discrete.method import METHOD

__all__ = ["METHOD"]
