"""Seeded tables, and oracles that share no code with the audit."""

import warnings
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

from bilevel.audits.formulas.model import FormulaModel
from bilevel.audits.formulas.specification import Specification
from bilevel.audits.question import Question


def trial(n=80, seed=0, effect=0.8):
    """A trial with heavy tails, a text category, clusters, weights and labels of its own."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "t": rng.permutation(np.arange(n) % 2),
            "x": rng.normal(size=n),
            "age": rng.integers(18, 70, n),
            "region": rng.choice(["north", "south", "east"], n),
            "village": rng.integers(0, max(4, n // 8), n),
            "w": rng.uniform(0.5, 2, n),
        },
        index=[f"h{k}" for k in range(n)],
    )
    table["y"] = effect * table.t + 0.5 * table.x + rng.standard_t(4, n)
    table["won"] = (table.y + rng.normal(size=n) > 0.4).astype(int)
    return table


def refit(table, formula, se="classical", weights=None, model="linear"):
    """Fit as a user of statsmodels would."""
    options = {"cov_type": {"classical": "nonrobust"}.get(se, se)}
    if se == "cluster":
        options["cov_kwds"] = {"groups": pd.factorize(table.village)[0]}
    if model == "logit":
        return smf.logit(formula, table).fit(disp=0, **options)
    return smf.wls(formula, table, weights=1.0 if weights is None else table[weights]).fit(**options)


def overturned(goal, before, after, term):
    """Whether the goal holds, for two statsmodels fits."""
    flipped, significant = before.params[term] * after.params[term] < 0, after.pvalues[term] < 0.05
    return {"sign": flipped, "significance": not significant, "opposite": flipped and significant}[goal]


def fewest(items, works, most):
    """The size of the smallest subset of `items` that works, by brute force; None if none does."""
    return next((k for k in range(most + 1) if any(works(list(s)) for s in combinations(items, k))), None)


def greedy_removal(X, y, column):
    """Rows that flip a sign when the best single row is dropped, the model refitted, and so on."""
    keep, side = np.arange(len(y)), np.sign(np.linalg.lstsq(X, y)[0][column])
    while len(keep) > np.linalg.matrix_rank(X):
        inverse = np.linalg.pinv(X[keep])
        coef, leverage = inverse @ y[keep], np.einsum("ij,ji->i", X[keep], inverse)
        if side * coef[column] < 0:
            return len(y) - len(keep)
        pull = side * inverse[column] * (y[keep] - X[keep] @ coef) / np.maximum(1 - leverage, 1e-9)
        keep = np.delete(keep, np.argmax(np.where(leverage < 1 - 1e-9, pull, -np.inf)))
    return np.inf


def panel(units=12, years=6, seed=0):
    """An unbalanced panel with an instrumented regressor `d`, counts, classes and weights."""
    rng, n = np.random.default_rng(seed), units * years
    table = pd.DataFrame({"unit": np.arange(n) // years, "year": 2000 + np.arange(n) % years})
    x, z, z2, confounder, noise = rng.normal(size=(5, n))
    table = table.assign(x=x, z=z, z2=z2, d=z + 0.5 * z2 + confounder, w=rng.uniform(0.5, 2, n))
    table["area"] = np.array(["north", "south", "east"])[table.unit % 3]
    table["y"] = 0.5 * x + 0.4 * table.d + rng.normal(size=units)[table.unit] + 0.5 * confounder + noise
    table["visits"] = rng.poisson(np.exp(0.3 + 0.4 * x))
    table["won"] = (0.7 * x + rng.logistic(size=n) > 0).astype(int)
    return table.drop(index=rng.choice(n, n // 12, replace=False))


def fixest(table, formula, model="linear", se=None, cluster=None, weights=None):
    """Fit as a user of pyfixest would."""
    import pyfixest as pf

    vcov = {"CRV1": "+".join(np.ravel(cluster))} if cluster else {None: "iid", "HC0": "hetero"}.get(se, se)
    options = {"vcov": vcov, "ssc": pf.ssc(k_adj=se != "HC0")}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if model in ("logit", "probit"):
            return pf.feglm(formula, table, model, **options)
        return (pf.feols if model == "linear" else pf.fepois)(formula, table, weights=weights, **options)


def reported(fit, term):
    """The coefficient, standard error and p-value in either library's result."""
    if hasattr(fit, "params"):
        return fit.params[term], fit.bse[term], fit.pvalues[term]
    return fit.coef()[term], fit.se()[term], fit.pvalue()[term]


def assert_same_estimate(estimate, fit, term):
    assert (estimate, estimate.se, estimate.p_value) == pytest.approx(reported(fit, term), rel=1e-6)


def formula_model(table, formula, term, model="linear", se=None, cluster=None, weights=None):
    """The audited model, before any search."""
    clusters = () if cluster is None else tuple(np.ravel(cluster).tolist())
    spec = Specification(formula, model, "cluster" if clusters else se or "classical", weights, clusters)
    return FormulaModel(table, spec, Question("opposite", term), "refuse")
