"""The convex subproblem that `scp`, `gradient` and `convex` share, and two ways to solve it."""
