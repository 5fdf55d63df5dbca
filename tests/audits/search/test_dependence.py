"""Columns that are functions of others stay so under edits."""

import numpy as np
import pytest

import bilevel as bl
from bilevel.audits.search.dependence import find_dependences
from tests.audits.samples import trial


def with_functions():
    table = trial(60, effect=0.8)
    return table.assign(
        agesq=table.age**2 / 100, tx=table.t * table.x, is_old=table.age > 50, logw=np.log(table.w)
    )


def test_functions_are_found_and_chance_is_not():
    table = with_functions().assign(rare=np.arange(60) == 7)
    found = {
        frozenset([d.column, *d.sources])
        for d in find_dependences(table, list(table.columns.drop(["y", "won"])))
    }
    assert found == set(
        map(frozenset, [("agesq", "age"), ("tx", "t", "x"), ("is_old", "age"), ("logw", "w")])
    )


@pytest.mark.parametrize("threat", ["edit", "insert"])
def test_written_rows_keep_them_consistent(threat):
    found = bl.audit(with_functions(), "y ~ t + x + tx + age + agesq", term="t", threat=threat, effort=0.1)
    rows = found.attacked.loc[found.rows]
    assert not rows.age.equals(with_functions().age.reindex(found.rows))
    assert list(rows.agesq) == list(rows.age**2 / 100)
    assert list(rows.tx) == pytest.approx(list(rows.t * rows.x))
    assert "follows" in found.notes[0]


def test_protecting_one_protects_the_other_and_a_range_is_refused():
    table, formula = with_functions(), "y ~ t + age + agesq"
    found = bl.audit(table, formula, term="age", threat="edit", protect="agesq", effort=0.1)
    assert found.count and found.attacked[["age", "agesq"]].equals(table[["age", "agesq"]])
    with pytest.raises(bl.InputError, match="function of"):
        bl.audit(table, formula, term="t", threat="edit", ranges={"age": (0, 120)})


def test_gaps_hide_no_function_and_make_none():
    table = with_functions()[["age", "agesq", "t", "x", "tx", "w"]].astype(float)
    table.loc[table.index[:8], ["age", "agesq", "x", "tx", "w"]] = np.nan
    found = find_dependences(table, list(table))
    assert {d.column: d.sources for d in found} == {"agesq": ("age",), "tx": ("t", "x")}
    assert all(d.restore(table).equals(table[d.column]) for d in found)


def test_a_function_of_the_weights_stays_as_it_is():
    table = with_functions()
    found = bl.audit(table, "y ~ t + logw", term="logw", weights="w", threat="edit", effort=0.1)
    assert found.count and found.attacked.logw.equals(table.logw)
    assert "logw" in found.notes[0]
