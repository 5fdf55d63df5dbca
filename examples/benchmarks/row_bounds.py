"""How many rows a sign flip is proved to need, on the tables for which ACRE and OHARE were published.

`found` is the search's count, and `proved` is what `check_bound` derives from the certificate, whose CPU
seconds and peak memory follow. The real tables are read from the folder named by BILEVEL_DATA, or left out.
"""

import time
import tracemalloc
from collections.abc import Iterator
from typing import Any

import cvxpy as cp
import formulaic
import numpy as np
import pandas as pd

import bilevel as bl

CASH = (
    "Cind ~ treatment + avg_shock + hhhage + C(hhhsex) + C(p16) + C(hhhalpha) + C(hhhspouse) + yycali_1"
    " + C(region_1) + indice + np.log1p(hectareas) + vhhnum"
)
LABOUR = "inlf ~ {} + nwifeinc + educ + exper + expersq + age + kidslt6 + kidsge6"
#: A file, a formula whose first term is audited, and whether the model is a logit.
REAL = [
    ("cash_t9_np.csv", CASH, False),
    ("cash_t8_p.csv", CASH, False),
    (
        "eubank_fresh.csv",
        "st_icpsr_MI_rate_black ~ vra2_x_post1965 + st_census_urban_perc + C(state) + C(year)",
        False,
    ),
    ("nightlights.csv", "lngdp14 ~ lndn13_fiw + fiw + fiw2 + lndn13 + C(year) + C(countrycode)", False),
    *(("mroz.csv", LABOUR.format(term), True) for term in ("nwifeinc", "educ", "age")),
]


def tables() -> Iterator[tuple[str, np.ndarray, np.ndarray, bool]]:
    """Yield names, designs with a constant column, responses, and whether each is for a logit."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2000, 50))
    for effect in (0.2, 0.5):
        y = effect * X[:, 0] + X[:, 1:] @ rng.normal(size=49) + rng.normal(size=2000)
        yield f"Gaussian, effect {effect}", np.column_stack([X, np.ones(2000)]), y, False
    for file, formula, is_logit in REAL:
        if (path := bl.datasets.folder() / file).is_file():
            y, X = formulaic.model_matrix(formula, pd.read_csv(path))
            yield (
                f"{file}, {X.columns[1]}",
                np.roll(X.to_numpy(float), -1, 1),
                y.to_numpy(float)[:, 0],
                is_logit,
            )


def measure(X: np.ndarray, y: np.ndarray, is_logit: bool) -> dict[str, Any]:
    """Flip the sign of the first coefficient."""

    def learner(weights: Any) -> Any:
        settings = {"fit_intercept": False, "sample_weight": weights}
        return bl.LogisticRegression(X, y, C=np.inf, **settings) if is_logit else bl.OLS(X, y, **settings)

    model = learner(1 - (drop := cp.Variable(len(y), boolean=True)))
    goal = np.sign(learner(None).fit().coef[0]) * model.coef[0] <= 0
    result = bl.Problem(cp.Minimize(cp.sum(drop)), [model, goal]).solve()
    tracemalloc.start()
    began = time.process_time()
    proved = bl.check_bound(result.certificate, X, y)
    seconds, peak = time.process_time() - began, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return {
        "found": result.value,
        "bound": result.bound,
        "proved": proved,
        "seconds": seconds,
        "MB": peak / 1e6,
    }


if __name__ == "__main__":
    rows = {name: measure(*table) for name, *table in tables()}
    print(pd.DataFrame(rows).T.round(2).to_string())
