"""What a table remembers of its file, so that a report can name it and an export can repeat its cells."""

from typing import Any, Self

import numpy as np
import pandas as pd

from bilevel.arrays import Array

#: The keys of `DataFrame.attrs` that hold the file, and the conditions by which rows were selected.
FILE, CONDITIONS = "bilevel_file", "bilevel_conditions"
#: The words that `pandas.read_csv` takes for a missing value.
MISSING_WORDS = (
    *("NA", "N/A", "n/a", "#N/A", "#N/A N/A", "#NA", "<NA>", "None", "NULL", "null"),
    *("NaN", "-NaN", "nan", "-nan", "1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN"),
)


class SourceFile(str):
    """A file's name, with its cells as they were typed.

    pandas copies `attrs` at every step, and saves them in pickles and Parquet files. So a copy is the same
    object, and only the name is ever saved.

    Attributes:
        cells, values: The text of each cell, and the table that was read from it; empty for a binary file.
        labels: The labels of all its rows, selected or not.
        doubtful: The words that may mean "missing" or be a category, since no option has settled it.
        unnamed: The columns whose heading was blank, by the names that pandas gave them.
    """

    cells = values = pd.DataFrame()
    labels = pd.Index([])
    sep, decimal, encoding = ",", ".", "utf-8"
    doubtful: tuple[str, ...] = ()
    unnamed: tuple[str, ...] = ()

    @classmethod
    def of(cls, table: pd.DataFrame) -> "SourceFile":
        """Return the table's file; its name is empty if it has none."""
        found = table.attrs.get(FILE, "")
        return found if isinstance(found, cls) else cls(found)

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return str, (str(self),)

    def typed(self, table: pd.DataFrame, names: list[Any]) -> dict[Any, Array]:
        """Return the text of those of the columns that still hold what was read, for the table's rows."""
        shared = [name for name in table.columns.drop_duplicates(keep=False) if name in self.values]
        if not set(shared) & set(names):
            return {}
        if self.values.index.is_unique:
            rows = self.values.index.get_indexer(table.index)
        else:
            rows = _row_keys(self.values[shared]).get_indexer(_row_keys(table[shared]))
        return {
            name: self.cells[name].iloc[rows].to_numpy(object)
            for name in names
            if name in shared
            and (rows >= 0).all()
            and self.values[name].array[rows].equals(table[name].array)
        }

    def spell(self, column: pd.Series) -> Array:
        """Return values as the text that reads back as them."""
        text = column.astype(str)
        text = text.str.replace(".", self.decimal) if column.dtype.kind == "f" else text
        return np.where(column.isna(), "", text.to_numpy(object))


def _row_keys(table: pd.DataFrame) -> pd.MultiIndex:
    """Tell rows with the same label apart by their cells, and then by their order."""
    hashes = pd.util.hash_pandas_object(table).reset_index(drop=True)
    return pd.MultiIndex.from_arrays([hashes, hashes.groupby(hashes).cumcount()])
