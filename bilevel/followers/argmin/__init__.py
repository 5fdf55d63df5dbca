"""Any continuous convex problem, written in cvxpy, as a follower."""

from bilevel.followers.argmin.follower import Argmin, ArgminSolution, as_argmin
from bilevel.followers.argmin.recognition import WrittenLearner

__all__ = ["Argmin", "ArgminSolution", "WrittenLearner", "as_argmin"]
