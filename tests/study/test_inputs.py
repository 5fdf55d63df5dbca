"""What is refused before anything runs, and what the hash tells apart."""

import json
import pickle
import sys

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import bilevel as bl
from bilevel.study.fingerprint import fingerprint
from bilevel.study.inputs import read_methods, read_problems
from bilevel.study.shipping import pack
from tests.study.samples import nearest, slope_attack


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"problems": {}}, "no problems"),
        ({"problems": "missing.py"}, "no file"),
        ({"problems": {"p": nearest()}}, "function that returns"),
        ({"problems": [nearest, nearest]}, "Two problems"),
        ({"methods": []}, "no methods"),
        ({"methods": {"m": 3}}, "is a int"),
        ({"methods": {"m": {"seed": 1}}}, "seeds="),
        ({"seeds": [-1]}, "seeds is"),
        ({"seeds": 10**12}, "at most 10,000 seeds"),
        ({"seeds": 0}, "seeds is"),
        ({"time_limit": float("nan")}, "time_limit is"),
        ({"n_jobs": 0}, "n_jobs is"),
    ],
)
def test_bad_arguments(arguments, message, tmp_path):
    with pytest.raises(bl.InputError, match=message):
        bl.study.run(**{"problems": [nearest], "out": tmp_path / "runs"} | arguments)
    assert not (tmp_path / "runs").exists()


def test_a_json_file_is_not_taken_for_a_script(tmp_path):
    (tmp_path / "many.json").write_text("[]")
    with pytest.raises(bl.InputError, match="to a study, on its own"):
        read_problems({"p": tmp_path / "many.json"})


@pytest.mark.parametrize(
    ("known", "optimum"),
    [
        ({}, None),
        ({"status": "optimal", "verified": {"F": 2, "y": [0]}}, 2),
        ({"status": "infeasible", "verified": None}, np.inf),
        ({"status": "Infeasible"}, "refused"),
        ({"status": "infeasible", "verified": {"F": 2}}, "refused"),
        ({"verified": {"F": "n/a"}}, "refused"),
        ({"verified": {"F": np.inf}}, "refused"),
        ({"verified": 2.0}, "refused"),
    ],
)
def test_a_records_known_optimum_is_read_or_refused(tmp_path, known, optimum):
    record = {"name": "p", "nx": 0, "ny": 1, "leader": {"c": [1]}, "follower": {"c": [0]}} | known
    (path := tmp_path / "problems.json").write_text(json.dumps([record]))
    if optimum == "refused":
        with pytest.raises(bl.DataError, match="'p' has status"):
            read_problems(path)
    else:
        source = read_problems(path)["p"]
        assert source.factory(**source.arguments).optimum == optimum


def test_cvxpy_objects_are_never_pickled():
    x, built = cp.Variable(), nearest()
    for problems, methods in [
        ([lambda: built], None),
        ([nearest], [lambda p: {x: 0}]),
        ([nearest], {"m": {"start": {x: 0}}}),
    ]:
        with pytest.raises(bl.InputError, match="inside the factory"):
            bl.study.run(problems, methods)


def test_solvers_multiply_the_methods_that_name_none():
    methods = read_methods({"a": "scp", "b": {"solver": "SCS"}, "c": print}, [None, "OSQP"])
    assert list(methods) == ["a", "a/OSQP", "b", "c"]
    assert methods["a/OSQP"] == {"method": "scp", "solver": "OSQP"}


def test_a_script_runs_as_it_was_when_the_study_began(tmp_path):
    (tmp_path / "a.py").write_text("def problem(): return 1")
    (tmp_path / "_helper.py").touch()
    (source,) = read_problems(tmp_path).values()
    (tmp_path / "a.py").write_text("def problem(): return 2")
    (tmp_path / "scratch").mkdir()
    assert source.load(tmp_path / "scratch")() == 1


def defined(text, **names):
    namespace = {"__name__": "__main__", **names}
    exec(text, namespace)
    return namespace["f"]


@pytest.mark.parametrize(
    "text",
    [
        "f = lambda: {}",
        "def f(a={}): return a",
        "k = {}\ndef f(): return [k for _ in 'a']",
        "def g(): return {}\ndef f(): return g() + f()",
        "f = (lambda k: lambda: k)({})",
        "class A:\n def go(self): return {}\nf = A().go",
        "import functools\nf = functools.partial(max, {})",
        "import functools\n@functools.cache\ndef f(): return {}",
        "import dataclasses\n@dataclasses.dataclass\nclass A:\n k: int\n def __call__(self): ...\nf = A({})",
        "a = np.zeros(10**5)\na[77_777] = {}\nf = lambda: a",
        "a = pd.DataFrame(dict(a=['x', 'y'], b=[0, {}]))\nf = lambda: a",
        "a = sparse.eye_array(3) * {}\nf = lambda: a",
        "a = set(['x', 'y', {}])\nf = lambda: a",
        "a = np.random.default_rng({})\nf = lambda: a",
    ],
)
def test_the_hash_follows_code_and_data_but_not_layout(text):
    def hashed(number, prefix=""):
        return fingerprint(defined(prefix + text.format(number), np=np, pd=pd, sparse=sparse))

    assert hashed(1) == hashed(1, "# A comment.\nunused = 5\n") != hashed(2)


def test_the_hash_follows_a_module_imported_inside_a_method(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    hashes = set()
    for text in ("k = 1", "k = 2"):
        (tmp_path / "my_solver.py").write_text(text)
        hashes.add(fingerprint(defined("def f():\n import my_solver")))
    assert len(hashes) == 2


def test_the_hash_of_a_problem_ignores_ids_but_not_which_variable_is_where():
    def built(swap=False, nonneg=False, C=1.0):
        X, a, b = cp.Variable((4, 2)), cp.Variable(nonneg=nonneg), cp.Variable()
        follower = bl.Argmin(cp.Minimize(cp.square(b - a)), [b >= 0], variables=[b])
        svm = bl.SVM(X, [0, 1, 0, 1], C=C)
        goal = cp.sum_squares(X) + cp.sum(svm.coef) + a
        return bl.Problem(cp.Minimize(goal), [svm, follower, a <= b if swap else b <= a])

    assert fingerprint(built()) == fingerprint(built())
    others = [built(), built(swap=True), built(nonneg=True), built(C=2.0), slope_attack(0), slope_attack(1)]
    assert len(set(map(fingerprint, others))) == len(others)


def test_a_users_function_travels_by_value():
    assert pickle.loads(pack(nearest, "It")) is not nearest
    assert pickle.loads(pack(np.sum, "It")) is np.sum
