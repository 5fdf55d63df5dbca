import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import linear_model
from sklearn.naive_bayes import MultinomialNB

import bilevel as bl
from bilevel.online import Reject, SGDClassifier
from tests.online.digits import TEST, TRAIN, only, plain_step, recall, stream, train, warm

SIXES = TRAIN[0][TRAIN[1] == 6]
WITHOUT_NINES = only(TRAIN, TRAIN[1] != 9)


def sklearn_sgd():
    return linear_model.SGDClassifier("log_loss", learning_rate="constant", eta0=0.02, random_state=0)


def test_the_step_averages_over_the_accepted_rows_and_the_rest_are_recorded():
    model, (X, y) = warm(), next(stream(1))
    y[:5] = (y[:5] + 5) % 10
    own = model.predict_proba(X)[np.arange(32), y]
    expected, _ = plain_step(model.coef_, model.intercept_, X[own >= 0.1], y[own >= 0.1], 0.1)
    guard = Reject(model, keep=3).partial_fit(X, y)
    assert_allclose(model.coef_, expected, atol=1e-13)
    assert_array_equal(guard.rejected_, own < 0.1)
    assert (guard.n_seen_, guard.n_rejected_, guard.n_exempted_) == (32, np.sum(own < 0.1), 0)
    assert [entry.position for entry in guard.history_] == np.flatnonzero(own < 0.1)[-3:].tolist()
    last = guard.history_[-1]
    assert (last.label, last.probability) == (y[last.position], own[last.position])
    assert_array_equal(last.x, X[last.position])


def test_pure_poison_gives_no_step():
    guard = Reject(warm())
    for _ in range(50):
        guard.partial_fit(SIXES[:32], [7] * 32)
    assert_array_equal(guard.coef_, warm().coef_)


@pytest.mark.parametrize("threshold", [{9: 0.1}, [0] * 9 + [0.1]])
def test_each_class_may_have_its_own_threshold(threshold):
    guard = Reject(warm(), threshold).partial_fit(SIXES[:2], [9, 7])
    assert guard.rejected_.tolist() == [True, False]


@pytest.mark.parametrize("threshold", [-0.1, 1, np.nan, "0.1", [0.1, 0.1], {12: 0.1}, None])
def test_a_bad_threshold_is_refused(threshold):
    with pytest.raises(bl.InputError):
        Reject(warm(), threshold)


@pytest.mark.parametrize("make", [SGDClassifier, MultinomialNB])
@pytest.mark.parametrize("threshold", [0.1, 0.3])
def test_every_class_is_learned_from_a_cold_start(make, threshold):
    guard, plain = train(Reject(make(), threshold), steps=200), train(make(), steps=200)
    assert min(recall(guard, label) - recall(plain, label) for label in range(10)) > -0.2
    assert guard.score(*TEST) > plain.score(*TEST) - 0.03
    # Only a class that would still lose many honest rows may be exempt.
    for label in guard.exempt_:
        assert np.mean(guard.predict_proba(TRAIN[0][TRAIN[1] == label])[:, label] < threshold) > 0.2


@pytest.mark.parametrize(
    ("make", "wrapped_early"), [(SGDClassifier, False), (SGDClassifier, True), (sklearn_sgd, False)]
)
def test_a_late_class_is_learned(make, wrapped_early):
    model = train(Reject(make()) if wrapped_early else make(), WITHOUT_NINES, 150)
    guard = model if wrapped_early else Reject(model)
    assert recall(train(guard, steps=200), 9) > 0.75


def test_the_papers_rule_alone_locks_a_late_class_out():
    assert recall(train(Reject(train(SGDClassifier(), WITHOUT_NINES), grace=0)), 9) == 0


def test_a_class_that_was_forgotten_is_learned_again():
    guard = Reject(warm())
    guard.model.intercept_[9] -= 6
    assert recall(guard, 9) == 0
    assert recall(train(guard), 9) > 0.75


def test_labels_that_all_changed_are_learned():
    y = np.arange(64) % 2
    X = 20.0 * y[:, None] - 10
    guard = Reject(train(SGDClassifier(), (X, y), 20, classes=[0, 1]))
    assert train(guard, (X, 1 - y), classes=[0, 1]).score(X, 1 - y) == 1


def test_a_flood_does_not_open_a_known_class():
    guard = Reject(warm())
    for X, y in stream(200):
        X[:24], y[:24] = SIXES[:24], 7
        assert guard.partial_fit(X, y).rejected_[:24].all()
    assert guard.n_exempted_ == 0


def test_an_attacker_cannot_use_up_a_late_classes_exemption():
    guard, junk = Reject(train(SGDClassifier(), WITHOUT_NINES)), np.zeros((4, 64))
    junk[:, ::8] = 3
    for X, y in bl.online.batches(*WITHOUT_NINES, steps=100):
        guard.partial_fit(np.vstack([X, junk]), [*y, 9, 9, 9, 9])
    assert 9 not in guard.exempt_
    assert recall(train(guard), 9) > 0.75


def test_an_exempt_class_gets_only_its_share_of_a_batch():
    guard = Reject(train(SGDClassifier(), WITHOUT_NINES))
    assert guard.exempt_.tolist() == [9]
    guard.partial_fit(SIXES[:30], [9] * 30)
    assert (guard.n_exempted_, guard.n_rejected_) == (3, 27)


@pytest.mark.filterwarnings("error")
def test_a_trained_scikit_learn_model_is_protected_at_once_and_keeps_its_column_names():
    frame = pd.DataFrame(TRAIN[0]).add_prefix("pixel")
    guard = Reject(MultinomialNB().fit(frame, TRAIN[1]))
    guard.partial_fit(frame[TRAIN[1] == 6][:4], [6, 6, 7, 7])
    assert guard.rejected_.tolist() == [False, False, True, True]


@pytest.mark.parametrize(
    "model", [linear_model.SGDClassifier(), linear_model.LogisticRegression(), SGDClassifier]
)
def test_a_model_without_steps_or_probabilities_is_refused(model):
    with pytest.raises(bl.ModelError, match="needs a classifier with"):
        Reject(model)
