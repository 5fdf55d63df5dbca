"""The choice among proofs, with stand-ins for the proofs themselves."""

import pickle

import cvxpy as cp
import numpy as np
import pytest

import bilevel as bl
from bilevel.bounds import Bound, Certificate, best_certificate, check_bound, registry


@pytest.fixture
def asked(monkeypatch):
    """Register proofs of the bounds 1, 9 (which does not apply), 0, 4 and 3, and list those that run."""
    names = []

    def stand_in(value):
        def prove(form, request):
            names.append(value)
            return Certificate(str(value), "a stand-in", value)

        return Bound(str(value), lambda form: "it never applies" if value == 9 else None, prove)

    monkeypatch.setattr(registry, "BOUNDS", tuple(map(stand_in, (1, 9, 0, 4, 3))))
    return names


def form_and_incumbent(value):
    x = cp.Variable()
    problem = bl.Problem(cp.Maximize(-x))
    return problem.normal_form(), problem.evaluate({x: value})


@pytest.mark.parametrize(("value", "runs"), [(5, [1, 0, 4, 3]), (4, [1, 0, 4])])
def test_the_highest_bound_wins_and_a_closed_gap_ends_the_search(asked, value, runs):
    known = Certificate("own", "the method", 0.5, order={"rows": [2]})
    best = best_certificate(*form_and_incumbent(value), known=known)
    assert (best.bound, best.order, asked) == (4, known.order, runs)


@pytest.mark.parametrize("setting", [{"prove": False}, {"seconds": 0}])
def test_no_proof_runs_when_none_is_wanted_or_time_is_up(asked, setting):
    assert best_certificate(*form_and_incumbent(5), **setting) is None
    assert asked == []


def test_data_read_as_attributes_after_pickling():
    certificate = pickle.loads(pickle.dumps(Certificate("own", "a solver", data={"C": 2.0})))
    assert certificate.C == 2
    assert not hasattr(certificate, "alpha")
    with pytest.raises(bl.InputError, match="rests on a solver"):
        check_bound(certificate, np.eye(2), [0, 1])
