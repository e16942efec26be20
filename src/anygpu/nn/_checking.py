"""Argument checks that the neural operators share."""

from collections.abc import Collection
from typing import Literal

from anygpu._core import dtypes
from anygpu._core.array import Array

Precision = Literal["fast", "exact"]


def check_floats(name: str, **arrays: Array | None) -> None:
    for role, array in arrays.items():
        if array is not None and not isinstance(array, Array):
            raise TypeError(f"{name}: {role} must be an anygpu array, not {type(array).__name__}")
        if array is not None and not dtypes.is_float(array.dtype):
            raise TypeError(
                f"{name}: {role} is {array.dtype}, not float32, float16, bfloat16 or float64"
            )


def is_fast(name: str, precision: str) -> bool:
    if precision not in ("fast", "exact"):
        raise ValueError(f'{name}: precision is "fast" or "exact", not {precision!r}')
    return precision == "fast"


def check_choice(name: str, option: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name}: {option} is {value!r}, not one of {', '.join(choices)}")
