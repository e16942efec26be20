"""Numbers as unsigned keys of the same order, so that no driver's float rules matter."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from anygpu._core import dtypes
from anygpu._core.dtypes import DType
from anygpu.lang import bitcast, i32, i64, isnan, select

BINS = 256  # a digit is a byte


def ordered_bits(bits: Any) -> Any:
    """Turns a float's bits, as a signed integer, into one of the float's order, and back again."""
    width = 8 * bits.type.size
    return bits ^ (bits >> (width - 1) & (1 << (width - 1)) - 1)


def signed_bits(value: Any) -> Any:
    return bitcast(value, i64 if value.type.size == 8 else i32)


def float_key(value: Any) -> Any:
    """A signed integer that sorts as the float does: both zeros are equal, and NaN is greatest."""
    bits = signed_bits(value)
    greatest = (1 << (8 * bits.type.size - 1)) - 1
    return select(isnan(value), greatest, ordered_bits(select(bits << 1 == 0, 0, bits)))


@dataclass(frozen=True, eq=False)
class Order:
    """Whatever comes first has the least key. `decode` undoes `encode`, except for NaN's bits."""

    dtype: DType
    descending: bool
    nan_first: bool
    known_digits: int | None  # of unsigned values that leave their higher bytes empty

    @property
    def key_dtype(self) -> DType:
        return dtypes.uint64 if self.dtype.itemsize == 8 else dtypes.uint32

    @property
    def kind(self) -> Any:
        return dtypes.ELEMENT[self.key_dtype]

    @property
    def digits(self) -> int:
        """How many of a key's bytes, from the lowest, decide its place."""
        held = self.key_dtype if dtypes.is_float(self.dtype) else self.dtype
        return self.known_digits or held.itemsize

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
        key = self.kind(ordered_bits(signed_bits(value))) ^ self._sign
        nan = self.kind(0) if self.nan_first else self.last
        return select(isnan(value), nan, ~key if self.descending else key)

    def decode(self, key: Any) -> Any:
        key = ~key if self.descending else key
        if not dtypes.is_float(self.dtype):
            return key - self._sign if self.dtype.kind == "i" else key
        wide: Any = dtypes.ELEMENT[dtypes.widened(self.dtype)]
        return bitcast(ordered_bits(signed_bits(key ^ self._sign)), wide)

    def compared(self, key: Any) -> Any:
        """The key with both zeros made equal."""
        if not dtypes.is_float(self.dtype):
            return key
        return select(key == ~self._sign, self._sign, key)

    def digit(self, key: Any, shift: int) -> int:
        return i32((self.compared(key) >> self.kind(shift)) & (BINS - 1))


@functools.cache
def order_of(
    dtype: DType, descending: bool, nan_first: bool = False, digits: int | None = None
) -> Order:
    """Always the same object, since kernels are compiled for its identity."""
    return Order(dtype, descending, nan_first, digits)
