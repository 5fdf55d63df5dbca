"""Why a regression has no fit, or why its library and the fast model disagree, in the user's terms."""

import numpy as np
import pandas as pd

from bilevel.audits.formulas.encoding import Encoder
from bilevel.audits.formulas.regression import RegressionFit, UndeterminedError
from bilevel.errors import NoResponseError

#: The libraries' tolerances are absolute, or relative to the largest column. They fail beyond these sizes.
_SMALLEST_SPREAD, _LARGEST_RATIO = 1e-3, 1e6


def explain_missing_fit(error: NoResponseError, encoder: Encoder, subject: str) -> str:
    """Return the cause and the remedy."""
    formula, table, model = encoder.formula, encoder.table, encoder.spec.model
    if isinstance(error, UndeterminedError):
        names = [encoder.clean.names[k] for k in error.columns]
        causes = ["collinear", "constant", *["absorbed by the fixed effects"] * bool(formula.effects)]
        causes += ["not moved by the instruments"] * bool(formula.endogenous)
        return (
            f"The data do not determine {subject}: the columns {', '.join(names[:8])}"
            f"{', ...' if names[8:] else ''} are {' or '.join(causes)}. Remove one from the formula."
        )
    if model == "linear" or "error" in str(error) or "variance" in str(error):
        return str(error)
    # The libraries only warn of separation, and print coefficients that depend on when they stop.
    y = pd.Series(encoder.clean.y[: len(table)])
    kind, alike = ("a count of 0", y.max) if model == "poisson" else ("one class", y.nunique)
    cause, remedy = "The terms separate the responses", "Leave out the term that does so"
    absorbed = {name for term in formula.effects for name in term.columns}
    for name in (name for name in formula.features if name not in absorbed):
        is_pure = y.groupby(table[name]).agg(alike.__name__) == (model != "poisson")
        if is_pure.any() and (formula.is_coded(table[name]) or len(is_pure) == 2):
            cause = f"Every row whose {name!r} is {is_pure.index[is_pure].tolist()[0]!r} has {kind}"
            remedy = "Leave out such rows, or merge that level with another"
    return f"{cause}, so the {model} has no finite fit. {remedy}."


def explain_disagreement(encoder: Encoder, fit: RegressionFit) -> str:
    """Return the likeliest cause and its remedy."""
    design, library = encoder.clean, fit.model.library.name
    sizes = pd.Series(np.abs(design.X).max(axis=0), design.names)
    spreads = pd.Series(np.r_[design.X.std(axis=0), design.y.std()], [*design.names, encoder.formula.left])
    spreads = spreads[spreads > 0]
    if sizes.max() > _LARGEST_RATIO * spreads.clip(upper=1.0).min() and sizes.max() > 1 / _SMALLEST_SPREAD:
        name = sizes.idxmax()
        return (
            f"{name!r} reaches {sizes.max():.3g}, beside which {library} loses digits. Centre and rescale it."
        )
    if spreads.min() < _SMALLEST_SPREAD:
        name = spreads.idxmin()
        return f"{name!r} varies by only {spreads.min():.3g}, which {library} takes for rounding. Rescale it."
    if (null := fit.influence.null).size:
        names = sizes.index[np.abs(null).max(axis=1) * sizes.clip(lower=1e-300) > 1e-7 * np.abs(null).max()]
        return (
            f"Some columns are collinear ({', '.join(names[:4]) or 'they are all 0'}, ...), "
            f"and {library} does not see it. "
            "Leave out one, or write fixed effects and trends after |, as in 'y ~ x | unit[year] + year'."
        )
    if not encoder.spec.is_linear:
        return f"{library} stops before it converges, as under near separation. Use fewer terms."
    return f"The terms are so nearly collinear that {library} loses digits. Centre them, or use fewer."
