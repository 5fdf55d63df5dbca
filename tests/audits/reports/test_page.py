"""The report: what it says, what it leaves out, and what survives printing."""

import re
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from pypdf import PdfReader

import bilevel as bl
from bilevel.audits import read_table, select_rows
from tests.audits.samples import trial
from tests.disk import full_after


def test_it_names_its_source_and_shows_only_the_models_columns(tmp_path):
    table = trial(60).assign(ssn="SECRET", id=9007199254740993 + 2 * np.arange(60))
    table.to_csv(path := tmp_path / "survey.csv", index=False)
    found = bl.audit(select_rows(read_table(path, index="id"), "age > 20"), "y ~ t + x", term="t", alpha=0.1)
    page, row = found.to_html(), table.set_index("id").loc[found.rows[0]]
    for words in ("survey.csv", "age &gt; 20", "90% confidence", f">{found.rows[0]}<", f">{float(row.y)!r}<"):
        assert words in page
    assert re.findall(r">([a-z ]+)</text>", page) == ["rows dropped", "estimate"]
    assert ("proved minimum" if found.status == "optimal" else f"between {found.lower_bound} and") in page
    assert "SECRET" not in page
    assert "SECRET" in found.to_html(show="ssn")


@pytest.mark.skipif(not shutil.which("chromium"), reason="Printing needs Chromium.")
def test_every_row_and_change_is_printed_on_a4(tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(320, 14)), [f"id{k:03}" for k in range(320)]).add_prefix("column_")
    formula = f"y ~ {' + '.join(table.columns)}"
    table["y"] = 5 * table.column_0 + rng.normal(size=320)
    protected = list(table.columns[1:-1])
    found = bl.audit(table, formula, term="column_0", threat="edit", protect=protected, effort=0.02)
    assert len(found.rows) >= 21 and len(found.changes) >= 31
    found.save(page := tmp_path / "report.html")
    options = [
        "--headless",
        "--no-sandbox",
        "--disable-gpu",
        "--disable-background-networking",
        "--no-pdf-header-footer",
    ]
    options += [f"--user-data-dir={tmp_path / 'profile'}", f"--print-to-pdf={tmp_path / 'report.pdf'}"]
    subprocess.run(["chromium", *options, page.as_uri()], check=True, capture_output=True, timeout=180)
    pages = PdfReader(tmp_path / "report.pdf").pages
    assert float(pages[0].mediabox.width) == pytest.approx(595, abs=1)
    text = "".join("".join(page.extract_text().split()) for page in pages)
    for label in found.rows:
        assert all(f"{name}{cell!r}" in text for name, cell in table.loc[label].items())
    for label, name, old, new in found.changes.to_numpy():
        assert f"{label}{name}{old!r}{new!r}" in text


@pytest.mark.parametrize("name", ["found.html", "found.json", "found.csv"])
def test_a_full_disk_leaves_the_earlier_file_whole(tmp_path, name):
    found, path = bl.audit(trial(30), "y ~ t", term="t"), tmp_path / name
    found.save(path)
    content = path.read_bytes()
    with full_after(300), pytest.raises(OSError, match="Nothing was saved"):
        found.save(path, overwrite=True)
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (content, [path])


def test_no_other_column_comes_in_with_a_results_clusters_or_a_point():
    table = trial(40)
    table.insert(0, "chief", "SECRET" + table.village.astype(str))
    table.insert(0, "note", pd.array([None] * 40, dtype="Int64"))
    result = smf.wls("y ~ t", table, weights=table.w).fit(
        cov_type="cluster", cov_kwds={"groups": table.village}
    )
    found = bl.audit(result, term="t", effort=0.1)
    assert "weighted by w, errors clustered by village" in found.model
    point = bl.audit(table, "y ~ t", goal="prediction", point={"t": 1, "chief": "SECRET"}, threshold=0.5)
    assert "SECRET" not in found.to_html() + point.to_html()
