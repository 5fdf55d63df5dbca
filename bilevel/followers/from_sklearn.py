"""The learner that a scikit-learn estimator's settings define."""

from functools import partial
from typing import Any, NoReturn

import cvxpy as cp
import numpy as np

from bilevel.arrays import Array
from bilevel.errors import ModelError
from bilevel.extras import needs_extra
from bilevel.followers.learners import (
    OLS,
    SVM,
    ElasticNet,
    KernelRidge,
    KernelSVM,
    Lasso,
    Learner,
    LogisticRegression,
    Ridge,
    losses,
)
from bilevel.followers.learners.data import is_symbolic, read_number
from bilevel.followers.learners.labels import as_labels, read_labels
from bilevel.followers.learners.penalties import L1, L2
from bilevel.followers.learners.preprocessing import Scaler


def from_sklearn(estimator: Any, X: Any, y: Any, *, sample_weight: Any = None) -> Any:
    """Return the learner that minimises exactly what `estimator.fit(X, y, sample_weight)` does.

    The estimator need not be fitted, and is not changed. Settings of its numerical routine, such as `tol`,
    play no part: the learner converges. A pipeline's `StandardScaler` is refitted on the attacked data, in
    which a row counts by its sample weight. The learner's parameters are those of the columns of `X`.

    Raises:
        ModelError: A setting cannot be honoured; the message names it.
    """
    with needs_extra("audit"):
        from sklearn import kernel_ridge, linear_model, svm

    scaler, estimator = _split_pipeline(estimator)
    readers = {
        linear_model.LinearRegression: _least_squares,
        linear_model.Ridge: _least_squares,
        linear_model.Lasso: _least_squares,
        linear_model.ElasticNet: _least_squares,
        linear_model.PoissonRegressor: _poisson,
        linear_model.QuantileRegressor: _quantile,
        linear_model.LogisticRegression: _logistic,
        kernel_ridge.KernelRidge: _kernel_ridge,
        svm.SVC: _svc,
        svm.LinearSVC: _linear_svc,
    }
    if (reader := readers.get(type(estimator))) is None:
        _refuse_estimator(estimator, [kind.__name__ for kind in readers])
    settings = _EstimatorSettings(estimator)
    build = partial(reader, settings, X, y, fit_intercept=settings.get("fit_intercept", True))
    learner = build(sample_weight=sample_weight, standardise=scaler or False)
    if settings.get("class_weight") is None:
        return learner
    weights, is_balanced = learner.sample_weight, settings["class_weight"] == "balanced"
    if learner.y.constant is None or (is_balanced and weights.constant is None):
        settings.refuse("class_weight", "the weights change when rows are dropped or flipped. Use bl.audit")
    try:
        factors = class_factors(estimator, as_labels(y), weights.constant if is_balanced else None)
    except ValueError as error:
        settings.refuse("class_weight", str(error))
    if scaler is not None and not factors.all():
        settings.refuse("class_weight", "after a StandardScaler, every class needs a positive weight")
    standardise = False if scaler is None else scaler._replace(class_factors=factors)
    return build(sample_weight=cp.multiply(factors, weights.expression), standardise=standardise)


class _EstimatorSettings(dict[str, Any]):
    """An estimator's `get_params()`."""

    def __init__(self, estimator: Any) -> None:
        super().__init__(estimator.get_params())
        self.kind = type(estimator).__name__
        try:
            estimator._validate_params()
        except ValueError as error:
            raise ModelError(f"{error} For a cvxpy variable or parameter, use bl.Learner.") from None

    def refuse(self, name: str, reason: str) -> NoReturn:
        raise ModelError(f"Cannot honour {self.kind}({name}={self[name]!r}): {reason}.")

    def one_number(self, name: str) -> float:
        if np.size(self[name]) != 1:
            self.refuse(name, "a learner has one response. Pass one number")
        return read_number(np.ravel(self[name])[0], name, zero=True)

    def require_two_classes(self, y: Any) -> None:
        if (count := len(read_labels(y, None)[1])) > 2:
            raise ModelError(
                f"Cannot honour a multiclass {self.kind}: with {count} classes it fits several models. "
                "Keep two classes, or use LogisticRegression with its default solver."
            )


def _split_pipeline(estimator: Any) -> tuple[Scaler | None, Any]:
    """Return any scaler, and the last step."""
    from sklearn.pipeline import Pipeline
    from sklearn.preprocessing import StandardScaler

    scaler = None
    while isinstance(estimator, Pipeline):
        *head, (_, estimator) = estimator.steps
        for name, step in head:
            if type(step) is StandardScaler and scaler is None:
                scaler = Scaler(bool(step.with_mean), bool(step.with_std))
            elif step not in (None, "passthrough"):
                raise ModelError(
                    f"The Pipeline's step {name!r} ({type(step).__name__}) is refitted on the attacked data, "
                    "which a learner can express only for one StandardScaler. Use bl.audit, or pass the last "
                    "step alone."
                )
    return scaler, estimator


def _refuse_estimator(estimator: Any, supported: list[str]) -> NoReturn:
    name = getattr(estimator, "__name__", type(estimator).__name__)
    if name == "HuberRegressor":
        raise ModelError(
            "HuberRegressor also fits the scale of its threshold. For a fixed threshold M, "
            "use bl.Learner(X, y, loss=bl.losses.Huber(M))."
        )
    cause = (
        f"{name} chooses its settings again on the attacked data"
        if name.endswith("CV")
        else f"No learner matches {name}"
    )
    raise ModelError(f"{cause}. Pass an instance of one of {', '.join(supported)}.")


def _least_squares(settings: _EstimatorSettings, X: Any, y: Any, **options: Any) -> Learner:
    if settings["positive"]:
        settings.refuse("positive", "the learners have no sign constraints. Write it as a bl.Argmin")
    if (alpha := settings.one_number("alpha") if "alpha" in settings else 0) == 0:
        return OLS(X, y, **options)
    if settings.get("l1_ratio", 1) != 1:
        return ElasticNet(X, y, alpha, l1_ratio=settings["l1_ratio"], **options)
    return (Ridge if settings.kind == "Ridge" else Lasso)(X, y, alpha, **options)


def _poisson(settings: _EstimatorSettings, X: Any, y: Any, **options: Any) -> Learner:
    options |= {"alpha": settings["alpha"], "mean": True, "name": settings.kind}
    return Learner(X, y, loss=losses.Poisson(), penalty=L2(), **options)


def _quantile(settings: _EstimatorSettings, X: Any, y: Any, **options: Any) -> Learner:
    options |= {"alpha": settings["alpha"], "mean": True, "name": settings.kind}
    return Learner(X, y, loss=losses.Quantile(settings["quantile"]), penalty=L1(), **options)


def _logistic(settings: _EstimatorSettings, X: Any, y: Any, **options: Any) -> Learner:
    # As in scikit-learn, a `penalty` that is spelt out overrides `l1_ratio`.
    ratio = {"l1": 1.0, "l2": 0.0}.get(settings.get("penalty", ""), settings["l1_ratio"] or 0.0)
    if settings["solver"] == "liblinear":
        settings.require_two_classes(y)
        options["intercept_scaling"] = settings["intercept_scaling"]
    return LogisticRegression(X, y, _inverse_strength(settings), l1_ratio=ratio, **options)


def _svc(settings: _EstimatorSettings, X: Any, y: Any, **options: Any) -> Learner | KernelSVM:
    settings.require_two_classes(y)
    if settings["kernel"] == "linear":
        return SVM(X, y, settings["C"], **options)
    if settings["gamma"] == "scale" and settings["class_weight"] and is_symbolic(options["sample_weight"]):
        settings.refuse("gamma", "beside class_weight and variable weights, it must be a number")
    return KernelSVM(X, y, settings["C"], **_kernel(settings), **options)


def _kernel_ridge(settings: _EstimatorSettings, X: Any, y: Any, **options: Any) -> Learner | KernelRidge:
    alpha, options["fit_intercept"] = settings.one_number("alpha"), False
    if settings["kernel"] == "linear":
        return Ridge(X, y, alpha, **options)
    return KernelRidge(X, y, alpha, **_kernel(settings), **options)


def _kernel(settings: _EstimatorSettings) -> dict[str, Any]:
    if settings["kernel"] not in ("rbf", "poly", "polynomial"):
        settings.refuse("kernel", "only 'linear', 'rbf' and 'poly' are built in")
    kernel, degree = "rbf" if settings["kernel"] == "rbf" else "poly", settings["degree"]
    if kernel == "poly" and settings["coef0"] < 0:
        settings.refuse("coef0", "below 0 the learner's problem is not convex")
    gamma = "auto" if settings["gamma"] is None else settings["gamma"]
    degree = int(degree) if degree == int(degree) else degree
    return {"kernel": kernel, "gamma": gamma, "degree": degree, "coef0": settings["coef0"]}


def _linear_svc(settings: _EstimatorSettings, X: Any, y: Any, **options: Any) -> Learner:
    if settings["multi_class"] != "ovr":
        settings.refuse("multi_class", "the SVM is binary. Use multi_class='ovr' with two classes")
    settings.require_two_classes(y)
    options |= {"C": settings["C"], "intercept_scaling": settings["intercept_scaling"], "name": settings.kind}
    loss = losses.Hinge() if settings["loss"] == "hinge" else losses.SquaredHinge()
    return Learner(X, y, loss=loss, penalty=L1() if settings["penalty"] == "l1" else L2(), **options)


def _inverse_strength(settings: dict[str, Any]) -> float:
    """Return a logistic regression's C. scikit-learn 1.10 spells it `alpha` = 1/C, and has no `penalty`."""
    if settings.get("penalty", "l2") is None:
        return np.inf
    if (C := settings.get("C", "deprecated")) != "deprecated":
        return C
    return 1 / settings["alpha"] if settings["alpha"] else np.inf


def class_factors(estimator: Any, y: Any, sample_weight: Any = None) -> Array:
    """Return what the estimator's `class_weight` multiplies each row's weight by, shape (n,)."""
    from sklearn.svm import SVC
    from sklearn.utils.class_weight import compute_class_weight

    classes, codes = np.unique(np.ravel(y), return_inverse=True)
    # SVC balances by counts of rows; the others, by sums of weights.
    counted = None if isinstance(estimator, SVC) else sample_weight
    return compute_class_weight(
        estimator.class_weight, classes=classes, y=np.ravel(y), sample_weight=counted
    )[codes]
