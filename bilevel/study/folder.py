"""A study on disk: `study.json` says what was asked, and `runs.jsonl` gains a line as each run ends."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bilevel.errors import InputError
from bilevel.extras import needs_extra
from bilevel.files import DRAFT_PREFIX, atomic_write
from bilevel.study.grading import Row

with needs_extra("study"):
    import locket

FORMAT = {"format": "bilevel-study", "version": 1}

_PLAN, _RUNS, _LOCK = "study.json", "runs.jsonl", ".bilevel-lock"
_PLAN_FIELDS = {
    **dict.fromkeys(("keys", "problems", "methods"), list),
    **dict.fromkeys(("time_limit", "feasibility_tolerance", "rtol", "atol"), (int, float)),
}
_ROW_FIELDS = {"seed": int, **dict.fromkeys(("key", "problem", "method", "outcome"), str)}


class Folder:
    """The files of one study."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()

    def plan(self) -> dict[str, Any] | None:
        """Return the latest plan, or None if it is damaged or missing. Raise if the folder is no study's."""
        plan = _parse(self._read(_PLAN))
        is_ours = plan.get("format") == FORMAT["format"]
        if is_ours and plan.get("version") != FORMAT["version"]:
            raise InputError(
                f"{self.path} holds a study in format {plan.get('version')}, and this bilevel reads format "
                f"{FORMAT['version']}. Open it with the bilevel that wrote it, or name another folder."
            )
        if not (is_ours or self.rows()):
            raise InputError(
                f"{self.path} is not a study's folder, and is left as it is. "
                "Name the folder of a saved study or, to run one, a new or empty folder."
            )
        return plan if is_ours and _has_fields(plan, _PLAN_FIELDS) else None

    def rows(self) -> dict[str, Row]:
        """Return the latest intact row for each key, in the order in which they ended."""
        rows: dict[str, Row] = {}
        for row in filter(_is_row, map(_parse, self._lines())):
            rows.pop(row["key"], None)
            rows[row["key"]] = row
        return rows

    def notes(self) -> list[str]:
        """Name the damaged lines. A last line that is still being written is not one."""
        damaged = [
            str(number)
            for number, line in enumerate(self._lines(), start=1)
            if line.endswith(b"\n") and line.strip() and not _is_row(_parse(line))
        ]
        note = f"Damaged lines of {self.path / _RUNS} were skipped, and may be deleted: {', '.join(damaged)}."
        return [note] if damaged else []

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Take the folder for writing. It must be new, empty or a study's, and not in use."""
        is_new = not self.path.exists() or (
            self.path.is_dir()
            and all(name.startswith((_LOCK, DRAFT_PREFIX)) for name in os.listdir(self.path))
        )
        if not is_new:
            self.plan()
        self.path.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(locket.lock_file(str(self.path / _LOCK), timeout=0))
            except locket.LockError as error:
                raise InputError(
                    f"A study is running in {self.path}. Wait, or name another folder."
                ) from error
            if is_new:
                self.write_plan({"keys": []})
            self._end_last_line()
            yield

    def write_plan(self, plan: dict[str, Any]) -> None:
        """Replace the plan."""
        atomic_write(self.path / _PLAN, json.dumps(FORMAT | plan, indent=1))

    def append(self, row: Row) -> None:
        """Put a row on disk, whole or not at all."""
        self._append(json.dumps({"version": FORMAT["version"]} | row, allow_nan=False) + "\n")

    def _append(self, text: str) -> None:
        path = self.path / _RUNS
        size = path.stat().st_size if path.exists() else 0
        try:
            with path.open("ab") as file:
                file.write(text.encode())
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            with contextlib.suppress(OSError):
                os.truncate(path, size)
            reason = f"{error.strerror}. Earlier runs are saved, and the study will resume from them"
            raise OSError(error.errno, reason, str(path)) from error

    def _read(self, name: str) -> bytes:
        return (self.path / name).read_bytes() if (self.path / name).is_file() else b""

    def _lines(self) -> list[bytes]:
        return self._read(_RUNS).splitlines(keepends=True)

    def _end_last_line(self) -> None:
        """Drop a last line that a kill cut short."""
        if (lines := self._lines()) and not lines[-1].endswith(b"\n"):
            if _parse(lines[-1]):
                self._append("\n")
            else:
                os.truncate(self.path / _RUNS, sum(map(len, lines[:-1])))


def _parse(text: bytes) -> dict[str, Any]:
    """Return the JSON object in `text`, or an empty one."""
    try:
        parsed = json.loads(text)
    except ValueError:
        return {}
    return parsed if isinstance(parsed, dict) else {}


def _has_fields(record: dict[str, Any], kinds: dict[str, Any]) -> bool:
    return all(isinstance(record.get(name), kind) for name, kind in kinds.items())


def _is_row(record: dict[str, Any]) -> bool:
    return record.get("version") == FORMAT["version"] and _has_fields(record, _ROW_FIELDS)
