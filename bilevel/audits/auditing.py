"""`audit`: read the user's model, search for an attack, and confirm it on that model."""

from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd

from bilevel.audits.finding import Finding
from bilevel.audits.formulas.libraries.results import is_fitted_result, read_result
from bilevel.audits.formulas.specification import ERRORS, Specification
from bilevel.audits.model import AuditedModel, CountBound
from bilevel.audits.question import Question, is_between, require_choice
from bilevel.audits.reports.facts import Confirmed
from bilevel.audits.search.moves import CandidateMoves
from bilevel.audits.search.problems import AuditSearch, ChosenMoves
from bilevel.audits.search.threats import AuditThreat, check_threat
from bilevel.audits.tables.categories import SIMILAR_LEVELS, checked_levels
from bilevel.audits.tables.columns import as_list
from bilevel.errors import DataError, InputError, NoResponseError
from bilevel.extras import needs_extra
from bilevel.methods.base import Run

_USAGE = (
    "Call audit(table, 'y ~ x', ...) with a DataFrame, audit(result, ...) with a fitted statsmodels or "
    "pyfixest result, or audit(estimator, X, y, ...). bilevel.audits.read_table reads a file."
)
#: If the user's model does not confirm an attack, the next must pass the goal by at least this share.
_WIDER_MARGIN = 1e-3


def audit(
    subject: Any,
    formula_or_X: Any = None,
    /,
    y: Any = None,
    *,
    formula: str | None = None,
    X: Any = None,
    term: Any = None,
    goal: str = "sign",
    threat: str = "drop",
    se: str | None = None,
    cluster: Any = None,
    alpha: float = 0.05,
    model: str | None = None,
    weights: Any = None,
    groups: Any = None,
    protect: Any = None,
    ranges: Mapping[Any, tuple[float, float]] | None = None,
    max_rows: int | None = None,
    point: Any = None,
    threshold: float | None = None,
    validation: Any = None,
    increase: float | None = None,
    context: Mapping[str, Any] | None = None,
    similar_levels: str = "refuse",
    effort: float = 1.0,
    time_limit: float | None = None,
    seed: int = 0,
) -> Finding:
    """Find how few rows overturn a result, and which.

    Call `audit(table, formula, ...)`, `audit(result, ...)` or `audit(estimator, X, y, ...)`. No argument
    is changed. The numbers before and after come from the user's own library: statsmodels for a plain
    formula, pyfixest for one with `|`, or a clone of the whole pipeline.

    Args:
        term: A coefficient's name, or a contrast: "a - b" or {"a": 1, "b": -1}.
        goal: "sign" flips the sign of `term`; "significance" makes it insignificant; "opposite" makes it
            significant with the other sign; "significant" makes it significant with either;
            "prediction" flips the prediction at `point`; "loss" worsens the loss on `validation`.
        threat: "drop" rows, "flip" their labels, "edit" their cells, or "insert" new rows.
        se, cluster, alpha: "classical" (the default), "HC0" to "HC3" or "cluster"; the clusters, or a
            list of two; the level.
        model: "linear" (the default), "logit", "probit" or "poisson", for a formula.
        weights: A formula's weights, or an estimator's `sample_weight`.
        groups: Rows are dropped, and counted, a group at a time. Like `cluster` and `weights`, it is the
            name of a column or of an index level, or a value for each row.
        protect: Columns that edits leave alone, and that a new row copies from a row of the table.
        ranges: `{column: (low, high)}` for edits and new rows, in place of the observed ranges.
        max_rows: The most rows (or groups) that may change. For "loss" without `increase`, 1% by default.
        point: One row of features.
        threshold: What takes the place of 0 for `term`; or what a prediction must cross.
        validation, increase: A table or a pair `(X, y)`; the share by which its loss must grow. Without
            it, the worst loss within `max_rows` is sought.
        context: Functions and constants that the formula names.
        similar_levels: "refuse", "merge" or "keep" levels that differ only by case, spaces or Unicode form.
        effort: Multiplies the refits that the search and the proof may spend.
        time_limit: Seconds after which the search stops, and the best attack so far is confirmed.
    """
    given, defaults = dict(locals()), audit.__kwdefaults__ or {}
    arguments = {name: given[name] for name, default in defaults.items() if given[name] is not default}
    seconds = [value for value in (formula_or_X, formula, X) if value is not None]
    if len(seconds) > 1:
        raise InputError(_USAGE)
    second = seconds[0] if seconds else None
    question = Question(goal, term, alpha, point, threshold, validation, increase)
    check_threat(threat, groups, ranges or {})
    _check_limits(max_rows, effort, time_limit)
    require_choice("similar_levels", similar_levels, SIMILAR_LEVELS)
    settings = {"se": se, "cluster": cluster, "model": model, "context": context, "weights": weights}
    with needs_extra("audit"):
        audited, written = _read_model(subject, second, y, question, settings, similar_levels)
    if isinstance(groups, str) and list(audited.source.columns).count(groups) == 1:
        audited.source = checked_levels(audited.source, [groups], similar_levels)
    attacker = AuditThreat(audited, threat, groups, as_list(protect), dict(ranges or {}))
    goals, count = (
        question.goals(audited.before, audited.cut, audited.scale, audited.precision),
        len(attacker.labels),
    )
    if goal in ("sign", "opposite", "prediction") and abs(audited.before - audited.cut) <= goals[0].margin:
        cause = (
            f"As it stands, {audited.subject} is at {audited.cut:g} to rounding, so it has no side to leave."
        )
        raise DataError(" ".join([cause, *audited.notes]))
    budget = max_rows or (max(1, count // 100) if goals[0].is_open else count)
    budget = int(budget if threat == "insert" else min(budget, count))
    run = Run({}, seed=seed, time_limit=time_limit)
    notes = [*audited.notes, *attacker.notes]
    search, attack, confirmed = _best(
        [AuditSearch(audited, one, budget, effort, run) for one in goals], attacker, notes
    )
    if run.expired and attack.bound.least:
        notes.append("The search was cut short, by the time limit or Ctrl-C. A longer one may do better.")
    call = {name: value for name, value in arguments.items() if name not in ("X", "formula")}
    for name in ("point", "validation"):  # The report repeats the call, and has only the model's columns.
        if isinstance(row := call.get(name), Mapping):
            call[name] = {key: row[key] for key in (*audited.response, *audited.features) if key in row}
    return Finding(search, attacker, attack, confirmed, notes, question.alpha, (written, call))


def _check_limits(max_rows: Any, effort: Any, time_limit: Any) -> None:
    if max_rows is not None and not (isinstance(max_rows, Integral) and int(max_rows) > 0):
        raise InputError(f"max_rows is {max_rows!r}. Give a whole number from 1 up.")
    if time_limit is not None and not (isinstance(time_limit, Real) and float(time_limit) >= 0):
        raise InputError(f"time_limit is {time_limit!r}. Give a number of seconds.")
    if not is_between(effort, 0, np.inf):
        raise InputError(f"effort is {effort!r}. Give a positive factor, such as 10.")


def _read_model(
    subject: Any, second: Any, y: Any, question: Question, settings: dict[str, Any], similar_levels: str
) -> tuple[AuditedModel, str]:
    """Return the model, and its positional arguments as text. Each library loads on demand."""

    def refuse_settings(owner: str, allowed: str) -> None:
        if given := [name for name, value in settings.items() if value is not None and name != allowed]:
            raise InputError(f"{given[0]} belongs to a formula, not to {owner}. Leave it out.")

    if hasattr(type(subject), "get_params") and second is not None and y is not None:
        from bilevel.audits.estimators.model import EstimatorModel

        refuse_settings("a scikit-learn estimator", "weights")
        return EstimatorModel(
            subject, second, y, question, settings["weights"], similar_levels
        ), "estimator, X, y"
    from bilevel.audits.formulas.model import FormulaModel
    from bilevel.audits.formulas.reference import require_reproduced

    context = settings["context"] or {}
    if is_fitted_result(subject) and y is None and isinstance(second, pd.DataFrame | None):
        refuse_settings("a fitted result, which has its own", "context")
        fitted = read_result(subject, second, context)
        model = FormulaModel(fitted.table, fitted.spec, question, similar_levels)
        require_reproduced(model, fitted)
        model.notes += fitted.notes
        return model, "result" if second is None else "result, table"
    if not (isinstance(subject, pd.DataFrame) and isinstance(second, str) and y is None):
        raise InputError(_USAGE)
    clusters = _ways_of_clustering(settings["cluster"], len(subject))
    se = settings["se"] or ("cluster" if clusters else "classical")
    se = {name.lower(): name for name in ERRORS}.get(se, "cluster" if se == "clustered" else se)
    spec = Specification(
        second, settings["model"] or "linear", se, settings["weights"], clusters, context=context
    )
    return FormulaModel(subject, spec, question, similar_levels), f"table, {second!r}"


def _ways_of_clustering(cluster: Any, rows: int) -> tuple[Any, ...]:
    """Tell a list of columns from a list with a value for each row."""
    if isinstance(cluster, pd.DataFrame):
        return tuple(column for _, column in cluster.items())
    if isinstance(cluster, list | tuple) and len(cluster) != rows:
        return tuple(cluster)
    return () if cluster is None else (cluster,)


def _best(
    searches: list[AuditSearch], threat: AuditThreat, notes: list[str]
) -> tuple[AuditSearch, ChosenMoves, Confirmed | None]:
    """Return the smallest attack on any of the goals, with a bound that holds for them all."""
    best, model = None, threat.model
    for search in searches:
        if search.goal.slack(model.before, model.before.half_width) <= 0:
            nothing, bound = np.zeros(0, dtype=int), CountBound(0, "the goal holds already")
            attack = ChosenMoves(CandidateMoves.dropping(model), nothing, bound)
            return search, attack, Confirmed(model.source.copy(), nothing, model.before)
    for search in searches:
        count = None if best is None or best[2] is None or best[1].chosen is None else len(best[1].chosen)
        if count == 1:
            break
        attack, confirmed = _attack(
            search if count is None else replace(search, budget=count - 1), threat, notes
        )
        bound = attack.bound if best is None else min(attack.bound, best[1].bound)
        best = (search, attack, confirmed) if best is None or confirmed else best
        best = best[0], best[1]._replace(bound=bound), best[2]
    assert best is not None
    return best


def _attack(
    search: AuditSearch, threat: AuditThreat, notes: list[str]
) -> tuple[ChosenMoves, Confirmed | None]:
    attack = threat.attack(search)
    confirmed = _confirm(search, threat, attack, notes)
    if confirmed is None and attack.chosen is not None:
        # Rounding, or an unseeded estimator, undid it. Aim further, and keep the bound as it is.
        beyond = replace(search.goal, precision=max(_WIDER_MARGIN, 5 * search.goal.precision))
        attack = threat.attack(replace(search, goal=beyond))._replace(bound=attack.bound, is_worst=False)
        confirmed = _confirm(search, threat, attack, notes)
    return attack, confirmed


def _confirm(
    search: AuditSearch, threat: AuditThreat, attack: ChosenMoves, notes: list[str]
) -> Confirmed | None:
    """Refit the user's own model on the attacked table. Half of the margin may be lost to rounding."""
    if attack.chosen is None:
        return None
    model, goal = search.model, search.goal
    table, used, changed = threat.apply(attack.moves, attack.chosen)
    try:
        after, remarks = model.estimate(
            table[model.table.columns].iloc[used].infer_objects().reset_index(drop=True)
        )
    except NoResponseError as error:
        notes.append(f"An attack was found, but does not count. {error}")
        return None
    if not goal.slack(after, after.half_width) * goal.scale <= goal.margin / 2:
        notes.append(
            f"An attack was found, but {model.engine} does not confirm it: it gives {after.describe()}."
        )
        return None
    notes += [f"After the attack: {remark}" for remark in remarks if remark not in notes]
    return Confirmed(table, changed, after)
