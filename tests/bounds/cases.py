"""Seeded problems around a planted attack, and tampered certificates."""

from dataclasses import dataclass, replace

import cvxpy as cp
import numpy as np

import bilevel as bl

LEARNERS = ("LogisticRegression", "SVM", "Ridge", "OLS")
GOALS = ("soft", "sign", "prediction", "coef", "ball", "l1", "linear", "equation", "concave", "pinned")
EFFORTS = ("squared", "frobenius", "budget")


def altered(certificate, **changes):
    return replace(certificate, data={**certificate.data, **changes})


def tampered(certificate, rng, count):
    """Yield copies whose multipliers are scaled, shifted, zeroed, negated or not finite."""
    names = [name for name in certificate.data if name.startswith("multipliers")]
    for _ in range(count):
        changes = {}
        for name in rng.choice(names, rng.integers(1, 3)):
            old = np.array(certificate.data[name], dtype=float)
            noise = 10 ** rng.uniform(-8, 1) * rng.normal(size=old.shape)
            odd = rng.choice([0, -1, 1e9, 1e300, np.inf, np.nan])
            with np.errstate(all="ignore"):
                options = old * (1 + noise), old + noise, old * odd, np.where(noise > 0, odd, old)
            changes[str(name)] = options[rng.choice(4, p=[0.5, 0.3, 0.1, 0.1])]
        yield altered(certificate, **changes)


@dataclass
class PlantedEdit:
    """A random feature attack, and an edit `planted` that meets its goals and limits."""

    problem: bl.Problem
    X: cp.Variable
    X0: np.ndarray
    y: np.ndarray
    planted: np.ndarray
    label: str

    @classmethod
    def draw(cls, seed, learner=None, goal=None, effort=None, n=None):
        rng = np.random.default_rng(seed)
        drawn = rng.choice(LEARNERS), rng.choice(GOALS), rng.choice(EFFORTS, p=[0.6, 0.2, 0.2])
        learner, goal, effort = (a or str(b) for a, b in zip((learner, goal, effort), drawn, strict=True))
        n, d = n or int(rng.choice([5, 8, 20, 60])), int(rng.integers(1, 4))
        X0, y = rng.normal(size=(n, d)) + rng.normal(size=d), np.resize([1.0, -1.0], n)
        X0 = (X0 + np.outer(y, rng.normal(size=d))) * 10 ** rng.uniform(-0.5, 0.5, d)
        settings = {"fit_intercept": rng.random() < 0.7}
        if rng.random() < 0.3:
            settings["sample_weight"] = np.r_[1, 1, 2, 1, 1, rng.choice([0, 0.5, 1, 3], n - 5)]
        if learner != "OLS":
            settings["alpha" if learner == "Ridge" else "C"] = 10 ** rng.uniform(-1.5, 1)
        if learner in ("Ridge", "OLS"):
            y = y + rng.normal(size=n)

        costs = np.outer(
            *(10 ** rng.uniform(-0.5, 0.5, k) if rng.random() < 0.3 else np.ones(k) for k in (n, d))
        )
        is_free = np.outer(
            np.arange(n) >= n // 2 * (rng.random() < 0.2), np.arange(d) >= (rng.random() < 0.2) * (d > 1)
        )
        change = (
            is_free * 10 ** rng.uniform(-2, 0) * (rng.normal(size=(n, d)) + np.outer(y, rng.normal(size=d)))
        )
        clean, fit = (getattr(bl, learner)(data, y, **settings).fit() for data in (X0, X0 + change))
        X, spent = cp.Variable((n, d), name="X"), np.sum(costs * change**2)
        model, scaled = getattr(bl, learner)(X, y, **settings), cp.multiply(np.sqrt(costs), X - X0)
        w, b, moved = model.coef, model.intercept, fit.coef - clean.coef
        size = np.linalg.norm(moved) + 1e-3
        scores = [each.decision_function(X0[:3]) for each in (model, fit, clean)]
        sides = np.where(scores[1] >= scores[2], 1.0, -1.0)
        if effort == "budget" and goal in ("sign", "prediction", "coef", "ball", "pinned"):
            effort = "squared"  # There would be nothing to minimise.
        risk, goals = {
            "soft": (cp.sum_squares(w - fit.coef) / size**2, []),
            "sign": (0, [np.sign(moved[-1]) * (w[-1] - fit.coef[-1]) >= 0]),
            "prediction": (0, [cp.multiply(sides, scores[0] - scores[1]) >= 0]),
            "coef": (0, [w == fit.coef]),
            "ball": (0, [cp.norm(w - fit.coef) <= size / 3]),
            "l1": (cp.norm1(w - fit.coef) / size + cp.abs(b - fit.intercept), []),
            "linear": (-moved @ w / size**2, [cp.sum_squares(w) <= 4 * fit.coef @ fit.coef + 1]),
            "equation": (cp.square(b), [cp.sum(w) + b == fit.coef.sum() + fit.intercept]),
            "concave": (-cp.sum_squares(w - clean.coef), [cp.abs(w - clean.coef) <= 2 * size]),
            "pinned": (0, [w == fit.coef, b == fit.intercept]),
        }[goal]
        cost, limits = {
            "squared": (cp.sum_squares(scaled) / spent, []),
            "frobenius": (0.3 * cp.norm(scaled, "fro") / np.sqrt(spent), []),
            "budget": (0, [cp.norm(scaled, "fro") <= 1.001 * np.sqrt(spent)]),
        }[effort]
        limits += [] if is_free.all() else [cp.multiply(~is_free, X - X0) == 0]
        problem = bl.Problem(cp.Minimize(risk + cost + 1), [model, *goals, *limits])
        return cls(problem, X, X0, y, X0 + change, f"seed {seed}: {learner}, {goal}, {effort}, {n} by {d}")
