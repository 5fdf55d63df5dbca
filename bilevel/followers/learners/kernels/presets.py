"""The kernel learners that have names."""

from typing import Any

from bilevel.followers.learners.kernels.learner import KernelLearner
from bilevel.followers.learners.preprocessing import Scaler
from bilevel.followers.learners.presets import SVM, Ridge


class KernelSVM(KernelLearner):
    """The support vector machine of scikit-learn's `SVC`. The `options` are those of `bl.SVM`."""

    def __init__(
        self,
        X: Any,
        y: Any,
        C: Any = 1.0,
        *,
        kernel: str = "rbf",
        gamma: Any = "scale",
        degree: int = 3,
        coef0: float = 0.0,
        standardise: Scaler | bool = False,
        **options: Any,
    ) -> None:
        learner = SVM(X, y, C, **{"name": type(self).__name__} | options)
        super().__init__(learner, standardise, kernel, gamma, degree, coef0)


class KernelRidge(KernelLearner):
    """scikit-learn's `KernelRidge`, by default with no intercept. The `options` are those of `bl.Ridge`."""

    def __init__(
        self,
        X: Any,
        y: Any,
        alpha: Any = 1.0,
        *,
        kernel: str = "rbf",
        gamma: Any = "auto",
        degree: int = 3,
        coef0: float = 1.0,
        standardise: Scaler | bool = False,
        **options: Any,
    ) -> None:
        learner = Ridge(X, y, alpha, **{"name": type(self).__name__, "fit_intercept": False} | options)
        super().__init__(learner, standardise, kernel, gamma, degree, coef0)
