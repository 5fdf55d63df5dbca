"""The addresses, file formats and fingerprints of the data sets."""

import csv
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np

from bilevel.arrays import Array
from bilevel.datasets.store import Dataset
from bilevel.errors import DataError

WINE_FEATURES = (
    *("fixed acidity", "volatile acidity", "citric acid", "residual sugar", "chlorides"),
    *("free sulfur dioxide", "total sulfur dioxide", "density", "pH", "sulphates", "alcohol"),
)
_SPAM_WORDS = (
    "make address all 3d our over remove internet order mail receive will people report addresses free "
    "business email you credit your font 000 money hp hpl george 650 lab labs telnet 857 data 415 85 "
    "technology 1999 parts pm direct cs meeting original project re edu table conference"
)
SPAMBASE_FEATURES = (
    *(f"word_freq_{word}" for word in _SPAM_WORDS.split()),
    *(f"char_freq_{character}" for character in ";([!$#"),
    *(f"capital_run_length_{measure}" for measure in ("average", "longest", "total")),
)
MENDOTA_COLUMNS = ("year", "days", "days_ntl")
MNIST_TRAIN_ROWS = 60_000

_WINTERS = range(1855, 2020)
# The two records of Lake Mendota agree but for these winters.
_CLIMATOLOGY_OFFICE_DAYS, _LTER_DAYS = {1998: 82.0, 2010: 109.0}, {1998: 81.0, 2010: 110.0}

_UCI = "https://archive.ics.uci.edu/ml/machine-learning-databases"
_OPENML = "https://www.openml.org/data/download"


def _rows(path: Path, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield each row that is not blank, with its line number."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        for line, row in enumerate(csv.reader(file, delimiter=delimiter), start=1):
            if any(cells := [cell.strip() for cell in row]):
                yield line, cells


def _read_csv(path: Path, columns: tuple[str, ...], delimiter: str = ",", header: bool = True) -> Array:
    rows = _rows(path, delimiter)
    if header and next(rows, (0, []))[1] != list(columns):
        names = f"{columns[0]!r} to {columns[-1]!r}"
        raise DataError(f"its first line must name the columns {names}, separated by {delimiter!r}")
    table = []
    for line, cells in rows:
        if len(cells) != len(columns):
            raise DataError(f"line {line} has {len(cells)} cells, not {len(columns)}")
        try:
            table.append([float(cell or "nan") for cell in cells])
        except ValueError as error:
            raise DataError(f"line {line} has a cell that is no plain number ({error})") from error
    return np.array(table)


def _read_lter(path: Path) -> Array:
    """Read Lake Mendota's winters out of the LTER table of Madison's lakes."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["lakeid"] == "ME"]
    days = {int(row["year4"]): row["ice_duration"] for row in rows}
    return _both_records(days | _CLIMATOLOGY_OFFICE_DAYS)


def _read_winters(path: Path) -> Array:
    """Read a copy of the State Climatology Office's table, whose lines run from the winter to its days.

    A winter with two freezes has its total on the later line.
    """
    return _both_records(
        {int(cells[0][:4]): cells[-1] for _, cells in _rows(path, ",") if cells[0][:4].isdigit()}
    )


def _both_records(days: Mapping[int, str | float]) -> Array:
    return np.array([(year, days[year], _LTER_DAYS.get(year, days[year])) for year in _WINTERS], dtype=float)


def _read_npz(path: Path) -> Array:
    with np.load(path, allow_pickle=False) as arrays:
        parts = [(arrays[f"x_{part}"], arrays[f"y_{part}"]) for part in ("train", "test")]
    return np.vstack([np.column_stack([x.reshape(len(x), -1), y]) for x, y in parts])


def _read_arff(path: Path, dtype: type = float) -> Array:
    with path.open(encoding="utf-8-sig") as file:
        return np.loadtxt((line for line in file if line[0] not in "@%"), dtype, delimiter=",", ndmin=2)


def _write_npz(file: BinaryIO, table: Array) -> None:
    x_train, x_test = np.split(table[:, :-1].reshape(-1, 28, 28), [MNIST_TRAIN_ROWS])
    y_train, y_test = np.split(table[:, -1], [MNIST_TRAIN_ROWS])
    np.savez_compressed(file, x_train=x_train, y_train=y_train, x_test=x_test, y_test=y_test)


def _github(repository: str, commit: str, path: str) -> str:
    return f"https://raw.githubusercontent.com/{repository}/{commit}/{path}"


def _wine(colour: str, rows: int, digest: str, repository: str, commit: str, folder: str) -> Dataset:
    name = f"winequality-{colour}.csv"
    urls = (f"{_UCI}/wine-quality/{name}", _github(repository, commit, f"{folder}/{name}"))
    reader = partial(_read_csv, columns=(*WINE_FEATURES, "quality"), delimiter=";")
    return Dataset(dict.fromkeys(urls, name), {name: reader}, (rows, 12), digest)


_read_spambase = partial(_read_csv, columns=(*SPAMBASE_FEATURES, "spam"))

SOURCES = {
    "red": _wine(
        "red",
        1599,
        "d4f6a6d672e0ee31d41fdd93b4b58985",
        "nurblieh/machine-learning",
        "37c86fb0aefd8198a081b7bcd7f31ad084f01a00",
        "wine-quality",
    ),
    "white": _wine(
        "white",
        4898,
        "8cc6071e55becf6ae84cdad82ef0b43e",
        "mlflow/mlflow",
        "e52d70d6f210fdd94d05904d352c80c2cbee77fc",
        "tests/datasets",
    ),
    "spambase": Dataset(
        {
            f"{_UCI}/spambase/spambase.data": "spambase.data",
            f"{_OPENML}/44/dataset_44_spambase.arff": "spambase.arff",
        },
        {
            "spambase.csv": _read_spambase,
            "spambase.data": partial(_read_spambase, header=False),
            "spambase.arff": _read_arff,
        },
        (4601, 58),
        "706f0f74d9834f661de15274da6727d8",
    ),
    "mendota": Dataset(
        {
            _github(
                "ChristinaLK/lake-mendota-ice", "fddcf15c4286950ea7145eed3ceddd12e6150e74", "data/ice-raw.csv"
            ): "ice-raw.csv",
            _github(
                "hoonkiyeo/LakeMendotaIce", "f6e2a847dd87b9218c5d430c9d3b5af787a25e4e", "Lake_Mendota.csv"
            ): "Lake_Mendota.csv",
        },
        {
            "mendota_ice.csv": partial(_read_csv, columns=MENDOTA_COLUMNS),
            "ice-raw.csv": _read_winters,
            "Lake_Mendota.csv": _read_winters,
            "ntl33.csv": _read_lter,
        },
        (165, 3),
        "deab894c5bd1cefa8a7460e2d96a6fdf",
        grows=True,
    ),
    "mnist": Dataset(
        {
            "https://storage.googleapis.com/tensorflow/tf-keras-datasets/mnist.npz": "mnist.npz",
            f"{_OPENML}/52667/mnist_784.arff": "mnist_784.arff",
        },
        {"mnist.npz": _read_npz, "mnist_784.arff": partial(_read_arff, dtype=np.uint8)},
        (70_000, 785),
        "5ce027aa0b326f2a3392d3cec93da4c6",
        convert=_write_npz,
    ),
}
