"""Problems given as JSON records."""

import json

import pytest

import bilevel as bl

# The follower takes y = x, and the leader minimises (x - 1)² + y².
RECORD = {
    "name": "small",
    "nx": 1,
    "ny": 1,
    "leader": {"Q": [[2, 0], [0, 2]], "c": [-2, 0], "c0": 1},
    "follower": {"c": [0, 1], "A": [[1, -1]], "b": [0]},
}


def test_a_saved_record_is_solved(tmp_path):
    (path := tmp_path / "problems.json").write_text(json.dumps([RECORD]))
    result = bl.textbook.load(path)["small"]().solve()
    assert (result.status, result.value) == ("optimal", pytest.approx(0.5))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ny": 0}, "ny = 0"),
        ({"follower": {"c": [1]}}, r"follower.c has shape \(1,\)"),
        ({"follower": {"c": [0, None]}}, "null, NaN or infinity"),
        ({"follower": {"c": [0, 1], "A": [[1], [1, 2]], "b": [0, 0]}}, "rows of one length"),
        ({"leader": {"c": [0, 1], "G": []}}, "field 'G'"),
        ({"leader": None}, "leader.c is missing"),
    ],
)
def test_a_bad_field_is_named(change, message):
    with pytest.raises(bl.DataError, match=message):
        bl.textbook.from_record(RECORD | change)


@pytest.mark.parametrize(
    ("text", "message"),
    [("{", "not JSON"), ("{}", "no list"), ("[1]", "no name"), (json.dumps([RECORD] * 2), "two problems")],
)
def test_a_bad_file_is_named(tmp_path, text, message):
    (path := tmp_path / "problems.json").write_text(text)
    with pytest.raises(bl.DataError, match=message):
        bl.textbook.load(path)
