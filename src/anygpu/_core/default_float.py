"""The dtype of floats that are given none: NumPy's float64, or float32 for speed."""

from __future__ import annotations

import threading
from contextlib import AbstractContextManager, ExitStack
from contextvars import ContextVar
from typing import Any

import numpy as np

from anygpu._interrupts import setting

__all__ = ["set_default_float"]

_CHOICES = (np.dtype(np.float64), np.dtype(np.float32))
_of_process: np.dtype[Any] = _CHOICES[0]
_of_thread: ContextVar[np.dtype[Any] | None] = ContextVar("default_float", default=None)


def default_float() -> np.dtype[Any]:
    """The setting in force. Whatever caches a result's dtype needs it in its key."""
    own = _of_thread.get()
    return _of_process if own is None else own


def local_default_float(dtype: np.dtype[Any]) -> AbstractContextManager[Any]:
    """For code that must not depend on the setting. No other thread sees the change."""
    return setting(_of_thread, dtype)


def _set_for_process(dtype: np.dtype[Any]) -> None:
    global _of_process
    _of_process = dtype


def set_default_float(dtype: Any, /) -> AbstractContextManager[Any]:
    """Choose what Python floats, `zeros`, `linspace`, draws and `/` of integers give.

    With float64, the default, dtypes are NumPy's. With float32, a result is float64 only if an
    array among the operands is. In a `with` statement, the choice ends with the block. A choice
    made in the main thread holds in every thread that has not made its own.
    """
    if dtype is None or np.dtype(dtype) not in _CHOICES:
        shown = None if dtype is None else np.dtype(dtype)
        raise ValueError(f"set_default_float takes float32 or float64, not {shown}")
    undo, chosen = ExitStack(), _CHOICES[_CHOICES.index(np.dtype(dtype))]
    if _of_thread.get() is None and threading.current_thread() is threading.main_thread():
        undo.callback(_set_for_process, _of_process)
        _set_for_process(chosen)
    else:
        undo.callback(_of_thread.reset, _of_thread.set(chosen))
    return undo
