"""Audits of published regressions against their library and greedy removal, and of a panel of a million rows.

The real tables are read from the folder named by BILEVEL_DATA. Give "published" or "panel" to run one part.
"""

import os
import resource
import sys
import time
import timeit
import warnings
from pathlib import Path
from typing import Any

import formulaic
import numpy as np
import pandas as pd
import pyfixest as pf
import statsmodels.api as sm
import statsmodels.formula.api as smf

import bilevel as bl

DATA = Path(os.environ.get("BILEVEL_DATA", "."))
CASTLE, WAGES = "l_homicide ~ post | sid + year", "lwage ~ union + married + expersq | nr + year"
CARD = "lwage ~ exper + expersq + black + south + smsa | educ ~ nearc4"
WORK = "nwifeinc + educ + exper + expersq + age + kidslt6"
LIGHTS = "lngdp14 ~ lndn13_fiw + fiw + fiw2 + lndn13 + C(year) + C(countrycode)"
CASH = (
    "Cind ~ treatment + avg_shock + hhhage + C(hhhsex) + C(p16) + C(hhhalpha) + C(hhhspouse) + yycali_1"
    " + C(region_1) + indice + np.log1p(hectareas) + vhhnum"
)
#: The table, the formula, the term, and further arguments of `bl.audit`.
PUBLISHED: dict[str, tuple[str, str, str, dict[str, Any]]] = {
    "castle, weighted": ("castle", CASTLE, "post", {"weights": "popwt", "cluster": ["sid"]}),
    "castle, two-way": ("castle", CASTLE, "post", {"cluster": ["sid", "year"]}),
    "castle, trends": ("castle", CASTLE.replace("post", "post + C(sid):year"), "post", {"cluster": ["sid"]}),
    "wagepan, rows": ("wagepan", WAGES, "union", {"cluster": ["nr"]}),
    "wagepan, persons": ("wagepan", WAGES, "union", {"cluster": ["nr"], "groups": "nr"}),
    "card": ("card", CARD, "educ", {"se": "HC1"}),
    "mroz, logit": ("mroz", f"inlf ~ {WORK} + kidsge6", "nwifeinc", {"model": "logit"}),
    "mroz, probit": ("mroz", f"inlf ~ {WORK} + kidsge6", "nwifeinc", {"model": "probit"}),
    "mroz, Poisson": ("mroz", f"kidsge6 ~ {WORK}", "educ", {"model": "poisson"}),
    "night lights": ("nightlights", LIGHTS, "lndn13_fiw", {}),
    "cash, period 8": ("cash_t8_p", CASH, "treatment", {}),
    "cash, period 9": ("cash_t9_np", CASH, "treatment", {}),
}
FAMILIES = {
    "logit": sm.families.Binomial(),
    "probit": sm.families.Binomial(sm.families.links.Probit()),
    "poisson": sm.families.Poisson(),
}


def by_library(table: pd.DataFrame, formula: str, term: str, options: dict[str, Any]) -> np.ndarray:
    """Return the estimate and its standard error as a user of the library would get them."""
    if "|" not in formula:
        fit = getattr(smf, options.get("model", "ols"))(formula, table).fit(disp=0)
        return np.array([fit.params[term], fit.bse[term]])
    vcov = {"CRV1": "+".join(options["cluster"])} if "cluster" in options else options["se"]
    fit = pf.feols(formula, table, vcov=vcov, weights=options.get("weights"))
    return np.array([fit.coef()[term], fit.se()[term]])


def greedy_removal(table: pd.DataFrame, formula: str, term: str, options: dict[str, Any]) -> int:
    """Drop the best single row or group, refit, and so on, until the sign flips. Everything is dense.

    The best is exact for least squares, in one stage or two, and by one Newton step otherwise.
    """
    main, _, rest = formula.partition("|")
    endogenous, _, instrument = (part.strip() for part in rest.partition("~"))
    extra = endogenous if instrument else " + ".join(f"C({name})" for name in rest.split("+") if rest)
    y, design = formulaic.model_matrix(" + ".join(filter(None, [main, extra])), table)
    table, column = table.loc[design.index], list(design.columns).index(term)
    root = np.sqrt(table[options["weights"]].to_numpy()) if "weights" in options else np.ones(len(table))
    y, X = y.to_numpy(float).ravel() * root, design.to_numpy(float) * root[:, None]
    Z = design.assign(**{term: table[instrument]}).to_numpy(float) * root[:, None] if instrument else X
    # Orthonormal columns make the normal equations safe.
    _, sizes, right = np.linalg.svd(X, full_matrices=False)
    basis = right[sizes > 1e-11 * sizes[0]].T / sizes[sizes > 1e-11 * sizes[0]]
    X, Z, contrast = X @ basis, Z @ basis, basis[column]
    units, side = pd.factorize(table[options["groups"]])[0] if "groups" in options else np.arange(len(y)), 0
    for count in range(len(y)):
        scale = np.ones(len(y))
        if "model" in options:
            fit = sm.GLM(y, X, FAMILIES[options["model"]]).fit()
            scale = np.sqrt(fit.model.weights)
        A, B = X * scale[:, None], Z * scale[:, None]
        inverse = np.linalg.inv(B.T @ A + 1e-12 * np.eye(A.shape[1]))
        coef = fit.params if "model" in options else inverse @ (B.T @ y)
        residuals = fit.resid_working * scale if "model" in options else y - X @ coef
        side = side or np.sign(contrast @ coef)
        if side * contrast @ coef < 0:
            return count
        spread = B @ inverse.T
        falls = spread @ contrast * residuals / np.maximum(1 - np.sum(spread * A, axis=1), 1e-6)
        if "groups" in options:
            for rows in pd.Series(units).groupby(units).indices.values():
                left_over = np.linalg.pinv(np.eye(len(rows)) - A[rows] @ spread[rows].T, 1e-6)
                falls[rows] = spread[rows] @ contrast @ left_over @ residuals[rows]
        keep = units != units[np.argmax(side * falls)]
        X, Z, y, units = X[keep], Z[keep], y[keep], units[keep]
    return len(y)


def published() -> None:
    print("model: estimate (s.e.); rows found, proved, greedy; largest relative difference; CPU")
    for name, (file, formula, term, options) in PUBLISHED.items():
        table, began = pd.read_csv(DATA / f"{file}.csv"), time.process_time()
        found = bl.audit(table, formula, term=term, **options)
        seconds = time.process_time() - began
        difference = max(
            np.abs(np.array([own, own.se]) / by_library(rows, formula, term, options) - 1).max()
            for own, rows in ((found.before, table), (found.after, found.attacked))
        )
        counts = found.count, found.lower_bound, greedy_removal(table, formula, term, options)
        estimate = f"{found.before:.5g} ({found.before.se:.4g})"
        print(f"{name}: {estimate}; {counts}; {difference:.0e}; {seconds:.1f} s", flush=True)


def panel(rows: int = 1_000_000, years: int = 20) -> None:
    """A balanced panel whose treatment effect is about five standard errors."""
    rng, units = np.random.default_rng(0), rows // years
    table = pd.DataFrame({"unit": np.arange(rows) // years, "year": np.arange(rows) % years})
    table["treated"] = (table.year >= rng.integers(2, 2 * years, units)[table.unit]) * 1
    table["x"] = rng.normal(size=rows)
    effects = rng.normal(size=units)[table.unit] + rng.normal(size=years)[table.year]
    table["y"] = 20 / np.sqrt(rows) * table.treated + 0.5 * table.x + effects + rng.normal(size=rows)
    formula, began = "y ~ treated + x | unit + year", time.process_time()
    found = bl.audit(table, formula, term="treated")
    total, gigabytes = time.process_time() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    fit = np.median(
        timeit.repeat(lambda: pf.feols(formula, table), timer=time.process_time, number=1, repeat=3)
    )
    print(found.verdict)
    print(f"{total / fit:.0f} pyfixest fits of {fit:.2f} s; the process peaked at {gigabytes:.2f} GB")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    # The panel comes first, so that the peak of memory is its own.
    if sys.argv[1:] != ["published"]:
        panel()
    if sys.argv[1:] != ["panel"] and (DATA / "card.csv").exists():
        published()
