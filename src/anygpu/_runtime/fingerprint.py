"""Names a specialisation of one of our own kernels, so that a later process need not trace it.

A user's kernel has no such name, since it may depend on anything.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import hashlib
import os
import time
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from anygpu.lang._interpreter import Helper

_PACKAGE = Path(__file__).parents[1]
_STARTED = time.time_ns() - 5 * 10**9  # some of the package was imported before this module
_CACHED_FUNCTION = type(functools.cache(abs))


class _Unnameable(Exception):
    pass


@functools.cache
def _package_stamp() -> str | None:
    """None if a file is so new that this process may hold an older version of it."""
    try:
        files = [(str(path), path.stat()) for path in sorted(_PACKAGE.rglob("*.py"))]
    except OSError:
        return None
    if not files or max(status.st_mtime_ns for _, status in files) > _STARTED:
        return None
    versions = [(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in files]
    return hashlib.sha256(ascii(versions).encode()).hexdigest()


def _plain(value: Any) -> Any:
    """The value as nested lists of things that print alike in every process."""
    kind = type(value)
    if value is None or kind in (bool, int, float, str, bytes) or isinstance(value, np.dtype):
        return value
    if isinstance(value, enum.Enum):
        return [_plain(kind), value.name]
    if isinstance(value, tuple | list):
        return [_plain(kind), *map(_plain, value)]
    if kind is frozenset:
        return ["set", *sorted(ascii(_plain(item)) for item in value)]
    if kind is dict:
        return ["dict", *map(_plain, value.items())]
    if kind is Helper:
        return ["helper", _plain(value.function)]
    if kind is functools.partial:
        return _plain(["partial", value.func, value.args, value.keywords])
    if kind is _CACHED_FUNCTION:
        return _plain(value.__wrapped__)
    if kind is FunctionType:
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return _plain([value.__code__, value.__defaults__, value.__kwdefaults__, cells])
    if kind is CodeType and value.co_filename.startswith(f"{_PACKAGE}{os.sep}"):
        place = value.co_filename, value.co_firstlineno
        return _plain([*place, value.co_code, value.co_names, value.co_consts])
    if kind is BuiltinFunctionType and isinstance(value.__self__, ModuleType):
        return [value.__module__, value.__qualname__]
    if isinstance(value, type) and "<locals>" not in value.__qualname__:
        if value.__module__.partition(".")[0] in ("anygpu", "builtins"):
            return [value.__module__, value.__qualname__]
    elif dataclasses.is_dataclass(kind):
        return [_plain(kind), *(_plain(getattr(value, f.name)) for f in dataclasses.fields(kind))]
    raise _Unnameable


def fingerprint(*values: Any) -> str | None:
    """Equal in two processes only if the values and the package's source are. None if unsure."""
    stamp = _package_stamp()
    try:
        return stamp and f"{stamp} {_plain(values)!a}"
    except (_Unnameable, RecursionError, ValueError):  # the last is an empty cell
        return None
