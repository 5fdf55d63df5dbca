"""One way to call any solver, and to check what it claims."""

from bilevel.solvers.backends import installed_solver
from bilevel.solvers.cone_program import ConeProgram, Outcome, Verdict
from bilevel.solvers.cones import Cones
from bilevel.solvers.convex import checked_bound, solve_cone_program
from bilevel.solvers.problems import cone_program_of, solve

__all__ = [
    "ConeProgram",
    "Cones",
    "Outcome",
    "Verdict",
    "checked_bound",
    "cone_program_of",
    "installed_solver",
    "solve",
    "solve_cone_program",
]
