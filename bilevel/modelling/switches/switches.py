"""The leader's integer choices as on/off switches, with linear costs and limits."""

from collections.abc import Mapping
from functools import cached_property

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from bilevel.arrays import Array, Point, flatten, unflatten
from bilevel.expressions.affine import AffineMap
from bilevel.expressions.penalties import read_penalty
from bilevel.expressions.regions import read_ball, read_box, read_relation
from bilevel.expressions.rewriting import substitute
from bilevel.expressions.terms import Term, split_terms
from bilevel.expressions.values import dense, value_at
from bilevel.modelling.form import Form, total

#: An integer with at most this many other values has a switch for each; a wider one has doubling steps.
_NARROW = 20
#: The slack of a linear limit, as a share of its room or of its smallest coefficient.
SLACK = 1e-9
#: Up to this many entries, an expression's matrix is built densely.
_DENSE = 16
#: The limits with the most switches in them, of which this many are used to rule numbers of switches out.
_COUNTED_LIMITS = 20
#: No switch is ranked as cheaper than this share of the median price, so a free one has a finite rank.
_LEAST_PRICE = 1e-6


class Switches:
    """Switch j adds `step[j]` to one integer entry of `centre`. A choice is a boolean array `on`, shape (m,).

    A function of single entries is linear in `on`, however it is spelt. So the objective is `costs @ on` +
    `offset` + `other_terms`, and the leader's constraints are `uses @ on <= room` and `other_limits`.

    Attributes:
        is_complete: Whether the choices reach every value of every integer entry.
    """

    def __init__(self, form: Form, centre: Mapping[cp.Variable, Array]) -> None:
        self.form, self.centre, self.variables = form, dict(centre), list(form.integers)
        self._flat = flatten(centre, self.variables)
        ends = np.cumsum([0, *(variable.size for variable in self.variables)])
        self._spans = list(zip(self.variables, ends, ends[1:], strict=False))
        self.entry, self.step, self.is_complete = self._moves()
        self.count = len(self.entry)
        self.costs, self.offset, self.other_terms = self._separate(form.effort_terms)
        self.offset += form.constant
        self.other_limits: list[cp.Constraint] = []
        self.uses, self.room = self._read_limits()

    def _spread(self, values: Mapping[cp.Variable, Array]) -> Array:
        return flatten({v: np.broadcast_to(x, v.shape) for v, x in values.items()}, self.variables)

    def _moves(self) -> tuple[Array, Array, bool]:
        boxes = self.form.region.boxes
        lower, upper = (self._spread({v: boxes[v][side] for v in self.variables}) for side in (0, 1))
        down, up = np.ceil(lower - SLACK) - self._flat, np.floor(upper + SLACK) - self._flat
        is_free = (self._spread(self.form.integers) > 0) & (up > down)
        is_narrow = up - down <= _NARROW
        width = np.max((up - down)[is_free], initial=0)
        found = [np.zeros((2, 0))]
        for size in (size for size in (*range(1, _NARROW + 1), *2 ** np.arange(5, 21)) if size <= width):
            for step in (size, -size):
                fits = is_free & (down <= step) & (step <= up) & (is_narrow | (size & (size - 1) == 0))
                found.append(np.stack([np.flatnonzero(fits), np.full(fits.sum(), step)]))
        entry, step = np.hstack(found)
        order = np.argsort(entry, kind="stable")
        return entry[order].astype(int), step[order].astype(float), bool(is_narrow[is_free].all())

    def point(self, on: Array) -> Point:
        """Return the leader's values. `on` may hold fractions."""
        moved = self._flat + np.bincount(self.entry, self.step * on, len(self._flat))
        return self.centre | unflatten(moved, self.variables)

    def indicator(self, chosen: Array) -> Array:
        """Return the choice in which just these switches are on."""
        return np.bincount(chosen, minlength=self.count) > 0

    def choice(self, point: Mapping[cp.Variable, Array]) -> Array:
        """Invert `point`, for values that the switches reach."""
        return self.offsets(point) == self.step

    def offsets(self, point: Mapping[cp.Variable, Array]) -> Array:
        """Return how far each switch's entry is from `centre`."""
        return (flatten(point, self.variables) - self._flat)[self.entry]

    def expressions(self, on: cp.Variable) -> dict[cp.Variable, cp.Expression]:
        """Return the integer variables as affine expressions of a stand-in for `on`."""
        moves = sp.csr_array((self.step, (self.entry, np.arange(self.count))), (len(self._flat), self.count))
        return self._pieces(self._flat + moves @ on)

    def _pieces(self, flat: cp.Expression) -> dict[cp.Variable, cp.Expression]:
        return {v: cp.reshape(flat[first:end], v.shape, "C") for v, first, end in self._spans}

    def along(self, gradient: Mapping[cp.Variable, Array]) -> Array:
        """Return the first-order effect of turning each switch on."""
        return flatten(gradient, self.variables)[self.entry] * self.step

    def locate(self, switches: Array) -> dict[cp.Variable, Array]:
        """Return, for each variable, the flat indices of the entries that these switches move, in order."""
        entries = self.entry[switches]
        return {v: entries[(first <= entries) & (entries < end)] - first for v, first, end in self._spans}

    def matrix(self, expression: cp.Expression) -> sp.csc_array:
        """Return how the entries of an affine expression move with `on`, shape (size, m)."""
        if not any(variable in self.form.integers for variable in expression.variables()):
            return sp.csc_array((expression.size, self.count))
        if expression.size <= _DENSE:
            jacobian = sp.csc_array(AffineMap(expression).matrix(self.variables))
        elif len(self.variables) == 1 and (part := AffineMap(expression).entrywise) and part.aligned:
            jacobian = sp.diags_array(self._spread({part.variable: part.scale}), format="csc")
        else:
            # cvxpy's sparse derivative needs a value, which the user's own variables must not be given.
            flat = cp.Variable(len(self._flat), value=self._flat)
            written = cp.vec(substitute(expression, self.centre | self._pieces(flat)), "C")
            jacobian = sp.csc_array(written.grad[flat].T)
        moved = sp.csc_array(jacobian[:, self.entry] @ sp.diags_array(self.step))
        moved.eliminate_zeros()
        return moved

    def _is_switched(self, node: cp.Expression | cp.Constraint) -> bool:
        """Whether nothing but the switches moves `node`."""
        boxes = self.form.region.boxes
        return all(v in self.form.integers or np.all(np.equal(*boxes[v])) for v in node.variables())

    def _separate(self, terms: list[Term]) -> tuple[Array, float, list[Term]]:
        """Return the separable terms' slopes in `on` and value at the centre; and the other terms."""
        slopes, taken, others = np.zeros(self.count), [], []
        for term in terms:
            if self._is_switched(term.expression) and (part := self._slopes(term)) is not None:
                slopes += part
                taken.append(term)
            else:
                others.append(term)
        return slopes, total(taken, self.centre), others

    def _slopes(self, term: Term) -> Array | None:
        if term.expression.is_affine():
            return term.weight * self.matrix(term.expression).toarray()[0]
        penalty = read_penalty(Term(1.0, term.expression))
        if penalty is None or penalty.kind == "l2":
            return None
        size, variable = np.abs if penalty.kind == "l1" else np.square, penalty.variable
        before = self._spread({variable: self.centre[variable] - penalty.centre})[self.entry]
        weights = self._spread({variable: penalty.weights})[self.entry]
        return term.weight * weights * (size(before + self.step) - size(before))

    def _read_limits(self) -> tuple[sp.csc_array, Array]:
        _, group, members = np.unique(self.entry, return_inverse=True, return_counts=True)
        alternatives = sp.csr_array(
            (np.ones(self.count), (group, np.arange(self.count))), (len(members), self.count)
        )
        blocks = [(alternatives[members > 1], np.ones(np.count_nonzero(members > 1)))]
        for limit in (limit for limit in self.form.limits if read_box(limit) is None):
            relation = read_relation(limit)
            if (
                relation is None
                or not self._is_switched(limit)
                or not (rows := self._rows(limit, relation.expression))
            ):
                self.other_limits.append(limit)
            else:
                blocks += [rows, (-rows[0], -rows[1])] if relation.is_equality else [rows]
        uses = sp.csr_array(sp.vstack([block for block, _ in blocks]))
        uses.eliminate_zeros()
        room = np.concatenate([room for _, room in blocks])
        # Not by the largest coefficient: a prohibitive cost on one row must not loosen the budget.
        smallest = np.full(len(room), np.inf)
        np.minimum.at(smallest, uses.tocoo().row, np.abs(uses.data))
        sizes = np.maximum(np.abs(room), np.where(smallest < np.inf, smallest, 1.0))
        room = room / sizes + SLACK
        uses = sp.csr_array(sp.diags_array(1 / sizes) @ uses)
        can_bind = uses.maximum(0).sum(axis=1) > room
        return sp.csc_array(uses[can_bind]), room[can_bind]

    def _rows(self, limit: cp.Constraint, level: cp.Expression) -> tuple[sp.sparray, Array] | None:
        if level.is_affine():
            return self.matrix(level), -value_at(level, self.centre).ravel()
        if level.size > 1:
            return None
        if (ball := read_ball(limit)) is not None and (distance := ball.distance).kind == "l2":
            level = (
                cp.sum_squares(cp.multiply(distance.weights, distance.variable - distance.centre))
                - ball.radius**2
            )
        terms, constant = split_terms(level)
        slopes, used, others = self._separate(terms)
        return None if others else (sp.csr_array(slopes[None]), np.array([-used - constant]))

    @cached_property
    def is_packing(self) -> bool:
        """Whether turning a switch off never breaks a limit."""
        return bool((self.uses.data >= 0).all() and (self.room >= 0).all())

    @cached_property
    def is_plain(self) -> bool:
        """Whether turning a switch off never costs anything either."""
        return self.is_packing and bool((self.costs >= 0).all())

    @cached_property
    def prices(self) -> Array:
        """What each switch takes up, to rank by effect per price: its cost, else its share of a budget."""
        widest = np.argsort(np.bincount(self.uses.indices, minlength=len(self.room)))[-1:]
        share = self.uses[widest].toarray().sum(axis=0)
        prices = self.costs if (self.costs > 0).any() else share if (share > 0).all() else np.ones(self.count)
        return np.maximum(prices / np.median(prices[prices > 0]), _LEAST_PRICE) if self.count else prices

    @cached_property
    def possible_sizes(self) -> Array:
        """For k = 0, 1, ..., m: False where the limits rule out every choice of exactly k switches."""
        possible = np.arange(self.count + 1) <= len(np.unique(self.entry))
        for row in np.argsort(np.bincount(self.uses.indices, minlength=len(self.room)))[-_COUNTED_LIMITS:]:
            possible &= least_sums(self.uses[[row]].toarray()[0]) <= self.room[row]
        return possible

    @cached_property
    def least_costs(self) -> Array:
        """For k = 0, 1, ..., m: the least `costs @ on` of k switches; infinite where they are ruled out."""
        return np.where(self.possible_sizes, least_sums(self.costs), np.inf)

    def least_values(self, least_risk: float) -> Array:
        """Return `least_costs` plus a lower bound on the rest of the objective, which may be -inf."""
        return self.least_costs + np.where(self.possible_sizes, least_risk, 0.0)

    def allows(self, on: Array) -> bool:
        """Whether the linear limits hold."""
        return bool((self.uses @ on <= self.room).all())

    def allows_sets(self, sets: Array) -> Array:
        """Return `allows` for B sets of k switches, shape (B, k)."""
        if not len(self.room):
            return np.ones(len(sets), dtype=bool)
        return np.asarray((dense(incidence(sets, self.count) @ self.uses.T) <= self.room).all(axis=1))


def incidence(sets: Array, count: int) -> sp.csr_array:
    """Return the 0/1 matrix with one row for each set, shape (B, count)."""
    return sp.csr_array(
        (np.ones(sets.size), sets.ravel(), sets.shape[1] * np.arange(len(sets) + 1)), (len(sets), count)
    )


def least_sums(values: Array) -> Array:
    """Return the least sum of exactly k of the values, for k = 0, 1, ..., len(values)."""
    return np.concatenate([[0.0], np.cumsum(np.sort(values))])
