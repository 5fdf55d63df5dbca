"""Linear learners as followers: a loss and a penalty, with exact fits and derivatives."""

from bilevel.followers.learners.fit import Fit
from bilevel.followers.learners.kernels.presets import KernelRidge, KernelSVM
from bilevel.followers.learners.learner import Learner, as_learner
from bilevel.followers.learners.presets import OLS, SVM, ElasticNet, Lasso, LogisticRegression, Ridge
from bilevel.followers.learners.solution import Solution
from bilevel.followers.learners.step import SGDStep
from bilevel.followers.learners.table_model import TableModel

__all__ = [
    "OLS",
    "SVM",
    "ElasticNet",
    "Fit",
    "KernelRidge",
    "KernelSVM",
    "Lasso",
    "Learner",
    "LogisticRegression",
    "Ridge",
    "SGDStep",
    "Solution",
    "TableModel",
    "as_learner",
]
