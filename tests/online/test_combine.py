import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit, logit, softmax
from sklearn import linear_model
from sklearn.metrics import log_loss
from sklearn.naive_bayes import MultinomialNB
from sklearn.neural_network import MLPClassifier

import bilevel as bl
from bilevel.online import Attack, Combine, Reject, SGDClassifier, simulate
from tests.online.digits import TEST, TRAIN, VALIDATION, plain_step, stream, train, warm

FLIPS = bl.online.flipped_labels(TRAIN, confuse=(3, 8))


def test_the_prediction_mixes_two_learners_that_began_at_the_same_weights():
    model = warm()
    combined, states = Combine(model, 1e-3, validation=VALIDATION), [(model.coef_, model.intercept_)] * 2
    for X, y in stream(10):
        combined.partial_fit(X, y)
        states = [plain_step(*state, X, y, rate) for state, rate in zip(states, (0.1, 1e-3), strict=True)]
    fast, slow = (softmax(TEST[0] @ W.T + b, axis=1) for W, b in states)
    assert_allclose(combined.predict_proba(TEST[0]), combined.weight * fast + (1 - combined.weight) * slow)


def test_the_weight_takes_a_gradient_step_on_the_validation_loss():
    combined = Combine(warm(), validation=VALIDATION, step=0.7)
    combined.weight = 0.6
    combined.partial_fit(*FLIPS)
    fast, slow = (model.predict_proba(VALIDATION[0]) for model in (combined.model, combined.slow))
    up, down = (
        log_loss(VALIDATION[1], w * fast + (1 - w) * slow)
        for w in expit(logit(0.6) + np.array([1e-5, -1e-5]))
    )
    assert logit(combined.weight) - logit(0.6) == pytest.approx(-0.7 * (up - down) / 2e-5, rel=1e-5)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Combine(warm(), validation=VALIDATION),
        lambda: train(Combine(SGDClassifier(), validation=VALIDATION), steps=600),
        lambda: train(Combine(train(SGDClassifier(), steps=1), validation=VALIDATION), steps=600),
    ],
    ids=["warm", "cold", "barely started"],
)
def test_the_weight_falls_under_attack_and_recovers(make):
    models = {"fast": warm(), "combined": make()}
    trace = simulate(models, stream(400), test=TEST, attacks=Attack(FLIPS, 20, 120, 0.3))
    weight, error = trace.weight["combined"], trace.mean("error", 70, 120)
    # On clean data the learners are about as good as each other, so λ need not rest on its limit.
    assert (weight[0], weight.min(), weight[-1]) == pytest.approx((0.92, 0.08, 0.92), abs=0.01)
    assert trace.steps[np.argmax(weight < 0.8)] > 20
    clean = trace.error["fast"][0]
    assert error["combined"] - clean < (error["fast"] - clean) / 4


def test_a_model_warmed_up_after_wrapping_passes_its_weights_on():
    combined = Combine(SGDClassifier(), validation=VALIDATION)
    train(combined.model, steps=600)
    assert_allclose(train(combined, steps=1).slow.coef_, warm().coef_, atol=1e-4)


def test_a_rolling_window_follows_honest_change_and_stays_bounded():
    combined = train(Combine(SGDClassifier(), window=100))
    assert combined.slow.score(*TEST) > 0.85
    train(combined, (TRAIN[0], 9 - TRAIN[1]))
    assert combined.weight == 0.92
    assert combined.score(TEST[0], 9 - TEST[1]) > 0.8


def test_poison_in_a_rolling_window_does_not_renew_the_slow_learner():
    y = np.arange(400) % 2
    X = np.random.default_rng(0).normal(size=(400, 2)) + np.outer(y - 0.5, [2, 0])
    combined = train(Combine(SGDClassifier()), (X, y), 200, classes=[0, 1])
    attack = Attack(([[3.0, 3.0]], [0]), 0, 60, 0.3)
    after = simulate(combined, bl.online.batches(X, y, steps=60), test=(X, y), attacks=attack).models["model"]
    assert after.model.score(X, y) + 0.05 < combined.score(X, y) < after.slow.score(X, y) + 0.01


NESTINGS = [
    lambda m: Reject(Combine(m, validation=VALIDATION)),
    lambda m: Combine(Reject(m), validation=VALIDATION),
]


@pytest.mark.parametrize("wrap", NESTINGS)
def test_nested_defences_protect_a_scikit_learn_model(wrap):
    model = linear_model.SGDClassifier(
        "log_loss", learning_rate="constant", eta0=0.02, max_iter=20, tol=None, random_state=0
    )
    attack = Attack(bl.online.flipped_labels(TRAIN, confuse=(6, 7), mixed_labels=False), 0, 8, 0.3)
    models = {"plain": model.fit(*TRAIN), "model": wrap(model)}
    trace = simulate(models, stream(8), test=TEST, attacks=attack)
    assert trace.poison_rejected["model"][-1] > 0.6 * trace.poison_seen[-1]
    plain, defended = (error[-1] - error[0] for error in trace.error.values())
    assert defended < plain / 4


@pytest.mark.parametrize("wrap", NESTINGS)
def test_defences_nest_in_either_order(wrap):
    # Sixes called 7 are plain to a young model, as threes called 8 are not.
    attack = Attack(bl.online.flipped_labels(TRAIN, confuse=(6, 7), mixed_labels=False), 110, 150, 0.3)
    trace = simulate(
        {"model": wrap(SGDClassifier()), "plain": SGDClassifier()},
        stream(150),
        test=TEST,
        attacks=attack,
        every=50,
    )
    clean = 1 - train(SGDClassifier(), steps=150, seed=1).score(*TEST)
    assert trace.error["model"][-1] - clean < (trace.error["plain"][-1] - clean) / 4
    assert trace.poison_rejected["model"][-1] > 0.6 * trace.poison_seen[-1]
    assert 0.08 <= trace.weight["model"][-1] <= 0.92


@pytest.mark.parametrize(
    ("model", "weights"),
    [
        (linear_model.SGDClassifier("log_loss", random_state=0), lambda m: m.coef_),
        (MLPClassifier((16,), learning_rate_init=0.05, random_state=0), lambda m: m.coefs_[0]),
    ],
)
def test_a_scikit_learn_copy_is_really_slow(model, weights):
    before = weights(train(model, steps=60)).copy()
    combined = Combine(model, 1e-6, validation=VALIDATION).partial_fit(*FLIPS)
    assert np.abs(weights(combined.slow) - before).max() < 1e-2 * np.abs(weights(model) - before).max()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"limits": (0.9, 0.1)}, "limits"),
        ({"limits": (0, 1)}, "limits"),
        ({"slow_rate": 0}, "slow_rate"),
        ({"window": 0}, "window"),
        ({"window": 5, "validation": VALIDATION}, "ignored"),
        ({"validation": TEST[0]}, "pair"),
        ({"validation": (TEST[0][:2], [1, 33])}, "33"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(bl.InputError, match=message):
        Combine(warm(), **settings)


def test_a_model_without_a_rate_is_refused():
    with pytest.raises(bl.ModelError, match="no learning rate"):
        Combine(MultinomialNB())
