"""Seeded linear and quadratic bilevel problems, and their optima by enumerating complementarity patterns.

Nothing here imports the package under test. A level is a dict of Q, c, A, b, Aeq and beq over z = [x; y].
"""

import copy
import itertools
from dataclasses import dataclass, field

import clarabel
import numpy as np
import scipy.sparse as sp
from scipy.optimize import linprog

WHOLE_VALUES = range(-1, 3)


@dataclass
class Instance:
    """Each follower's level also has `own`, the slice of z that it decides.

    The first `whole` entries of x are in `WHOLE_VALUES`. The leader also pays `prices` for the multipliers of
    the first follower's inequalities.
    """

    nx: int
    leader: dict
    followers: list
    whole: int = 0
    prices: np.ndarray = field(default_factory=lambda: np.zeros(0))


def from_json(record):
    nx, n = record["nx"], record["nx"] + record["ny"]

    def level(given):
        arrays = {key: np.array(value, dtype=float) for key, value in given.items()}
        return arrays | {key: arrays[key].reshape(-1, n) for key in ("A", "Aeq")}

    return Instance(nx, level(record["leader"]), [level(record["follower"]) | {"own": slice(nx, n)}])


def random_instance(seed, kind="plain"):
    """Small whole coefficients make degenerate vertices and ties common; missing bounds make rays common.

    `kind` is "plain", "integer", "dual", "chain" (one follower sees another) or "game" (each sees each).
    """
    rng = np.random.default_rng(seed)
    nx = int(rng.integers(0, 3) or rng.integers(0, 2) or kind == "integer")
    several = kind in ("chain", "game")
    ends = nx + np.cumsum([0, *(rng.integers(1, 3, 2) if several else rng.integers(1, 4, 1))])
    n = int(ends[-1])
    inside = rng.integers(-1, 3, n)

    def whole(*shape):
        return rng.integers(-3, 4, shape) * (rng.random(shape) < 0.8) * 1.0

    def rows(count, least_slack, seen=1.0):
        A = whole(count, n) * seen
        return A, A @ inside + rng.integers(least_slack, 4, count)

    def square(size):
        root = whole(int(rng.integers(1, size + 1)), size)
        return root.T @ root

    def follower(own):
        size, seen = own.stop - own.start, np.arange(n) < (own.stop if kind == "chain" else n)
        A, b = rows(int(rng.integers(1, 3 if several else 5)), 0, seen)
        if rng.random() < 0.5:
            A, b = np.vstack([A, -np.eye(n)[own]]), np.append(b, np.ones(size))
        if rng.random() < 0.2:
            A, b = np.vstack([A, 2 * A[0]]), np.append(b, 2 * b[0])
        Aeq, Q = whole(int(size > 1 and rng.random() < 0.2), n) * seen, np.zeros((n, n))
        if rng.random() < 0.5:
            Q[own] = whole(size, n) * seen
            Q[:, own] = Q[own].T
        Q[own, own] = square(size) * (rng.random() < 0.5)
        c = -A.T @ rng.integers(0, 3, len(A)) if rng.random() < 0.6 else whole(n) * seen
        return {"Q": Q, "c": c, "A": A, "b": b, "Aeq": Aeq, "beq": Aeq @ inside, "own": own}

    followers = [follower(slice(int(start), int(stop))) for start, stop in itertools.pairwise(ends)]
    A, b = rows(int(rng.integers(0, 3)), -1)
    if rng.random() < 0.5:
        A, b = np.vstack([A, np.eye(n)[:nx], -np.eye(n)[:nx]]), np.append(b, np.full(2 * nx, 5.0))
    Q = square(n) if rng.random() < 0.5 else np.zeros((n, n))
    leader = {"Q": Q, "c": whole(n), "c0": 0.0, "A": A, "b": b, "Aeq": np.zeros((0, n)), "beq": np.zeros(0)}
    prices = whole(len(followers[0]["b"]) if kind == "dual" else 0)
    return Instance(nx, leader, followers, int(rng.integers(1, nx + 1)) if kind == "integer" else 0, prices)


def rescaled(instance, seed, decades=0):
    """Multiply each row and follower's objective by 1e-3 to 1e3, and each variable's unit by 10^±decades."""
    rng, instance = np.random.default_rng(seed), copy.deepcopy(instance)
    units = 10.0 ** rng.uniform(-decades, decades, len(instance.leader["c"]))
    units[: instance.whole] = 1.0
    for k, level in enumerate([instance.leader, *instance.followers]):
        weight = 10.0 ** rng.uniform(-3, 3) if k else 1.0
        level["Q"], level["c"] = weight * np.outer(units, units) * level["Q"], weight * units * level["c"]
        for matrix, side in (("Aeq", "beq"), ("A", "b")):
            factors = 10.0 ** rng.uniform(-3, 3, len(level[side]))
            level[matrix], level[side] = factors[:, None] * level[matrix] * units, factors * level[side]
        if k == 1 and instance.prices.size:
            instance.prices *= factors / weight
    return instance


def enumerated(instance):
    """Return the optimum: inf if the problem is infeasible, -inf if it is unbounded."""
    upper, followers = instance.leader, instance.followers
    A, b, Aeq, beq = (np.concatenate([f[key] for f in followers]) for key in ("A", "b", "Aeq", "beq"))
    n, m, e = len(upper["c"]), len(b), len(beq)

    def padded(matrix):
        return np.hstack([matrix, np.zeros((len(matrix), m + e))])

    # The unknowns are z, then the multipliers of the inequalities and of the equations.
    slopes = [sp.block_diag([f[key][:, f["own"]].T for f in followers]).toarray() for key in ("A", "Aeq")]
    stationarity = np.hstack([np.vstack([f["Q"][f["own"]] for f in followers]), *slopes])
    always = np.vstack([stationarity, padded(Aeq), padded(upper["Aeq"]), np.eye(instance.whole, n + m + e)])
    targets = np.concatenate([*(-f["c"][f["own"]] for f in followers), beq, upper["beq"]])
    sides, ends = np.vstack([padded(A), -np.eye(n + m + e)[n : n + m]]), np.append(b, np.zeros(m))
    G, h = np.vstack([sides, padded(upper["A"])]), np.append(ends, upper["b"])
    Q, c = padded(padded(upper["Q"]).T), np.concatenate([upper["c"], instance.prices])
    c = np.pad(c, (0, len(Q) - len(c)))
    best = np.inf
    for values in itertools.product(WHOLE_VALUES, repeat=instance.whole):
        pending = [[]]
        while pending and best > -np.inf:
            tight = pending.pop()
            E, f = np.vstack([always, sides[tight]]), np.concatenate([targets, values, ends[tight]])
            # No pattern that begins like this one has a point.
            if linprog(0 * c, G, h, E, f, bounds=(None, None)).status == 2:
                continue
            if len(tight) == m:
                best = min(best, _least(Q, c, E, f, G, h) + upper["c0"])
            else:
                pending += [[*tight, len(tight)], [*tight, len(tight) + m]]
    return float(best)


def _least(Q, c, E, f, G, h):
    flat = np.vstack([E, Q])
    if linprog(c, G, 0 * h, flat, np.zeros(len(flat)), bounds=(-1, 1)).fun < -1e-9:
        return -np.inf
    if not Q.any():
        return linprog(c, G, h, E, f, bounds=(None, None), options={"presolve": False}).fun
    settings = clarabel.DefaultSettings()
    settings.verbose = False
    cones = [clarabel.ZeroConeT(len(f)), clarabel.NonnegativeConeT(len(h))]
    rows, curvature = sp.csc_matrix(np.vstack([E, G])), sp.csc_matrix(np.triu(Q))
    found = clarabel.DefaultSolver(curvature, c, rows, np.append(f, h), cones, settings).solve()
    if "Solved" not in str(found.status):
        raise RuntimeError(f"The oracle failed: {found.status}")
    return found.obj_val
