"""A check of a learner, for whoever writes a loss or a penalty."""

from collections.abc import Callable
from typing import Any

import cvxpy as cp
import numpy as np
from scipy.optimize import minimize

from bilevel import solvers
from bilevel.arrays import Array
from bilevel.errors import InputError
from bilevel.expressions.elementwise import NumericFunction
from bilevel.expressions.values import value_at
from bilevel.followers.learners import Learner, as_learner
from bilevel.followers.learners.data import Data, by_row
from bilevel.followers.learners.losses import Loss, named, score_expression
from bilevel.followers.learners.penalties import Penalty

__all__ = ["check_learner"]

#: The step of a finite difference, and the relative error that it and rounding may leave.
_STEP, _TOLERANCE = 1e-6, 1e-4


def check_learner(learner: Learner | Callable[[Array, Array], Learner], *, seed: int = 0) -> None:
    """Check a learner's loss, penalty and settings on seeded data.

    It compares each derivative with finite differences, each cvxpy form with its NumPy form, each of the
    loss's `facts` with samples, and the fit with a general solver's and with the KKT system.

    Args:
        learner: A learner, or a function of (X, y) that returns one, such as `bl.SVM`.
        seed: That of the samples.

    Raises:
        AssertionError: A check failed; the message says which.
    """
    rng = np.random.default_rng(seed)
    given: Any = learner(rng.normal(size=(4, 1)), np.arange(4) % 2) if callable(learner) else learner
    if (model := as_learner(given)) is None:
        raise InputError(
            f"learner is a {type(given).__name__}. Pass a bl.Learner, or a function that makes one."
        )
    data = _sample(model, rng)
    _check_loss(model.row_loss, model.intercept.shape, data.y, rng)
    _check_penalty(model.penalty, rng)
    _check_fit(model, data)
    _check_derivatives(model, data, rng)


def _sample(model: Learner, rng: np.random.Generator, n: int = 60, d: int = 3) -> Data:
    """Return data so noisy that a fit exists without a penalty."""
    X, loss = rng.normal(size=(n, d)) * [0.5, 1, 2] + [1, 0, -1], model.row_loss
    signal = X @ [1.0, -0.5, 0.0] + rng.normal(size=n)
    (least, most), y = loss.label_range, signal
    if model.classes is not None:
        count = max(len(model.classes), 2)
        places: Array = np.argsort(np.argsort(signal)) * count // n
        y = places if count > 2 else 2.0 * places - 1
    elif least > -np.inf and most < np.inf:
        y = np.interp(signal, (signal.min() - 1, signal.max() + 1), (least, most))
    elif least > -np.inf or most < np.inf:
        y = least + np.exp(signal / 2) if least > -np.inf else most - np.exp(signal / 2)
    return Data(X, y, rng.uniform(0.5, 2, n))


def _check_loss(loss: Loss, outputs: tuple[int, ...], labels: Array, rng: np.random.Generator) -> None:
    name, y = type(loss).__name__, np.tile(labels, 30)
    f = by_row(np.repeat([0.3, 2, 8], len(y) // 3), rng.normal(size=(len(y), *outputs)))
    along = rng.normal(size=f.shape) if outputs else np.ones(len(y))
    value, slope, curvature = loss.value(f, y), loss.derivative(f, y), loss.curvature(f, y)
    _require_slope(
        f"{name}'s derivative",
        (slope * along).reshape(len(y), -1).sum(axis=1),
        lambda t: loss.value(f + t * along, y),
    )
    curved = np.einsum("ikl,il->ik", curvature, along) if outputs else curvature
    _require_slope(f"{name}'s curvature", curved, lambda t: loss.derivative(f + t * along, y))
    _require((curved * along).reshape(len(y), -1).sum(axis=1).min() > -1e-9, f"{name} is not convex.")
    _require_close(f"{name}'s cvxpy form", value_at(loss.expression(cp.Constant(f), y), {}), value)
    if not loss.has_kinks:
        stated = loss.derivative_expression(cp.Constant(f), cp.Constant(y))
        _require_close(f"The cvxpy form of {name}'s derivative", value_at(stated, {}), slope)
    if not outputs:
        mixed = 0.6 * y if loss.is_classification else y
        _require_slope(
            f"{name}'s label_derivative",
            loss.label_derivative(f, mixed),
            lambda t: loss.derivative(f, mixed + t),
        )
        if loss.is_classification:
            _require_close(
                f"{name} at a fractional label", loss.value(f, mixed), 0.8 * value + 0.2 * loss.value(f, -y)
            )
        _check_facts(loss, f, y, rng)
        if not loss.has_kinks:
            _check_continuity(loss, y[0])
    _require(not loss.facts.is_nonnegative or value.min() >= -1e-12, f"{name} is not nonnegative.")


def _check_continuity(loss: Loss, label: float) -> None:
    """Look for a jump in ℓ', which random points miss, and which Newton's method cannot fit."""
    f, step = np.linspace(-10, 10, 20_000, retstep=True)
    y = np.full(len(f), label)
    rises, curvature = np.diff(loss.derivative(f, y)), loss.curvature(f, y)
    jumps = rises - 2 * step * np.maximum(curvature[1:], curvature[:-1])
    _require(
        jumps.max() <= 1e-9,
        f"{type(loss).__name__}'s derivative jumps near f = {f[jumps.argmax()]:.2f}, y = {label:g}. "
        "Round off the kink, or write the learner as a bl.Argmin.",
    )


def _check_facts(loss: Loss, f: Array, y: Array, rng: np.random.Generator) -> None:
    facts, slope, curvature = loss.facts, loss.derivative(f, y), loss.curvature(f, y)
    # A wide step also sees a jump in ℓ″, which no bound on the next derivative allows.
    step = 0.05
    further = loss.curvature(f + step, y)
    c = 0 * f if loss.is_classification else y + 3 * rng.normal(size=len(y))
    third = np.abs(further - curvature) / step
    limits = {
        "self_concordance": (third, np.maximum(curvature, further)),
        "decrease_share": (slope * (c - f), loss.value(c, y)),
    }
    for fact, (seen, unit) in limits.items():
        if (stated := getattr(facts, fact)) is not None:
            worst = np.argmax(seen - stated * unit)
            _require(
                (seen <= stated * unit * (1 + 1e-9) + 1e-9).all(),
                f"{type(loss).__name__}'s {fact} = {stated:g} fails at f = {f[worst]:g}, y = {y[worst]:g}.",
            )
    if facts.name is not None:
        _require_close(
            f"The loss whose name is {facts.name!r}", named(facts.name).value(f, y), loss.value(f, y)
        )
    if facts.is_least_at_label:
        is_beyond = loss.is_classification & (y * f > 1)
        holds = np.where(is_beyond, slope * (f - y) >= 0, slope * (f - y) > 0)
        _require(holds.all(), f"{type(loss).__name__}'s is_least_at_label is false.")


def _check_penalty(penalty: Penalty, rng: np.random.Generator) -> None:
    name, w = type(penalty).__name__, rng.normal(size=200) * np.geomspace(0.01, 10, 200)
    _require_slope(f"{name}'s derivative", penalty.derivative(w), lambda t: penalty.value(w + t))
    _require_slope(f"{name}'s curvature", penalty.curvature(w), lambda t: penalty.derivative(w + t))
    _require(penalty.curvature(w).min() >= 0, f"{name} is not convex.")
    stated = penalty.derivative_expression(cp.Constant(w))
    _require_close(f"The cvxpy form of {name}'s derivative", value_at(stated, {}), penalty.derivative(w))
    if penalty.l2 is not None:
        _require_close(f"{name}'s l2", penalty.l2 * w, penalty.derivative(w))


def _strength(model: Learner) -> float:
    """Return the learner's `alpha`, or some value for one that is a variable."""
    return 0.1 if model.strength.variables else model.alpha


def _on_data(model: Learner, X: Any, y: Any, weights: Any, alpha: Any) -> Learner:
    """Return a learner with the same settings on other data."""
    return Learner(
        X,
        y,
        loss=model.row_loss,
        penalty=model.penalty,
        alpha=alpha,
        mean=model.is_mean,
        fit_intercept=model.fit_intercept,
        intercept_scaling=model.intercept_scaling,
        standardise=model.scaler._replace(class_factors=1.0) if model.scaler else False,
        sample_weight=weights,
    )


def _penalty_expression(penalty: Penalty, w: cp.Expression) -> cp.Expression:
    if penalty.l2 is None:
        smooth = cp.sum(NumericFunction("p", penalty.value, [penalty.derivative], w))
    else:
        smooth = penalty.l2 / 2 * cp.sum_squares(w)
    return smooth + penalty.l1 * cp.sum(cp.abs(w))


def _check_fit(model: Learner, data: Data) -> None:
    """Minimise the objective as `Learner` documents it, in the standardised columns."""
    X, y, weights = data
    learner = _on_data(model, X, y, weights, _strength(model))
    fit, scaler, h = learner.fit(), model.scaler, model.intercept_scaling
    mean = np.average(X, axis=0, weights=weights)
    shift = mean if scaler and scaler.with_mean else 0 * mean
    spread = (
        np.sqrt(np.average((X - mean) ** 2, axis=0, weights=weights)) if scaler and scaler.with_std else 1.0
    )
    w, b = cp.Variable(learner.coef.shape), cp.Variable(learner.intercept.shape)
    scores = score_expression((X - shift) / spread, w, b if model.fit_intercept else 0 * b)
    objective = weights @ model.row_loss.expression(scores, y) / (weights.sum() if model.is_mean else 1)
    for part in (w, b / h) if h else (w,):
        objective += learner.alpha * _penalty_expression(model.penalty, part)
    ours = {w: fit.coef * spread, b: np.asarray(fit.intercept + fit.coef @ shift)}
    if objective.is_convex():
        outcome = solvers.solve(cp.Problem(cp.Minimize(objective)), accuracy=1e-8)
        _require(outcome.is_solved, f"cvxpy finds no minimiser of the objective: {outcome.reason}")
        best = float(objective.value)
    else:

        def value(flat: Array) -> float:
            return float(
                value_at(objective, {w: flat[: w.size].reshape(w.shape), b: flat[w.size :].reshape(b.shape)})
            )

        best = minimize(value, np.zeros(w.size + b.size), method="SLSQP", tol=1e-10).fun
    reached = float(value_at(objective, ours))
    _require(
        reached <= best + 1e-7 * abs(best),
        f"The fit's objective is {reached:.10g}, and a solver's {best:.10g}.",
    )
    rows = learner.loss(X, y)
    fitted = {learner.coef: fit.coef, learner.intercept: np.asarray(fit.intercept)}
    _require_close(
        "The mean loss", value_at(rows, fitted), model.row_loss.value(fit.decision_function(X), y).mean()
    )


def _check_derivatives(model: Learner, data: Data, rng: np.random.Generator) -> None:
    X, y, weights, alpha = (cp.Variable(np.shape(part)) for part in (*data, 0.0))
    point = {X: data.X, weights: data.weights}
    if not model.intercept.shape:
        point[y] = 0.9 * data.y if model.row_loss.is_classification else data.y
    if strength := _strength(model):
        point[alpha] = np.array(strength)
    learner = _on_data(model, X, y if y in point else data.y, weights, alpha if strength else 0.0)
    response = learner.respond(point)
    for variable, part in ((X, "X"), (y, "y"), (weights, "sample_weight"), (alpha, "alpha")):
        if variable not in point:
            continue
        move = rng.normal(size=variable.shape) * (strength if variable is alpha else 1.0)
        up, down = (
            learner.respond(point | {variable: point[variable] + t * move}).theta for t in (_STEP, -_STEP)
        )
        pushed, cotangent = response.push({variable: move}), rng.normal(size=len(up))
        _require_close(f"The fit's derivative in {part}", pushed, (up - down) / (2 * _STEP))
        _require_close(
            f"The fit's gradient in {part}",
            np.vdot(response.pull(cotangent)[variable], move),
            cotangent @ pushed,
        )
    system = learner.kkt()
    _require(
        max(system.residuals(point).values()) < 1e-6,
        f"The fit misses its KKT system: {system.residuals(point)}.",
    )
    off = {variable: value + 1e-2 for variable, value in response.values.items()}
    _require(
        max(system.residuals(point | off).values()) > 1e-5, "The KKT system also holds away from the fit."
    )


def _require(holds: Any, message: str) -> None:
    if not holds:
        raise AssertionError(message)


def _is_close(stated: Array, expected: Array) -> Array:
    return np.asarray(np.abs(stated - expected) <= _TOLERANCE * (1 + np.abs(expected)))


def _require_close(what: str, stated: Any, expected: Any) -> None:
    stated, expected = np.asarray(stated), np.asarray(expected)
    _require(stated.shape == expected.shape, f"{what} has shape {stated.shape}, not {expected.shape}.")
    worst = np.argmin(is_close := _is_close(stated, expected))
    _require(
        is_close.all(), f"{what} gives {stated.flat[worst]:.8g} where {expected.flat[worst]:.8g} is expected."
    )


def _require_slope(what: str, stated: Array, function: Callable[[float], Array]) -> None:
    """Compare with the difference on either side, since a sample may lie beside a kink."""
    here = function(0.0)
    right, left = ((function(step) - here) / step for step in (_STEP, -_STEP))
    _require(np.shape(stated) == here.shape, f"{what} has shape {np.shape(stated)}, not {here.shape}.")
    is_rounding = np.abs(stated - right) <= 1e-14 * np.abs(here) / _STEP
    _require_close(what, stated, np.where(is_rounding | _is_close(stated, left), stated, right))
