import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from bilevel.cli import main
from tests.cases import logistic_refit

SCRIPT = str(Path(__file__).parents[2] / "problems" / "cancer_logistic.py")


def test_prints_the_result_and_names_the_positive_class(capsys):
    assert main(["solve", SCRIPT]) == 0
    text = capsys.readouterr().out
    assert "optimal" in text
    assert "malignant" in text


def test_the_saved_table_gives_the_attacked_model(tmp_path, capsys):
    assert (
        main(["solve", SCRIPT, "--json", "--set", "feature=mean texture", "--out", str(tmp_path / "a.csv")])
        == 0
    )
    report, table = json.loads(capsys.readouterr().out), pd.read_csv(tmp_path / "a.csv")
    coef, _ = logistic_refit(table.drop(columns="y"), table["y"])
    np.testing.assert_allclose(report["solution"]["LogisticRegression.coef"], coef, atol=1e-6)
    assert coef[1] <= 1e-6
    assert report["format_version"] == 1


def test_an_archive_is_versioned_and_never_overwritten(tmp_path, capsys):
    arguments = ["solve", SCRIPT, "--out", str(path := tmp_path / "a.npz")]
    assert main(arguments) == 0
    with np.load(path) as saved:
        assert saved["format_version"] == 2
        assert np.array_equal(saved["X"], saved["train_X"])
    before = path.read_bytes()
    assert main(arguments) == 2
    assert "never overwritten" in capsys.readouterr().err
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.py"], "no file"),
        ([__file__], "no function `problem`"),
        ([SCRIPT, "--set", "colour=red"], "arguments are: feature"),
        ([SCRIPT, "--method", "closed_form"], "does not apply"),
        ([SCRIPT, "--out", "a.txt"], ".npz or .csv"),
    ],
)
def test_bad_input_is_a_message(arguments, message, capsys):
    assert main(["solve", *arguments]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("command", ["solve", "study"])
@pytest.mark.parametrize("name", ["x.mps", "x.mps.gz", "x.lp", "x.csv"])
def test_a_file_of_another_kind_gets_one_line(command, name, tmp_path, capsys):
    (tmp_path / name).write_text("NAME  X\nROWS\n N  COST\nENDATA\n")
    assert main([command, str(tmp_path / name)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "is no problem script" in line and "def problem()" in line


def test_importing_the_package_and_the_command_loads_no_extra():
    code = "import sys, bilevel.cli; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert not {"sklearn", "pandas", "matplotlib", "statsmodels", "formulaic", "dask", "marimo"} & set(loaded)


def test_a_script_imports_its_neighbours_and_is_told_of_a_missing_extra(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setitem(sys.modules, "statsmodels", None)
    (tmp_path / "a_neighbour.py").write_text("import statsmodels")
    (tmp_path / "script.py").write_text("import a_neighbour")
    assert main(["solve", str(tmp_path / "script.py")]) == 2
    assert 'pip install ".[all]"' in capsys.readouterr().err
