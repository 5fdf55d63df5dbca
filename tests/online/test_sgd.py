import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import ndtr
from sklearn import linear_model
from sklearn.metrics import log_loss

import bilevel as bl
from bilevel.online import Combine, Reject, SGDClassifier
from tests.online.digits import TEST, TRAIN, VALIDATION, plain_step, stream, train, warm

WRAPPERS = {
    "plain": lambda model: model,
    "reject": Reject,
    "combine": Combine,
    "both": lambda model: Reject(Combine(model, validation=VALIDATION)),
}


def test_multinomial_steps_match_the_textbook():
    model, W, b = SGDClassifier(0.3), np.zeros((10, 64)), np.zeros(10)
    for X, y in stream(20):
        model.partial_fit(X, y, classes=range(10))
        W, b = plain_step(W, b, X, y, 0.3)
    assert_allclose(model.coef_, W, atol=1e-13)
    assert_allclose(model.intercept_, b, atol=1e-13)
    assert model.class_count_.sum() == 20 * 32


def test_binary_steps_match_scikit_learn():
    ours = SGDClassifier(0.05)
    theirs = linear_model.SGDClassifier("log_loss", penalty=None, learning_rate="constant", eta0=0.05)
    for x, digit in zip(TRAIN[0][:60], TRAIN[1], strict=False):
        for model in (ours, theirs):
            model.partial_fit(x[None], ["odd" if digit % 2 else "even"], classes=["odd", "even"])
    assert_allclose(ours.coef_, theirs.coef_, atol=1e-12)
    assert_allclose(ours.predict_proba(TEST[0]), theirs.predict_proba(TEST[0]), atol=1e-12)
    assert_array_equal(ours.predict(TEST[0]), theirs.predict(TEST[0]))


def test_another_loss_matches_scikit_learn_and_probit_gives_the_normal_distribution():
    ours = SGDClassifier(0.01, loss=bl.losses.SquaredHinge())
    theirs = linear_model.SGDClassifier("squared_hinge", penalty=None, learning_rate="constant", eta0=0.01)
    probit = SGDClassifier(loss=bl.losses.Probit())
    for x, digit in zip(TRAIN[0][:30], TRAIN[1], strict=False):
        for model in (ours, theirs, probit):
            model.partial_fit(x[None], [digit % 2], classes=[0, 1])
    assert_allclose(ours.coef_, theirs.coef_, atol=1e-12)
    assert_allclose(probit.predict_proba(TEST[0])[:, 1], ndtr(probit.decision_function(TEST[0])), atol=1e-12)


def test_steps_that_grow_without_end_are_refused():
    with pytest.raises(bl.DataError, match="diverges at rate=1"):
        train(SGDClassifier(1, loss=bl.losses.SquaredHinge()), (TRAIN[0], TRAIN[1] % 2), 40, classes=[0, 1])


@pytest.mark.parametrize("loss", [bl.losses.Hinge(), bl.losses.Squared(), "log_loss"])
def test_a_loss_that_is_no_smooth_classifiers_is_refused(loss):
    with pytest.raises(bl.ModelError, match="smooth classification loss"):
        SGDClassifier(loss=loss)


def test_a_step_is_the_followers_response():
    model, (X, y) = warm(), next(stream(1))
    step = bl.LogisticRegression(X, y, classes=range(10)).sgd_step(model, 0.1)
    assert_allclose(model.partial_fit(X, y).coef_, step.respond({}).values[step.coef], atol=1e-13)


@pytest.mark.parametrize(
    "convert",
    [np.ndarray.tolist, np.asfortranarray, pd.DataFrame, sp.csr_array, np.uint8, np.float32],
)
@pytest.mark.parametrize("wrap", ["plain", "both"])
def test_any_array_gives_the_same_step(convert, wrap):
    X, y = np.rint(TRAIN[0][:32]), TRAIN[1][:32]
    expected = WRAPPERS[wrap](warm()).partial_fit(X, y).predict_proba(X)
    found = WRAPPERS[wrap](warm()).partial_fit(convert(X), pd.Series(y)).predict_proba(convert(X))
    assert_allclose(found, expected, atol=1e-13)


@pytest.mark.parametrize("names", [list("abcdefghij"), np.arange(10) * 0.5 - 2])
def test_labels_may_be_any_values(names):
    names = np.array(names)
    model = train(Reject(Combine(SGDClassifier())), (TRAIN[0], names[TRAIN[1]]), 40, classes=names[::-1])
    assert_array_equal(
        model.predict(TEST[0]), names[train(Reject(Combine(SGDClassifier())), steps=40).predict(TEST[0])]
    )


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
@pytest.mark.parametrize(
    ("X", "y", "message"),
    [
        (np.zeros((0, 64)), [], "empty"),
        (np.zeros((2, 64)), [1, 17], "17"),
        (np.zeros((2, 64)), ["1", "2"], "label"),
        (np.zeros((2, 64)), [1], "2 rows"),
        (np.zeros((2, 63)), [1, 2], "63 columns"),
        (np.full((2, 64), np.nan), [1, 2], "row 0"),
        (np.full((2, 64), np.inf), [1, 2], "row 0"),
    ],
)
def test_a_bad_batch_is_refused_and_changes_nothing(wrap, X, y, message):
    model = wrap(warm())
    before = model.predict_proba(TEST[0][:5])
    with pytest.raises(bl.DataError, match=message):
        model.partial_fit(X, y)
    assert_array_equal(model.predict_proba(TEST[0][:5]), before)


@pytest.mark.parametrize("n_classes", [2, 10])
@pytest.mark.parametrize("factor", [1e4, 1e200])
@pytest.mark.parametrize("wrap", ["plain", "both"])
def test_divergence_names_the_rate_and_the_scale(n_classes, factor, wrap):
    X = TRAIN[0].copy()
    X[:, 20] *= factor
    model = SGDClassifier(0.1) if wrap == "plain" else Reject(Combine(SGDClassifier(0.1)))
    with pytest.raises(bl.DataError, match=r"rate=0\.1.*scale of feature 20"):
        train(model, (X, TRAIN[1] % n_classes), 20, classes=range(n_classes))


@pytest.mark.parametrize("scale", [16, 255])
def test_unscaled_pixels_that_can_be_learned_are_not_called_divergent(scale):
    assert train(SGDClassifier(0.1), (scale * TRAIN[0], TRAIN[1])).score(scale * TEST[0], TEST[1]) > 0.85


def with_idle_feature(scale, seed=0, noise=0.5):
    """Feature 0 decides the label, with 86% accuracy at this noise. Feature 1 is near 3 `scale`."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(3200, 3))
    X[:, 1] = scale * (X[:, 1] + 3)
    return X, (X[:, 0] + noise * rng.normal(size=3200) > 0).astype(int)


@pytest.mark.parametrize("scale", [10, 30, 100])
@pytest.mark.parametrize("wrap", ["plain", "reject", "combine"])
def test_a_learner_stuck_at_chance_says_so_and_its_advice_works(scale, wrap):
    X, y = with_idle_feature(scale)
    with pytest.raises(bl.DataError, match=r"rate=0\.1.*scale of feature 1") as caught:
        train(WRAPPERS[wrap](SGDClassifier(0.1)), (X, y), 200, classes=[0, 1])
    advised = float(str(caught.value).split()[-1].rstrip("."))
    model = train(SGDClassifier(advised), (X, y), 200, classes=[0, 1])
    assert log_loss(y, model.predict_proba(X)) < 1  # It was over 5.


@pytest.mark.parametrize(
    "data",
    [
        with_idle_feature(3),  # At chance at first.
        with_idle_feature(1, noise=1e9),  # At chance for good: there is nothing to learn.
        (255 * np.tile(TRAIN[0], 12), TRAIN[1] // 5),  # Large steps that learn slowly.
        (np.random.default_rng(0).normal(size=(500, 2000)), np.arange(500) % 2),
    ],
)
def test_a_healthy_stream_is_not_called_divergent(data):
    assert train(SGDClassifier(0.1), data, 150, classes=[0, 1]).class_count_.sum() == 150 * 32


def test_an_absurd_rate_is_called_divergent():
    with pytest.raises(bl.DataError, match=r"diverges at rate=1e\+06"):
        train(SGDClassifier(1e6), steps=5)


def test_classes_are_needed_first_and_never_change():
    X, y = next(stream(1))
    with pytest.raises(bl.DataError, match="needs classes="):
        SGDClassifier().partial_fit(X, y)
    with pytest.raises(bl.DataError, match="began with"):
        warm().partial_fit(X, y, classes=range(11))
    with pytest.raises(bl.ModelError, match="not been trained"):
        SGDClassifier().predict(X)


@pytest.mark.parametrize("rate", [0, -1, np.nan, np.inf, "fast"])
def test_a_bad_rate_is_refused(rate):
    with pytest.raises(bl.InputError, match="rate"):
        SGDClassifier(rate)


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_copies_go_on_as_the_original(wrap):
    model = train(wrap(warm()), steps=5)
    twins = [model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    first, *others = [train(twin, steps=5, seed=3).predict_proba(TEST[0]) for twin in twins]
    for other in others:
        assert_array_equal(other, first)
