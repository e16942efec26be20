"""A tensor that stays in its file until rows of it are asked for."""

import math
import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from anygpu.llm._errors import ModelError, printable
from anygpu.llm._files.reading import open_binary, truncated


@dataclass(frozen=True)
class WeightFile:
    """A file as it was when its header was read."""

    path: Path
    size: int
    modified: int

    @classmethod
    def of(cls, path: Path, descriptor: int) -> "WeightFile":
        status = os.fstat(descriptor)
        return cls(path.absolute(), status.st_size, status.st_mtime_ns)

    def read_into(self, target: memoryview, offset: int) -> None:
        # A handle for each read needs no lock and no closing. A mapping would count as resident
        # memory, and would end the process if the file shrank.
        with open_binary(self.path) as file:
            file.seek(offset)
            while target and (count := file.readinto(target)):
                target = target[count:]
            if target or WeightFile.of(self.path, file.fileno()) != self:
                raise ModelError(f"{self.path} changed while the model was loading")

    def check_extents(self, tensors: Iterable["Tensor"]) -> None:
        """Refuse tensors that overlap or that reach past the end of the file."""
        end = 0
        for tensor in sorted(tensors, key=lambda tensor: (tensor.offset, tensor.nbytes)):
            if tensor.offset < end:
                name = printable(tensor.name)
                raise ModelError(f"{self.path} is damaged: tensor {name} overlaps another")
            end = tensor.offset + tensor.nbytes
        if end > self.size:
            raise truncated(self.path, end, self.size)


@dataclass(frozen=True)
class Tensor:
    """`shape` is in NumPy's order, and `type` is a GGUF name such as "Q4_K", "BF16" or "F32".

    A row is one run of the last axis, so a vector has one row and a stack of matrices has the
    rows of them all.
    """

    name: str
    shape: tuple[int, ...]
    type: str
    row_bytes: int
    file: WeightFile
    offset: int
    interleaved_head_size: int = 0

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes

    def read_rows(
        self, start: int = 0, stop: int | None = None, out: NDArray[np.uint8] | None = None
    ) -> NDArray[np.uint8]:
        """The packed bytes of rows `start` to `stop`, shaped (rows, row_bytes).

        Thread-safe, and releases the GIL. `out`, any contiguous uint8 array of exactly that many
        bytes, receives them with no other copy: that is the fastest way to stream a file.
        """
        stop = self.rows if stop is None else stop
        if not 0 <= start <= stop <= self.rows:
            raise IndexError(f"rows {start}:{stop} are outside {self.name}, which has {self.rows}")
        shape = (stop - start, self.row_bytes)
        if out is None:
            out = np.empty(shape, np.uint8)
        elif out.dtype != np.uint8 or out.size != math.prod(shape) or not out.flags.c_contiguous:
            raise ValueError(f"out must be a contiguous uint8 array of {math.prod(shape)} bytes")
        out = out.reshape(shape)
        if self.interleaved_head_size:
            self._read_interleaved(start, stop, out)
        else:
            self._read_stored(start, stop, out)
        return out

    def _read_stored(self, start: int, stop: int, out: NDArray[np.uint8]) -> None:
        self.file.read_into(out.reshape(-1).data, self.offset + start * self.row_bytes)

    def interleave_heads(self, head_size: int) -> "Tensor":
        """This Q or K projection (or its bias) with each head's two halves interleaved.

        Safetensors files pair rotary element i with i + head_size / 2; GGUF files of the Llama
        family pair 2i with 2i + 1. This turns the first order into the second, as it is read.
        """
        length = self.shape[0] if len(self.shape) in (1, 2) else 1
        if head_size <= 0 or head_size % 2 or length % head_size:
            raise ModelError(f"{self.name} of shape {self.shape} has no heads of size {head_size}")
        return replace(self, interleaved_head_size=head_size)

    def _read_interleaved(self, start: int, stop: int, out: NDArray[np.uint8]) -> None:
        size = self.interleaved_head_size
        stored = replace(self, interleaved_head_size=0)
        if len(self.shape) == 1:
            halves = stored.read_rows().reshape(self.shape[0] // size, 2, size // 2, -1)
            out[:] = halves.swapaxes(1, 2).reshape(1, -1)[start:stop]
            return
        first, last = start - start % size, stop + -stop % size
        order = np.arange(last - first).reshape(-1, 2, size // 2).swapaxes(1, 2).reshape(-1)
        out[:] = stored.read_rows(first, last)[order[start - first : stop - first]]
