import cvxpy as cp
import numpy as np
import pytest

import bilevel as bl
from tests.followers.learners.own import Exponential

X, Y = np.array([[1.0], [2.0], [-1.0], [3.0]]), np.array([90.0, -40.0, 30.0, 200.0])
HUBER = bl.losses.Huber(10)


class Robust:
    """The squared loss up to a residual of 10, which no small sample tells from it."""

    phi, phi_derivative, phi_curvature = map(
        staticmethod, (HUBER.phi, HUBER.phi_derivative, HUBER.phi_curvature)
    )


class ByMixin(Robust, bl.losses.Squared):
    pass


class ByValue(bl.losses.Squared):
    value, derivative, curvature = map(staticmethod, (HUBER.value, HUBER.derivative, HUBER.curvature))


class Steep(bl.penalties.L2):
    """|w|²/2 up to |w| = 4."""

    def value(self, w):
        return w**2 / 2 + np.maximum(np.abs(w) - 4, 0) ** 3

    def derivative(self, w):
        return w + 3 * np.sign(w) * np.maximum(np.abs(w) - 4, 0) ** 2

    def curvature(self, w):
        return 1 + 6 * np.maximum(np.abs(w) - 4, 0)


@pytest.mark.parametrize(
    ("loss", "penalty"),
    [(ByMixin(), bl.penalties.L2()), (ByValue(), bl.penalties.L2()), (bl.losses.Squared(), Steep())],
)
def test_a_changed_function_inherits_no_cvxpy_form(loss, penalty):
    shift = cp.Variable(4, bounds=[-1, 1], value=np.zeros(4))
    model = bl.Learner(X, Y + shift, loss=loss, penalty=penalty)
    fit = model.fit()
    model.coef.value, model.intercept.value = fit.coef, fit.intercept
    assert model.family is None
    assert model.kkt().residuals()["stationarity"] < 1e-6
    assert model.loss(X, Y).value == pytest.approx(loss.value(fit.decision_function(X), Y).mean())
    assert not {"(fᵢ - yᵢ)²", "½ ‖w‖²"} <= {loss.formula, penalty.formulas[0]}
    with pytest.raises(bl.MethodError):
        bl.Problem(cp.Minimize(model.coef[0]), [model]).solve("global")


@pytest.mark.parametrize("parent", [bl.losses.Hinge, bl.losses.Quantile, bl.losses.Multinomial])
def test_a_loss_with_a_fit_of_its_own_has_no_subclass(parent):
    with pytest.raises(bl.ModelError, match="MarginLoss"):
        type("Changed", (parent,), {})


def test_a_wrong_cvxpy_form_reaches_no_solver():
    wrong = type("Wrong", (Exponential,), {"phi_derivative_expression": lambda _, u: cp.exp(-u)})
    with pytest.raises(bl.ModelError, match="check_learner"):
        bl.Learner(X, np.sign(Y), loss=wrong()).kkt()
