"""Write files: whole or not at all, and with users' text kept as text."""

import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

#: How the name of a file starts while it is being written. Only a killed process leaves one behind.
DRAFT_PREFIX = ".bilevel-draft"


@contextmanager
def atomic_open(path: str | os.PathLike[str], *, overwrite: bool = True) -> Iterator[BinaryIO]:
    """Open a binary file that takes the name `path` only if the block ends well and all of it is on disk.

    Until then an earlier file is untouched. As with `open`, links are followed, an earlier file's permissions
    hold, and devices and pipes are written to directly.

    Raises:
        OSError: Naming `path`, if it cannot be written, or exists although `overwrite` is false.
    """
    if overwrite and os.path.exists(path) and not os.path.isfile(path):
        with open(path, "wb") as stream:
            yield stream
        return
    target = Path(os.path.realpath(path) if overwrite else path)
    draft = target.with_name(f"{DRAFT_PREFIX}-{secrets.token_hex(8)}")
    try:
        with draft.open("xb") as file:
            if overwrite and target.exists():
                target.open("ab").close()  # Renaming alone would replace a read-only file.
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        if not overwrite:
            target.touch(exist_ok=False)
        draft.replace(target)
    except OSError as error:
        reason = f"{error.strerror or error}. Nothing was saved, and any earlier file is as it was"
        raise OSError(error.errno, reason, os.fspath(path)) from error
    finally:
        if os.path.exists(draft):
            draft.unlink()


def atomic_write(path: str | os.PathLike[str], text: str, *, overwrite: bool = True) -> None:
    """Write `text` through `atomic_open`, as UTF-8 and with its line ends as they are."""
    with atomic_open(path, overwrite=overwrite) as file:
        file.write(text.encode(errors="backslashreplace"))


def as_cell(value: Any) -> Any:
    """Return a CSV cell's value, with an apostrophe before text that a spreadsheet would run as a formula."""
    is_formula = isinstance(value, str) and re.match(r"\s*[-+=@]|[\t\r]", value)
    return f"'{value}" if is_formula and not re.fullmatch(r"[-+]?\d+\.?\d*", value) else value
