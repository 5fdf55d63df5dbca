"""Load a problem script: a file with `def problem(...) -> bl.Problem`."""

import inspect
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bilevel.errors import InputError
from bilevel.extras import needs_extra
from bilevel.problem import Problem


def check_script(path: str | Path) -> None:
    """Raise unless `path` is a file that may hold Python."""
    if (suffix := Path(path).suffix.lower()) == ".json":
        raise InputError(f"{path} is no problem script. Give a JSON file of problems to a study, on its own.")
    if suffix not in (".py", ""):
        raise InputError(
            f"{path} is no problem script, and bilevel reads no {suffix} files. "
            "State the problem in a .py file, as `def problem() -> bl.Problem`."
        )
    if not Path(path).is_file():
        raise InputError(
            f"There is no file {path}. Give the path of a problem script, such as problems/NAME.py."
        )


def load_factory(path: str | Path) -> Callable[..., Problem]:
    """Run the script at `path` and return its `problem` function."""
    check_script(path)
    if (folder := str(Path(path).absolute().parent)) not in sys.path:
        sys.path.append(folder)  # As under `python script.py`, it may import its neighbours.
    with needs_extra("all", among=("sklearn", "pandas", "matplotlib", "statsmodels")):
        try:
            factory = runpy.run_path(str(path)).get("problem")
        except SyntaxError as error:
            raise InputError(f"{path} is not valid Python: {error}. Correct it.") from error
    if not callable(factory):
        raise InputError(f"{path} has no function `problem`. Add `def problem() -> bl.Problem:` to it.")
    return factory


def build_problem(path: str | Path, /, **arguments: Any) -> Problem:
    """Return the script's `problem(**arguments)`."""
    factory = load_factory(path)
    try:
        inspect.signature(factory).bind(**arguments)
    except TypeError as error:
        known = ", ".join(inspect.signature(factory).parameters) or "none"
        raise InputError(f"problem() in {path}: {error}. Its arguments are: {known}.") from error
    problem = factory(**arguments)
    if not isinstance(problem, Problem):
        raise InputError(f"problem() in {path} returned a {type(problem).__name__}. Return a bl.Problem.")
    return problem
