"""Grades, tables and pictures, from rows whose answers are worked out by hand."""

import csv
import io
import json
import sys

import matplotlib.pyplot as plt
import numpy as np
import pytest

import bilevel as bl
from bilevel.cli import main
from bilevel.study import Study


def row(problem="p", method="a", seed=0, **fields):
    plain = {
        "outcome": "solved",
        "status": "local",
        "feasible": True,
        "sense": 1,
        "value": 1.0,
        "solve_time": 1.0,
    }
    return {"problem": problem, "method": method, "seed": seed, "instance": problem} | plain | fields


def study(*rows):
    names = {f"{kind}s": list(dict.fromkeys(r[kind] for r in rows)) for kind in ("problem", "method")}
    plan = {"keys": range(len(rows)), "rtol": 1e-4, "atol": 1e-6, "time_limit": 15.0, **names}
    plan["feasibility_tolerance"] = 1e-6
    return Study(plan, dict(enumerate(rows)))


NO_POINT = {"value": None, "feasible": None}


@pytest.mark.parametrize("sense", [1, -1])
@pytest.mark.parametrize(
    ("fields", "is_false"),
    [
        ({"status": "optimal", "value": 1.00005}, False),
        ({"status": "optimal", "value": 1.0002}, True),
        ({"status": "local", "value": 2.0}, False),
        ({"status": "optimal", "value": 1.0, "optimum": 0.5}, True),
        ({"value": 2.0, "bound": 1.00005}, False),
        ({"value": 2.0, "bound": 1.5}, True),
        ({"value": 2.0, "claimed_value": 1.0}, True),
        ({"status": "infeasible", **NO_POINT}, True),
        ({"status": "unbounded", "optimum": 1.0, **NO_POINT}, True),
        ({"status": "unbounded", "optimum": -np.inf, **NO_POINT}, False),
        ({"status": "optimal", "optimum": -np.inf}, True),
    ],
)
def test_claims_are_held_against_other_runs_and_the_known_optimum(fields, is_false, sense):
    mirrored = {
        name: sense * x if isinstance(x, float) else x for name, x in ({"value": 1.0} | fields).items()
    }
    runs = study(row(value=sense * 1.0, sense=sense), row(method="b", seed=1, sense=sense, **mirrored)).runs
    assert runs.false_claim.tolist() == [False, is_false]


def test_a_true_claim_of_infeasibility_reaches_the_optimum():
    proved = row(status="infeasible", optimum="inf", claimed_value="inf", **NO_POINT)
    found = study(proved, row(method="b", outcome="failed", status="not_found", optimum="inf", **NO_POINT))
    assert found.runs.reached.tolist() == [True, False]
    assert found.ratios("quality").to_numpy().tolist() == [[1, np.inf]]


def test_a_proved_bound_refutes_a_claim_of_unboundedness():
    claim = row(method="b", status="unbounded", **NO_POINT)
    assert study(row(), claim).runs.false_claim.tolist() == [False, False]
    runs = study(row(algorithm="convex", bound=1.0), claim).runs
    assert (runs.false_claim.tolist(), runs.reached.tolist()) == ([False, True], [True, False])


def test_troubles_with_one_reason_share_a_row():
    crashes = [row(seed=k, outcome="crashed", reason=why, **NO_POINT) for k, why in enumerate("xyx")]
    found = study(*crashes, row(seed=3))
    assert found.troubles()[["seeds", "reason"]].to_numpy().tolist() == [["0 2", "x"], ["1", "y"]]
    assert found.report().endswith(found.troubles("text"))
    assert "reason" not in study(row()).report()


def test_infeasible_iterates_are_pale():
    ax = study(row(history=[[0, 0.1, 0.0, 0.5], [1, 0.2, 3.0, 0.0]])).convergence(by="iteration")
    pale, firm = ax.lines
    plt.close("all")
    assert (pale.get_alpha(), pale.get_ydata().tolist()) == (0.3, [0, 3, 1])
    np.testing.assert_array_equal(firm.get_ydata(), [np.nan, 3, 1])


@pytest.fixture
def two_by_two():
    history = [[0, 0.1, 9.0, 0.0], [1, 0.2, 3.0, 0.0]]
    yield study(
        row("p", "a", solve_time=1.0, value=2.0),
        row("p", "b", solve_time=3.0, value=2.0, history=history),
        row("q", "a", solve_time=0.1, value=3.0),
        row("q", "b", solve_time=8.0, value=2.0),
    )
    plt.close("all")


def test_a_quick_poor_answer_does_not_win(two_by_two):
    assert two_by_two.ratios().to_numpy().tolist() == [[1, 3], [np.inf, 1]]
    assert two_by_two.ratios(within=0.5).to_numpy().tolist() == [[1, 3], [1, 80]]
    assert two_by_two.ratios("quality").to_numpy().tolist() == [[1, 1], [1.5, 1]]
    assert two_by_two.summary().geomean_time.tolist() == pytest.approx(
        [(2 * 16) ** 0.5 - 1, (4 * 9) ** 0.5 - 1]
    )


def test_pictures_show_the_ratios_and_the_iterates(two_by_two, tmp_path):
    a, b = (dict(line.get_xydata()) for line in two_by_two.profile().lines)
    assert (set(a.values()), b[1], b[3]) == ({0.5}, 0.5, 1)
    assert two_by_two.convergence("p").lines[1].get_xydata().tolist() == [[0.1, 9], [0.2, 3], [3, 2]]
    assert len(list(two_by_two.save_plots(tmp_path).glob("*.png"))) == 3


def test_the_table_gives_the_spread_over_seeds():
    found = study(row(value=1.0), row(seed=1, value=3.0), row(seed=2, outcome="crashed", **NO_POINT))
    assert found.table()[["value", "value_std"]].to_numpy().tolist() == [[2, pytest.approx(2**0.5)]]
    assert "2 solved, 1 crashed" in found.table("text")
    assert r"2.0 $\pm$ 1.4" in found.table("latex")


@pytest.mark.parametrize(
    ("mean", "spread", "text"),
    [
        (10.01017, 0.1912, "10.01 ± 0.19"),
        (123456.7, 1234.0, "123500 ± 1200"),
        (-0.001, 0.996, "0.0 ± 1.0"),
        (3.14159e-12, 1.23e-13, "3.14e-12 ± 1.2e-13"),
        (175.62, 1e-9, "175.62"),
    ],
)
def test_a_mean_has_the_digits_that_its_spread_warrants(mean, spread, text):
    found = study(*(row(seed=k, value=mean + (k - 1) * spread) for k in range(3)))
    assert f"  {text}  " in found.table("text")


def test_names_stay_text():
    names = ['=HYPERLINK("x")', r"_\input{a}$^$&%#", "two\nlines\x1b[2J"]
    found = study(*(row(method=name, value=-1.0, measures={"@m": "+A1"}) for name in names))
    cells = list(csv.DictReader(io.StringIO(found.table("csv"))))
    assert [line["method"] for line in cells] == ["'" + names[0], *names[1:]]
    assert (cells[0]["value"], cells[0]["'@m"]) == ("-1.0", "'+A1")
    assert r"\_\textbackslash{}input\{a\}\$\textasciicircum{}\$\&\%\#" in found.table("latex")
    assert "two lines [2J" in found.table("text")
    ax = found.profile()
    ax.figure.canvas.draw()
    assert [text.get_text() for text in ax.get_legend().get_texts()] == [*names[:2], "two lines [2J"]
    plt.close("all")


def test_the_command_runs_a_json_file_and_reopens_it(tmp_path, capsys):
    # The follower answers y = x, so the leader's best is 1 at x = y = 1.
    level = {"Q": [[0, 0], [0, 0]], "c": [0, 1], "Aeq": [], "beq": []}
    record = {"name": "line", "nx": 1, "ny": 1, "verified": {"F": 1.0}}
    record |= {
        "leader": level | {"c0": 0, "A": [[-1, 0]], "b": [-1]},
        "follower": level | {"A": [[1, -1]], "b": [0]},
    }
    (tmp_path / "problems.json").write_text(json.dumps([record]))
    (tmp_path / "mine.py").write_text("def guess(problem):\n    return {'x': [2]}, 'optimal'")
    methods = ["auto,gap_tolerance=1e-5", f"{tmp_path / 'mine.py'}:guess"]
    out = str(tmp_path / "runs")
    assert main(["study", str(tmp_path / "problems.json"), "--method", *methods, "--out", out]) == 0
    assert "is optimal, but 1 is reachable" in capsys.readouterr().out
    assert main(["study", out, "--format", "csv"]) == 0
    values = [float(line["value"]) for line in csv.DictReader(io.StringIO(capsys.readouterr().out))]
    assert values == pytest.approx([1, 2])
    assert main(["study", out, "--method", "scp"]) == main(["study", out, "--seeds", "5"]) == 2
    with pytest.raises(bl.InputError, match="not a study's folder"):
        bl.study.load(tmp_path)


def test_scripts_import_their_neighbours_and_leave_the_table_alone(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    for name in ("problems", "methods"):
        (tmp_path / name).mkdir()
        (tmp_path / name / f"beside_{name}.py").write_text("SIZE = 3")
    (script := tmp_path / "problems" / "p.py").write_text(
        "import cvxpy as cp, bilevel as bl, beside_problems\n"
        "def problem():\n"
        "    x = cp.Variable(name='x')\n"
        "    return bl.Problem(cp.Minimize(x), [x >= beside_problems.SIZE])"
    )
    (mine := tmp_path / "methods" / "m.py").write_text(
        "import beside_methods\nprint('loaded')\n"
        "def good(problem): return {'x': beside_methods.SIZE}\n"
        "def needy(problem, rng): pass"
    )
    assert main(["study", str(script), "--method", f"{mine}:good", f"{mine}:needy", "--format", "csv"]) == 0
    out, err = capsys.readouterr()
    assert [line["value"] for line in csv.DictReader(io.StringIO(out))] == ["3.0", ""]
    assert "'rng'. A study passes only, by name: seed, time_limit" in err
