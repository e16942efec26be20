"""State that stays sound after Ctrl-C, and in a forked child.

CPython raises KeyboardInterrupt at three kinds of place: on entering a Python function, when a call
into C returns, and at the end of a loop's turn. So a context manager whose `__exit__` is written in
Python may never clean up, and the result of a C call may be lost before it is stored.
"""

from __future__ import annotations

import functools
import io
import itertools
import operator
import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, MutableSequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")


class SureExit(io.IOBase):
    """A base for context managers. Its `__exit__` is written in C, and returns `self.close()`."""

    closed = True  # or the finalizer would call `close` once more
    close: Any


class _Bracket(SureExit):
    def __init__(self, enter: Callable[[], Any], leave: tuple[Callable[[], Any], ...]) -> None:
        self._enter = enter
        self.close = partial(deque, map(operator.call, leave), 0)

    def __enter__(self) -> Any:
        try:
            return self._enter()
        except BaseException:
            self.close()
            raise


def bracket(enter: Callable[[], T], *leave: Callable[[], Any]) -> AbstractContextManager[T]:
    """For one `with` block. `leave` are called in turn, even if `enter` was cut short.

    The first cannot be skipped if it is a C function, or a `partial` of one.
    """
    return _Bracket(enter, leave)


def setting(variable: ContextVar[T], value: T) -> AbstractContextManager[Any]:
    """Gives a variable, which must have a default, this value inside one `with` block."""
    return bracket(partial(variable.set, value), partial(variable.set, variable.get()))


def append_result(results: MutableSequence[Any], function: Any, *arguments: Any) -> None:
    """Call a C function and keep what it returns, with no moment in between."""
    results.extend(itertools.starmap(function, [arguments]))


_mended: weakref.WeakKeyDictionary[Any, Callable[[Any], None]] = weakref.WeakKeyDictionary()


def after_fork(owner: T, mend: Callable[[T], None]) -> None:
    """Call `mend(owner)` in each forked child, for as long as `owner` lives."""
    _mended[owner] = mend


def _free_unless_ours(lock: Any) -> None:
    if not lock._is_owned():
        lock._at_fork_reinit()


def fork_safe_lock() -> threading.RLock:
    """A reentrant lock, which a forked child finds free if another thread held it."""
    lock = threading.RLock()
    after_fork(lock, _free_unless_ours)
    return lock


def _mend_all() -> None:
    for owner, mend in list(_mended.items()):
        mend(owner)
    if sys.version_info < (3, 12):  # where each cached property has a lock
        ours = [module for name, module in sys.modules.copy().items() if name.startswith("anygpu.")]
        for kind in {v for module in ours for v in vars(module).values() if type(v) is type}:
            for member in vars(kind).values():
                if isinstance(member, functools.cached_property):
                    _free_unless_ours(vars(member)["lock"])


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_mend_all)
