"""A hash of code and data that is the same in every process. It decides what a resumed study runs again."""

import copyreg
import dis
import hashlib
import importlib.machinery
import io
import logging
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cvxpy as cp
import numpy as np
from scipy import sparse

from bilevel.expressions.atoms import Canonical
from bilevel.followers.argmin import Argmin
from bilevel.problem import Problem
from bilevel.study.shipping import CACHED_FUNCTION, is_users, is_users_file

_PLAIN = (type(None), type(...), bool, int, float, complex, str, bytes, np.generic, np.dtype, range, Path)


def fingerprint(*things: Any) -> str:
    """Hash problems by structure and data, and users' functions by their code and all that it refers to.

    File names, line numbers, comments and addresses in memory do not count.
    """
    return _Hasher().digest(things)


class _Hasher:
    def __init__(self, seen: Mapping[int, tuple[int, Any]] | None = None) -> None:
        self._hash = hashlib.sha256()
        # Each object is kept alive, so that no later one takes its id.
        self._seen = dict(seen or {})

    def digest(self, root: Any) -> str:
        waiting = [root]
        while waiting:
            thing = waiting.pop()
            if isinstance(thing, _PLAIN):
                self._write(thing)
            elif id(thing) in self._seen:
                self._write(("again", self._seen[id(thing)][0]))
            else:
                # Whether equal tuples are one object is the interpreter's choice.
                if not isinstance(thing, tuple | frozenset | CodeType):
                    self._seen[id(thing)] = len(self._seen), thing
                parts = self._parts(thing)
                self._write((type(thing).__qualname__, len(parts)))
                waiting += reversed(parts)
        return self._hash.hexdigest()[:32]

    def _write(self, plain: Any) -> None:
        self._hash.update(f"{plain!r};".encode())

    def _parts(self, thing: Any) -> list[Any]:
        match thing:
            case np.ndarray() if type(thing) is np.ndarray and not thing.dtype.hasobject:
                # In pieces, since a copy of the data would add to the run's peak memory.
                flags: Any = ["external_loop", "buffered", "zerosize_ok"]
                pieces: Any = np.nditer(thing, flags, order="C", buffersize=1 << 16)
                for piece in pieces:
                    self._hash.update(piece.tobytes())
                return [thing.dtype, thing.shape]
            case sparse.sparray() | sparse.spmatrix():
                entries = thing.tocoo()
                return [entries.shape, entries.coords, entries.data]
            case Problem():
                return [thing.objective, thing.constraints]
            case Argmin():
                return [thing.objective, thing.constraints, thing.variables]
            case cp.Constant():
                return [thing.value]
            case cp.Variable() | cp.Parameter():
                name = re.sub(r"(var|param)\d+", "", thing.name())  # A default name holds an id.
                return [name, thing.shape, thing.attributes, thing.value]
            case cp.Constraint():
                return [thing.args, thing.get_data()[:-1]]  # The last item is the constraint's id.
            case Canonical():
                return [thing.args, thing.get_data()]
            case set() | frozenset():
                return sorted(_Hasher(self._seen).digest(member) for member in thing)
            case _ if type(thing) in (list, tuple):
                return list(thing)
            case _ if type(thing) is dict:
                return list(thing.items())
            case CodeType():
                arguments = thing.co_varnames[: thing.co_argcount + thing.co_kwonlyargcount]
                return [thing.co_code, thing.co_consts, thing.co_names, thing.co_exceptiontable, arguments]
            case FunctionType() if is_users(thing) or "<" in thing.__qualname__:
                return _function_parts(thing)
            case type() if is_users(thing):
                own = {
                    k: v for k, v in vars(thing).items() if callable(v) or not k.startswith(("__", "_abc"))
                }
                return [thing.__qualname__, thing.__bases__, own]
            case ModuleType() if is_users(thing):
                uses = (v for v in vars(thing).values() if isinstance(v, ModuleType | FunctionType | type))
                return [_source(getattr(thing, "__file__", None)), *filter(is_users, uses)]
            case ModuleType() | logging.Logger() | io.IOBase():
                return [getattr(thing, "__name__", None)]
            case FunctionType() | type():
                return [thing.__module__, thing.__qualname__]
            case staticmethod() | classmethod() | CACHED_FUNCTION():
                return [thing.__wrapped__]
            case property():
                return [thing.fget]
        return _state(thing)


def _state(thing: Any) -> list[Any]:
    """Return what pickle would save. An object that has no such state, like a lock, counts by its type."""
    try:
        reducer = copyreg.dispatch_table.get(type(thing))
        reduced = reducer(thing) if reducer else thing.__reduce_ex__(4)
    except TypeError:
        return list(thing.items()) if isinstance(thing, Mapping) else []
    if isinstance(reduced, str):
        return [reduced]
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]


def _function_parts(function: FunctionType) -> list[Any]:
    parts: list[Any] = [function.__code__, function.__defaults__, function.__kwdefaults__]
    for cell in function.__closure__ or ():
        parts.append(None if cell == type(cell)() else cell.cell_contents)
    for step in _instructions(function.__code__) if is_users(function) else ():
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            parts.append(function.__globals__.get(step.argval))
        elif step.opname == "IMPORT_NAME":
            parts.append(_source(_find_module(step.argval)))
    return parts


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _find_module(name: str) -> str | None:
    """Return the file that importing `name` would run, without importing anything."""
    folders, spec = None, None
    for part in name.split("."):
        if (spec := importlib.machinery.PathFinder.find_spec(part, folders)) is None:
            return None
        folders = list(spec.submodule_search_locations or ())
    return spec.origin if spec else None


def _source(path: str | None) -> bytes:
    return Path(path).read_bytes() if path and is_users_file(path) and Path(path).is_file() else b""
