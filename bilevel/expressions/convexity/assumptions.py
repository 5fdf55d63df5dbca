"""Find the signs on which an expression's convexity depends, so that constraints can be asked for them."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import cvxpy as cp

from bilevel.expressions.atoms import AffAtom, DivExpression, nonneg_wrap, nonpos_wrap
from bilevel.expressions.convexity.degrees import degree, sign_of
from bilevel.expressions.convexity.domains import confined_argument, is_reciprocal, unconfined, whole_exponent
from bilevel.expressions.convexity.restriction import Restriction
from bilevel.expressions.convexity.spellings import simplify
from bilevel.expressions.nodes import holds
from bilevel.expressions.rewriting import walk


class Assumption(NamedTuple):
    """`term` has the curvature that is asked of it only where `sign * part >= 0`."""

    term: cp.Expression
    part: cp.Expression
    sign: int


class Assumptions:
    """Marks, with cvxpy's sign wrappers, the parts whose signs make an expression convex in `variables`.

    Attributes:
        made: What the marks assume.
        divisors: The arguments that `inv_pos` and `quad_over_lin` keep positive by themselves.
    """

    def __init__(self, variables: Iterable[cp.Variable]) -> None:
        self.restriction = Restriction(variables)
        self._ids = {variable.id for variable in self.restriction.stand_ins}
        self.made: list[Assumption] = []
        self.divisors: list[Assumption] = []

    def marked(self, node: cp.Expression, curvature: int) -> cp.Expression:
        """Return an equal expression that is, if marks can do it, convex (1), concave (-1) or affine (0)."""
        node = unconfined(simplify(node), lambda atom, arg: holds(atom, self._ids) or sign_of(arg) > 0)
        return self._marked(node, curvature) if curvature else node

    def _marked(self, node: Any, curvature: int) -> cp.Expression:
        is_confined = any(confined_argument(item) is not None for item in walk(node))
        if not (node.args and holds(node, self._ids)) or (self._has(node, curvature) and not is_confined):
            return node
        if curvature < 0 and (p := whole_exponent(node) or 0) > 1 and p % 2:
            base = self._assume(node, self._marked(node.args[0], -1), -1)
            return -cp.power(-base, p)
        args = self._with_signed_factor(node, curvature)
        judged = node.copy([self.restriction.of(arg) for arg in args])
        for k, arg in enumerate(args):
            if judged.is_incr(k) or judged.is_decr(k):
                args[k] = self._marked(arg, curvature if judged.is_incr(k) else -curvature)
            elif not isinstance(node, AffAtom) and not self.restriction.of(arg).is_affine():
                # A square or a norm rises where its argument is positive, and falls where it is negative.
                side = -1 if self._has(arg, -1) else 1
                args[k] = self._assume(node, self._marked(arg, side), side)
        if (place := confined_argument(node)) is not None:
            if is_reciprocal(node) and holds(args[place], self._ids):
                self.divisors.append(Assumption(node, args[place], 1))
            else:
                args[place] = self._assume(node, args[place], 1)
        return node if all(new is old for new, old in zip(args, node.args, strict=True)) else node.copy(args)

    def _with_signed_factor(self, node: Any, curvature: int) -> list[cp.Expression]:
        """Return the arguments; in a product of a given factor and a curved one, the first gets a sign."""
        args = list(node.args)
        for k in (0, 1) if isinstance(node, cp.MulExpression | DivExpression) else ():
            given, curved = args[k], args[1 - k]
            if given.variables() and not holds(given, self._ids) and degree(curved, self._ids).total > 1:
                sign = sign_of(given) or (-1 if self._has(curved, -curvature) else 1)
                args[k] = self._assume(node, given, sign)
        return args

    def _has(self, node: cp.Expression, curvature: int) -> bool:
        judged = self.restriction.of(node)
        return bool(judged.is_convex() if curvature > 0 else judged.is_concave())

    def _assume(self, term: cp.Expression, part: cp.Expression, sign: int) -> cp.Expression:
        judged = self.restriction.of(part)
        if judged.is_nonneg() if sign > 0 else judged.is_nonpos():
            return part
        self.made.append(Assumption(term, part, sign))
        return nonneg_wrap(part) if sign > 0 else nonpos_wrap(part)
