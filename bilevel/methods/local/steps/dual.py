r"""Solve a step through its dual, which has one variable for each output.

A price ν on the outputs leaves the leader a separable problem with minimiser v(ν). The right price has
ν ∈ ∂R(z(ν)). With squared effort z(ν) is affine, and one small solve finds it; otherwise a semismooth Newton
method does. Each round costs one product with J, one with Jᵀ and one Gram matrix, O(nd²) for a learner.
"""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import cvxpy as cp
import numpy as np
from scipy.optimize import brentq

from bilevel.arrays import Array, Point
from bilevel.methods.local.steps.jacobian import OutputJacobian
from bilevel.methods.local.steps.outer import OuterProblem, OuterSolution
from bilevel.methods.local.steps.prox import ProxJacobian
from bilevel.methods.local.steps.separable import Minimiser, SeparableBlock
from bilevel.solvers.deadline import Deadline

_MOST_ROUNDS = 60
#: The relative gain, and miss in the outputs, that linear algebra and a cone solver cannot tell from 0.
_ROUNDING, _SOLVER_NOISE = (1e-13, 1e-9), (1e-9, 1e-4)
#: The outputs need only meet their priced values to this share of their own move.
_MISS_SHARE = 1e-6


class DualSolution(NamedTuple):
    """The step's point, its outputs, the answer that priced them, and the price of each block's term h."""

    point: Point
    outputs: Array
    answer: OuterSolution
    term_prices: Point


@dataclass(frozen=True, eq=False)
class StepDual:
    """The step from `here`. `penalties` are μ."""

    outer: OuterProblem
    jacobian: OutputJacobian
    blocks: dict[cp.Variable, SeparableBlock]
    here: Point
    penalties: list[Array]
    deadline: Deadline

    def targets(self, price: Array) -> Point:
        """Return the minimisers of the smooth terms at a price."""
        return {v: self.blocks[v].target(linear) for v, linear in self.jacobian.pull(price).items()}

    def solve(self, guess: OuterSolution | None) -> DualSolution:
        """Find the right price. `guess` is that of a nearby step."""
        if all(block.is_quadratic for block in self.blocks.values()):
            return self._solve_quadratic()
        return self._solve_by_newton(
            guess or self.outer.solve(self._free_gram, self.jacobian.outputs, self.penalties)
        )

    @cached_property
    def _free_gram(self) -> Array:
        return self.jacobian.gram({v: ProxJacobian(1 / block.curvature) for v, block in self.blocks.items()})

    def _solve_quadratic(self) -> DualSolution:
        push = self.jacobian.push
        unpriced = self.jacobian.outputs - push(self.here)
        # Summand by summand, so that no array the size of the data is made.
        for v, block in self.blocks.items():
            for factor, array in block.summands():
                if factor.ndim or array.shape != v.shape:
                    unpriced += push({v: np.broadcast_to(factor * array, v.shape)}) if array.any() else 0.0
                else:
                    unpriced += factor * push({v: array})
        answer = self.outer.solve(self._free_gram, unpriced, self.penalties)
        return DualSolution(self.targets(answer.price), answer.outputs, answer, {})

    def _shrunk(self, targets: Point) -> dict[cp.Variable, Minimiser]:
        return {v: block.minimiser(targets[v]) for v, block in self.blocks.items()}

    def _conjugate(self, answer: OuterSolution) -> float:
        return float(answer.price @ (answer.outputs - self.jacobian.outputs) - answer.value)

    def _ascent(self, share: float, targets: Point, turn: Point, cost: float) -> float:
        """The dual's slope along a move, with R* replaced by its chord, which understates the gain."""
        found = self._shrunk(
            {v: targets[v] - share / block.curvature * turn[v] for v, block in self.blocks.items()}
        )
        return float(sum(np.vdot(turn[v], found[v].value - self.here[v]) for v in found)) - cost

    def _solve_by_newton(self, answer: OuterSolution) -> DualSolution:
        outer, jacobian, origin = self.outer, self.jacobian, self.jacobian.outputs
        price, cost, damping = answer.price, self._conjugate(answer), 1e-8
        least_gain, least_miss = _ROUNDING if outer.is_polyhedral else _SOLVER_NOISE
        for _ in range(_MOST_ROUNDS):
            self.deadline.check()
            targets = self.targets(price)
            found = self._shrunk(targets)
            outputs = origin + jacobian.push({v: found[v].value - self.here[v] for v in found})
            miss, reach = (
                np.max(np.abs(outputs - other) / outer.sizes) for other in (answer.outputs, origin)
            )
            if price is answer.price and miss <= 1e-11 + _MISS_SHARE * reach:
                break
            # With few free entries the Gram matrix is singular; a trace of the unconstrained one repairs it.
            gram = jacobian.gram({v: found[v].jacobian() for v in found}) + damping * self._free_gram
            answer = outer.solve(gram, outputs + gram @ price, self.penalties)
            move, extra_cost = answer.price - price, self._conjugate(answer) - cost
            first = move @ (outputs - origin) - extra_cost
            if first <= least_gain * max(outer.objective_scale, abs(cost)) and miss <= least_miss:
                break
            slope = partial(self._ascent, targets=targets, turn=jacobian.pull(move), cost=extra_cost)
            if first <= 0 or slope(1.0) >= -0.1 * first - 1e-14 * abs(cost) or slope(0.0) <= 0:
                price, cost, damping = answer.price, cost + extra_cost, max(damping / 100, 1e-12)
            else:
                share = brentq(slope, 0.0, 1.0, xtol=1e-14, rtol=0.05, disp=False)
                price, cost, damping = (
                    price + share * move,
                    cost + share * extra_cost,
                    min(damping * 10, 1e-4),
                )
        return DualSolution(
            {v: found[v].value for v in found}, outputs, answer, {v: found[v].price for v in found}
        )
