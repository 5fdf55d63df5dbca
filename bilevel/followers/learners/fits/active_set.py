"""A convex quadratic plus a weighted ℓ1 norm, minimised exactly."""

import numpy as np

from bilevel.arrays import Array
from bilevel.errors import SolverError
from bilevel.followers.learners.inverse import invert


def minimise_with_l1(hessian: Array, gradient: Array, w: Array, l1: Array, slack: Array) -> Array:
    """Minimise a convex quadratic, given by its Hessian and its gradient at `w`, plus Σ l1_j |w_j|.

    Each step goes towards the minimiser for the present signs, and stops where a weight reaches 0.
    """
    is_free = l1 == 0
    signs, start, w = np.sign(w) * ~is_free, w, w.copy()
    for _ in range(100 + 50 * len(w)):
        if (active := np.flatnonzero((signs != 0) | is_free)).size:
            slope = gradient[active] + hessian[active] @ (w - start) + (l1 * signs)[active]
            inverse = invert(hessian[np.ix_(active, active)])
            step, length = -inverse(slope), 1.0
            if inverse.null.size and signs[active].any():
                # Among aliased columns only the penalty changes, so slide until one of them drops out.
                free = inverse.null[:, np.argmax(np.abs(signs[active] @ inverse.null))]
                step, length = -np.copysign(1, signs[active] @ free) * free, np.inf
            shrinking = np.flatnonzero(step * signs[active] < 0)
            room = -w[active[shrinking]] / step[shrinking]
            if room.size and room.min() <= length:
                w[active] += room.min() * step
                dropped = active[shrinking[room.argmin()]]
                w[dropped] = signs[dropped] = 0.0
                continue
            w[active] += step
        here = gradient + hessian @ (w - start)
        excess = np.where((signs == 0) & ~is_free, np.abs(here) - l1 - slack, 0.0)
        if excess.max() <= 0:
            return w
        signs[excess.argmax()] = -np.sign(here[excess.argmax()])
    raise SolverError(
        "The ℓ1 fit's active set did not settle. Remove nearly identical columns, or strengthen the penalty."
    )
