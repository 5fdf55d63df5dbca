"""A learner: a linear model whose parameters minimise a loss plus a penalty."""

from collections.abc import Callable, Mapping
from copy import copy
from functools import partial
from typing import Any

import cvxpy as cp
import numpy as np

from bilevel.arrays import Array, Point
from bilevel.errors import DataError, InputError, ModelError, NoResponseError
from bilevel.expressions.regions import Box
from bilevel.expressions.values import current_values
from bilevel.followers.base import Follower
from bilevel.followers.kkt import KKTSystem
from bilevel.followers.learners.boxes import fit_boxes
from bilevel.followers.learners.conditions.system import optimality_conditions
from bilevel.followers.learners.data import Data, Source, column_names, read_number
from bilevel.followers.learners.design import Design
from bilevel.followers.learners.fits.choice import minimise
from bilevel.followers.learners.labels import class_totals, encode, read_labels
from bilevel.followers.learners.losses import Loss
from bilevel.followers.learners.model import LinearModel
from bilevel.followers.learners.objective import EXACT, Stopping, TrainingObjective
from bilevel.followers.learners.penalties import L2, Penalty
from bilevel.followers.learners.preprocessing import Scaler, fit_preprocessed
from bilevel.followers.learners.solution import Solution
from bilevel.followers.learners.stacked import read_features
from bilevel.followers.learners.step import SGDStep, classes_of_start
from bilevel.followers.learners.strength import Strength
from bilevel.followers.learners.table_model import nonnegative_weights

#: Above this many columns an ℓ1 penalty is not smoothed: each such fit costs their cube.
_MOST_SMOOTHED = 500


class Learner(LinearModel):
    """The minimiser of Σ s_i ℓ(x_i·w + b, y_i) + alpha P(w), or of C Σ s_i ℓ + P(w).

    Args:
        X, y, sample_weight: Shapes (n, d), (n,) and (n,); each constant or an affine cvxpy expression.
            A classifier's constant labels may be any values, and the last in sort order is the positive
            class. Labels that hold a variable lie in [-1, 1], where a fraction mixes the two classes' losses.
        loss, penalty: ℓ and P; see `bilevel.losses` and `bilevel.penalties`.
        alpha, C: At most one: a number, a cvxpy parameter, or a scalar expression of the leader's variables.
        mean: Divide the sum of the losses by Σ s_i.
        intercept_scaling: If this is h, then b/h is penalised as one more weight, as by LIBLINEAR.
        standardise: Penalise the weights of columns that are standardised on the attacked data, as after a
            `StandardScaler`. `coef` and `intercept` stay those of the given columns.
        classes: Every label, for data that lack some; with variable labels, the names of -1 and 1.
    """

    def __init__(
        self,
        X: Any,
        y: Any,
        *,
        loss: Loss,
        penalty: Penalty | None = None,
        alpha: Any = None,
        C: Any = None,
        mean: bool = False,
        fit_intercept: bool = True,
        intercept_scaling: float | None = None,
        standardise: bool | Scaler = False,
        sample_weight: Any = None,
        classes: Any = None,
        name: str | None = None,
    ) -> None:
        if not isinstance(loss, Loss):
            raise InputError(f"loss is {loss!r}. Pass an instance of a loss, such as bl.losses.Huber(1.0).")
        if penalty is None and (alpha is not None or C is not None):
            raise InputError(
                "alpha and C weigh a penalty, and there is none. Pass penalty=bl.penalties.L2()."
            )
        if not isinstance(penalty := L2(0.0) if penalty is None else penalty, Penalty):
            raise InputError(f"penalty is {penalty!r}. Pass an instance, such as bl.penalties.L1(), or None.")
        self.penalty, self.is_mean = penalty, bool(mean)
        self.strength = Strength(alpha, C, infinity=not loss.has_kinks)
        self.scaler = standardise if isinstance(standardise, Scaler) else Scaler() if standardise else None
        is_penalised = fit_intercept and intercept_scaling is not None
        self.intercept_scaling = read_number(intercept_scaling, "intercept_scaling") if is_penalised else None
        if loss.is_classification:
            labels, known = read_labels(y, classes)
            loss = loss.for_classes(len(known))
        elif classes is not None:
            raise InputError(
                f"classes is given, and {type(loss).__name__} is a regression loss. Leave it out."
            )
        else:
            labels, known = Source.read(y, "y", 1), None
        if self.penalty.l2 is None and (loss.has_kinks or (known is not None and len(known) > 2)):
            raise ModelError(f"The {type(loss).__name__} loss takes only ℓ1 and ℓ2 penalties. Use bl.Argmin.")
        features = read_features(X)
        weights = (
            Source(np.ones(features.shape[0])) if sample_weight is None else _read_weights(sample_weight)
        )
        self.is_weighted = sample_weight is not None
        sources = features, labels, weights
        super().__init__(name or type(self).__name__, loss, sources, known, fit_intercept, column_names(X))
        self._design = None if features.constant is None else Design(features.constant, self.fit_intercept)
        self._system: tuple[Any, KKTSystem] | None = None
        if loss.has_kinks:
            self.smoothing_schedule = (1.0, 0.3, 0.1, 0.03, 0.01, 0.003, 0.001)
        # Variable rows, or a single row, may be meant for an SGD step, whose start has the other classes.
        if classes is not None or not (self.X.variables or self.X.shape[0] == 1):
            self._require_two_classes()

    @property
    def inputs(self) -> tuple[cp.Variable, ...]:
        return tuple({v.id: v for v in (*super().inputs, *self.strength.variables)}.values())

    @property
    def domain(self) -> list[cp.Constraint]:
        return super().domain + self.strength.domain

    @property
    def stages(self) -> tuple[float, ...]:
        has_kinks = self.penalty.l1 and (self.strength.variables or self.strength.value({}))
        is_small = self.coef.size <= _MOST_SMOOTHED and not self.smoothing_schedule
        return (1.0, 0.1, 0.01, 1e-3, 1e-5) if has_kinks and is_small else self.smoothing_schedule

    @property
    def alpha(self) -> float:
        """The weight of the penalty, which must hold no variable."""
        if self.strength.variables:
            raise ModelError(f"The {self.strength.name} of {self.name} is a variable, and has no one value.")
        return self.strength.value({})

    @property
    def C(self) -> float:
        """The weight of the loss: 1/`alpha`."""
        if not (alpha := self.alpha):
            return np.inf
        return float(self.strength.setting) if self.strength.is_C else 1 / alpha

    @property
    def is_ridge(self) -> bool:
        """Whether the objective is Σ s_i ℓ + `ridge`/2 |w|², for a constant `ridge` ≥ 0, and nothing else."""
        return not (self.strength.variables or self._is_preprocessed) and self._ridge() is not None

    @property
    def ridge(self) -> float:
        """The weight of |w|²/2 beside the sum of the losses, given `is_ridge`."""
        if not self.is_ridge:
            raise ModelError(f"The penalty of {self.name} is not a constant multiple of |w|².")
        return self._ridge() or 0.0

    @property
    def family(self) -> str | None:
        """The `facts.name` of the loss if `is_ridge`: a learner for which there are special formulas."""
        return self.row_loss.facts.name if self.is_ridge else None

    def reweighted(self, sample_weight: Any) -> "Learner":
        other, sources = copy(self), (self.X, self.y, _read_weights(sample_weight))
        settings = self.classes, self.fit_intercept, self.feature_names
        LinearModel.__init__(other, self.name, self.row_loss, sources, *settings)
        other.is_weighted, other._system = True, None
        return other

    def sgd_step(self, start: Any, rate: Any) -> SGDStep:
        """Return the follower that takes one gradient step on the mean, unpenalised loss of these data.

        Args:
            start: A `Fit`, a pair (coef, intercept) of arrays or cvxpy parameters, or a fitted estimator
                with `coef_` and `intercept_`. A batch need not hold every class: those of `start` count.
            rate: The learning rate, a number or a cvxpy parameter.
        """
        if self._is_preprocessed:
            raise ModelError(
                "An SGD step takes the columns as they are. Leave out standardise and intercept_scaling."
            )
        learner = self
        if self.classes is not None and self.y.constant is not None:
            theirs = classes_of_start(start, self.classes)
            if theirs is not None and len(theirs) > len(self.classes):
                places = self.y.constant > 0 if len(self.classes) == 2 else self.y.constant
                learner = copy(self)
                learner.classes, learner.row_loss = np.array(theirs), self.row_loss.for_classes(len(theirs))
                labels = Source(encode(self.classes[places.astype(int)], learner.classes))
                learner.sources = self.X, labels, self.sample_weight
        learner._require_two_classes()
        return SGDStep(learner, start, rate)

    def fit_arrays(
        self,
        X: Array,
        y: Array,
        weights: Array | None = None,
        *,
        warm: Solution | None = None,
        smoothing: float = 0.0,
        point: Mapping[cp.Variable, Array] | None = None,
    ) -> Solution:
        """Fit other, unchecked data with this learner's settings: arrays of floats, with `y` encoded.

        `point` gives the variables of `alpha` or `C`, which otherwise have their present values.
        """
        if weights is not None and not weights.any():
            raise NoResponseError("Every sample_weight is 0, which leaves no rows to fit. Keep some rows.")
        point = current_values(self.strength.variables) if point is None else point
        data = Data(X, y, np.ones(len(y)) if weights is None else weights)
        return self._solve(data, point, warm, smoothing, EXACT)

    def encode(self, y: Any) -> Array:
        self._require_two_classes()
        return super().encode(y)

    def unattacked(self, known: Mapping[cp.Variable, Array], rng: np.random.Generator) -> Point:
        start = {
            variable: value for variable, value in self.strength.start().items() if variable not in known
        }
        return start | super().unattacked(known, rng)

    def validate(self, point: Mapping[cp.Variable, Array]) -> None:
        self._require_two_classes()
        super().validate(point)

    def kkt(self) -> KKTSystem:
        self._require_two_classes()
        # The system has the values of parameters in the strength, and in labels of several classes, in it.
        labels = self.y.value({}).tobytes() if self.coef.ndim > 1 else None
        setting = None if self.strength.variables else self.alpha, labels
        if self._system is None or self._system[0] != setting:
            parts = self.penalty, self.strength, self.is_mean, self.scaler, self.intercept_scaling
            self._system = setting, optimality_conditions(self, *parts)
        return self._system[1]

    def is_affine(self) -> bool:
        if self.X.variables or self.sample_weight.variables or self.strength.variables:
            return False
        is_quadratic = not self.alpha or (self.penalty.l2 is not None and not self.penalty.l1)
        return self.row_loss.facts.name == "squared" and is_quadratic

    def affine_constraints(self) -> list[cp.Constraint]:
        """Return θ = θ₀ + J y + (free directions), with each row divided by its entry's natural size."""
        origin = {variable: np.zeros(variable.shape) for variable in self.inputs}
        solution = self.respond(origin).solution
        design, scale = solution.design, solution.scale()
        jacobian = solution.to_theta(solution.solve_scores(design.rows().T * solution.hessian_weights))
        error = cp.hstack(self.variables) - solution.theta - jacobian @ (self.y.expression - solution.data.y)
        rows = np.diag(1 / scale)
        if (free := solution.undetermined()).size:
            rows = np.linalg.svd(rows @ free)[0][:, free.shape[1] :].T @ rows
        return [rows @ error == 0]

    def solution_boxes(self, ranges: Callable[[cp.Expression], Box]) -> dict[cp.Variable, Box]:
        if not (self.is_ridge and self.ridge) or self.is_affine() or self.coef.ndim > 1:
            return {}
        X, y, weights = (ranges(source.expression) for source in self.sources)
        is_fixed = self.y.constant is not None
        boxes = fit_boxes(self.row_loss, self.ridge, self.fit_intercept, X, y, weights, is_fixed=is_fixed)
        return {variable: box for variable, box in zip(self.variables, boxes, strict=True) if box is not None}

    @property
    def _is_preprocessed(self) -> bool:
        return self.scaler is not None or self.intercept_scaling is not None

    def _ridge(self) -> float | None:
        objective = TrainingObjective(self.row_loss, self.penalty, self.alpha)
        # Beside a mean, the weight changes with the rows that are fitted.
        return None if objective.l1 or (self.is_mean and objective.ridge) else objective.ridge

    def _require_two_classes(self) -> None:
        if self.classes is not None and len(self.classes) < 2:
            raise DataError(
                f"There is only one class, {self.classes.tolist()[0]!r}. A classifier needs two; "
                "for an SGD step on such rows, list them all with classes=."
            )

    def _require_fit(self, data: Data) -> None:
        self._require_two_classes()
        if self.classes is not None:
            totals = class_totals(data, len(self.classes))
            if totals.min() <= 1e-14 * totals.max():
                raise NoResponseError(
                    f"No row of class {self.classes.tolist()[totals.argmin()]!r} is left, so {self.name} "
                    "has no fit. Keep a row of every class."
                )
        is_free = self.fit_intercept and self.intercept_scaling is None
        if is_free and (reason := self.row_loss.describe_missing_fit(data.y, data.weights)):
            raise NoResponseError(f"{reason}, so {self.name} has no fit. Keep other rows.")

    def _strength_gradient(self, point: Mapping[cp.Variable, Array], data: Data) -> Point:
        total = data.weights.sum() if self.is_mean else 1.0
        return {variable: total * part for variable, part in self.strength.gradient(point).items()}

    def _solve(
        self,
        data: Data,
        point: Mapping[cp.Variable, Array],
        warm: Solution | None,
        smoothing: float,
        stopping: Stopping,
    ) -> Solution:
        self._require_fit(data)
        strength = self.strength.value(point) * (float(data.weights.sum()) if self.is_mean else 1.0)
        objective = TrainingObjective(self.row_loss, self.penalty, strength, self.is_mean, stopping)
        fit = partial(minimise, objective, self.intercept.shape, smoothing=smoothing)
        if self._is_preprocessed:
            return fit_preprocessed(fit, self.scaler, self.fit_intercept, self.intercept_scaling, data, warm)
        own = self._design if data.X is self.X.constant else None
        return fit(data, own or Design(data.X, self.fit_intercept), warm)


def _read_weights(given: Any) -> Source:
    weights = Source.read(given, "sample_weight", 1)
    if weights.constant is not None:
        nonnegative_weights(weights.constant)
    return weights


def as_learner(follower: Follower) -> Learner | None:
    """Return the follower if it is a loss and a penalty on a table of rows, whatever they are; else None."""
    return follower if isinstance(follower, Learner) else None
