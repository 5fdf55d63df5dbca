"""Imports follow the layers that docs/architecture.md lists, and form no circle."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "bilevel"


def documented_levels():
    rows = re.findall(r"^\| (\d+) \| (.*?) \|", (ROOT / "docs" / "architecture.md").read_text("utf-8"), re.M)
    return {name: int(level) for level, names in rows for name in re.findall(r"`(\w+)", names)}


def imported_names(path):
    """Yield the dotted names that a file imports from the package, in functions too."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            for name in (prefix + alias.name for alias in node.names):
                if name.split(".")[0] == "bilevel" and name != "bilevel.__version__":
                    yield name


def imported_parts(path):
    return [name.split(".")[1] if "." in name else "the whole package" for name in imported_names(path)]


def parts():
    """Each source file with the top-level part that it belongs to."""
    named = {path: path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in PACKAGE.rglob("*.py")}
    return {path: part for path, part in named.items() if not part.startswith("__")}


def test_every_part_has_a_layer():
    assert set(parts().values()) == set(documented_levels())


def test_imports_lead_only_to_earlier_layers():
    level = documented_levels()
    wrong = [
        f"{path.relative_to(ROOT)} imports {other}"
        for path, part in parts().items()
        for other in imported_parts(path)
        if other != part and level.get(other, len(level)) >= level[part]
    ]
    assert wrong == []


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def test_no_modules_import_each_other_in_a_circle():
    paths = {module_name(path): path for path in PACKAGE.rglob("*.py")}
    graph = {module: set() for module in paths}
    for module, path in paths.items():
        for name in imported_names(path):
            graph[module].add(name if name in paths else name.rpartition(".")[0])
    TopologicalSorter(graph).prepare()  # Raises a CycleError that lists the circle.
