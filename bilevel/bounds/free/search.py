"""Find multipliers for a free model: the attack's own first, and then the best that there are."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

import cvxpy as cp
import numpy as np

from bilevel.arrays import flatten
from bilevel.bounds.base import Bound, Certificate, Obstacle, Request, obstacle_to
from bilevel.bounds.edits import FeatureEdits, read_edits
from bilevel.bounds.free import proof
from bilevel.bounds.free.adjoint import Adjoint, find_adjoint, logistic_multipliers, squares_multipliers
from bilevel.bounds.free.barrier import Barrier
from bilevel.bounds.free.goals import Outline, require_readable_risk
from bilevel.bounds.free.lagrangian import Lagrangian, Multipliers
from bilevel.bounds.free.proof import Line, lagrangian_of, line_within, lowest_point
from bilevel.bounds.free.tightening import Tightening
from bilevel.bounds.models import Models, read_models
from bilevel.modelling.form import Form

#: Each goal keeps a matrix of this order.
_MOST_FEATURES = 500
#: Past this work, (n + 10 d)(d + 30)², only a thorough proof goes beyond the attack's own multipliers.
_MOST_WORK = 5e7
#: By default and if thorough: the share of the gap that is not worth further steps.
_SHARE_OF_GAP = 0.05, 0.002
#: By default and if thorough: how many more prices are tried for a Frobenius norm beside a risk.
_PRICES = 4, 24
#: Past this work times d, not even a thorough proof confines the weights: it would take many minutes.
_MOST_THOROUGH_WORK = 1e9
#: The most sweeps over the sides of the box.
_SWEEPS = 12


def read(form: Form) -> tuple[FeatureEdits, Models]:
    """Return the attack and the models that it may aim at, or raise `Obstacle`."""
    edits = read_edits(form)
    if edits.learner.coef.size > _MOST_FEATURES:
        raise Obstacle(f"X has more than {_MOST_FEATURES} columns")
    models = read_models(form, edits.learner.fit_intercept)
    if models.is_pinned and edits.learner.family != "squared":
        raise Obstacle("the model is pinned")
    require_readable_risk(form)
    return edits, models


@np.errstate(all="ignore")  # An overflow only ends the search; `Lagrangian.bound` is then -inf.
def prove(form: Form, request: Request) -> Certificate | None:
    """Return the best certificate that the request allows."""
    edits, models = read(form)
    if request.incumbent is not None:
        return MultiplierSearch(edits, models, form, request).run()
    # Whether the goals can be met within the budget does not depend on the risk.
    found = MultiplierSearch(edits, models, replace(form, objective=cp.Constant(0.0)), request).run()
    return found if found is not None and (found.bound == np.inf or not form.risk_terms) else None


class MultiplierSearch:
    """The lines found so far, for the risk and the goals of `form`.

    Attributes:
        effort: The incumbent's E, or the budget where that is all that is known.
        price, budget: Those of the problem with a squared effort that the incumbent also solves locally.
    """

    def __init__(self, edits: FeatureEdits, models: Models, form: Form, request: Request) -> None:
        self.edits, self.request, self.lines = edits, request, list[Line]()
        incumbent, self.effort = request.incumbent, edits.budget
        if incumbent is not None and edits.price:
            self.effort = max(incumbent.effort - edits.offset, 0.0) ** (1 / edits.power)
        self.price, self.budget, least_risk = 1.0, np.inf, None
        if form.risk_terms:
            self.price = edits.price * edits.power * (self.effort or 1.0) ** (edits.power - 1)
            self.budget = edits.budget if self.effort >= 0.99 * edits.budget else np.inf
            least_risk = 0.0 if all(term.scaled().is_nonneg() for term in form.risk_terms) else -np.inf
        self.stated = edits.statement | {"least_risk": least_risk}
        near = flatten(incumbent.solution, form.model_variables) if incumbent else models.origin
        self.outline = Outline(form, models, near)
        self.lagrangian = lagrangian_of(edits.table, self.outline.quadratics)

    def run(self) -> Certificate | None:
        """Search until the gap is closed, the time is up, or nothing is left to try."""
        (n, d), loss = self.edits.table.X.shape, self.edits.table.loss
        has_floor = self.stated["least_risk"] != -np.inf or self.edits.budget < np.inf
        is_limited = (self.price or self.budget < np.inf) and (has_floor or not self._is_curved)
        if not (is_limited and self.outline.quadratics.is_risk.any()):
            return None
        work = (n + 10 * d) * (d + 30) ** 2
        goes_on = self.request.thorough or work <= _MOST_WORK
        if loss == "squared":
            self._add_for_squares(self.price, goes_on)
        elif loss == "logistic" and self._adjoint is not None:
            self._keep_best(logistic_multipliers(self.lagrangian, self._adjoint, self.effort), self.price)
        if goes_on and loss != "squared" and not self._is_done and not self._touches(self.lines, self.price):
            self._keep_best(self._by_barrier(self.price, self.budget), self.price)
        for _ in range(_PRICES[self.request.thorough] if goes_on and self._is_curved else 0):
            if self._is_done or not self.lines:
                break
            if loss == "squared":
                self._add_for_squares(self._next_price(), goes_on)
            else:
                self._keep_best(self._by_barrier(price := self._next_price(), np.inf), price)
        may_tighten = self.request.thorough and loss != "squared" and work * d <= _MOST_THOROUGH_WORK
        if may_tighten and not (self._is_done or self._is_curved) and self._reach < np.inf:
            return self._by_tightening(self._certificate())
        return self._certificate()

    @property
    def _is_curved(self) -> bool:
        """Whether the objective's level sets in the plane of effort and risk are curves."""
        return self.stated["least_risk"] is not None and self.edits.power != 1

    @property
    def _is_done(self) -> bool:
        return self.request.expired or self.request.is_met(lowest_point(self.stated, self.lines)[0])

    def _target(self, price: float) -> float:
        """The incumbent's risk + price E, which no bound on that sum can pass."""
        if self.request.incumbent is None:
            return np.inf
        return self.request.incumbent.risk + (price * self.effort if price else 0.0)

    def _touches(self, lines: list[Line], price: float) -> bool:
        """Whether one of several lines that the objective needs is as high as it can be."""
        target = self._target(price) - 1e-6 * price * self.effort
        return self._is_curved and any(line.height >= target for line in lines)

    @cached_property
    def _adjoint(self) -> Adjoint | None:
        edits, request, table = self.edits, self.request, self.lagrangian.table
        if request.incumbent is None:
            return None
        X, before = edits.learner.X.value(request.incumbent.solution), self.outline.quadratics
        X = X if table is edits.table else X[edits.table.caps > 0]
        adjoint = find_adjoint(table, X, self.outline, self.price, self.budget, request)
        if self.outline.quadratics is not before:
            self.lagrangian = lagrangian_of(table, self.outline.quadratics)
        return adjoint

    def _keep_best(self, candidates: Iterable[Multipliers], price: float) -> None:
        """Add the best of the candidates' lines, stopping at one that is enough."""
        best, highest = [], -np.inf
        for multipliers in candidates:
            line = Line(multipliers, self.lagrangian.bound(multipliers))
            if (merit := self._merit(line)) > highest:
                best, highest = [line], merit
            is_met = self.request.is_met(lowest_point(self.stated, self.lines + best)[0])
            if is_met or self.request.expired or self._touches(best, price):
                break
        self.lines += best

    def _merit(self, line: Line) -> float:
        """The line's height, or what it proves beyond its reach if that is less."""
        price, reach = line.multipliers.price, line.multipliers.reach
        if reach >= self._reach:
            return line.height
        if self._is_curved or not self.edits.price:
            return -np.inf
        return min(line.height, (self.stated["least_risk"] or 0.0) + price * reach)

    @property
    def _reach(self) -> float:
        """An attack with more effort than this is no better than the incumbent."""
        edits, least_risk = self.edits, self.stated["least_risk"] or 0.0
        spare = max(self.request.value - edits.offset - least_risk, 0.0) if edits.price else np.inf
        return float(min(edits.budget, spare ** (1 / edits.power)))

    def _add_for_squares(self, price: float, goes_on: bool) -> None:
        if (adjoint := self._adjoint) is None:
            return

        def merit(multipliers: Multipliers) -> float:
            height = -np.inf if self.request.expired else self.lagrangian.bound(multipliers)
            return self._merit(Line(multipliers, height))

        adjoint = adjoint._replace(price=price) if self._is_curved else adjoint
        trials = goes_on * (400 if self.request.thorough else 60)
        self._keep_best(squares_multipliers(self.lagrangian, adjoint, self._reach, merit, trials), price)

    def _by_barrier(self, price: float, budget: float, boxed: Lagrangian | None = None) -> list[Multipliers]:
        """Return the best multipliers for risk + price E within the budget, if there are any."""
        request, target = self.request, self._target(price)
        barrier = Barrier(boxed or self.lagrangian, price, budget)
        if (iterate := barrier.start()) is None:
            return []
        weight = abs(iterate.value) + (abs(target - iterate.value) if target < np.inf else 0.0)
        for _ in range(20):
            weight /= 8
            iterate = barrier.centre(iterate, weight, lambda _: request.expired)
            gap, tolerance = target - iterate.value, 0.1 * request.gap_tolerance * abs(request.value)
            if target == np.inf:
                if iterate.value > 1.01 * self.edits.budget:
                    break
                gap, tolerance = abs(iterate.value) / 10, 0.0
            # Each of the five kinds of barrier holds the value back by about `weight`.
            if request.expired or 5 * weight < max(_SHARE_OF_GAP[request.thorough] * gap, tolerance):
                break
            if boxed is None and self.outline.refine(iterate.theta, weight):
                self.lagrangian = lagrangian_of(self.lagrangian.table, self.outline.quadratics)
                barrier = Barrier(self.lagrangian, price, budget)
                if (iterate := barrier.resume(iterate, weight)) is None:
                    return []
        return [barrier.certified(iterate)]

    def _by_tightening(self, plain: Certificate | None) -> Certificate | None:
        """Confine the weights to a box, and return the bound inside it if that is higher.

        Without a risk, a box that stops shrinking is continued for cheaper attacks only.
        """
        goals, request, reach = self.outline.quadratics, self.request, self._reach
        box, best = Tightening(self.lagrangian.table, goals, lambda: request.expired), plain
        for _ in range(_SWEEPS):
            has_shrunk, slabs = box.sweep(reach), box.slabs
            if slabs.widths.min() < 0:
                found = [box.steps[-1][1]]
            elif not (found := self._by_barrier(self.price, self.budget, slabs.lagrangian())):
                break
            bound, effort = lowest_point(self.stated, [line := line_within(slabs, found[0])])
            if bound > (-np.inf if best is None else best.bound):
                best = proof.certify(self.stated, goals, [line], self.edits.form.sense, box.axes, box.steps)
            if request.expired or request.is_met(bound) or self._reach > reach <= 1.05 * effort:
                break
            if not has_shrunk:
                if self.stated["least_risk"] is not None or effort >= reach:
                    break
                reach = (reach + effort) / 2
        return best

    def _next_price(self) -> float:
        """Return a price between those of the two lines that meet at the lowest point, or beyond all."""
        effort = lowest_point(self.stated, self.lines)[1]
        prices = np.array([line.multipliers.price for line in self.lines])
        if 0 < effort < np.inf:
            risks = np.array([line.height for line in self.lines]) - prices * effort
            if len(meeting := prices[risks >= risks.max() - 1e-9 * prices * effort]) > 1:
                return float(np.sqrt(meeting.min() * meeting.max()))
        return float(2 * prices.max() if effort == 0 else prices.min() / 2)

    def _certificate(self) -> Certificate | None:
        """Return the lines that matter, with a weight of 0 for the goals that were added after each."""
        lines, count = self.lines, len(self.lagrangian.goals.values)
        for line in self.lines:
            others = [each for each in lines if each is not line]
            if lowest_point(self.stated, others)[0] >= lowest_point(self.stated, lines)[0]:
                lines = others
        lines = [Line(each._replace(mu=np.pad(each.mu, (0, count - len(each.mu)))), h) for each, h in lines]
        sense = self.edits.form.sense
        return proof.certify(self.stated, self.outline.quadratics, lines, sense) if lines else None


BOUND = Bound(proof.NAME, obstacle_to(read), prove, proof.check)
