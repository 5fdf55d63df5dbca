import cvxpy as cp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import linear_model
from sklearn.svm import SVC

import bilevel as bl
from bilevel.followers.learners.fits.hinge_program import HingeProgram
from tests.followers.learners.cases import KINDS, learner, sample, svm_multipliers, theta


def namesake(kind, **options):
    newton = {"solver": "newton-cholesky", "tol": 1e-13}
    make, settings = {
        "ols": (linear_model.LinearRegression, {}),
        "ridge": (linear_model.Ridge, {"alpha": 3.0, "solver": "svd"}),
        "lasso": (linear_model.Lasso, {"alpha": 0.15, "tol": 1e-13, "max_iter": 100_000}),
        "logistic": (linear_model.LogisticRegression, {"C": 0.7, **newton}),
        "unpenalised": (linear_model.LogisticRegression, {"C": np.inf, **newton}),
        "multinomial": (linear_model.LogisticRegression, {"C": 0.7, **newton}),
    }[kind]
    return make(**settings | options)


def assert_same(fit, estimator, atol=1e-8):
    assert_allclose(fit.coef, estimator.coef_.reshape(fit.coef.shape), atol=atol, rtol=0)
    assert_allclose(fit.intercept, np.squeeze(estimator.intercept_), atol=atol, rtol=0)


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("shape", [(60, 4), (9000, 8)])
@pytest.mark.parametrize("kind", KINDS[:-1])
def test_fits_equal_scikit_learn(kind, shape, fit_intercept):
    X, y, s = sample(kind, *shape)
    fit = learner(kind, X, y, sample_weight=s, fit_intercept=fit_intercept).fit()
    assert_same(fit, namesake(kind, fit_intercept=fit_intercept).fit(X, y, sample_weight=s))


@pytest.mark.parametrize("kind", ["ols", "ridge", "lasso", "logistic", "multinomial"])
def test_more_columns_than_rows(kind):
    X, y, s = sample(kind, 20, 90)
    assert_same(learner(kind, X, y, sample_weight=s).fit(), namesake(kind).fit(X, y, sample_weight=s))


def test_a_multinomial_hessian_too_large_to_form():
    rng = np.random.default_rng(0)
    X0, y, direction = rng.normal(size=(150, 110)), np.arange(150) % 20, rng.normal(size=(150, 110))
    X = cp.Variable(X0.shape)
    model = bl.LogisticRegression(X, y, C=0.1)
    response = model.respond({X: X0})
    assert_same(response.solution, namesake("logistic", C=0.1, solver="newton-cg").fit(X0, y))
    up, down = (model.respond({X: X0 + h * direction}, warm=response).theta for h in (1e-5, -1e-5))
    assert_allclose(response.push({X: direction}), (up - down) / 2e-5, atol=1e-6)


def test_svm_equals_svc():
    X, y, s = sample("svm", 80)
    oracle = SVC(kernel="linear", C=0.7, tol=1e-10).fit(X, y, sample_weight=s)
    solution = bl.SVM(X, y, C=0.7, sample_weight=s).respond({}).solution
    # libsvm keeps its kernel in single precision.
    assert_same(solution, oracle, atol=1e-4)
    assert_array_equal(np.flatnonzero(svm_multipliers(solution)), np.sort(oracle.support_))
    assert_allclose(svm_multipliers(solution)[oracle.support_], np.abs(oracle.dual_coef_[0]), atol=1e-3)


def awkward_svm_data(case):
    X, y, _ = sample(
        "svm", *{"wide": (15, 50), "square": (60, 50), "square, unscaled": (60, 50)}.get(case, (300, 5))
    )
    rng, w = np.random.default_rng(1), np.full(5, 0.4)
    if case == "repeated":
        X, y = np.round(X[:40]).repeat(5, axis=0), y[:40].repeat(5)
    elif case == "unscaled":
        X = X * [1e-3, 1, 10, 1e3, 1] + [0, 0, 2000, 0, 0]
    elif case == "square, unscaled":
        X[-5:], y[-5:] = X[:5], y[:5]
        X = X * np.geomspace(1e-3, 1e3, 50)
    elif case == "useless":
        y = np.where(rng.random(300) < 0.15, 1.0, -1.0)
    elif case in ("on the margin", "nearly on the margin"):
        X = X + np.outer(y * np.maximum(1 - y * (X @ w), 0), w / (w @ w))
        X = X + case.startswith("nearly") * 1e-8 * rng.normal(size=X.shape)
    return X, y


@pytest.mark.parametrize("C", [1e-3, 1.0, 1e4])
@pytest.mark.parametrize(
    "case",
    [
        "repeated",
        "unscaled",
        "useless",
        "wide",
        "square",
        "square, unscaled",
        "on the margin",
        "nearly on the margin",
    ],
)
def test_svm_is_as_good_as_a_conic_solver_and_closes_its_duality_gap(case, C):
    X, y = awkward_svm_data(case)
    solution = bl.SVM(X, y, C=C).respond({}).solution
    w, b, alpha = cp.Variable(X.shape[1]), cp.Variable(), svm_multipliers(solution)
    signed = y[:, None] * (X - X.mean(axis=0))
    objective = cp.sum_squares(w) / 2 + C * cp.sum(cp.pos(1 - signed @ w - y * b))
    best = cp.Problem(cp.Minimize(objective)).solve(solver="CLARABEL")
    w.value, b.value = solution.coef, solution.intercept + X.mean(axis=0) @ solution.coef
    # Each margin is allowed to be 1e-9 off.
    assert objective.value <= best * (1 + 1e-8) + 1e-9 * C * len(y)
    assert alpha.min() >= 0 and alpha.max() <= C * (1 + 1e-12) and abs(alpha @ y) <= 1e-10 * alpha.sum()
    assert alpha.sum() - np.sum((alpha @ signed) ** 2) / 2 == pytest.approx(best, rel=1e-6)


@pytest.mark.parametrize("share", [0.4, 0.02])
def test_svm_on_many_rows_meets_the_optimality_conditions(share):
    X, signal, s = sample("ols", 30_000, 6)
    y = np.where(signal < np.quantile(signal, share), 1.0, -1.0)
    solution = bl.SVM(X, y, sample_weight=s).respond({}).solution
    alpha, margins = svm_multipliers(solution), y * (X @ solution.coef + solution.intercept)
    assert_allclose(np.append(alpha * y @ X, alpha @ y), np.append(solution.coef, 0), atol=1e-8)
    assert (alpha >= 0).all() and (alpha <= s * (1 + 1e-12)).all()
    assert_array_equal(alpha[margins > 1 + 1e-8], 0)
    assert_allclose(alpha[margins < 1 - 1e-8], s[margins < 1 - 1e-8])


def test_svm_takes_the_middle_of_its_interval_of_intercepts():
    # Every multiplier is C, so w = 0.05, and b may be anywhere from -1 to 1 - 4w.
    response = bl.SVM([[0.0], [1.0], [2.0], [4.0]], [0, 0, 1, 1], C=0.01).respond({})
    assert_allclose(response.theta, [0.05, -0.1])
    assert not response.undetermined().size


def test_the_smoothed_svm_tends_to_the_svm():
    X, y, _ = sample("svm", 200)
    svm = bl.SVM(X, y)
    errors = [
        np.abs(svm.respond({}, smoothing=tau).theta - theta(svm.fit())).max() for tau in (1, 1e-2, 1e-5)
    ]
    assert errors[0] > errors[1] > errors[2] and errors[2] < 1e-3


@pytest.mark.parametrize("kind", KINDS)
def test_a_zero_weight_is_a_deleted_row(kind):
    X, y, _ = sample(kind, 80)
    keep = np.arange(80) % 4 > 0
    X[0] = 1e12
    weighted = learner(kind, X, y, sample_weight=keep).fit()
    assert_allclose(theta(weighted), theta(learner(kind, X[keep], y[keep]).fit()), atol=1e-9)


@pytest.mark.parametrize("kind", ["logistic", "svm"])
def test_a_fractional_label_mixes_the_two_classes(kind):
    X, y, _ = sample(kind)
    labels = cp.Variable(len(y))
    labels.value = y * np.linspace(0, 1, len(y))
    shares = np.append(1 + labels.value, 1 - labels.value) / 2
    doubled = learner(kind, np.vstack([X, X]), np.repeat([1, -1], len(y)), sample_weight=shares)
    assert_allclose(theta(learner(kind, X, labels).fit()), theta(doubled.fit()), atol=1e-9)


@pytest.mark.parametrize("distance", [0.0, 0.01, 30.0])
@pytest.mark.parametrize("kind", KINDS)
def test_a_warm_start_changes_nothing(kind, distance):
    X0, y, _ = sample(kind, 120)
    X = cp.Variable(X0.shape)
    model = learner(kind, X, y)
    warm = model.respond({X: X0 + distance * np.random.default_rng(1).normal(1, 1, X0.shape)})
    assert_allclose(model.respond({X: X0}, warm=warm).theta, model.respond({X: X0}).theta, atol=1e-9)


@pytest.mark.parametrize("n", [100, 20_000])
@pytest.mark.parametrize("kind", KINDS)
def test_unix_times_change_only_the_intercept(kind, n):
    X, y, _ = sample(kind, n)
    X[:, 0] = np.round(1e3 * X[:, 0])
    late, early = learner(kind, X + np.array([1.7e9, 0, 0, 0]), y).fit(), learner(kind, X, y).fit()
    assert_allclose(late.coef, early.coef, rtol=1e-8, atol=1e-13)


@pytest.mark.parametrize("kind", ["ols", "unpenalised"])
def test_columns_from_a_millionth_to_a_million(kind):
    X, y, _ = sample(kind, 100)
    units = np.array([1e-6, 1e-2, 1e3, 1e6])
    plain, scaled = (learner(kind, data, y).respond({}) for data in (X, X * units))
    assert_allclose(scaled.theta[:4] * units, plain.theta[:4], rtol=1e-9)
    assert_allclose(scaled.scale()[:4] * units, plain.scale()[:4], rtol=1e-9)
    assert 0.1 < plain.scale().min() <= plain.scale().max() < 10


def test_a_cubic_in_years():
    years = np.arange(1900.0, 2001)
    y = np.random.default_rng(0).normal(size=101) + 1e-4 * (years - 1950) ** 3
    fit = bl.OLS(years[:, None] ** [1, 2, 3], y).fit()
    assert_allclose(fit.coef, np.polynomial.Polynomial.fit(years, y, 3).convert().coef[1:], rtol=1e-8)


@pytest.mark.parametrize("seed", range(20))
def test_a_warm_svm_equals_a_cold_one_along_a_degenerate_path(seed):
    rng = np.random.default_rng(seed)
    X0, y, _ = sample("svm", 20, 2, seed)
    X, s = cp.Variable(X0.shape), cp.Variable(20)
    svm, point = bl.SVM(X, y, C=10.0 ** rng.integers(-3, 1), sample_weight=s), {X: X0.round(), s: np.ones(20)}
    warm = svm.respond(point)
    for size in (0, 1e-8, 1e-3, 1):
        point = {X: point[X] + size * rng.normal(size=X0.shape), s: rng.choice([0.5, 1, 1], 20)}
        warm = svm.respond(point, warm=warm)
        assert warm.residual < 1e-8
        assert_allclose(warm.theta, svm.respond(point).theta, atol=1e-7)


def test_a_large_svm_widens_its_band_when_the_pooled_program_fails(monkeypatch):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(8000, 2))
    y = np.sign(X[:, 0] + rng.normal(size=8000))
    undisturbed = bl.SVM(X, y, C=0.01).fit()
    solve, refused = HingeProgram.solve, []

    def fussy(program, guess=None):
        if program.caps.max() > 100 and len(program.caps) < 2000:
            refused.append(len(program.caps))
            raise bl.SolverError("stalled")
        return solve(program, guess)

    monkeypatch.setattr(HingeProgram, "solve", fussy)
    fit = bl.SVM(X, y, C=0.01).fit()
    assert refused
    assert_allclose(fit.coef, undisturbed.coef, atol=1e-9)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("robust", [bl.losses.Huber, lambda _: bl.losses.Quantile(0.8)])
def test_a_robust_fit_follows_the_units_of_its_data(robust, seed):
    rng = np.random.default_rng(seed)
    X, y, s = sample("ols", 50, 3, seed)
    y[:3] *= 1e6
    columns, unit, threshold = 10 ** rng.uniform(-5, 5, 3), 10 ** rng.uniform(-5, 5), 10.0 ** -(seed % 3)
    plain = bl.Learner(X, y, loss=robust(threshold), sample_weight=s).fit()
    scaled = bl.Learner(X * columns, unit * (y + 1e4), loss=robust(unit * threshold), sample_weight=s).fit()
    assert_allclose(scaled.coef * columns / unit, plain.coef, atol=1e-7)


def test_a_quantile_fit_on_many_rows_has_that_share_below_it():
    X, y, _ = sample("ols", 8000, 3)
    solution = bl.Learner(X, y, loss=bl.losses.Quantile(0.9)).respond({}).solution
    errors, gradients = y - X @ solution.coef - solution.intercept, solution.loss_gradients
    assert_allclose(np.append(gradients @ X, gradients.sum()), 0, atol=1e-8)
    assert_allclose(gradients[errors > 1e-8], -0.9)
    assert_allclose(gradients[errors < -1e-8], 0.1)
    assert gradients.min() >= -0.9 - 1e-12 and gradients.max() <= 0.1 + 1e-12


def test_poisson_predicts_counts_and_probit_is_statsmodels():
    sm = pytest.importorskip("statsmodels.api")
    X, y, _ = sample("logistic")
    probit = sm.Probit(y > 0, np.column_stack([X, np.ones(len(y))])).fit(disp=0, tol=1e-12)
    assert_allclose(theta(bl.Learner(X, y, loss=bl.losses.Probit()).fit()), probit.params, atol=1e-8)
    counts = 1e6 * (y + 1)
    predicted = bl.Learner(X, counts, loss=bl.losses.Poisson()).fit().predict(X)
    assert_allclose(predicted, sm.GLM(counts, sm.add_constant(X), sm.families.Poisson()).fit().mu, rtol=1e-7)


def test_a_coefficients_scale_ignores_another_columns_effect_and_the_origin():
    X, y, _ = sample("ols")
    plain, other = (bl.OLS(X, labels).respond({}).scale() for labels in (y, y + 100 * X[:, 1] + 1.7e9))
    assert_allclose(other, plain, rtol=1e-5)
