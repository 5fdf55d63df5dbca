"""Branch and bound: HiGHS, SCIP, and a tree of our own that checks what they claim."""

from bilevel.solvers.branching.highs import limit_threads
from bilevel.solvers.branching.mixed_integer import MixedIntegerOutcome, solve_mixed_integer

__all__ = ["MixedIntegerOutcome", "limit_threads", "solve_mixed_integer"]
