"""Bits and divisors."""

from __future__ import annotations

from typing import Any

from anygpu._core import dtypes
from anygpu._core.array import Array
from anygpu._integers import ceil_div
from anygpu._numpy.ranges import arange
from anygpu._ops.index.views import moveaxis
from anygpu._ops.map.applying import binary, unary
from anygpu._ops.map.arithmetic import bitwise_invert
from anygpu._ops.map.creation import zeros
from anygpu._runtime.devices import Device
from anygpu.lang import count_ones, helper, select, u32, u64

__all__ = ["bitwise_count", "bitwise_not", "gcd", "lcm", "packbits", "unpackbits"]


def _size(x: Any) -> Any:
    """Unsigned, so that the least integer has one too."""
    unsigned = u64 if x.type.size == 8 else u32
    return unsigned(select(x < 0, -x, x)) if x.type.is_signed else x


@helper
def _gcd(a: Any, b: Any) -> Any:
    a, b = _size(a), _size(b)
    while b != 0:
        a, b = b, a % b
    return a


def _lcm(a: Any, b: Any) -> Any:
    divisor = _gcd(a, b)
    return _size(a) // select(divisor == 0, 1, divisor) * _size(b)


def _ones(x: Any) -> Any:
    size = _size(x)
    if x.type.size < 8:
        return count_ones(size)
    return count_ones(u32(size)) + count_ones(u32(size >> 32))


gcd = binary("gcd", _gcd, "i", "The greatest common divisor.")
lcm = binary("lcm", _lcm, "i", "The least common multiple.")
bitwise_count = unary("bitwise_count", _ones, "I", "The ones in `abs(x)`.", dtypes.uint8)
bitwise_not = bitwise_invert


def _shifts(name: str, bitorder: str, device: Device) -> Array:
    if bitorder not in ("big", "little"):
        raise ValueError(f'{name}: bitorder is "big" or "little", not {bitorder!r}')
    return arange(8, dtype=dtypes.uint8, device=device)[:: -1 if bitorder == "big" else 1]


def _last(x: Array, axis: int | None) -> Array:
    return x.reshape(-1) if axis is None else moveaxis(x, axis, -1)


def packbits(a: Array, /, axis: int | None = None, bitorder: str = "big") -> Array:
    """Eight truth values to a byte."""
    if a.dtype.kind not in "biu":
        raise TypeError(f"packbits takes integers or bools, not {a.dtype}")
    rows = _last(a, axis) != 0
    *outer, length = rows.shape
    bits = zeros((*outer, ceil_div(length, 8) * 8), dtypes.uint8, device=a.device)
    bits[..., :length] = rows
    placed = bits.reshape(*outer, ceil_div(length, 8), 8) << _shifts("packbits", bitorder, a.device)
    return moveaxis(placed.sum(axis=-1).astype(dtypes.uint8), -1, axis or 0)


def unpackbits(
    a: Array, /, axis: int | None = None, count: int | None = None, bitorder: str = "big"
) -> Array:
    """Each byte as eight zeros and ones; `count` of them in all, or without the last `-count`."""
    if a.dtype != dtypes.uint8:
        raise TypeError(f"unpackbits takes uint8, not {a.dtype}")
    rows = _last(a, axis)
    outer, length = rows.shape[:-1], 8 * rows.shape[-1]
    wanted = length if count is None else count if count >= 0 else length + count
    if wanted < 0:
        raise ValueError(f"unpackbits cannot drop {length - wanted} of {length} bits")
    bits = (rows[..., None] >> _shifts("unpackbits", bitorder, a.device) & 1).reshape(
        *outer, length
    )
    result = zeros((*outer, wanted), dtypes.uint8, device=a.device)
    result[..., :length] = bits[..., :wanted]
    return moveaxis(result, -1, axis or 0)
