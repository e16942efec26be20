"""Questions about an array's type, contents and memory."""

from __future__ import annotations

import math
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anygpu._core import dtypes
from anygpu._core.array import Array
from anygpu._ops.components import check_ordered
from anygpu._ops.map.creation import asarray, zeros_like
from anygpu._ops.operands import arrays_of

__all__ = [
    "array_equiv",
    "common_type",
    "iscomplex",
    "iscomplexobj",
    "isneginf",
    "isposinf",
    "isreal",
    "isrealobj",
    "may_share_memory",
    "real_if_close",
    "shares_memory",
]


def iscomplexobj(x: Any) -> bool:
    """Whether the dtype is complex."""
    return x.dtype.kind == "c" if isinstance(x, Array) else np.iscomplexobj(x)


def isrealobj(x: Any) -> bool:
    """Whether the dtype is not complex."""
    return not iscomplexobj(x)


def iscomplex(x: Any) -> Array:
    """Where the imaginary part is not zero."""
    return asarray(x).imag != 0


def isreal(x: Any) -> Array:
    """Where the imaginary part is zero."""
    return asarray(x).imag == 0


def _is_infinite(name: str, x: Array, sign: int) -> Array:
    check_ordered(name, x)
    return x == sign * math.inf if dtypes.is_float(x.dtype) else zeros_like(x, dtype=bool)


def isposinf(x: Any) -> Array:
    """Where `x` is positive infinity."""
    return _is_infinite("isposinf", asarray(x), 1)


def isneginf(x: Any) -> Array:
    """Where `x` is negative infinity."""
    return _is_infinite("isneginf", asarray(x), -1)


def real_if_close(a: Any, tol: float = 100) -> Array:
    """The real parts, if every imaginary one is below `tol`, which above 1 counts epsilons."""
    x = asarray(a)
    if not iscomplexobj(x):
        return x
    limit = tol * float(np.finfo(x.dtype).eps) if tol > 1 else tol
    return x.real if (abs(x.imag) < limit).all() else x


def array_equiv(a1: Any, a2: Any) -> bool:
    """Whether two arrays broadcast, and are then equal."""
    a, b = arrays_of("array_equiv", a1, a2)
    try:
        np.broadcast_shapes(a.shape, b.shape)
    except ValueError:
        return False
    return bool((a == b).all())


def common_type(*arrays: Any) -> Any:
    """The float or complex scalar type that holds all of these."""
    return np.common_type(*(np.empty(0, x.dtype) for x in arrays))


def _outline(x: Array) -> NDArray[Any]:
    """A NumPy view with the same strides and offset, whose elements must not be touched."""
    address = 16 + x._layout.offset * x.itemsize  # NumPy would take 0 for no memory
    fields = {"shape": x.shape, "strides": x.strides, "typestr": f"|V{x.itemsize}"}
    interface = fields | {"version": 3, "data": (address, True)}
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _in_one_storage(a: Any, b: Any) -> bool:
    return isinstance(a, Array) and isinstance(b, Array) and a._storage is b._storage


def may_share_memory(a: Any, b: Any, /) -> bool:
    """Whether two views of one array lie in overlapping stretches of its memory."""
    return _in_one_storage(a, b) and np.may_share_memory(_outline(a), _outline(b))


def shares_memory(a: Any, b: Any, /) -> bool:
    """Whether two views of one array have an element in common."""
    return _in_one_storage(a, b) and np.shares_memory(_outline(a), _outline(b))
