"""A learner in the feature space of a kernel.

The scores are f = K c + b, and the penalty is cᵀK c / 2. With K = L Lᵀ that is a linear learner on the rows
of L, whose stationarity gives c = -s ℓ' / strength. K is a cvxpy expression of X, so its derivatives, with
those of any scaler and of `gamma="scale"`, come from that expression.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np

from bilevel.arrays import Array, Point
from bilevel.errors import InputError, NoResponseError, TooLargeError
from bilevel.expressions.elementwise import NumericFunction
from bilevel.expressions.regions import Box
from bilevel.expressions.rewriting import substitute
from bilevel.expressions.values import current_values, value_at
from bilevel.followers.base import Response
from bilevel.followers.kkt import KKTSystem
from bilevel.followers.learners.boxes import fit_boxes
from bilevel.followers.learners.conditions.loss_terms import loss_terms
from bilevel.followers.learners.conditions.system import standardisation_expressions
from bilevel.followers.learners.conditions.writer import Writer
from bilevel.followers.learners.data import is_symbolic, read_number
from bilevel.followers.learners.fit import Fit, read_rows
from bilevel.followers.learners.kernels.response import KernelResponse
from bilevel.followers.learners.learner import Learner
from bilevel.followers.learners.preprocessing import Scaler
from bilevel.followers.learners.table_model import TableModel

#: The most training rows. A fit costs their cube.
MOST_ROWS = 2000


class Kernel(NamedTuple):
    """exp(-gamma |a - b|²) if `name` is "rbf", or (gamma a·b + coef0)^degree if it is "poly"."""

    name: str
    gamma: Any
    degree: int
    coef0: float

    def matrix(self, A: cp.Expression, B: cp.Expression) -> cp.Expression:
        """Return k(a_i, b_j) for the rows of A and B."""
        if self.name == "rbf":
            left, right = (cp.sum(cp.multiply(M, M), axis=1) for M in (A, B))
            distances = (
                cp.outer(left, np.ones(B.shape[0])) + cp.outer(np.ones(A.shape[0]), right) - 2 * (A @ B.T)
            )
            return NumericFunction("exp", np.exp, [np.exp], -self.gamma * distances)
        # cvxpy's odd powers are defined only above 0.
        p, base = self.degree, self.gamma * (A @ B.T) + self.coef0
        return NumericFunction(f"power{p}", lambda u: u**p, [lambda u: p * u ** (p - 1)], base)


@dataclass(frozen=True, eq=False)
class KernelFit(Fit):
    """A fitted kernel model: `coef` has one entry for each training row, and `similarities` gives K."""

    similarities: Callable[[Any], Array] = field(kw_only=True, repr=False)

    def decision_function(self, X: Any) -> Array:
        return self.similarities(X) @ self.coef + self.intercept


class KernelLearner(TableModel):
    """A `learner` with a ridge penalty, moved to the feature space of a kernel.

    `coef` is c, with one entry for each training row. `gamma` is a number, "auto" for 1/d, or "scale" for
    1/(d var X), which follows the attacked data. There, rows count by their weights if those hold a variable.
    """

    def __init__(
        self, learner: Learner, scaler: Scaler | bool, kernel: str, gamma: Any, degree: int, coef0: float
    ) -> None:
        n, d = learner.X.shape
        if learner.is_mean or learner.intercept_scaling:
            raise InputError("A kernel learner takes neither mean nor intercept_scaling. Leave them out.")
        if n > MOST_ROWS:
            raise TooLargeError(
                f"X has {n} rows, and a kernel learner takes up to {MOST_ROWS}. Keep fewer rows."
            )
        if kernel not in ("rbf", "poly"):
            raise InputError(
                f"kernel is {kernel!r}. Pass 'rbf' or 'poly'; for a linear one, use bl.SVM or bl.Ridge."
            )
        if kernel == "poly" and not (isinstance(degree, Integral) and degree >= 1):
            raise InputError(f"degree is {degree!r}. Pass a whole number, at least 1.")
        settings = (
            learner.row_loss,
            learner.sources,
            learner.classes,
            learner.fit_intercept,
            learner.feature_names,
        )
        super().__init__(learner.name, *settings, width=n)
        self._learner, self.is_weighted = learner, learner.is_weighted
        self._settings = scaler, kernel, gamma, degree, coef0
        self.smoothing_schedule = learner.smoothing_schedule
        self._shift: Any = None
        self._spread: Any = None
        if scaler:
            scaler = scaler if isinstance(scaler, Scaler) else Scaler()
            self._shift, self._spread = standardisation_expressions(self, scaler)
        if isinstance(gamma, str) and gamma in ("auto", "scale"):
            gamma = self._scale_gamma() if gamma == "scale" else 1 / d
        else:
            gamma = read_number(gamma, "gamma")
        # A negative coef0 would make the kernel indefinite, and the learner's problem non-convex.
        self.kernel = Kernel(
            kernel, gamma, degree, read_number(coef0, "coef0", zero=True) if kernel == "poly" else 0
        )
        if kernel == "rbf" and not scaler:
            # Distances are differences of squares, which a common offset such as a year would swamp.
            zeros = {variable: np.zeros(variable.shape) for variable in self.X.variables}
            is_known = self.X.constant is not None or not self.X.expression.parameters()
            self._shift = np.median(self.X.value(zeros), axis=0) if is_known else None
        self._columns = _folded(self._standardised(self.X.expression))
        self._gram = _folded(self.kernel.matrix(self._columns, self._columns))

    @property
    def inputs(self) -> tuple[cp.Variable, ...]:
        return self._learner.inputs

    @property
    def domain(self) -> list[cp.Constraint]:
        return self._learner.domain

    def decision_function(self, X: Any) -> cp.Expression:
        """Return the scores of constant rows, or of one row. They are affine unless K holds a variable."""
        return self._similarities(X) @ self.coef + self.intercept

    def loss(self, X: Any, y: Any) -> cp.Expression:
        scores = self.decision_function(X).flatten(order="C")
        return cp.sum(self.row_loss.expression(scores, self._read_labels(y, scores.size))) / scores.size

    def reweighted(self, sample_weight: Any) -> "KernelLearner":
        return KernelLearner(self._learner.reweighted(sample_weight), *self._settings)

    def fit(self) -> KernelFit:
        fit, point = super().fit(), {v: np.array(value) for v, value in current_values(self.inputs).items()}
        leaves = [p for source in self.sources for p in source.expression.parameters()]
        settings = {parameter: np.array(parameter.value) for parameter in leaves}

        def similarities(X: Any) -> Array:
            return value_at(substitute(self._similarities(X), settings), point)

        parts = fit.coef, fit.intercept, fit.classes, fit.feature_names, fit.loss
        return KernelFit(*parts, similarities=similarities)

    def respond(
        self, point: Mapping[cp.Variable, Array], *, warm: Response | None = None, smoothing: float = 0.0
    ) -> KernelResponse:
        earlier = warm if isinstance(warm, KernelResponse) else None
        if not self._learner.strength.value(point):
            raise NoResponseError("alpha is 0, and a kernel learner needs a penalty. Give it a positive one.")
        return KernelResponse(self._learner, self.variables, self._gram, point, earlier, smoothing)

    def is_affine(self) -> bool:
        return self._learner.is_affine()

    def solution_boxes(self, ranges: Callable[[cp.Expression], Box]) -> dict[cp.Variable, Box]:
        """Bound the scores as a linear learner's on rows of length √K_ii, and then c = -s ℓ' / strength."""
        learner, loss = self._learner, self.row_loss
        if self._gram.variables() or self.is_affine() or not (learner.is_ridge and learner.ridge):
            return {}
        lengths = np.sqrt(value_at(self._gram, {}).diagonal())
        y, weights = ranges(self.y.expression), ranges(self.sample_weight.expression)
        w, b = fit_boxes(
            loss, learner.ridge, self.fit_intercept, Box(lengths, lengths), y, weights, is_fixed=False
        )
        if w is None or b is None:
            return {}
        reach = w.upper * lengths + np.maximum(-b.lower, b.upper) * self.fit_intercept
        # A hinge's slope is at most 1. That of a residual loss is steepest at the ends of its range.
        slopes = 1.0 if loss.has_kinks else loss.derivative(reach, -np.maximum(-y.lower, y.upper))
        most = weights.upper * slopes / learner.ridge
        return {self.coef: Box(-most, most), self.intercept: b}

    def unattacked(self, known: Mapping[cp.Variable, Array], rng: np.random.Generator) -> Point:
        return self._learner.unattacked(known, rng)

    def validate(self, point: Mapping[cp.Variable, Array]) -> None:
        self._learner.validate(point)

    def kkt(self) -> KKTSystem:
        strength, penalty = self._learner.strength, self._learner.penalty
        writer = Writer(self, self._gram @ self.coef + self.intercept, "fᵢ = Σⱼ wⱼ k(xᵢ, xⱼ) + b")
        shape = (
            "exp(-γ ‖x - z‖²)"
            if self.kernel.name == "rbf"
            else f"(γ x·z + {self.kernel.coef0:g})^{self.kernel.degree}"
        )
        gamma = "1/(d var X)" if isinstance(self.kernel.gamma, cp.Expression) else f"{self.kernel.gamma:g}"
        writer.definitions += [f"k(x, z) = {shape}", f"γ = {gamma}", strength.definition]
        if self._spread is not None:
            writer.definitions.append("x and z are standardised")
        C, symbol = (strength.setting, "") if strength.is_C else (None, "α ")
        rows = loss_terms(writer, C)
        own = (1.0 if strength.is_C else strength.setting) * penalty.derivative_expression(self.coef)
        writer.stationary(
            f"{symbol}{penalty.formulas[1]}ᵢ {rows.prefix} {rows.gradient}", own + rows.gradients
        )
        if self.fit_intercept:
            writer.stationary("Σᵢ wᵢ", cp.sum(self.coef))
        else:
            writer.equal("b = 0", self.intercept)
        norm = penalty.formulas[0].replace("‖w‖²", "w·K w")
        return writer.finish(f"minimise {symbol}{norm} + {'C ' * strength.is_C}Σᵢ sᵢ {rows.loss}")

    def _similarities(self, X: Any) -> cp.Expression:
        rows = read_rows(X, self.X.shape[1], self.feature_names, copy=True)
        others = _folded(self._standardised(cp.Constant(np.atleast_2d(rows))))
        matrix = self.kernel.matrix(others, self._columns)
        return _folded(matrix if rows.ndim == 2 else matrix[0])

    def _standardised(self, X: cp.Expression) -> cp.Expression:
        ones = np.ones(X.shape[0])
        X = X if self._shift is None else X - _folded(cp.outer(ones, self._shift))
        return X if self._spread is None else X / _folded(cp.outer(ones, self._spread))

    def _scale_gamma(self) -> Any:
        X, weights = self._standardised(self.X.expression), self.sample_weight
        shares = (
            weights.expression / cp.sum(weights.expression)
            if weights.variables
            else np.ones(X.shape[0]) / X.shape[0]
        )
        deviations = X - cp.sum(shares @ X) / X.shape[1]
        total = _folded(cp.sum(shares @ cp.multiply(deviations, deviations)))
        return 1 / total if is_symbolic(total) else 1 / (float(total.value) or 1.0)


def _folded(expression: cp.Expression) -> cp.Expression:
    """Return the expression, or its value if nothing can change that."""
    return expression if is_symbolic(expression) else cp.Constant(value_at(expression, {}))
