"""Global solutions: branch and bound on the followers' KKT conditions, with no big-M."""

from dataclasses import dataclass
from numbers import Integral

from bilevel.errors import MethodError
from bilevel.methods import convex
from bilevel.methods.base import Method, NoOptions, Proposal, Run
from bilevel.methods.exact.global_.scope import is_widely_curved, obstacle, reservation
from bilevel.methods.exact.global_.search import Search
from bilevel.modelling.form import Form
from bilevel.modelling.reformulation.assembly import assemble


@dataclass(frozen=True)
class GlobalOptions:
    """`node_limit` stops the search after that many nodes. Unlike a time limit, it is reproducible."""

    node_limit: int | None = None

    def __post_init__(self) -> None:
        if self.node_limit is not None and not (
            isinstance(self.node_limit, Integral) and self.node_limit > 0
        ):
            raise MethodError(f"node_limit is {self.node_limit!r}. Give a whole number above 0, or None.")


def solve(form: Form, run: Run, options: GlobalOptions) -> Proposal:
    """Branch and bound, with each point polished and then checked by refit."""
    if is_widely_curved(form) and not (convex.obstacle(form) or convex.reservation(form)):
        # There is nothing to branch on, and SCIP's tangents would never close the gap.
        return convex.solve(form, run, NoOptions())
    return Search(form, assemble(form), run, options.node_limit).solve()


METHOD = Method(
    name="global",
    summary="branch and bound on the KKT conditions, with checked bounds, and SCIP for hard cases; global",
    obstacle=obstacle,
    solve=solve,
    options=GlobalOptions,
    reservation=reservation,
    takes_start=True,
)
