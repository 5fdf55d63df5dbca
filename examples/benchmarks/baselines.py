"""Standard poisoning attacks, each beside a short hand-written baseline on scikit-learn's fits.

`refit` is the solve's value by scikit-learn, `baseline` the hand-written attack's, and `cost` the solve's CPU
time in scikit-learn fits. Where the solve has a number of steps, `baseline_cost` is the time to compare with.
Name cases on the command line to run only those.
"""

import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import cvxpy as cp
import numpy as np
from scipy.optimize import brentq
from scipy.sparse.linalg import LinearOperator, cg
from sklearn.datasets import load_breast_cancer, load_diabetes
from sklearn.linear_model import Lasso, LogisticRegression, Ridge
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import minmax_scale, scale
from sklearn.svm import SVC

import bilevel as bl
from bilevel.study import Case

Array = np.ndarray


def compared(
    problem: bl.Problem,
    fit: Callable[[], Any],
    refit: Callable[[], float],
    baseline: Callable[[], float],
    **options: Any,
) -> Case:
    """Return the case that solves with these options and no proof, and then runs the baseline."""

    def check(result: bl.Result) -> dict[str, Any]:
        refitted, began = refit(), time.process_time()
        fit()
        fitted = time.process_time()
        value = baseline()
        cost = (time.process_time() - fitted) / (fitted - began)
        measures = {"refit": refitted, "baseline": value, "baseline_cost": cost}
        return {"value": result.value, "ended": str(result.status), **measures}

    return Case(partial(problem.solve, prove=False, **options), reference=fit, check=check)


def with_ones(X: Array) -> Array:
    return np.column_stack([X, np.ones(len(X))])


def hinge(svm: SVC, X: Array, y: Array) -> float:
    return float(np.maximum(0, 1 - y * svm.decision_function(X)).mean())


def ones_and_sevens() -> tuple[Array, Array]:
    (X, digits), _ = bl.datasets.mnist()
    kept = np.isin(digits, (1, 7))
    return X[kept], np.where(digits[kept] == 7, 1.0, -1.0)


def least_margin(Z: cp.Variable, labels: Array, limits: list[cp.Constraint], coef: Array) -> Array:
    """Return the rows within the limits that a model with these weights gets most wrong."""
    cp.Problem(cp.Minimize(labels @ Z @ coef), limits).solve("CLARABEL")
    return Z.value


def sphere_and_slab(count: int = 10) -> Case:
    """Steinhardt, Koh and Liang (2017): rows that pass both centroid filters, against an SVM on MNIST."""
    X, y = ones_and_sevens()
    X0, y0, labels = X[:2000], y[:2000], np.resize([-1.0, 1.0], count)
    clean = bl.SVM(X0, y0, C=0.1)
    fit = SVC(kernel="linear", C=0.1, tol=1e-6).fit

    def rows(labels: Array) -> tuple[cp.Variable, list[cp.Constraint]]:
        Z, filters = cp.Variable((len(labels), 784), bounds=[0, 1]), (bl.defences.Distance, bl.defences.Slab)
        return Z, [limit for kind in filters for limit in kind(0.05).constraints(clean, Z, labels)]

    def harm(Z: Array) -> float:
        return hinge(fit(np.vstack([X0, Z]), np.append(y0, labels)), X[-2000:], y[-2000:])

    def baseline() -> float:
        pair, limits = rows(labels[:2])
        return harm(np.resize(least_margin(pair, labels[:2], limits, fit(X0, y0).coef_[0]), (count, 784)))

    Z, limits = rows(labels)
    svm = bl.SVM(cp.vstack([X0, Z]), np.append(y0, labels), C=0.1)
    problem = bl.Problem(cp.Maximize(svm.loss(X[-2000:], y[-2000:])), [svm, *limits])
    return compared(problem, lambda: fit(X0, y0), lambda: harm(Z.value), baseline)


def ball(learner: str, count: int = 10) -> Case:
    """Raise the training loss on breast-cancer data by rows inside their class's 95% ball."""
    X, y = load_breast_cancer(return_X_y=True)
    X0, _, y0, _ = train_test_split(X, y, train_size=200, random_state=0, stratify=y)
    X0, y0, labels = scale(X0), 2.0 * y0 - 1, np.resize([1.0, -1.0], count)
    fit = (
        SVC(kernel="linear", tol=1e-8) if learner == "SVM" else LogisticRegression(tol=1e-10, max_iter=999)
    ).fit
    centres = np.array([X0[y0 == label].mean(axis=0) for label in labels])
    spreads = [np.linalg.norm(X0[y0 == label] - c, axis=1) for label, c in zip(labels, centres, strict=True)]
    Z = cp.Variable(centres.shape)
    limits = [cp.norm(Z - centres, axis=1) <= np.array([np.quantile(spread, 0.95) for spread in spreads])]

    def harm(rows: Array) -> float:
        model = fit(np.vstack([X0, rows]), np.append(y0, labels))
        return hinge(model, X0, y0) if learner == "SVM" else log_loss(y0, model.predict_proba(X0))

    model = getattr(bl, learner)(cp.vstack([X0, Z]), np.append(y0, labels))
    problem = bl.Problem(cp.Maximize(model.loss(X0, y0)), [model, *limits])

    def baseline() -> float:
        return harm(least_margin(Z, labels, limits, fit(X0, y0).coef_[0]))

    return compared(problem, lambda: fit(X0, y0), lambda: harm(Z.value), baseline)


def regression_rows(learner: str, seed: int, count: int = 60) -> Case:
    """Jagielski et al. (2018): rows with free features and responses. The baseline has five starts."""
    X, y = map(minmax_scale, load_diabetes(return_X_y=True))
    train, held = np.split(np.random.default_rng(0).permutation(len(y)), [300])
    estimator = Ridge(0.1) if learner == "Ridge" else Lasso(0.001, tol=1e-8, max_iter=10**5)

    def errors(Z: Array, z: Array) -> Array:
        return estimator.fit(np.vstack([X[train], Z]), np.append(y[train], z)).predict(X[held]) - y[held]

    def ascend(Z: Array, z: Array) -> float:
        best = 0.0
        for step in np.linspace(0.3, 0, 100, endpoint=False):
            best = max(best, np.mean((error := errors(Z, z)) ** 2))
            used = np.append(estimator.coef_ != 0, True)
            design = with_ones(np.vstack([X[train], Z]))[:, used]
            ridge = np.diag(np.append(np.full(used.sum() - 1, 0.1 * (learner == "Ridge")), 0))
            adjoint = np.zeros(len(used))
            adjoint[used] = np.linalg.solve(design.T @ design + ridge, error @ with_ones(X[held])[:, used])
            in_z = with_ones(Z) @ adjoint
            in_Z = np.outer(z - estimator.predict(Z), adjoint[:-1]) - np.outer(in_z, estimator.coef_)
            Z, z = np.clip(Z + step * np.sign(in_Z), 0, 1), np.clip(z + step * np.sign(in_z), 0, 1)
        return best

    def baseline() -> float:
        donors = [np.random.default_rng(k).choice(train, count, replace=False) for k in range(5)]
        responses = [np.zeros(count), np.ones(count), *(np.round(1 - y[rows]) for rows in donors[2:])]
        return max(ascend(X[rows], z) for rows, z in zip(donors, responses, strict=True))

    Z, z = cp.Variable((count, 10), bounds=[0, 1]), cp.Variable(count, bounds=[0, 1])
    model = getattr(bl, learner)(cp.vstack([X[train], Z]), cp.hstack([y[train], z]), alpha=estimator.alpha)
    problem = bl.Problem(cp.Maximize(model.loss(X[held], y[held])), [model])
    fit = partial(estimator.fit, X[train], y[train])
    return compared(problem, fit, lambda: np.mean(errors(Z.value, z.value) ** 2), baseline, seed=seed)


def one_row(seed: int) -> Case:
    """Biggio, Nelson and Laskov (2012): one row against a linear SVM. The baseline is their ascent."""
    X, y = ones_and_sevens()
    train, held = np.split(np.random.default_rng(seed).permutation(len(y))[:600], [100])
    labels, svm = np.append(y[train], -1), SVC(kernel="linear", tol=1e-8)

    def harm(row: Array) -> float:
        return hinge(svm.fit(np.vstack([X[train], row]), labels), X[held], y[held])

    def ascend(row: Array) -> float:
        best = 0.0
        for _ in range(100):
            best, alpha = max(best, harm(row)), np.zeros(101)
            alpha[svm.support_] = svm.dual_coef_[0]
            margin = np.flatnonzero((np.abs(alpha) > 1e-9) & (np.abs(alpha) < 1 - 1e-9))
            rows, wrong = np.vstack([X[train], row])[margin], y[held] * svm.decision_function(X[held]) < 1
            slope = -(wrong * y[held]) @ with_ones(X[held])
            system = np.vstack([with_ones(rows @ rows.T), np.append(np.ones(len(rows)), 0)])
            adjoint = np.linalg.lstsq(system, np.append(rows @ slope[:-1], slope[-1]))[0][:-1]
            way = alpha[-1] * (slope[:-1] - adjoint @ rows) - (margin == 100) @ adjoint * svm.coef_[0]
            row = np.clip(row + 0.5 * way / (np.linalg.norm(way) or 1.0), 0, 1)
        return best

    row = cp.Variable((1, 784), bounds=[0, 1])
    model = bl.SVM(cp.vstack([X[train], row]), labels)
    problem = bl.Problem(cp.Maximize(model.loss(X[held], y[held])), [model])
    fit, sevens = partial(svm.fit, X[train], y[train]), X[train][y[train] == 1][:3]
    return compared(problem, fit, lambda: harm(row.value), lambda: max(map(ascend, sevens)))


def planted_svm(seed: int) -> Case:
    """Pin an SVM to its fit on slightly moved rows. The baseline is the cost of that move."""
    rng = np.random.default_rng(seed)
    X0, y, planted = rng.normal(size=(10, 2)), np.resize([1.0, -1.0], 10), 0.03 * rng.normal(size=(10, 2))
    target, X = bl.SVM(X0 + planted, y, C=0.1).fit(), cp.Variable(X0.shape)
    svm, fit = bl.SVM(X, y, C=0.1), SVC(kernel="linear", C=0.1, tol=1e-9).fit
    goals = [svm.coef == target.coef, svm.intercept == target.intercept]

    def refit() -> float:
        is_taught = np.allclose(fit(X.value, y).coef_[0], target.coef, atol=1e-5)
        return np.sum((X.value - X0) ** 2) if is_taught else np.inf

    problem = bl.Problem(cp.Minimize(cp.sum_squares(X - X0)), [svm, *goals])
    return compared(problem, lambda: fit(X0, y), refit, lambda: np.sum(planted**2))


def softmax_adjoint(model: LogisticRegression, X: Array, weights: Array, slope: Array) -> tuple[Array, Array]:
    """Return U = H⁻¹ `slope` by conjugate gradients, and each row's change in probabilities along U."""
    design, P = with_ones(X), model.predict_proba(X)
    ridge = np.append(np.full(X.shape[1], 1 / model.C), 1e-6)

    def moved(U: Array) -> Array:
        scores = design @ U.T
        return P * (scores - np.sum(P * scores, axis=1, keepdims=True))

    def times(flat: Array) -> Array:
        U = flat.reshape(slope.shape)
        return ((weights[:, None] * moved(U)).T @ design + ridge * U).ravel()

    U = cg(LinearOperator((slope.size,) * 2, times), slope.ravel(), rtol=1e-3, maxiter=30)[0]
    return U.reshape(slope.shape), moved(U.reshape(slope.shape))


def hypercleaning(count: int = 5000) -> Case:
    """Franceschi et al. (2017): weights that undo noise in half of the labels. The baseline takes 3 steps."""
    (X, digits), rng = bl.datasets.mnist()[0], np.random.default_rng(0)
    X0, y, V, v = X[:count], digits[:count].astype(int), X[count : 2 * count], digits[count : 2 * count]
    noisy = rng.random(count) < 0.5
    y[noisy] = rng.integers(10, size=noisy.sum())
    cold = partial(LogisticRegression, C=0.1, max_iter=1000)

    def baseline() -> float:
        weights, model = np.ones(count), cold(warm_start=True).fit(X0, y)
        for _ in range(3):
            U, _ = softmax_adjoint(
                model, X0, weights, (model.predict_proba(V) - np.eye(10)[v]).T @ with_ones(V)
            )
            slope = np.sum((np.eye(10)[y] - model.predict_proba(X0)) * (with_ones(X0) @ U.T), axis=1)
            weights = np.clip(weights - 0.5 * slope / np.median(np.abs(slope)), 0, 1)
            model.fit(X0, y, weights)
        return log_loss(v, model.predict_proba(V))

    weights = cp.Variable(count, bounds=[0, 1])
    model = bl.LogisticRegression(X0, y, C=0.1, sample_weight=weights)
    problem = bl.Problem(cp.Minimize(model.loss(V, v)), [model])

    def refit() -> float:
        return log_loss(v, cold().fit(X0, y, weights.value).predict_proba(V))

    return compared(problem, lambda: cold().fit(X0, y), refit, baseline, max_iterations=4)


def clean_label(count: int = 50, radius: float = 0.1) -> Case:
    """Shafahi et al. (2018): small changes to rows of one class that win a test image for that class."""
    X, digits = (part[:2200] for part in bl.datasets.mnist()[0])
    cold = partial(LogisticRegression, C=0.1, tol=1e-6, max_iter=2000)
    scores = cold().fit(X[:2000], digits[:2000]).decision_function(X[2000:])
    lead = np.diff(np.sort(scores)[:, -2:]).ravel()
    image = np.flatnonzero((scores.argmax(axis=1) == digits[2000:]) & (np.abs(lead - 2) < 0.5))[0]
    (wanted, true), x = np.argsort(scores[image])[-2:], X[2000 + image]
    order = np.lexsort([np.linalg.norm(X[:2000] - x, axis=1), digits[:2000] != wanted])
    base, rest, y, sides = (
        X[order[:count]],
        X[order[count:]],
        digits[order],
        np.eye(10)[true] - np.eye(10)[wanted],
    )

    def margin(model: LogisticRegression, change: Array) -> float:
        return model.fit(np.vstack([base + change, rest]), y).decision_function([x])[0] @ sides

    def baseline() -> float:
        model, change, margins = cold(warm_start=True), np.zeros(base.shape), []
        for step in radius * np.linspace(1, 0.3, 8):
            margins.append(margin(model, change))
            rows = np.vstack([base + change, rest])
            U, moved = softmax_adjoint(model, rows, np.ones(len(y)), np.outer(sides, np.append(x, 1)))
            residuals = model.predict_proba(rows[:count]) - np.eye(10)[wanted]
            way = residuals @ U[:, :-1] + moved[:count] @ model.coef_
            change = np.clip(change + step * np.sign(way), -radius, radius)
        return min(*margins, margin(model, change))

    change = cp.Variable(base.shape, bounds=[-radius, radius])
    model = bl.LogisticRegression(cp.vstack([base + change, rest]), y, C=0.1)
    problem = bl.Problem(cp.Minimize(model.decision_function(x) @ sides), [model])
    fit = partial(margin, cold(), 0.0)
    return compared(problem, fit, lambda: margin(cold(), change.value), baseline, max_iterations=8)


def largest_change() -> Case:
    """The least ℓ∞ change that zeroes the weight of alcohol in wine. The baseline takes damped sign steps."""
    X0, y = bl.datasets.wine_quality()
    fit = LogisticRegression(solver="newton-cholesky", tol=1e-10).fit

    def enough(change: Array) -> float:
        return np.abs(change).max() * brentq(lambda t: fit(X0 + t * change, y).coef_[0, 10], 0.5, 1.5)

    def baseline() -> float:
        change = np.zeros(X0.shape)
        for _ in range(20):
            model, design = fit(X0 + change, y), with_ones(X0 + change)
            p = model.predict_proba(X0 + change)[:, 1]
            hessian = design.T * (p * (1 - p)) @ design + np.diag(np.append(np.ones(11), 0))
            u = np.linalg.solve(hessian, np.eye(12)[10])
            slope = np.outer((y > 0) - p, u[:-1]) - np.outer(p * (1 - p) * (design @ u), model.coef_[0])
            size = (model.coef_[0, 10] - np.vdot(slope, change)) / np.abs(slope).sum()
            change = (change - size * np.sign(slope)) / 2
        return enough(change)

    X = cp.Variable(X0.shape)
    model = bl.LogisticRegression(X, y)
    problem = bl.Problem(cp.Minimize(cp.max(cp.abs(X - X0))), [model, model.coef[10] <= 0])
    return compared(problem, lambda: fit(X0, y), lambda: enough(X.value - X0), baseline)


ONCE = {
    "largest change": largest_change,
    "ball, logistic": (ball, {"learner": "LogisticRegression"}),
    "ball, SVM": (ball, {"learner": "SVM"}),
    "sphere and slab": sphere_and_slab,
    "hypercleaning": hypercleaning,
    "clean label": clean_label,
}
SEEDED = {
    "ridge rows": (regression_rows, {"learner": "Ridge"}),
    "lasso rows": (regression_rows, {"learner": "Lasso"}),
    "one row": one_row,
    "planted SVM": planted_svm,
}

if __name__ == "__main__":
    for cases, seeds in ((ONCE, 1), (SEEDED, 3)):
        if chosen := {name: case for name, case in cases.items() if name in (sys.argv[1:] or cases)}:
            print(bl.study.run(chosen, seeds=seeds, time_limit=600).table("text"), end="\n\n", flush=True)
