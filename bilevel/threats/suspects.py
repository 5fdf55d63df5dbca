"""Mei and Zhu's (2015) defence: inspect the rows and columns that an optimal attack changes most."""

from dataclasses import dataclass
from typing import Any

import cvxpy as cp
import numpy as np

from bilevel.arrays import Array, Point
from bilevel.errors import InputError
from bilevel.followers.learners.table_model import TableModel
from bilevel.problem import Problem
from bilevel.result import Result

_PRINTED = 10


@dataclass(frozen=True, eq=False, repr=False)
class Suspects:
    """The rows and columns that an attack changes, the most changed first. Ties keep the table's order.

    Attributes:
        rows, columns: Positions in the table. A learner's is its features, then `y` and `sample_weight`.
        row_changes, column_changes: The Euclidean norm of the change of each, in the data's units. A changed
            class label counts 1.
        names: The name of each of `columns`.
        n_rows: The table's rows, changed or not.
    """

    rows: Array
    row_changes: Array
    columns: Array
    column_changes: Array
    names: tuple[str, ...]
    n_rows: int

    def top(self, share: float) -> Array:
        """Return the rows to inspect if there is time for this share of the table."""
        if not 0 < share <= 1:
            raise InputError(f"share is {share!r}. Give a fraction of the rows, such as 0.05.")
        return self.rows[: max(1, round(share * self.n_rows))]

    def __repr__(self) -> str:
        lines = [f"The attack changes {len(self.rows)} of {self.n_rows} rows."]
        for title, labels, changes in (
            ("row", self.rows, self.row_changes),
            ("column", self.names, self.column_changes),
        ):
            width = max(len(str(label)) for label in (title, *labels[:_PRINTED]))
            lines += ["", f"{title:<{width}}     change  share of the squared change"]
            for label, change in zip(labels[:_PRINTED], changes, strict=False):
                lines.append(f"{label!s:<{width}} {change:10.4g}  {change**2 / (changes @ changes):6.1%}")
        return "\n".join(lines if len(self.rows) else lines[:1])


def suspects(problem: Problem, result: Result, of: Any = None) -> Suspects:
    """Rank rows and columns by how far `result` moves them from `problem.unattacked()`.

    Args:
        of: The learner whose training set is ranked, or a leader variable with a row for each training row.
            By default the one learner with attacked data or, if there is none, the one leader array.
    """
    if not result.solution:
        raise InputError(f"There is no attack to rank: the status is {result.status!r}. Solve for one first.")
    before = problem.unattacked()
    if not before.keys() <= result.solution.keys():
        raise InputError("The result is that of another problem. Pass what this problem's solve() returned.")
    table = _table(problem, before, of)
    if isinstance(table, cp.Variable):
        change = (result.solution[table] - before[table]).reshape(table.shape[0], -1)
        names = (
            [f"{table.name()}[:, {j}]" for j in range(change.shape[1])] if table.ndim > 1 else [table.name()]
        )
        blocks = [change]
    else:
        blocks = _changes(table, {**result.solution, **before}, dict(result.solution))
        names = [*(table.feature_names or (f"x{j}" for j in range(blocks[0].shape[1]))), "y", "sample_weight"]
    squares = [block * block for block in blocks]
    by_row = np.sqrt(sum(block.sum(axis=1) for block in squares))
    by_column = np.sqrt(np.concatenate([block.sum(axis=0) for block in squares]))
    rows, columns = (np.argsort(-x, kind="stable")[: np.count_nonzero(x)] for x in (by_row, by_column))
    return Suspects(
        rows, by_row[rows], columns, by_column[columns], tuple(str(names[j]) for j in columns), len(by_row)
    )


def _table(problem: Problem, leaders: Point, of: Any) -> TableModel | cp.Variable:
    """Return the learner or the variable that `of` means."""
    form = problem.normal_form()
    attacked = {
        follower: model
        for follower, model in zip(form.followers, form.with_learners.followers, strict=True)
        if isinstance(model, TableModel) and any(part.variables for part in model.sources)
    }
    arrays = {variable: variable for variable in leaders if variable.ndim}
    tables: dict[Any, Any] = {**attacked, **arrays}
    found = [*(attacked or arrays).values()] if of is None else [x for key, x in tables.items() if key is of]
    if len(found) != 1:
        names = ", ".join([*(follower.name for follower in attacked), *(v.name() for v in arrays)])
        raise InputError(
            f"Cannot tell which table to rank. Pass of= an attacked learner or a leader array: {names}."
            if names
            else "The leader changes no table, so there are no rows to rank."
        )
    return found[0]


def _changes(learner: TableModel, before: Point, after: Point) -> list[Array]:
    """Return the change of the features, shape (n, d), and that of the labels and weights, shape (n, 2)."""
    old, new = learner.data(before, sparse=True), learner.data(after, sparse=True)
    # Only binary labels, encoded as ±1, can be variables.
    labels = (new.y - old.y) / (1 if learner.classes is None else 2)
    return [new.X - old.X, np.column_stack([labels, new.weights - old.weights])]
