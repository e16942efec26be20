"""Rounding floats to a block format on the device."""

from functools import partial
from typing import Any

import gguf
import numpy as np

from anygpu import quant
from anygpu._checks.case import Case, Draw, Tier

TYPES = ("Q8_0", "Q8_1", "Q4_0", "Q4_1", "Q5_0", "Q5_1")


def _round_trip(type: str, x: Any) -> Any:
    return quant.quantize(x, type).dequantize()


def _reference(type: str, x: Any) -> Any:
    kind = gguf.GGMLQuantizationType[type.replace("Q8_1", "Q8_0")]  # it only adds a sum
    return gguf.dequantize(gguf.quantize(x.astype(np.float32), kind), kind)


def _inputs(dtype: Any, d: Draw) -> list[Any]:
    x = d.normal(2, 19, 96, dtype=dtype)
    x[0, 0, :32], x[0, 1, :32] = 0, 1.5  # blocks with no range at all
    return [x]


def _rows_inputs(d: Draw) -> list[Any]:
    indices = np.array([[36, 0, 17], [-2, 5, 16]], np.int32)
    return [d.normal(37, 96), indices, d.normal(2, 3, 96)]


def _set_rows(type: str, x: Any, indices: Any, rows: Any) -> Any:
    weight = quant.quantize(x, type)
    quant.set_rows(weight, indices, rows)
    return weight.dequantize()


def _set_rows_reference(type: str, x: Any, indices: Any, rows: Any) -> Any:
    changed = x.copy()
    changed[indices] = rows
    return _reference(type, changed)


# A GPU's division is not exact, so one code of about 3,600 may be off by one.
_LIMITS = {"8": 2e-7, "5": 1.5e-5, "4": 6e-5}

CASES = [
    Case(
        "quantize",
        f"{np.dtype(dtype)} to {type}",
        partial(_inputs, dtype),
        partial(_round_trip, type),
        partial(_reference, type),
        limit=_LIMITS[type[1]],
        tier=Tier.DEFAULT if type == "Q5_1" else Tier.FULL,
    )
    for type, dtype in (*((type, np.float32) for type in TYPES), ("Q4_0", np.float16))
]
CASES += [
    Case(
        "set_rows",
        type,
        _rows_inputs,
        partial(_set_rows, type),
        partial(_set_rows_reference, type),
        limit=_LIMITS[type[1]],
        tier=Tier.DEFAULT if type == "Q4_0" else Tier.FULL,
    )
    for type in TYPES
]
