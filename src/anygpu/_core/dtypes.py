"""The dtypes that arrays can have, and how they combine."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any, TypeAlias, cast

import ml_dtypes
import numpy as np

from anygpu._core.complexes import ComplexElement
from anygpu._core.default_float import default_float
from anygpu.lang._types import ELEMENTS, Element

DType: TypeAlias = np.dtype[Any]

bool_ = np.dtype(np.bool_)
int8, int16, int32, int64 = (np.dtype(f"int{bits}") for bits in (8, 16, 32, 64))
uint8, uint16, uint32, uint64 = (np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64))
float16, float32, float64 = (np.dtype(f"float{bits}") for bits in (16, 32, 64))
complex64, complex128 = (np.dtype(f"complex{bits}") for bits in (64, 128))
bfloat16 = np.dtype(ml_dtypes.bfloat16)

_PARTS: dict[DType, DType] = {complex64: float32, complex128: float64}
ELEMENT: dict[DType, Element] = {np.dtype(name): element for name, element in ELEMENTS.items()} | {
    whole: cast(Element, ComplexElement(whole.name, whole.name, ELEMENTS[part.name]))
    for whole, part in _PARTS.items()
}
KINDS = "bifc"  # bool, integer, real float and complex; each can hold the ones before it
_KIND = {dtype: {"u": "i", "V": "f"}.get(dtype.kind, dtype.kind) for dtype in ELEMENT}


def kind_of(dtype: DType) -> str:
    """One of `KINDS`."""
    return _KIND[dtype]


def is_float(dtype: DType) -> bool:
    """Real, that is."""
    return _KIND[dtype] == "f"


def is_complex(dtype: DType) -> bool:
    return dtype.kind == "c"


def is_inexact(dtype: DType) -> bool:
    return _KIND[dtype] in "fc"


def real_of(dtype: DType) -> DType:
    """The dtype of a complex number's parts. Any other dtype stays."""
    return _PARTS.get(dtype, dtype)


def complex_of(dtype: DType) -> DType:
    return complex128 if real_of(dtype) == float64 else complex64


def widened(dtype: DType) -> DType:
    """The dtype of 32 bits or more in which arithmetic on this one is done."""
    return dtype if dtype.itemsize >= 4 else float32 if is_float(dtype) else int32


def as_dtype(dtype: Any) -> DType:
    found: DType = np.dtype(dtype)
    if found not in ELEMENT:
        raise TypeError(f"anygpu has no dtype {found}")
    return found


def follows_numpy() -> bool:
    """False under `set_default_float(float32)`, where only a float64 array leads to float64."""
    return default_float() is float64


def inexact(dtype: DType) -> DType:
    """That of a mean or a quotient: integers and bools give the default float."""
    return dtype if is_inexact(dtype) else default_float()


def in_double(dtype: DType) -> DType:
    """For the functions that NumPy always computes in double precision, such as `cov`."""
    return promote(dtype, float64) if follows_numpy() else dtype


def least_float(dtype: DType) -> DType:
    """That of a function such as `sqrt`: NumPy takes the narrowest float that holds an integer."""
    if is_inexact(dtype):
        return dtype
    return np.promote_types(dtype, float16) if follows_numpy() else float32


def promote(a: DType, b: DType) -> DType:
    """As NumPy. With float32 as the default, a float beside an integer keeps its dtype."""
    if a == b:
        return a
    if is_inexact(a) != is_inexact(b):
        floating, whole = (a, b) if is_inexact(a) else (b, a)
        if whole.itemsize == 1 or not follows_numpy():
            return floating
    return np.promote_types(*(float32 if dtype == bfloat16 else dtype for dtype in (a, b)))


def promote_all(all_dtypes: Iterable[DType]) -> DType:
    """Floats come first, as in NumPy: float16 holds an int8 and a uint8, but not their int16."""
    return functools.reduce(promote, sorted(all_dtypes, key=is_inexact, reverse=True), bool_)


def promote_with_number(dtype: DType, number: complex) -> DType:
    """A Python number adopts the array's dtype unless it is of a wider kind."""
    if isinstance(number, complex):
        return complex_of(inexact(dtype))
    if isinstance(number, float):
        return inexact(dtype)
    return int64 if dtype == bool_ and not isinstance(number, bool) else dtype
