"""Only `expressions/` imports cvxpy's submodules, which change between its versions."""

import re
from pathlib import Path

import bilevel

PACKAGE = Path(bilevel.__file__).parent


def test_no_other_part_imports_a_submodule_of_cvxpy():
    outside = [path for path in PACKAGE.rglob("*.py") if path.relative_to(PACKAGE).parts[0] != "expressions"]
    pattern = re.compile(r"^\s*(from|import) cvxpy\.", re.MULTILINE)
    assert [path.name for path in outside if pattern.search(path.read_text("utf-8"))] == []
