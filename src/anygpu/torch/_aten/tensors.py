"""Moves tensors to a device and back."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray

from anygpu._core import dtypes
from anygpu._core.array import Array, upload
from anygpu._core.dtypes import DType
from anygpu._runtime.devices import Device
from anygpu.torch._aten.memory_order import inverse, memory_order, order_of, permuted

OUR_DTYPES = {getattr(torch, dtype.name): dtype for dtype in dtypes.ELEMENT}
_THEIRS = {ours: theirs for theirs, ours in OUR_DTYPES.items()}


def is_held(dtype: torch.dtype) -> bool:
    return dtype in OUR_DTYPES


def our_dtype(dtype: torch.dtype) -> DType:
    if dtype not in OUR_DTYPES:
        raise TypeError(f"anygpu has no {dtype}")
    return OUR_DTYPES[dtype]


def torch_dtype(dtype: DType) -> torch.dtype:
    found: torch.dtype = _THEIRS[dtype]
    return found


def host_values(tensor: torch.Tensor) -> NDArray[np.generic]:
    if tensor.dtype == torch.bfloat16:
        return np.asarray(tensor.view(torch.int16).numpy(force=True).view(dtypes.bfloat16))
    return tensor.numpy(force=True)


def to_device(
    tensor: torch.Tensor,
    device: Device,
    send: Callable[[NDArray[np.generic], Device], Array] = upload,
) -> Array:
    """With the same order in memory. Values that a broadcast repeats travel once."""
    if tensor.is_contiguous():
        return send(host_values(tensor), device)
    distinct = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
    order = order_of([stride or 1 for stride in distinct.stride()])
    array = permuted(send(host_values(distinct.permute(order)), device), inverse(order))
    return array._view(array._layout.broadcast(tuple(tensor.shape)))


def to_host_later(x: Array, dtype: torch.dtype) -> Callable[[], torch.Tensor]:
    """Queues the copy, so that several share one wait."""
    order = None if x._layout.is_dense else memory_order(x)
    read = (x if order is None else permuted(x, order))._read_later()

    def finish() -> torch.Tensor:
        values = read() if order is None else read().transpose(inverse(order))
        values = values if values.flags.writeable else values.copy("K")
        if x.dtype == dtypes.bfloat16:
            return torch.from_numpy(values.view(np.int16)).view(dtype)
        return torch.from_numpy(values).to(dtype)

    return finish
