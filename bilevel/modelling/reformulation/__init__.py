"""The single-level program in the forms that solvers take: a `Program` to branch on, or a cvxpy problem."""
