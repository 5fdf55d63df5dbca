"""One way to call any solver, and to check what it claims."""

from bilevel.solvers.backends import installed_solver
from bilevel.solvers.cone_program import ConeProgram, Outcome, Verdict
from bilevel.solvers.cones import Cones
from bilevel.solvers.convex import solve_cone_program
from bilevel.solvers.problems import solve

__all__ = ["ConeProgram", "Cones", "Outcome", "Verdict", "installed_solver", "solve", "solve_cone_program"]
