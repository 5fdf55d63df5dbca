"""Training-set attacks, audits and bilevel programs in cvxpy, checked by refitting."""

import importlib
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from bilevel import datasets
from bilevel.bounds import check_bound
from bilevel.errors import (
    BilevelError,
    DataError,
    InputError,
    MethodError,
    MissingExtraError,
    ModelError,
    NoResponseError,
    SolverError,
    TooLargeError,
)
from bilevel.followers.argmin import Argmin
from bilevel.followers.from_sklearn import from_sklearn
from bilevel.followers.learners import (
    OLS,
    SVM,
    ElasticNet,
    Fit,
    KernelRidge,
    KernelSVM,
    Lasso,
    Learner,
    LogisticRegression,
    Ridge,
    losses,
    penalties,
)
from bilevel.problem import Problem
from bilevel.result import Evaluation, Result, Status
from bilevel.saving import load_certificate, save_solution
from bilevel.threats.insertion import search_labels
from bilevel.threats.rows import at_most_rows, label_flips
from bilevel.threats.suspects import suspects
from bilevel.threats.tradeoff import tradeoff

__version__ = version("bilevel")

__all__ = [
    "OLS",
    "SVM",
    "Argmin",
    "BilevelError",
    "DataError",
    "ElasticNet",
    "Evaluation",
    "Fit",
    "InputError",
    "KernelRidge",
    "KernelSVM",
    "Lasso",
    "Learner",
    "LogisticRegression",
    "MethodError",
    "MissingExtraError",
    "ModelError",
    "NoResponseError",
    "Problem",
    "Result",
    "Ridge",
    "SolverError",
    "Status",
    "TooLargeError",
    "at_most_rows",
    "check_bound",
    "datasets",
    "from_sklearn",
    "label_flips",
    "load_certificate",
    "losses",
    "penalties",
    "save_solution",
    "search_labels",
    "suspects",
    "tradeoff",
]

#: Loaded on first use, so that `import bilevel` stays quick and needs no extra.
_ON_DEMAND = ("audits", "defences", "online", "plots", "study", "teaching", "testing", "textbook")

if TYPE_CHECKING:
    from bilevel import audits, defences, online, plots, study, teaching, testing, textbook  # noqa: F401
    from bilevel.audits import audit  # noqa: F401
else:

    def __getattr__(name: str) -> Any:
        if name in _ON_DEMAND:
            return importlib.import_module(f"bilevel.{name}")
        if name == "audit":
            return importlib.import_module("bilevel.audits").audit
        raise AttributeError(f"module 'bilevel' has no attribute {name!r}")
