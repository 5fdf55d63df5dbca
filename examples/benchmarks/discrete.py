"""Dropped rows and flipped labels: published minima, rivals, growth with the rows, and enumeration.

`value` is the fewest rows found and `bound` the fewest that could do. `one_shot` ranks the rows once by their
effect on the clean fit; `greedy` takes the best row and refits, again and again. `cost` is in clean fits.
The trials are read from the folder named by BILEVEL_DATA, and are left out without it.
"""

from collections.abc import Callable
from typing import Any

import cvxpy as cp
import numpy as np
import pandas as pd
from sklearn.linear_model import LinearRegression, LogisticRegression

import bilevel as bl

DATA = bl.datasets.folder()
#: Freund and Hopkins (2023), "Towards Practical Robustness Auditing for Linear Regression".
MINIMA = {
    "bosnia": 13,
    "ethiopia": 1,
    "india": 6,
    "mexico": 1,
    "mongolia": 15,
    "morocco": 11,
    "philippines": 9,
}

#: From the mask of changed rows to coef[0], and to what changing each further row would add to it.
Effects = Callable[[np.ndarray], tuple[float, np.ndarray]]


def drops(X: np.ndarray, y: np.ndarray, **known: Any) -> bl.study.Case:
    """Return the case of the fewest rows whose removal flips the sign of the first OLS coefficient."""
    drop = cp.Variable(len(y), boolean=True, name="drop")
    ols, sign = bl.OLS(X, y, sample_weight=1 - drop), np.sign(bl.OLS(X, y).fit().coef[0])
    problem = bl.Problem(cp.Minimize(cp.sum(drop)), [ols, sign * ols.coef[0] <= 0])
    return bl.study.Case(problem, reference=lambda: LinearRegression().fit(X, y), **known)


def microcredit(country: str) -> bl.study.Case:
    """Return one of the seven trials."""
    trial = pd.read_csv(DATA / "microcredit.csv").query("country == @country")
    return drops(trial[["treatment"]].to_numpy(), trial.profit.to_numpy(), optimum=MINIMA[country])


def minimum_wage() -> bl.study.Case:
    """Return Card and Krueger's difference in differences."""
    stores = pd.read_csv(DATA / "card_krueger.csv")
    return drops(stores[["nj"]].to_numpy(), (stores.fte_after - stores.fte_before).to_numpy(), optimum=10)


def rivals(effects: Effects, n: int) -> dict[str, float]:
    """Return how many rows each rival needs to make coef[0] negative."""
    ranking, needed = np.argsort(effects(np.zeros(n, dtype=bool))[1]), {"one_shot": np.inf, "greedy": np.inf}
    for rival in needed:
        changed = np.zeros(n, dtype=bool)
        for count in range(n // 2):
            coef, further = effects(changed)
            if coef <= 0:
                needed[rival] = count
                break
            changed[ranking[count] if rival == "one_shot" else np.argmin(further + 1e9 * changed)] = True
    return needed


def panel(n: int, effect: float, has_rivals: bool = True) -> bl.study.Case:
    """Return heavy-tailed rows of 50 columns: a treatment, 20 controls and 29 fixed effects."""
    rng = np.random.default_rng(0)
    unit, controls = rng.integers(0, 30, n), rng.standard_t(4, size=(n, 20))
    X = np.column_stack([rng.random(n) < 0.3, controls, np.eye(30)[unit, 1:]])
    y = controls @ rng.normal(size=20) + rng.normal(size=30)[unit] + rng.standard_t(3, n)
    y += (effect - bl.OLS(X, y).fit().coef[0]) * X[:, 0]

    def effects(dropped: np.ndarray) -> tuple[float, np.ndarray]:
        design = np.column_stack([X, np.ones(n)]) * ~dropped[:, None]
        inverse = np.linalg.pinv(design.T @ design) @ design.T
        coef, left = inverse @ y, 1 - np.einsum("ij,ji->i", design, inverse)
        return coef[0], -inverse[0] * (y - design @ coef) / np.where(left > 1e-9, left, np.inf)

    return drops(X, y, check=(lambda found: rivals(effects, n)) if has_rivals else None)


def flips(n: int) -> bl.study.Case:
    """Return the case of the fewest flips that make the first logistic coefficient negative."""
    rng = np.random.default_rng(0)
    X = rng.standard_t(6, size=(n, 8))
    y = np.sign(X @ np.linspace(0.8, -1, 8) + rng.logistic(size=n))
    design, oracle = np.column_stack([X, np.ones(n)]), LogisticRegression(solver="newton-cholesky", tol=1e-10)

    def effects(flipped: np.ndarray) -> tuple[float, np.ndarray]:
        chance = oracle.fit(X, y * (1 - 2 * flipped)).predict_proba(X)[:, 1]
        hessian = design.T @ (design * (chance * (1 - chance))[:, None]) + np.diag([1.0] * 8 + [0.0])
        return oracle.coef_[0, 0], -y * np.linalg.solve(hessian, design.T)[0]

    flip = cp.Variable(n, boolean=True, name="flip")
    model = bl.LogisticRegression(X, cp.multiply(y, 1 - 2 * flip))
    problem = bl.Problem(cp.Minimize(cp.sum(flip)), [model, model.coef[0] <= 0])
    return bl.study.Case(problem, reference=lambda: oracle.fit(X, y), check=lambda found: rivals(effects, n))


def few_flips(learner: str, n: int, d: int, budget: int) -> bl.study.Case:
    """Return the case of the largest validation loss by a few flips, which enumeration settles."""
    rng, flip = np.random.default_rng(3), cp.Variable(n, boolean=True, name="flip")
    X = rng.standard_t(4, size=(2 * n, d))
    y = np.sign(0.6 * X[:, 0] + 0.5 * X[:, 1:].sum(axis=1) + 0.8 * rng.standard_t(4, size=2 * n))
    model = getattr(bl, learner)(X[:n], cp.multiply(y[:n], 1 - 2 * flip))
    return bl.study.Case(bl.Problem(cp.Maximize(model.loss(X[n:], y[n:])), [model, cp.sum(flip) <= budget]))


def show(title: str, cases: dict[str, Any]) -> None:
    """Run the cases and print their table."""
    study = bl.study.run(cases, time_limit=300)
    print(f"\n{title}\n{study.table('text')}", flush=True)
    if len(study.troubles()):
        print(study.troubles("text"))


if __name__ == "__main__":
    if (DATA / "microcredit.csv").is_file():
        trials = {country: (microcredit, {"country": country}) for country in MINIMA}
        show("Published minima", {**trials, "card and krueger": minimum_wage})
    sizes = (500, 1.5), (2000, 1.0)
    tables = {f"drops, n = {n}": (panel, {"n": n, "effect": effect}) for n, effect in sizes}
    show("Against rivals", tables | {f"flips, n = {n}": (flips, {"n": n}) for n in (300, 3000)})
    small = {
        f"{learner}, {budget} of {n}": (few_flips, {"learner": learner, "n": n, "d": d, "budget": budget})
        for learner in ("SVM", "LogisticRegression")
        for n, d, budget in ((14, 2, 5), (60, 3, 2))
    }
    show("Every set", small)
    show(
        "Growth", {f"n = {n}": (panel, {"n": n, "effect": 0.2, "has_rivals": False}) for n in (10**4, 10**5)}
    )
