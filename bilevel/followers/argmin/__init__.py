"""Any continuous convex problem, written in cvxpy, as a follower."""

from bilevel.followers.argmin.follower import Argmin, Solution, as_argmin

__all__ = ["Argmin", "Solution", "as_argmin"]
