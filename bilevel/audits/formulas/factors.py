"""The Python code in a formula, such as `np.log(age)`. It may compute on columns, and do nothing else."""

import ast
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np
import pandas as pd
from formulaic.utils.code import sanitize_variable_names

from bilevel.errors import ModelError

#: Functions that R users expect, and that formulaic lacks.
EXTRA_FUNCTIONS = {"sqrt": np.sqrt, "log1p": np.log1p}

_CONTRASTS = {"Treatment", "Sum", "Helmert", "Diff", "Poly"}
#: What patsy and formulaic call on each row alone, and what they fit to the whole column first.
_ROWWISE = {"C", "I", "Q", "i", "abs", "round", "int", "float", "str", "bool", *_CONTRASTS}
_LOGARITHMS = {"log", "log2", "log10", "exp", "exp2", *EXTRA_FUNCTIONS}
_STATEFUL = {"center", "standardize", "scale", "bs", "cr", "cc", "cs", "te", "poly"}
_FORMULAIC_ONLY = {"cs", "poly", "contr", "hashed", "i", *_LOGARITHMS}
#: The attributes of a column, of `np` and of `contr` that are allowed, beside NumPy's ufuncs.
_ROWWISE_ATTRIBUTES = {
    *("abs", "astype", "between", "clip", "fillna", "isin", "isna", "notna", "pow", "round", "where"),
    *("eq", "ne", "lt", "le", "gt", "ge", "digitize", "pi", "e", "inf", "nan", "float64", "int64"),
    *("dt", "year", "quarter", "month", "day", "dayofweek", "hour", "str", "lower", "upper", "strip"),
    *("treatment", "SAS", "helmert", "poly", "custom"),
}
_SUMMARIES = {"mean", "median", "std", "var", "min", "max", "sum", "quantile", "percentile", "rank"}
_SYNTAX = (ast.UnaryOp, ast.List, ast.Tuple, ast.Constant, ast.keyword, ast.operator, ast.unaryop, ast.cmpop)

_LAG = (
    "would follow the order of the rows, across units and across dropped rows. Make the column first, as in "
    "table['x_lag'] = table.sort_values('year').groupby('unit')['x'].shift(), and name it in the formula."
)
#: Functions of other languages, each with what to do instead.
_SPELLINGS = {
    **dict.fromkeys(("lag", "lead", "l", "L", "d", "D", "f", "F", "shift", "diff", "cumsum"), _LAG),
    **dict.fromkeys(("factor", "as_factor", "ordered"), "is R's. For a category, write C(column)."),
    "ifelse": "is R's. Write np.where(condition, a, b).",
    "ln": "is Stata's. Write np.log(column).",
    "offset": "is R's. Fit the model with an offset in statsmodels or pyfixest, and audit that result.",
    **dict.fromkeys(("sw", "sw0", "csw", "csw0", "mvsw"), "stands for several models. Audit each in turn."),
}


class FactorCode:
    """One factor's code, checked.

    Attributes:
        uses: Each column that it reads, with its role: "number", "category" or "other".
        functions: The names that it calls or refers to, other than columns.
        is_rowwise: Whether a row's value ignores the other rows, unlike under `center(x)` or `x / x.max()`.
        lacks_brackets: Whether & or | would bind before a comparison that it seems to join.
    """

    def __init__(self, code: str, table: pd.DataFrame, context: Mapping[str, Any]) -> None:
        self.code, self._columns, self._context = code, table.columns, context
        self._kinds = {name: dtype.kind for name, dtype in table.dtypes.items()}
        self.uses: list[tuple[str, str]] = []
        self.functions: set[str] = set()
        self.is_rowwise, self.lacks_brackets = True, False
        self._aliases: dict[str, str] = {}
        source = sanitize_variable_names(code, {}, self._aliases, template="_quoted_{}")
        if source.startswith("as.factor("):
            self._refuse_function("as_factor")
        self._visit(ast.parse(source, mode="eval").body, "number")

    @property
    def needs_formulaic(self) -> bool:
        """Whether patsy cannot evaluate it."""
        return bool(self._aliases or self.functions & _FORMULAIC_ONLY.difference(self._context))

    def _visit(self, node: ast.AST, role: str) -> None:
        if isinstance(node, ast.Name):
            self._name(self._aliases.get(node.id, node.id), role)
        elif isinstance(node, ast.Call):
            self._call(node, role)
        elif isinstance(node, ast.Attribute):
            self._attribute(node)
        elif isinstance(node, ast.BinOp | ast.Compare):
            self._operation(node)
        elif (
            isinstance(node, ast.UnaryOp)
            and isinstance(node.op, ast.Invert)
            and self._kind(node.operand) in "iu"
        ):
            raise ModelError(f"In {self.code}, ~ turns 0 and 1 into -1 and -2. Write (column == 0).")
        elif isinstance(node, _SYNTAX):
            for child in ast.iter_child_nodes(node):
                self._visit(child, role)
        elif not isinstance(node, ast.Load):
            self._refuse(f"{ast.unparse(node)!r} is none of these.")

    def _kind(self, node: ast.AST) -> str:
        """Return NumPy's letter for the type of a column or a comparison; "O" for anything else."""
        if isinstance(node, ast.Name):
            return str(self._kinds.get(self._aliases.get(node.id, node.id), "O"))
        return "b" if isinstance(node, ast.Compare) else "O"

    def _name(self, name: str, role: str) -> None:
        known = {"np", "contr", *_ROWWISE, *_LOGARITHMS, *_STATEFUL, *self._context}
        if name in self._columns or name not in known or (name == "i" and name not in self._context):
            self.uses.append((name, role))
        else:
            self.functions.add(name)

    def _call(self, node: ast.Call, role: str) -> None:
        name = node.func.id if isinstance(node.func, ast.Name) else None
        if name is not None and name in self._context:
            self.is_rowwise &= isinstance(self._context[name], np.ufunc)
        elif name == "Q":
            if len(node.args) != 1 or node.keywords or not isinstance(node.args[0], ast.Constant):
                self._refuse("Q takes a column's name in quotes.")
            self.uses.append((str(node.args[0].value), role))
        elif name in (*_ROWWISE, *_LOGARITHMS, *_STATEFUL, "hashed"):
            self.is_rowwise &= name not in _STATEFUL
        elif isinstance(node.func, ast.Attribute):
            self._attribute(node.func)
        else:
            self._refuse_function(name or ast.unparse(node.func))
        ufunc = None if name in self._context else vars(np).get(ast.unparse(node.func).removeprefix("np."))
        if isinstance(ufunc, np.ufunc) and (len(node.args) > ufunc.nin or node.keywords):
            self._refuse(
                f"NumPy would write into argument {ufunc.nin + 1} of {ufunc.__name__}. Leave it out."
            )
        self.functions.update([name] if name else [])
        first = "category" if name in ("C", "i", "hashed") else "other" if name in self._context else "number"
        for position, argument in enumerate([*node.args, *node.keywords]):
            self._visit(argument, "other" if position else first)

    def _attribute(self, node: ast.Attribute) -> None:
        owner, name = getattr(node.value, "id", None), node.attr
        if owner in self._context and owner != "np" and owner not in self._columns and name[0] != "_":
            self.is_rowwise = False
        elif name in _SUMMARIES:
            self.is_rowwise &= owner == "contr"
        elif not (
            name in _ROWWISE_ATTRIBUTES or isinstance(vars(np).get(name), np.ufunc) or owner == "contr"
        ):
            self._refuse_function(name)
        if name[0] == "_":
            self._refuse_function(name)
        self._visit(node.value, "other")

    def _operation(self, node: ast.BinOp | ast.Compare) -> None:
        self.lacks_brackets |= isinstance(node, ast.Compare) and _lacks_brackets(node)
        if isinstance(node, ast.BinOp):
            if isinstance(node.op, ast.BitXor):
                raise ModelError(
                    f"In {self.code}, ^ is Python's exclusive or. For a power, "
                    f"write {self.code.replace('^', '**')}."
                )
            if isinstance(node.op, ast.Add) and self._kind(node.left) == self._kind(node.right) == "b":
                raise ModelError(
                    f"In {self.code}, True + True is True. Write I(1 * a + b) to count, or I(a | b)."
                )
            # Python's own numbers and strings grow without limit, as in 9**9**9.
            if not any(isinstance(part, ast.Name) for part in ast.walk(node)) and not _is_small(node):
                self._refuse(f"Write the value of {ast.unparse(node)} as a number.")
        for child in ast.iter_child_nodes(node):
            self._visit(child, "other" if isinstance(node, ast.Compare) else "number")

    def _refuse_function(self, name: str) -> NoReturn:
        if name in _SPELLINGS:
            raise ModelError(f"{self.code} {_SPELLINGS[name]}")
        self._refuse(
            f"{name!r} is none of these. In Python, pass a function of your own as context={{name: f}}."
        )

    def _refuse(self, reason: str) -> NoReturn:
        raise ModelError(
            f"Cannot use {self.code}: a formula may hold arithmetic, comparisons and known transforms. "
            f"{reason}"
        )


def _lacks_brackets(node: ast.Compare) -> bool:
    """Whether it is a chain, or a side is an & or | that stands bare, as in `a > 0 & b`."""
    return len(node.ops) > 1 or any(
        isinstance(side, ast.BinOp)
        and isinstance(side.op, ast.BitAnd | ast.BitOr)
        and (side.col_offset == node.col_offset or side.end_col_offset == node.end_col_offset)
        for side in (node.left, *node.comparators)
    )


def _is_small(node: ast.BinOp) -> bool:
    """Whether this is arithmetic on plain numbers, with at most one power, whose exponent is modest."""
    parts = list(ast.walk(node))
    values: list[Any] = [part.value for part in parts if isinstance(part, ast.Constant)]
    growing = [part for part in parts if isinstance(part, ast.Pow | ast.LShift | ast.List | ast.Tuple)]
    is_plain = all(isinstance(value, int | float) for value in values)
    return is_plain and (not growing or (len(values) == 2 and abs(values[1]) <= 308))
