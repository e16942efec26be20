"""Numbers as unsigned keys of the same order, so that no driver's float rules matter."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from anygpu._array import dtypes
from anygpu._array.dtypes import DType
from anygpu.lang import bitcast, i32, isnan, select

BINS = 256  # a digit is a byte


@dataclass(frozen=True, eq=False)
class Order:
    """Whatever comes first has the least key. `decode` undoes `encode`, except for NaN's bits."""

    dtype: DType
    descending: bool
    nan_first: bool

    @property
    def key_dtype(self) -> DType:
        return dtypes.uint64 if self.dtype.itemsize == 8 else dtypes.uint32

    @property
    def kind(self) -> Any:
        return dtypes.ELEMENT[self.key_dtype]

    @property
    def digits(self) -> int:
        """How many of a key's bytes, from the lowest, decide its place."""
        return (self.key_dtype if dtypes.is_float(self.dtype) else self.dtype).itemsize

    @property
    def last(self) -> Any:
        return self.kind(np.iinfo(self.key_dtype).max)

    @property
    def _sign(self) -> Any:
        return self.kind(1 << (8 * self.digits - 1))

    def encode(self, value: Any) -> Any:
        if not dtypes.is_float(self.dtype):
            key = self.kind(value) + self._sign if self.dtype.kind == "i" else self.kind(value)
            return ~key if self.descending else key
        bits = bitcast(value, self.kind)
        key = select(bits >= self._sign, ~bits, bits | self._sign)
        nan = self.kind(0) if self.nan_first else self.last
        return select(isnan(value), nan, ~key if self.descending else key)

    def decode(self, key: Any) -> Any:
        key = ~key if self.descending else key
        if not dtypes.is_float(self.dtype):
            return key - self._sign if self.dtype.kind == "i" else key
        wide: Any = dtypes.ELEMENT[dtypes.widened(self.dtype)]
        return bitcast(select(key >= self._sign, key ^ self._sign, ~key), wide)

    def compared(self, key: Any) -> Any:
        """The key with both zeros made equal."""
        if not dtypes.is_float(self.dtype):
            return key
        return select(key == ~self._sign, self._sign, key)

    def digit(self, key: Any, shift: int) -> int:
        return i32((self.compared(key) >> self.kind(shift)) & (BINS - 1))


@functools.cache
def order_of(dtype: DType, descending: bool, nan_first: bool = False) -> Order:
    """Always the same object, since kernels are compiled for its identity."""
    return Order(dtype, descending, nan_first)
