"""The learners that have names. Each minimises what its namesake in scikit-learn does.

The `options` are those of `Learner`.
"""

from numbers import Real
from typing import Any

from bilevel.errors import InputError
from bilevel.followers.learners.learner import Learner
from bilevel.followers.learners.losses import Hinge, Logistic, Squared
from bilevel.followers.learners.penalties import L1, L1L2, L2


class OLS(Learner):
    """Ordinary least squares: minimise Σ s_i (x_i·w + b - y_i)², with the least-norm w among ties."""

    def __init__(self, X: Any, y: Any, **options: Any) -> None:
        super().__init__(X, y, loss=Squared(), **options)


class Ridge(Learner):
    """Ridge regression: minimise Σ s_i (x_i·w + b - y_i)² + alpha |w|²."""

    def __init__(self, X: Any, y: Any, alpha: Any = 1.0, **options: Any) -> None:
        super().__init__(X, y, loss=Squared(), penalty=L2(2), alpha=alpha, **options)


class Lasso(Learner):
    """The lasso: minimise Σ s_i (x_i·w + b - y_i)² / (2 Σ s_i) + alpha |w|₁."""

    def __init__(self, X: Any, y: Any, alpha: Any = 1.0, **options: Any) -> None:
        super().__init__(X, y, loss=Squared(), penalty=L1(2), alpha=alpha, mean=True, **options)


class ElasticNet(Learner):
    """The lasso with the penalty alpha (l1_ratio |w|₁ + (1 - l1_ratio) |w|²/2)."""

    def __init__(self, X: Any, y: Any, alpha: Any = 1.0, *, l1_ratio: float = 0.5, **options: Any) -> None:
        super().__init__(X, y, loss=Squared(), penalty=_mix(l1_ratio, 2), alpha=alpha, mean=True, **options)


class LogisticRegression(Learner):
    """Minimise C Σ s_i log(1 + exp(-y_i f_i)) + l1_ratio |w|₁ + (1 - l1_ratio) |w|²/2.

    It is multinomial for more than two classes. `C=np.inf` removes the penalty.
    """

    def __init__(self, X: Any, y: Any, C: Any = 1.0, *, l1_ratio: float = 0.0, **options: Any) -> None:
        super().__init__(X, y, loss=Logistic(), penalty=_mix(l1_ratio, 1), C=C, **options)


class SVM(Learner):
    """Minimise C Σ s_i max(0, 1 - y_i f_i) + |w|²/2, with the middle of any interval of intercepts."""

    def __init__(self, X: Any, y: Any, C: Any = 1.0, **options: Any) -> None:
        super().__init__(X, y, loss=Hinge(), penalty=L2(), C=C, **options)


def _mix(l1_ratio: float, weight: float) -> L1L2:
    if not (isinstance(l1_ratio, Real) and 0 <= l1_ratio <= 1):
        raise InputError(f"l1_ratio is {l1_ratio!r}. Pass a number from 0 to 1.")
    return L1L2(weight * l1_ratio, weight * (1 - l1_ratio))
