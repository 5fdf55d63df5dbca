"""The published test problems, with verified optima."""

import numpy as np
import pytest

import bilevel as bl
from tests.methods.exact.oracle import enumerated, from_json, rescaled
from tests.methods.exact.spellings import SPELLINGS, build


def mistakes(records, solve):
    """Return the results that are not proved and right. The optima are verified to about 1e-6."""
    wrong = {}
    for number, record in enumerate(records):
        result = solve(number, record)
        optimum = record["verified"]["F"] if record["verified"] else np.inf
        if result.status != record["status"] or result.value != pytest.approx(optimum, rel=0, abs=1e-5):
            wrong[record["name"]] = result
    return wrong


def test_auto_proves_every_problem(textbook_problems):
    def solve(number, record):
        return build(from_json(record), SPELLINGS[number % 4]).solve()

    assert not mistakes(textbook_problems, solve)


def test_other_units_and_spellings_change_nothing(textbook_problems):
    def solve(number, record):
        return build(rescaled(from_json(record), number, 6), SPELLINGS[(number + 1) % 4]).solve()

    assert not mistakes(textbook_problems, solve)


def test_loose_bounds_change_nothing(textbook_problems):
    def solve(_, record):
        instance = from_json(record)
        follower = instance.followers[0]
        own = np.eye(len(follower["c"]))[follower["own"]]
        follower["A"] = np.vstack([follower["A"], own, -own])
        follower["b"] = np.append(follower["b"], np.full(2 * len(own), 1e7))
        return build(instance).solve()

    assert not mistakes(textbook_problems[::6], solve)


def test_big_m_is_right_whenever_it_says_optimal(textbook_problems):
    """A small M cuts off the optimum of some of these problems, and a huge one defeats the solver."""
    linear = [record for record in textbook_problems if record["class"] == "LP-LP" and record["verified"]]
    proved = missed = 0
    for record in linear[::2]:
        for guess in (0.5, 1e7):
            result = build(from_json(record)).solve("big_m", slack_bound=guess, dual_bound=guess)
            is_right = result.value == pytest.approx(record["verified"]["F"], abs=1e-5)
            assert is_right or (result.status in ("feasible", "not_found") and result.bound is None)
            proved, missed = proved + (result.status == "optimal"), missed + (not is_right)
    assert proved and missed


def test_the_loader_reads_the_same_problems(textbook_problems):
    assert not mistakes(textbook_problems[::4], lambda _, record: bl.textbook.from_record(record).solve())


def test_the_oracle_reproduces_the_verified_optima(textbook_problems):
    for record in (r for r in textbook_problems if r["verified"] and len(r["follower"]["b"]) <= 3):
        assert enumerated(from_json(record)) == pytest.approx(record["verified"]["F"], abs=1e-5)
