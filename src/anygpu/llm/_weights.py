"""A checkpoint's tensors on a device.

A family's constructor runs twice. The first time, `Weights` only notes what it asks for, so that
a model is checked and its memory budgeted before anything is read. Then `load` reads all of that,
several tensors at once, and the second run gets the arrays.
"""

from __future__ import annotations

import copy
import math
import os
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import anygpu as ag
from anygpu import Array, Device, nn, quant
from anygpu.llm._engine.network import Precision
from anygpu.llm._errors import ModelError
from anygpu.llm._files import Checkpoint, Tensor
from anygpu.llm._files.gguf_header import STORAGE_TYPES

_DENSE = {"F32": ag.float32, "F16": ag.float16, "BF16": ag.bfloat16}
_BLOCKS = {kind.name: kind for kind in STORAGE_TYPES.values()}
_MOST_READERS = 4  # reading releases the GIL, so these overlap one another and the uploads


@dataclass(frozen=True)
class Linear:
    weight: quant.PackedArray
    bias: Array | None
    precision: Precision

    def __call__(self, x: Array) -> Array:
        return nn.linear(x, self.weight, self.bias, precision=self.precision)


def _check_type(tensor: Tensor, supported: Any) -> None:
    if tensor.type not in supported:
        raise ModelError(
            f"{tensor.file.path}: tensor {tensor.name} has the type {tensor.type}, which is not"
            f" supported; the supported ones are: {', '.join(supported)}"
        )


def host_values(tensor: Tensor) -> NDArray[np.float32]:
    _check_type(tensor, _DENSE)
    stored = tensor.read_rows().view(_DENSE[tensor.type])
    return np.asarray(stored, np.float32).reshape(tensor.shape)


class Weights:
    def __init__(self, checkpoint: Checkpoint, device: Device, quantize: str | None) -> None:
        self._checkpoint = checkpoint
        self._device = device
        self._quantize = quantize
        self._wanted: dict[str, Tensor] = {}
        self._loaded: dict[str, Any] = {}
        self._cancelled = threading.Event()
        self._unquantized: set[str] = set()
        self._paired_head: int | None = None

    def pairing_halves(self, head_size: int) -> Weights:
        """These weights, for heads whose rotary partners lie half a head apart in any format."""
        view = copy.copy(self)
        view._paired_head = head_size
        return view

    def vector(self, name: str, length: int, rotary_head: int | None = None) -> Array:
        """As float32."""
        vector: Array = self._get(name, (length,), rotary_head)
        return vector

    def matrix(
        self, name: str, shape: tuple[int, ...], rotary_head: int | None = None
    ) -> quant.PackedArray:
        """With `rotary_head`, the rows of each head of that size come in interleaved pairs."""
        matrix: quant.PackedArray = self._get(name, shape, rotary_head)
        return matrix

    def router(self, name: str, shape: tuple[int, int]) -> quant.PackedArray:
        """A matrix that is never quantized on loading: small errors would change its choices."""
        self._unquantized.add(name)
        return self.matrix(name, shape)

    def linear(
        self,
        name: str,
        shape: tuple[int, int],
        precision: Precision,
        rotary_head: int | None = None,
    ) -> Linear:
        """A matrix, with its bias if the file has one."""
        weight, bias = self.matrix(f"{name}.weight", shape, rotary_head), None
        if f"{name}.bias" in self._checkpoint.tensors:
            bias = self.vector(f"{name}.bias", shape[0], rotary_head)
        return Linear(weight, bias, precision)

    def _get(self, name: str, shape: tuple[int, ...], rotary_head: int | None) -> Any:
        tensor = self._checkpoint.take(name, shape)
        _check_type(tensor, _DENSE if len(shape) == 1 else quant.TYPES)
        if self._paired_head:
            tensor = tensor.interleave_heads(self._paired_head)
        elif rotary_head and self._checkpoint.format != "gguf":
            tensor = tensor.interleave_heads(rotary_head)
        self._wanted[name] = tensor
        return self._loaded.get(name)

    def _new_type(self, tensor: Tensor) -> str | None:
        """The type to quantize a matrix to, if it can be and would shrink."""
        if self._quantize is None or tensor.name in self._unquantized:
            return None
        name, values, size = _BLOCKS[self._quantize]
        blocks, rest = divmod(tensor.shape[-1], values)
        return name if not rest and blocks * size < tensor.row_bytes else None

    @property
    def nbytes(self) -> int:
        """What has been asked for, as it will lie on the device."""
        return sum(map(self._size, self._wanted.values()))

    def _size(self, tensor: Tensor) -> int:
        kind = _BLOCKS["F32" if len(tensor.shape) == 1 else self._new_type(tensor) or tensor.type]
        return math.prod(tensor.shape) // kind.block_values * kind.block_bytes

    def load(self, report: Callable[[int, int], None]) -> None:
        """`report` gets the bytes read so far, and their total."""
        tensors = sorted(self._wanted.values(), key=lambda tensor: -tensor.nbytes)
        done, total = 0, sum(tensor.nbytes for tensor in tensors)
        with ThreadPoolExecutor(min(_MOST_READERS, os.cpu_count() or 1)) as readers:
            try:
                reading = {readers.submit(self._read, tensor): tensor for tensor in tensors}
                for future in as_completed(reading):
                    self._loaded[reading[future].name] = future.result()
                    done += reading[future].nbytes
                    report(done, total)
            finally:
                self._cancelled.set()
                readers.shutdown(cancel_futures=True)

    def _read(self, tensor: Tensor) -> Array | quant.PackedArray:
        if len(tensor.shape) == 1:
            return ag.asarray(host_values(tensor), device=self._device)

        def read_rows(start: int, stop: int) -> NDArray[np.uint8]:
            if self._cancelled.is_set():
                raise CancelledError
            return tensor.read_rows(start, stop)

        return quant.from_rows(
            read_rows,
            tensor.type,
            tensor.shape,
            device=self._device,
            quantize=self._new_type(tensor),
        )
