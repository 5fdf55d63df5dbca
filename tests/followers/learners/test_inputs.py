import tracemalloc

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

import bilevel as bl
from tests.followers.learners.cases import KINDS, learner, sample, theta

X, Y, WEIGHTS = sample("logistic")


def with_entry(array, place, value):
    changed = array.astype(float if isinstance(value, float) else object)
    changed[place] = value
    return changed


@pytest.mark.parametrize(
    "convert",
    [
        np.ndarray.tolist,
        lambda a: a.astype(np.uint8),
        lambda a: a.astype(np.float32),
        lambda a: np.broadcast_to(a, a.shape),
        lambda a: pd.DataFrame(a).astype({0: "Int64"}),
        np.asfortranarray,
        sp.csr_array,
        sp.coo_matrix,
        cp.Constant,
        lambda a: cp.Parameter(a.shape, value=a),
    ],
)
def test_every_container_gives_the_same_fit(convert):
    counts = np.round(20 * np.abs(X))
    for kind in KINDS:
        _, y, _ = sample(kind)
        assert_allclose(theta(learner(kind, convert(counts), y).fit()), theta(learner(kind, counts, y).fit()))


@pytest.mark.parametrize("names", [(0, 1), (False, True), ("ham", "spam"), (2.5, 7.0)])
@pytest.mark.parametrize("wrap", [list, np.array, pd.Series, pd.Categorical, pd.DataFrame])
def test_the_last_label_in_sort_order_is_positive(names, wrap):
    labels = [names[int(sign > 0)] for sign in Y]
    model, signed = bl.SVM(X, wrap(labels)), bl.SVM(X, Y).fit()
    assert_array_equal(theta(model.fit()), theta(signed))
    assert model.fit().predict(X).tolist() == [names[int(f > 0)] for f in signed.decision_function(X)]
    assert f"positive class is {names[1]!r}" in model.notes()[0]


def test_the_callers_arrays_are_neither_changed_nor_watched():
    arrays = [array.copy() for array in (X, Y, WEIGHTS)]
    model = bl.Ridge(arrays[0], arrays[1], sample_weight=arrays[2])
    before, loss = model.fit(), model.loss(arrays[0], arrays[1])
    model.coef.value, model.intercept.value = before.coef, before.intercept
    value = loss.value
    for array, original in zip(arrays, (X, Y, WEIGHTS), strict=True):
        assert_array_equal(array, original)
        array += 1
    assert_array_equal(theta(model.fit()), theta(before))
    assert loss.value == value
    with pytest.raises(ValueError, match="read-only"):
        before.coef[0] = 0


def test_parameters_are_read_at_each_fit():
    data, labels, C = cp.Parameter(X.shape), cp.Parameter(40), cp.Parameter(pos=True)
    model = bl.LogisticRegression(data, labels, C=C, classes=[0, 1])
    for sign in (1, -1):
        data.value, labels.value, C.value = X + sign, 1.0 * (sign * Y > 0), 2.0**sign
        assert_allclose(theta(model.fit()), theta(bl.LogisticRegression(X + sign, sign * Y, C.value).fit()))


def test_the_conditions_follow_a_parameter_of_three_classes():
    labels = cp.Parameter(40, value=np.arange(40) % 3)
    model = bl.LogisticRegression(X, labels)
    for shift in (0, 1):
        labels.value = (np.arange(40) + shift) % 3
        assert model.kkt().residuals()["stationarity"] < 1e-7


def test_a_kernel_fit_does_not_follow_a_parameter():
    data = cp.Parameter(X.shape, value=X)
    fit = bl.KernelSVM(data, Y, standardise=True).fit()
    before, data.value = fit.decision_function(X), X**2
    assert_array_equal(fit.decision_function(X), before)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: bl.OLS(with_entry(X, (3, 2), np.nan), Y), "nan at row 3, column 2"),
        (
            lambda: bl.OLS(pd.DataFrame(with_entry(X, (3, 2), np.inf), columns=[*"abcd"]), Y),
            "row 3, column 'c'",
        ),
        (lambda: bl.OLS(with_entry(X, (3, 2), "high"), Y), "'high'.*row 3, column 2"),
        (lambda: bl.OLS(with_entry(X, (3, 2), np.nan) + cp.Variable(X.shape), Y), "row 3, column 2"),
        (lambda: bl.OLS(np.ma.masked_greater(X, 1), Y), "masked"),
        (lambda: bl.OLS(X + 1j, Y), "not a real number"),
        (lambda: bl.OLS([[1, 2], [3]], [1, 2]), "rectangular"),
        (lambda: bl.OLS(X[:, 0], Y), "reshape"),
        (lambda: bl.OLS(X[:0], Y[:0]), "no rows"),
        (lambda: bl.OLS(X, Y[1:]), "40 rows and y has 39"),
        (lambda: bl.OLS(X, Y, sample_weight=WEIGHTS[1:]), "sample_weight has 39"),
        (lambda: bl.OLS(X, Y, sample_weight=with_entry(WEIGHTS, 5, -1.0)), "-1 at row 5"),
        (lambda: bl.OLS(X, Y, sample_weight=0 * Y), "no rows"),
        (lambda: bl.OLS(X, Y[:, None] + cp.Variable(40)), r"\(40, 1\)"),
        (lambda: bl.OLS(X, Y + cp.Variable((40, 1))), r"\(40, 1\)"),
        (lambda: bl.OLS(X, pd.Series(Y) + cp.Variable(40)), "to_numpy"),
        (lambda: bl.OLS(X[:2], [1.0, cp.Variable()]), "hstack"),
        (lambda: bl.OLS(X, cp.square(cp.Variable(40))), "affine"),
        (lambda: bl.OLS(X, cp.Variable(40, name="days")).fit(), "days has no value"),
        (lambda: bl.OLS(sp.eye_array(100_000), np.ones(100_000)).fit(), "dense"),
        (lambda: bl.OLS(X * 1e200, Y).fit(), "Rescale"),
        (lambda: bl.Ridge(X, Y, alpha=-1), "alpha is -1"),
        (lambda: bl.Ridge(X, Y, alpha=cp.Variable(2)), "one real number"),
        (lambda: bl.Learner(X, Y, loss="huber"), "bl.losses"),
        (lambda: bl.Learner(X, Y, loss=bl.losses.Squared(), alpha=2), "there is none"),
        (lambda: bl.Learner(X, Y, loss=bl.losses.Squared(), penalty=bl.penalties.L1(), alpha=2, C=1), "both"),
        (lambda: bl.Learner(X, -np.ones(len(X)), loss=bl.losses.Poisson()), "-1 at row 0"),
        (lambda: bl.losses.Quantile(1), "quantile is 1"),
        (lambda: bl.losses.Huber(0), "threshold is 0"),
        (lambda: bl.losses.Huber(cp.Parameter(value=1.0)), "threshold holds a cvxpy"),
        (lambda: bl.KernelSVM(X, Y, gamma=cp.Parameter(value=1.0)), "gamma holds a cvxpy"),
        (lambda: bl.ElasticNet(X, Y, l1_ratio=2), "l1_ratio is 2"),
        (lambda: bl.SVM(X, Y, C=0), "C is 0"),
        (lambda: bl.SVM(X, Y, C=np.inf), "finite"),
        (lambda: bl.LogisticRegression(X, Y, C=np.nan), "C is nan"),
        (lambda: bl.SVM(X, np.ones(40)), "one class"),
        (lambda: bl.SVM(X, np.arange(40) % 3), "3 classes"),
        (lambda: bl.SVM(X, with_entry(Y, 7, None)), "missing label at row 7"),
        (lambda: bl.SVM(X, pd.Series(with_entry(Y, 7, pd.NA))), "missing label at row 7"),
        (lambda: bl.SVM(X, with_entry(Y, 7, "yes")), "one type"),
        (lambda: bl.LogisticRegression(X, WEIGHTS), "regression"),
        (lambda: bl.LogisticRegression(X, cp.Variable(40), classes=[0, 1, 2]), "two classes"),
        (lambda: bl.SVM(X, Y).loss(X, 1.0 * (Y > 0)), "label 0.0"),
        (lambda: bl.SVM(X, Y).loss(X, ["a"] * 40), "label 'a'"),
        (lambda: bl.SVM(X, Y).loss(X[:, 1:], Y), "4 columns"),
        (lambda: bl.SVM(X, Y).decision_function(cp.Variable(X.shape)), "constant"),
        (
            lambda: bl.SVM(pd.DataFrame(X, columns=[*"abcd"]), Y).loss(pd.DataFrame(X, columns=[*"bacd"]), Y),
            "order",
        ),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(bl.InputError, match=message):
        make()


@pytest.mark.parametrize("attributes", [{"boolean": True}, {"bounds": [0, 1]}])
def test_the_flip_recipe_needs_signed_labels(attributes):
    flip = cp.Variable(40, **attributes)
    bl.SVM(X, cp.multiply(Y, 1 - 2 * flip)).validate({flip: np.zeros(40)})
    with pytest.raises(bl.ModelError, match="-1 and 1"):
        bl.SVM(X, cp.multiply((Y + 1) / 2, 1 - 2 * flip)).validate({flip: np.zeros(40)})


def test_unattacked_data():
    keep, flip = cp.Variable(40, boolean=True), cp.Variable(40, boolean=True)
    delta, new, rng = cp.Variable(X.shape), cp.Variable((6, 4)), np.random.default_rng(0)
    start = bl.SVM(X + delta, cp.multiply(Y, 1 - 2 * flip), sample_weight=keep).unattacked({}, rng)
    assert start[keep].all() and not start[flip].any() and not start[delta].any()
    assert not bl.OLS(X, Y, sample_weight=1 - keep).unattacked({}, rng)[keep].any()
    assert bl.OLS(delta, Y).unattacked({}, rng) == {}
    survey = 1.0 + np.arange(40) % 3
    assert bl.OLS(X, Y, sample_weight=cp.multiply(survey, keep)).unattacked({}, rng)[keep].all()
    assert not bl.OLS(X, Y, sample_weight=cp.multiply(survey, 1 - keep)).unattacked({}, rng)[keep].any()

    labels = np.array([1, 1, 1, 1, -1, -1])
    rows = bl.SVM(cp.vstack([X, new]), np.append(Y, labels)).unattacked({}, rng)[new]
    donors = [X.tolist().index(row) for row in rows.tolist()]
    assert len(set(donors)) == 6
    assert_array_equal(Y[donors], -labels)

    responses = cp.Variable(6)
    start = bl.OLS(cp.vstack([X, new]), cp.hstack([WEIGHTS, responses])).unattacked({}, rng)
    assert_array_equal(WEIGHTS[[X.tolist().index(row) for row in start[new].tolist()]], start[responses])


def test_no_temporary_is_as_large_as_the_data():
    X0, y, _ = sample("logistic", 20_000, 60)
    X = cp.Variable(X0.shape)
    model = bl.LogisticRegression(X, y)
    tracemalloc.start()
    response = model.respond({X: X0})
    response.gram({X: 1.0})
    response.scale()
    fitting = tracemalloc.get_traced_memory()[1]
    response.pull(np.ones(61))
    pulling = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert fitting < 0.3 * X0.nbytes and pulling < 1.3 * X0.nbytes
