"""From a user's arrays to stacks of matrices, and to the kernels or the host's LAPACK."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from anygpu._compiler.jit import Jitted
from anygpu._core import dtypes
from anygpu._core.array import Array, check_arrays, upload
from anygpu._core.dtypes import DType
from anygpu._core.layout import Shape
from anygpu._core.operator import is_tracing
from anygpu._interrupts import fork_safe_lock
from anygpu._numpy.joining import concat
from anygpu._ops.index.views import broadcast_to
from anygpu._runtime.launcher import MAX_ELEMENTS, binding_limit, device_of
from anygpu._runtime.masking import currently_off

Stage = Callable[..., Sequence[Array]]

_SCRATCH = 5  # the largest temporary, in units of the input
_RECORDED_SHARE = 256  # inputs may total this part of memory; scratch is up to 30 times as much
_RECORDINGS_KEPT = 16
_recordings: dict[Hashable, tuple[Jitted, int]] = {}
_lock = fork_safe_lock()


def check_matrices(name: str, x: Array, square: bool = False) -> None:
    check_arrays(name, x)
    if x.ndim < 2:
        raise LinAlgError(f"{name} needs two dimensions or more, not shape {x.shape}")
    if square and x.shape[-1] != x.shape[-2]:
        raise LinAlgError(f"{name} needs square matrices, not shape {x.shape}")


def float_dtype(name: str, *arrays: Array) -> DType:
    """That of the results. Integers count as the default float."""
    check_arrays(name, *arrays)
    device_of(name, [x._storage for x in arrays])
    given = [dtypes.inexact(x.dtype) if dtypes.follows_numpy() else x.dtype for x in arrays]
    return dtypes.inexact(dtypes.promote_all(given))


def narrowed(x: Array, dtype: DType) -> Array:
    """Half floats are worked on in float32, and rounded once."""
    return x.astype(dtype) if dtype.itemsize < 4 and dtypes.is_float(x.dtype) else x


def _replayed(stage: Stage, arrays: Sequence[Array], options: tuple[Any, ...]) -> Sequence[Array]:
    """A decomposition is up to thousands of short launches, which Python would hold back."""
    size = sum(x.nbytes for x in arrays)
    room = arrays[0].device.capabilities.memory_bytes // _RECORDED_SHARE
    if is_tracing() or size > room or not all(x.size for x in arrays):
        return stage(*arrays, *options)
    views = tuple((x.device, x.dtype, *x._layout[:2]) for x in arrays)
    key = stage, options, views, currently_off.get()
    with _lock:
        jitted = _recordings.pop(key)[0] if key in _recordings else Jitted(stage)
        _recordings[key] = jitted, size
        while (
            len(_recordings) > _RECORDINGS_KEPT
            or sum(held for _, held in _recordings.values()) > room
        ):
            del _recordings[next(iter(_recordings))]
    results: Sequence[Array] = jitted(*arrays, *options)
    return results


def _in_parts(stage: Stage, arrays: Sequence[Array], options: tuple[Any, ...]) -> Sequence[Array]:
    count, room = arrays[0].shape[0], min(binding_limit(arrays[0].device), 4 * MAX_ELEMENTS)
    if count <= 1 or max(max(_SCRATCH * x.nbytes, x._binding().size) for x in arrays) <= room:
        return _replayed(stage, arrays, options)
    keys = slice(count // 2), slice(count // 2, None)
    halves = [_in_parts(stage, [x[key] for x in arrays], options) for key in keys]
    return [concat(pair) for pair in zip(*halves, strict=True)]


def on_host(function: Callable[..., Any], *arrays: Array) -> list[Array]:
    with np.errstate(all="ignore"):
        found = function(*map(np.asarray, arrays))
    results = found if isinstance(found, tuple) else (found,)
    return [upload(np.asarray(values), arrays[0].device) for values in results]


def run(
    stage: Stage,
    lapack: Callable[..., Any] | None,
    arrays: Sequence[Array],
    dtype: DType,
    *options: Any,
    batch: Shape | None = None,
    pivots: Array | None = None,
) -> list[Array]:
    """Call `stage(*stacks, *options)`, or NumPy's `lapack(*stacks)` on a CPU.

    Stacks and results have one axis of matrices, in place of the `batch`. `pivots` follow the
    other arrays, and keep their dtype.
    """
    batch = arrays[0].shape[:-2] if batch is None else batch
    count, device, wide = math.prod(batch), arrays[0].device, dtypes.widened(dtype)
    given = [x.astype(wide, copy=False) for x in arrays]
    given += [] if pivots is None else [pivots[..., None]]
    stacks = [broadcast_to(x, batch + x.shape[-2:]).reshape(count, *x.shape[-2:]) for x in given]
    if lapack is not None and device.capabilities.simd_registers and not is_tracing():
        results: Sequence[Array] = on_host(lapack, *stacks)
    else:
        results = _in_parts(stage, stacks, options)
    return [narrowed(x, dtype).reshape(batch + x.shape[1:]) for x in results]


def refuse(name: str, failed: Array, problem: str) -> None:
    """`failed` has a flag for each matrix. Under `jit` nothing can be read, and results show it."""
    if not is_tracing() and (flags := np.asarray(failed)).any():
        index = tuple(np.argwhere(flags)[0].tolist())
        raise LinAlgError(f"{name}: {f'matrix {index}' if index else 'the matrix'} {problem}")
