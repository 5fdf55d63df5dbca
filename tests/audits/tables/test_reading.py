import gzip

import pandas as pd
import pytest

import bilevel as bl
from bilevel.audits import read_table, select_rows
from bilevel.audits.tables import delimited, reading

CLEAN = "place,net pay,#\nÅre,1234.5,1\nBath,-0.25,0\nCork,7,1\n"
EXPECTED = pd.DataFrame({"place": ["Åre", "Bath", "Cork"], "net pay": [1234.5, -0.25, 7], "#": [1, 0, 1]})
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


def read(tmp_path, content, **options):
    path = tmp_path / "table.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table(path, **options)


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("\ufeff" + CLEAN.replace("\n", "\r\n"), {}),
        (EUROPEAN, {}),
        ("sep=;\n" + EUROPEAN, {}),
        (CLEAN.replace(",", "\t"), {}),
        (CLEAN.replace(",", " , "), {}),
        (CLEAN.replace("-", "−"), {}),
        (CLEAN.replace("\n", ",,\n"), {}),
        ("Survey of pay\n\n" + CLEAN.replace("\nBath", "\n\n,,\nBath"), {}),
        ("Survey of pay;;\n" + EUROPEAN, {}),
        ("Survey of pay, 2024\n" + CLEAN, {}),
        (CLEAN + "Source: a survey\n", {"skip_footer": 1}),
        (CLEAN.encode("cp1252"), {"encoding": "cp1252"}),
        (EUROPEAN.replace("1234", "1.234"), {"thousands": "."}),
        (CLEAN.replace("1234.5", '"1,234.5"'), {"thousands": ","}),
        (CLEAN.replace("1234.5", '"1234,5"').replace("-0.25", '"-0,25"'), {"decimal": ","}),
    ],
)
def test_a_table_as_people_save_it_equals_the_clean_one(tmp_path, content, options):
    pd.testing.assert_frame_equal(read(tmp_path, content, **options), EXPECTED)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.encode("cp1252"), "--encoding"),
        (CLEAN.encode("utf-16"), "--encoding"),
        ("a;b\n1,234;2\n5;3\n", "--decimal or --thousands"),
        ("a;b\n1.234;2\n5;3\n", "--decimal or --thousands"),
        (CLEAN.replace("1234.5", "1,234.5"), "Line 2.*4 cells"),
        (CLEAN + "Total,1241.25,2\n", "--skip-footer 1"),
        (CLEAN.replace("#", "place"), "Two columns"),
        ("a,b\n", "no rows"),
        ("", "no rows"),
    ],
)
def test_what_is_in_doubt_is_refused_with_the_option(tmp_path, content, message):
    with pytest.raises(bl.DataError, match=message):
        read(tmp_path, content)


@pytest.mark.parametrize("cell", ["?", "$5", "12%", '"1,234.5"', "n.a."])
def test_a_number_column_is_never_read_as_categories(tmp_path, cell):
    table = read(tmp_path, f"y,x\n1,2\n2,{cell}\n4,5\n3,9\n")
    with pytest.raises(bl.DataError, match=r"'x' looks like numbers.*row 1"):
        bl.audit(table, "y ~ x", term="x")


def audit_by_region(tmp_path, regions, similar_levels="refuse", **options):
    rows = [f"{regions[k % len(regions)]},{k * k % 7},{'NA' if k == 11 else k % 5}" for k in range(12)]
    table = read(tmp_path, "\n".join(["region,y,x", *rows]), **options)
    return bl.audit(table, "y ~ x + C(region)", term="x", time_limit=0, similar_levels=similar_levels)


@pytest.mark.parametrize("word", ["NA", "None"])
def test_a_word_that_may_be_a_level_stops_the_audit(tmp_path, word):
    with pytest.raises(bl.DataError, match=f"'{word}' in the category 'region'.*--no-default-na.*--na"):
        audit_by_region(tmp_path, [word, "EU", "AS"])
    assert audit_by_region(tmp_path, [word, "EU", "AS"], na=word).n_rows == 7
    assert audit_by_region(tmp_path, [word, "EU", "AS"], default_na=False, na="NA").n_rows == 11


@pytest.mark.parametrize("other", ["süd", "Süd ", "S üd", "Su\u0308d"])
def test_levels_that_differ_only_in_spelling_stop_the_audit(tmp_path, other):
    regions = ["Süd", "Nord", other, "Nord"]
    with pytest.raises(bl.DataError, match=r"differ only by case.*--similar-levels"):
        audit_by_region(tmp_path, regions)
    merged, kept = (audit_by_region(tmp_path, regions, choice).before for choice in ("merge", "keep"))
    assert merged == audit_by_region(tmp_path, ["Süd", "Nord"]).before != kept


@pytest.mark.parametrize("name", ["a.dta", "a.parquet", "a.xlsx", "a.csv.gz", "a.zip"])
def test_other_kinds_of_file_hold_the_same_table(tmp_path, name):
    table, path = EXPECTED.set_axis(["place", "pay", "flag"], axis=1), tmp_path / name
    if name == "a.dta":
        table.to_stata(path, write_index=False)
    else:
        {"a.parquet": table.to_parquet, "a.xlsx": table.to_excel}.get(name, table.to_csv)(path, index=False)
    assert read_table(path).to_dict("list") == table.to_dict("list")
    path.write_bytes(path.read_bytes()[:60])
    with pytest.raises(bl.DataError, match="cannot be read"):
        read_table(path)


def test_a_workbook_with_several_sheets_needs_one_named(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "a.xlsx") as book:
        EXPECTED.iloc[:1].to_excel(book, sheet_name="notes")
        EXPECTED.to_excel(book, sheet_name="data", index=False, startrow=2)
    with pytest.raises(bl.DataError, match=r"'notes', 'data'.*--sheet"):
        read_table(path)
    pd.testing.assert_frame_equal(read_table(path, sheet="data"), EXPECTED)


@pytest.mark.parametrize("first", [123456789012345000, 10**22])
def test_long_ids_stay_exact_beside_a_blank(tmp_path, first):
    table = read(tmp_path, "id,y\n" + "".join(f"{first + k},{k % 2}\n" for k in range(5)) + ",1\n")
    assert list(map(int, table.id.dropna())) == [first + k for k in range(5)]
    table.to_parquet(tmp_path / "a.parquet")
    assert read_table(tmp_path / "a.parquet").id.nunique() == 5
    with pytest.raises(bl.DataError, match="too long for floating point"):
        bl.audit(table.astype(float), "y ~ 1", term="Intercept", cluster="id")


def test_a_compressed_file_is_held_to_the_limit_once_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "MAX_BYTES", 1000)
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"a,b\n" * 1000))
    with pytest.raises(bl.TooLargeError, match="limit"):
        read_table(tmp_path / "a.csv.gz")


def test_a_row_that_only_looks_like_a_total_can_be_kept(tmp_path):
    assert len(read(tmp_path, CLEAN + "Total Energies,5,1\n", skip_footer=0)) == 4


def test_a_title_that_passes_for_the_header_is_pointed_out(tmp_path):
    with pytest.raises(bl.DataError, match="--skip"):
        bl.audit(read(tmp_path, "Survey, 2024\ny,x\n1,2\n2,4\n4,5\n"), "y ~ x", term="x")


def test_a_header_with_no_name_for_the_row_labels_is_pointed_out(tmp_path):
    with pytest.raises(bl.DataError, match="names every column"):
        bl.audit(read(tmp_path, "y,x\na,1,2\nb,2,4\nc,4,5\n"), "y ~ x", term="x")


def test_codes_keep_their_zeros_and_can_label_rows(tmp_path):
    assert list(read(tmp_path, "id,y\n007,1\n012,2\n", index="id").index) == ["007", "012"]


def test_a_file_past_the_limit_is_not_read(tmp_path):
    with (tmp_path / "big.csv").open("wb") as file:
        file.truncate(reading.MAX_BYTES + 1)
    with pytest.raises(bl.TooLargeError, match="1,000 MB"):
        read_table(tmp_path / "big.csv")


def test_too_many_cells_are_refused_before_they_are_parsed(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "MAX_CELLS", 11)
    with pytest.raises(bl.TooLargeError, match="4 lines of 3 cells"):
        read(tmp_path, CLEAN)


def test_rows_are_selected_without_evaluating_anything():
    assert list(select_rows(EXPECTED, "place != 'Bath'").index) == [0, 2]
    assert list(select_rows(EXPECTED, "net pay<=7").index) == [1, 2]
    with pytest.raises(bl.DataError, match="Did you mean 'Cork'"):
        select_rows(EXPECTED, "place == cork")
    with pytest.raises(bl.InputError, match="is not one"):
        select_rows(EXPECTED, "# == int('1')")


@pytest.mark.parametrize("name", ["a.dta", "a.parquet", "a.csv"])
def test_a_number_may_stand_for_a_gap_in_any_file(tmp_path, name):
    table, path = pd.DataFrame({"pay": [1.5, -99.0, 2.0], "kids": [-99, 0, 2]}), tmp_path / name
    {"a.dta": table.to_stata, "a.parquet": table.to_parquet, "a.csv": table.to_csv}[name](path)
    assert read_table(path, na="-99")[["pay", "kids"]].mean().tolist() == [1.75, 1]


def test_a_stata_label_may_stand_for_a_gap(tmp_path):
    pd.DataFrame({"kids": [9, 0, 2]}).to_stata(tmp_path / "a.dta", value_labels={"kids": {9: "refused"}})
    assert read_table(tmp_path / "a.dta", na="refused").kids.mean() == 1


def test_rows_are_selected_in_the_order_that_a_column_means():
    levels, days = ["primary", "secondary", "college"], ["2020-01-09", "2020-01-10", "2020-02-01"]
    table = pd.DataFrame(
        {
            "school": pd.Categorical(levels, levels, ordered=True),
            "share": pd.Series([0.05, 0.1, 0.2], dtype="float32"),
            "time": [f"{day} 00:00:00" for day in days],
            "day": pd.to_datetime(days),
            "typed": ["1/9/2020", "1/10/2020", "2/1/2020"],
        }
    )
    for condition in ("school <= secondary", "share <= 0.1", "time <= 2020-01-10", "day < 2020/02"):
        assert list(select_rows(table, condition).index) == [0, 1]
    for condition in ("typed <= 1/10/2020", "day <= 1/10/2020", "typed > 2020-01-09"):
        with pytest.raises(bl.DataError, match="dates such as"):
            select_rows(table, condition)


@pytest.mark.parametrize("kind", [str, "category"])
@pytest.mark.parametrize("name", ["a.dta", "a.parquet"])
def test_a_word_for_a_gap_in_a_stored_category_stops_the_audit(tmp_path, name, kind):
    table = pd.DataFrame({"g": ["a", "b", "NA"] * 3, "y": [1.0, 4, 9, 2, 5, 7, 3, 9, 8]}).astype({"g": kind})
    {"a.dta": table.to_stata, "a.parquet": table.to_parquet}[name](path := tmp_path / name)
    options = {"formula": "y ~ 0 + g", "term": "g[a]", "time_limit": 0}
    with pytest.raises(bl.DataError, match="'NA' in the category 'g'"):
        bl.audit(read_table(path), **options)
    assert bl.audit(read_table(path, na="NA"), **options).left_out == [2, 5, 8]
    assert bl.audit(read_table(path, default_na=False), **options).left_out == []
