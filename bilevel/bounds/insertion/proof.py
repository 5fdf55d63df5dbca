"""Read a problem with inserted rows, and bound its training loss or its convex risk."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import cvxpy as cp
import numpy as np

from bilevel import solvers
from bilevel.arrays import Array, Point, flatten, unflatten
from bilevel.bounds.base import Bound, Certificate, Obstacle, Request, checked_data, obstacle_to
from bilevel.bounds.insertion.objective import Insertion, Option
from bilevel.bounds.insertion.regions import RowRegion, row_regions
from bilevel.expressions.regions import read_box
from bilevel.expressions.rewriting import freeze_parameters, substitute, walk
from bilevel.expressions.terms import split_terms
from bilevel.expressions.values import dense, value_at
from bilevel.followers.argmin.attributes import box_constraints
from bilevel.followers.learners import Learner, as_learner, losses
from bilevel.modelling.form import Form

#: By default and if thorough: the most entries in the new rows, and in clean rows that go to a solver.
_MOST_NEW, _MOST_SOLVED = (20_000, 10**6), (200_000, 10**7)
#: By default and if thorough: the most different regions, each of which costs two solves.
_MOST_REGIONS = 64, 2000


def most_training_loss(
    learner: Learner, regions: Sequence[tuple[Any, cp.Expression, list[cp.Constraint]]], count: int
) -> float | None:
    """Return a bound on the mean loss of the learner's rows after any `count` more are inserted, or None.

    Args:
        learner: On constant data.
        regions: For each place that a row may take: its label, its features as an affine vector, and convex
            constraints. A regression's label may be an affine scalar too.
    """
    try:
        _require_plain(learner)
    except Obstacle:
        return None
    places, options = [], []
    for label, x, constraints in regions:
        is_shift = learner.row_loss.is_residual
        if isinstance(label, cp.Expression) and not is_shift:
            return None
        row = cp.hstack([x, cp.reshape(label if is_shift else 0.0, (1,), order="C")])
        options.append(Option(0, len(places), 0.0 if is_shift else learner.encode([label])[0]))
        places += row_regions(cp.vstack([row]), constraints)
    X, y, weights = learner.data({})
    insertion = _insertion(learner, X, y, weights, weights.sum() + count, places, options, np.array([count]))
    fitted = learner.fit_arrays(X, y, weights).theta
    most = _lowest_ceiling(insertion, 0.5, fitted, Request())[0]
    return most / weights.sum() if most < np.inf else None


def read(form: Form) -> tuple[Learner, Array, Point]:
    """Return the learner, which of its rows the leader moves, and a point that gives the others."""
    if len(form.followers) != 1 or (learner := as_learner(form.followers[0])) is None:
        raise Obstacle("it needs exactly one follower, a learner")
    _require_plain(learner)
    if learner.sample_weight.variables or not learner.X.variables:
        raise Obstacle("the leader does not choose the features of some rows, or chooses weights too")
    if learner.y.variables and not (learner.row_loss.is_residual or learner.row_loss.is_classification):
        raise Obstacle("the loss is not known to be convex in the response")
    free = {v: np.broadcast_to(np.not_equal(*box), v.shape) for v, box in form.region.boxes.items()}
    if sum(map(np.count_nonzero, free.values())) > _MOST_NEW[1]:
        raise Obstacle("the leader has too many entries")
    rng, is_new = np.random.default_rng(0), np.zeros(learner.X.shape[0], dtype=bool)
    direction = {variable: mask * rng.uniform(1, 2, variable.shape) for variable, mask in free.items()}
    for source in (source for source in (learner.X, learner.y) if source.variables):
        is_new |= dense(source.current_map().push(direction)).reshape(len(is_new), -1).any(axis=1)
    if not 0 < is_new.sum() <= len(is_new) / 2:
        raise Obstacle("the leader moves no rows, or most of them")
    return learner, is_new, {v: np.where(mask, 0.0, form.region.boxes[v].lower) for v, mask in free.items()}


def _require_plain(learner: Learner) -> None:
    if not learner.row_loss.facts.is_nonnegative or learner.coef.ndim > 1:
        raise Obstacle("the loss is not known to be at least 0, or has several scores a row")
    if learner.strength.variables or learner.scaler or learner.penalty.l2 is None:
        raise Obstacle("the penalty is not a constant mix of ℓ1 and squared ℓ2 norms")


def prove(form: Form, request: Request) -> Certificate | None:
    """Bound the training loss, or else a convex risk; or show that the goals are out of reach."""
    learner, is_new, point = read(form)
    X, y, weights = (source.value(point) for source in learner.sources)
    y = y if learner.y.constant is not None or learner.y.variables else learner.encode(y)
    clean, incumbent = (X[~is_new], y[~is_new], weights[~is_new]), request.incumbent
    factor = _factor_of_training_loss(form, learner, *clean)
    is_convex = bool(form.risk_terms) and all(
        term.is_convex and not form.involves_leader(term.expression) for term in form.risk_terms
    )
    may_solve = clean[0].size <= _MOST_SOLVED[request.thorough] and (
        is_convex or (form.goals and incumbent is None)
    )
    if not (factor or may_solve) or X[is_new].size > _MOST_NEW[request.thorough]:
        return None
    regions, options, totals = _read_regions(form, learner, is_new, y, weights)
    if len(regions) > _MOST_REGIONS[request.thorough]:
        return None
    insertion = _insertion(learner, *clean, weights.sum(), regions, options, totals)
    fitted = flatten(incumbent.solution, form.model_variables) if incumbent else None
    effort = replace(
        form, objective=sum((t.scaled() for t in form.effort_terms), cp.Constant(form.constant))
    ).floor
    found = _by_solver(form, insertion, fitted, effort, is_convex, request) if may_solve else None
    if found is not None or not factor:
        return found
    most, theta, witnesses = _lowest_ceiling(insertion, 0.5, fitted, request)
    if not effort - factor * most > -np.inf:
        return None
    data = {
        "loss": learner.row_loss.facts.name,
        "classes": learner.classes,
        "sample_weight": insertion.weights,
        "l1": insertion.l1,
        "l2": insertion.l2,
        "scales": insertion.scales,
        "fit_intercept": insertion.has_intercept,
        "options": np.array(options),
        "group_weights": totals,
        "offset": effort,
        "factor": factor,
        "multipliers_model": theta,
    }
    for place, (region, witness) in enumerate(zip(regions, witnesses, strict=True)):
        data |= {f"region{place}_{name}": part for name, part in region.to_data().items()}
        data[f"multipliers_region{place}"] = witness
    name = BOUND.name if data["loss"] else "inserted rows, for a loss that cannot be saved"
    return Certificate(
        name, "a model that no inserted rows can hurt by more", effort - factor * most, form.sense, data
    )


def check(certificate: Certificate, X: Any, y: Any) -> float:
    """Return the lower bound on offset - factor L, for the clean rows alone."""
    data, weights = certificate.data, certificate.sample_weight
    X, y = checked_data(X, y, (len(weights), len(certificate.scales) - 1), certificate.classes)
    options = [Option(int(group), int(place), label) for group, place, label in certificate.options]
    places = range(1 + max(option.region for option in options))
    regions = [
        RowRegion.from_data({name.removeprefix(f"region{place}_"): part for name, part in data.items()})
        for place in places
    ]
    penalty = (data[name] for name in ("l1", "l2", "scales", "fit_intercept"))
    insertion = Insertion(
        losses.named(data["loss"]), X, y, weights, *penalty, regions, options, data["group_weights"]
    )
    witnesses = [data[f"multipliers_region{place}"] for place in places]
    return float(
        data["offset"] - data["factor"] * insertion.ceiling(data["multipliers_model"], witnesses, 0.5)
    )


def _insertion(learner: Learner, X: Array, y: Array, weights: Array, total: float, *new: Any) -> Insertion:
    """`total` is the weight of all the rows, old and new."""
    strength, penalty = learner.alpha * (total if learner.is_mean else 1.0), learner.penalty
    scales = np.append(np.ones(X.shape[1]), 1 / (learner.intercept_scaling or np.inf))
    l1, l2 = strength * penalty.l1, strength * (penalty.l2 or 0.0)
    return Insertion(learner.row_loss, X, y, np.array(weights), l1, l2, scales, learner.fit_intercept, *new)


def _read_regions(
    form: Form, learner: Learner, is_new: Array, y: Array, weights: Array
) -> tuple[list[RowRegion], list[Option], Array]:
    """Return the different regions, the options and the groups' weights, from the convex limits."""
    copies = {variable: cp.Variable(variable.shape) for variable in form.leaders}
    limits = [
        freeze_parameters(substitute(limit, copies))
        for limit in form.limits
        if limit.variables() and not read_box(limit)
    ]
    limits = [limit for limit in limits if limit.is_dcp()]
    limits += [limit for v, box in form.region.boxes.items() for limit in box_constraints(copies[v], *box)]
    rows, is_shift = np.flatnonzero(is_new), learner.row_loss.is_residual
    shifts = (
        cp.reshape(learner.y.expression[rows], (-1, 1), order="C") if is_shift else np.zeros((len(rows), 1))
    )
    matrix = freeze_parameters(substitute(cp.hstack([learner.X.expression[rows], shifts]), copies))
    totals: dict[tuple[RowRegion, tuple[float, ...]], float] = {}
    for row, region in zip(rows, row_regions(matrix, limits), strict=True):
        labels = (0.0,) if is_shift else (-1.0, 1.0) if learner.y.variables else (y[row],)
        totals[region, labels] = totals.get((region, labels), 0.0) + weights[row]
    regions = list(dict.fromkeys(region for region, _ in totals))
    options = [
        Option(k, regions.index(region), label)
        for k, (region, labels) in enumerate(totals)
        for label in labels
    ]
    return regions, options, np.array(list(totals.values()))


def _lowest_ceiling(
    insertion: Insertion, share: float, fitted: Array | None, request: Request
) -> tuple[float, Array, list[Array]]:
    """Return the ceiling, θ' and the witnesses: for the best θ' if it is found, and else for a fit."""
    most, theta, witnesses = np.inf, np.zeros(len(insertion.scales)), []
    for candidate in (insertion.best_model(share, request.seconds_left), fitted):
        if candidate is not None and most == np.inf:
            theta, witnesses = candidate, insertion.witnesses(candidate, request.seconds_left)
            most = insertion.ceiling(theta, witnesses, share)
    return most, theta, witnesses


def _by_solver(
    form: Form, insertion: Insertion, fitted: Array | None, effort: float, is_convex: bool, request: Request
) -> Certificate | None:
    """Minimise the risk, if it is convex, over the models that meet the convex goals and the ceiling."""
    most, other, _ = _lowest_ceiling(insertion, 1.0, fitted, request)
    if most == np.inf:
        return None
    theta = cp.Variable(len(other))
    model = dict(zip(form.model_variables, (theta[:-1], theta[-1]), strict=True))
    goals = [
        freeze_parameters(substitute(goal, model)) for goal in form.goals if not form.involves_leader(goal)
    ]
    risk = sum(freeze_parameters(substitute(term.scaled(), model)) for term in form.risk_terms if is_convex)
    distance = insertion.l2 / 2 * cp.sum_squares(cp.multiply(insertion.scales, theta - other))
    limits = [insertion.objective(theta) + distance <= most] + [theta[-1] == 0] * (
        not insertion.has_intercept
    )
    problem = cp.Problem(cp.Minimize(risk), limits + [goal for goal in goals if goal.is_dcp()])
    if not problem.is_dcp():
        return None
    outcome = solvers.solve(problem, seconds=request.seconds_left, prove=is_convex)
    bound = (
        np.inf
        if outcome.status == solvers.Verdict.INFEASIBLE
        else effort + outcome.bound
        if is_convex
        else -np.inf
    )
    proof = "a solver's checked search of the models that inserted rows can bring about"
    return Certificate("inserted rows, by a solver", proof, bound, form.sense) if bound > -np.inf else None


def _factor_of_training_loss(form: Form, learner: Learner, X: Array, y: Array, weights: Array) -> float:
    """Return a > 0 with risk ≥ -a L, if the risk is a negative multiple of the clean rows' loss; else 0."""
    own = split_terms(learner.row_loss.mean(X, y, learner.coef, learner.intercept))[0]
    if len(form.risk_terms) != 1 or len(own) != 1 or form.risk_terms[0].weight >= 0 or weights.min() <= 0:
        return 0.0
    (weight, theirs), (own_weight, ours) = form.risk_terms[0], own[0]

    def is_same(a: cp.Expression, b: cp.Expression) -> bool:
        if isinstance(a, cp.Constant) and isinstance(b, cp.Constant):
            return np.array_equal(dense(a.value), dense(b.value))
        return (
            type(a) is type(b)
            and a.shape == b.shape
            and len(a.args) == len(b.args)
            and (bool(a.args) or a is b)
        )

    if not all(map(is_same, walk(theirs), walk(ours))):
        return 0.0
    # Equal trees can still differ in an atom's setting, such as Huber's threshold; their values then do.
    sizes = np.append(np.abs(X).max(axis=0), 1.0)
    far = unflatten(
        10 * (1 + np.abs(y).max()) * np.cos(np.arange(len(sizes))) / np.maximum(sizes, 1e-300),
        form.model_variables,
    )
    with np.errstate(over="ignore"):
        is_equal = np.array_equal(value_at(theirs, far), value_at(ours, far))
    return -weight / (own_weight * len(y) * weights.min()) if is_equal else 0.0


BOUND = Bound("inserted rows", obstacle_to(read), prove, check)
