"""Find a data set on disk, or download it, and check it."""

import csv
import hashlib
import http.client
import os
import shutil
import tempfile
import urllib.request
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO
from urllib.parse import urlsplit

import numpy as np
import platformdirs
from tqdm.auto import tqdm

from bilevel.arrays import Array
from bilevel.errors import DataError
from bilevel.files import atomic_open

#: Seconds that a server may stay silent.
TIMEOUT = 30.0

_UNREADABLE = (OSError, ValueError, LookupError, EOFError, csv.Error, zipfile.BadZipFile, zlib.error)


@dataclass(frozen=True)
class Dataset:
    """Where a table of numbers comes from, and how to recognise it.

    Attributes:
        urls: The addresses to try in turn, each with the name of its file.
        readers: A reader for each name that the file may have on disk.
        shape: The shape of the published table.
        digest: `digest` of the published table. It covers the numbers, not their spelling in a file.
        grows: Whether later rows may follow the published ones.
        convert: Writes the table under the first name, where a download's format is slow to read.
    """

    urls: dict[str, str]
    readers: dict[str, Callable[[Path], Array]]
    shape: tuple[int, int]
    digest: str
    grows: bool = False
    convert: Callable[[BinaryIO, Array], None] | None = None


def digest(table: Array) -> str:
    """Return a hash of the numbers in `table`."""
    return hashlib.sha256(np.ascontiguousarray(table, table.dtype.newbyteorder("<")).data).hexdigest()[:32]


def folder() -> Path:
    """Return the folder that data sets are read from: `BILEVEL_DATA` if set, else the user's cache."""
    return Path(os.environ.get("BILEVEL_DATA") or platformdirs.user_cache_dir("bilevel")).expanduser()


def load(source: Dataset) -> Array:
    """Return the checked table. Only the cache is ever filled; `BILEVEL_DATA` is only read."""
    home = folder()
    names = list(source.readers)
    remedy = "Save " + ", or ".join(f"{url} as {home / name}" for url, name in source.urls.items()) + "."
    for name in names:
        if (home / name).is_file():
            try:
                return _read(source, home / name)
            except _UNREADABLE as error:
                raise DataError(
                    f"{home / name} is not the published data: {error}. Remove it. {remedy}"
                ) from error
    wanted = " or ".join(names)
    if os.environ.get("BILEVEL_DATA"):
        raise DataError(
            f"BILEVEL_DATA is {home}, which has no {wanted}. {remedy} "
            "Or unset BILEVEL_DATA to have it downloaded."
        )
    failures = []
    for url in source.urls:
        try:
            return _download(source, url, home)
        except (*_UNREADABLE, http.client.HTTPException) as error:
            failures.append(f"{urlsplit(url).hostname}: {error}")
    raise DataError(
        f"The download failed ({'; '.join(failures)}). {remedy} "
        f"Or set BILEVEL_DATA to a folder that has {wanted}."
    )


def _read(source: Dataset, path: Path) -> Array:
    table = source.readers[path.name](path)
    published = table[: source.shape[0]] if source.grows else table
    if published.shape != source.shape:
        raise DataError(f"its shape is {table.shape}, not {source.shape}")
    if digest(published) != source.digest:
        raise DataError("its values were edited, rounded or reordered")
    return table


def _download(source: Dataset, url: str, home: Path) -> Array:
    """Fetch and check the file elsewhere, so that the cache never holds a bad copy."""
    home.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, source.urls[url])
        with urllib.request.urlopen(url, timeout=TIMEOUT) as response, path.open("wb") as file:
            bar = {"desc": path.name, "leave": False, "disable": None, "delay": 1}
            with tqdm.wrapattr(response, "read", response.length, **bar) as watched:
                shutil.copyfileobj(watched, file)
        table = _read(source, path)
        with atomic_open(home / (next(iter(source.readers)) if source.convert else path.name)) as kept:
            if source.convert:
                source.convert(kept, table)
            else:
                kept.write(path.read_bytes())
    return table
