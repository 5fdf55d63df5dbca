"""Killed studies, changed studies, and folders that are not a study's."""

import json
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pandas as pd
import psutil
import pytest

import bilevel as bl
from bilevel.cli import main
from bilevel.study.folder import Folder
from tests.disk import full_after
from tests.study.samples import is_gone, nearest, slope_attack, wait_for

# It has no main guard, and everything is defined in __main__.
SCRIPT = """
    import os, pathlib, time
    import cvxpy as cp, bilevel as bl

    def problem():
        x = cp.Variable(name="x")
        return bl.Problem(cp.Minimize(x), [x >= 0])

    def method(problem, seed):
        with open("calls", "a") as calls:
            calls.write(f"{seed} ")
        if seed == 2 and not os.path.exists("stuck"):
            pathlib.Path("stuck").touch()
            time.sleep(90)
        return {"x": seed}

    bl.study.run({"p": lambda: problem()}, {"mine": method}, seeds=4, out="runs")
"""


def test_a_killed_study_leaves_no_process_and_resumes_with_nothing_lost(tmp_path):
    (tmp_path / "script.py").write_text(textwrap.dedent(SCRIPT))
    with subprocess.Popen([sys.executable, "script.py"], cwd=tmp_path) as study:
        try:
            wait_for((tmp_path / "stuck").exists)
            family = psutil.Process(study.pid).children(recursive=True)
            with pytest.raises(bl.InputError, match="is running"):
                bl.study.run({"p": nearest}, out=tmp_path / "runs")
        finally:
            study.kill()
    assert len(family) == 2
    wait_for(lambda: all(is_gone(member.pid) for member in family), 10)
    with (tmp_path / "runs" / "runs.jsonl").open("a") as file:
        file.write('{"key": "cut sho')
    assert bl.study.load(tmp_path / "runs").missing == 2

    subprocess.run([sys.executable, "script.py"], cwd=tmp_path, check=True)
    assert (tmp_path / "calls").read_text() == "0 1 2 2 3 "
    assert bl.study.load(tmp_path / "runs").runs.value.tolist() == [0, 1, 2, 3]


def test_only_what_changed_or_crashed_is_run_again(tmp_path):
    data = tmp_path / "centre.txt"

    def study(centre, argument, gap):
        data.write_text(str(centre))
        problems = {
            "same": slope_attack,
            "file": lambda: nearest(float(data.read_text())),
            "argument": (nearest, {"centre": argument}),
            "crash": lambda: 1 / 0,
        }
        return bl.study.run(problems, {"fixed": {}, "option": {"gap_tolerance": gap}}, out=tmp_path / "runs")

    before = psutil.Process().children(recursive=True)
    study(-1, -1.0, 1e-6)
    runs = study(-2, -3.0, 1e-5).runs
    lines = (tmp_path / "runs" / "runs.jsonl").read_text().splitlines()
    again = {(row["problem"], row["method"]) for row in map(json.loads, lines[8:])}
    assert set(zip(runs.problem, runs.method, strict=True)) - again == {("same", "fixed")}
    assert runs.value[2:6].tolist() == pytest.approx([4, 4, 9, 9])
    assert set(psutil.Process().children(recursive=True)) <= set(before)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("notes.txt", "mine"),
        ("study.json", '{"mine": 1}'),
        ("study.json", '{"format": "bilevel-study", "version": 99}'),
    ],
)
def test_a_folder_that_holds_something_else_is_left_alone(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    for out in (tmp_path, tmp_path / name):
        with pytest.raises(bl.InputError, match="folder"):
            bl.study.run({"p": nearest}, out=out)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: text}


def test_a_study_saved_in_format_1_still_opens():
    """The sample is never written again: a later format has to go on reading it."""
    study = bl.study.load(Path(__file__).with_name("format_1"))
    runs = study.runs.set_index("method")
    assert runs.outcome.to_dict() == {
        "exact": "solved",
        "boast": "solved",
        "denial": "failed",
        "hang": "timed_out",
        "die": "crashed",
        "absent": "not_applicable",
    }
    assert runs.value[:2].tolist() == pytest.approx([1, 4])
    assert runs.index[runs.false_claim].tolist() == ["boast", "denial"]
    assert (runs.steps["boast"], runs.history["boast"]) == (7, [[0, 0.5, 9, 0]])
    assert "4 is optimal, but 1 is reachable" in study.report()


def saved_copy(tmp_path):
    return shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "runs")


def test_a_whole_last_line_is_kept_and_a_full_disk_leaves_no_part_of_one(tmp_path):
    folder = Folder(saved_copy(tmp_path))
    whole = (path := folder.path / "runs.jsonl").read_bytes()
    path.write_bytes(whole.rstrip())
    with folder.claimed(), pytest.raises(OSError, match="will resume"), full_after(len(whole) + 10):
        folder.append({"key": "does not fit"})
    assert path.read_bytes() == whole


def test_a_damaged_line_hides_no_other_run(tmp_path):
    path = saved_copy(tmp_path) / "runs.jsonl"
    first, _, *rest = path.read_text().splitlines(keepends=True)
    path.write_text("".join([first, '{"key": "rubb\n', *rest]))
    with pytest.warns(UserWarning, match=r"Damaged lines.*: 2\."):
        study = bl.study.load(path.parent)
    assert (len(study.runs), study.missing) == (5, 1)


@pytest.mark.parametrize("text", [None, "", '{"format": "bil', '{"format": "bilevel-study", "version": 1}'])
def test_a_damaged_plan_hides_no_run(tmp_path, text):
    path = saved_copy(tmp_path) / "study.json"
    expected = bl.study.load(path.parent).table(per="run")
    path.unlink() if text is None else path.write_text(text)
    with pytest.warns(UserWarning, match="study.json .* is damaged"):
        assert bl.study.load(path.parent).table(per="run").equals(expected)
        assert main(["study", str(path.parent)]) == 0


def test_a_resumed_study_keeps_earlier_results_and_says_what_it_reused(tmp_path, capsys):
    answer, out = tmp_path / "answer.txt", tmp_path / "runs"
    methods = {
        "@file": lambda problem: {"x": float(answer.read_text())},
        "same": "convex",
        "left out": "convex",
    }
    answer.write_text("1")
    assert not bl.study.run({"=p": nearest}, methods, out=out).notes

    answer.write_text("2")
    (out / "study.json").write_text("{")
    del methods["left out"]
    study = bl.study.run({"=p": nearest}, methods, out=out, rerun="@file")
    for text in (capsys.readouterr().err, study.report()):
        assert "Reused 1 of 2 runs from the folder: 1 of 'same'" in text and "rerun=True" in text
    table = pd.read_csv(out / "results.csv")
    assert set(table.problem) == {"'=p"} and table.method.tolist() == ["'@file", "same", "left out"]
    assert table.value.tolist() == pytest.approx([9, 1, 1])
    assert "1 runs of earlier requests" in repr(bl.study.load(out))
    assert len(bl.study.load(out, everything=True).runs) == 3
    with pytest.raises(bl.InputError, match="rerun names 'left out'"):
        bl.study.run({"=p": nearest}, methods, out=out, rerun=["left out"])
