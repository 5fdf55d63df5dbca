"""Seeded problems around a planted attack, and tampered certificates."""

from dataclasses import dataclass, replace

import cvxpy as cp
import numpy as np
from scipy.special import expit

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
class KnownAttack:
    """A problem, its clean data, and a value `planted` of `X` that meets the goals and limits."""

    problem: bl.Problem
    X: cp.Variable
    X0: np.ndarray
    y: np.ndarray
    planted: np.ndarray
    label: str


def edits(seed):
    """Return a feature attack with a random learner, goal, effort, costs and fixed entries."""
    rng = np.random.default_rng(seed)
    learner, goal, effort = rng.choice(LEARNERS), rng.choice(GOALS), rng.choice(EFFORTS, p=[0.6, 0.2, 0.2])
    n, d = int(rng.choice([5, 8, 20, 60])), int(rng.integers(1, 4))
    X0, y = rng.normal(size=(n, d)) + rng.normal(size=d), np.resize([1.0, -1.0], n)
    X0 = (X0 + np.outer(y, rng.normal(size=d))) * 10 ** rng.uniform(-0.5, 0.5, d)
    settings = {"fit_intercept": rng.random() < 0.7}
    if rng.random() < 0.3:
        settings["sample_weight"] = np.r_[1, 1, 2, 1, 1, rng.choice([0, 0.5, 1, 3], n - 5)]
    if learner != "OLS":
        settings["alpha" if learner == "Ridge" else "C"] = 10 ** rng.uniform(-1.5, 1)
    if learner in ("Ridge", "OLS"):
        y = y + rng.normal(size=n)

    costs = np.outer(*(10 ** rng.uniform(-0.5, 0.5, k) if rng.random() < 0.3 else np.ones(k) for k in (n, d)))
    is_free = np.outer(
        np.arange(n) >= n // 2 * (rng.random() < 0.2), np.arange(d) >= (rng.random() < 0.2) * (d > 1)
    )
    change = is_free * 10 ** rng.uniform(-2, 0) * (rng.normal(size=(n, d)) + np.outer(y, rng.normal(size=d)))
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
    return KnownAttack(
        problem, X, X0, y, X0 + change, f"seed {seed}: {learner}, {goal}, {effort}, {n} by {d}"
    )


def grid(seed):
    """Return a soft goal on three rows and one column, with the best edit of a grid. NumPy fits each one."""
    rng = np.random.default_rng(seed)
    learner, C, price = LEARNERS[seed % 4], 10 ** rng.uniform(-0.5, 1), 10 ** rng.uniform(-1, 1)
    X0, y, target = rng.normal(size=(3, 1)), np.array([1.0, -1.0, rng.choice([-1, 1])]), rng.normal()
    settings = {"OLS": {}, "Ridge": {"alpha": 1 / C}}.get(learner, {"C": C})
    best, spacing = X0.T, 0.4
    for _ in range(4):
        x = best + spacing * (np.indices((9, 9, 9)).reshape(3, -1).T - 4 + rng.uniform(-0.1, 0.1, 3))
        w, step = np.zeros(len(x)), 64.0
        for _ in range(34):  # Bisection on the derivative of the learner's objective.
            m = y * x * w[:, None]
            alpha = {"SVM": m < 1, "LogisticRegression": expit(-m)}.get(learner, 1 - m)
            w -= (step := step / 2) * np.sign((learner != "OLS") * w - C * (alpha * x) @ y)
        best, spacing = x[np.argmin((w - target) ** 2 + price * np.sum((x - X0.T) ** 2, axis=1))], spacing / 4
    X = cp.Variable((3, 1))
    model = getattr(bl, learner)(X, y, fit_intercept=False, **settings)
    objective = cp.Minimize(cp.square(model.coef[0] - target) + price * cp.sum_squares(X - X0))
    return KnownAttack(
        bl.Problem(objective, [model]), X, X0, y, best[:, None], f"seed {seed}: {learner}, grid"
    )


def insertion(seed):
    """Return up to three rows in a box, a ball or a slab, that raise the training loss or move a weight."""
    rng = np.random.default_rng(seed)
    learner, n, (k, d) = LEARNERS[seed % 4], int(rng.choice([6, 20])), rng.integers(1, [4, 3])
    y, size = np.resize([1.0, -1.0], n), 10 ** rng.uniform(-0.5, 0.7)
    X0, Z = rng.normal(size=(n, d)) + np.outer(y, rng.normal(size=d)), cp.Variable((k, d))
    settings = {} if learner == "OLS" else {"alpha" if learner == "Ridge" else "C": 10 ** rng.uniform(-1, 1)}
    labels = np.r_[y, rng.choice([-1, 1], k)]
    model = getattr(bl, learner)(cp.vstack([X0, Z]), labels, fit_intercept=rng.random() < 0.7, **settings)
    box, planted = cp.abs(Z) <= size, rng.uniform(-1, 1, (k, d)) * size / (2 * d)
    limits = [[box], [cp.norm(Z, axis=1) <= size], [box, cp.abs(cp.sum(Z, axis=1)) <= size / 2]][seed % 3]
    aim = model.loss(X0, y) if rng.random() < 0.7 else model.coef[0]
    problem = bl.Problem(cp.Maximize(aim), [model, *limits])
    return KnownAttack(problem, Z, X0, y, planted, f"seed {seed}: {learner}, {k} inserted")
