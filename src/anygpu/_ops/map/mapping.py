"""Element functions whose operands each keep their own dtype."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from anygpu._compiler.terms import Call, Input, Number
from anygpu._core.array import Array
from anygpu._core.complexes import Complex
from anygpu._core.dtypes import DType
from anygpu._core.layout import broadcast_shapes
from anygpu._ops.index.views import broadcast_to
from anygpu._ops.map import elementwise
from anygpu.lang import isnan


def mapped(
    name: str, function: Callable[..., Any], dtype: DType, *operands: Array | Number
) -> Array:
    """A function of the kernel language, in one launch over operands that broadcast."""
    arrays = [operand for operand in operands if isinstance(operand, Array)]
    shape = broadcast_shapes(name, [array.shape for array in arrays])
    parts = tuple(Input(broadcast_to(x, shape)) if isinstance(x, Array) else x for x in operands)
    return elementwise.evaluate(name, Call(function, parts, dtype), shape, arrays[0].device)


def is_nan(value: Any) -> Any:
    """For a float or a complex number."""
    return isnan(value.real) | isnan(value.imag) if isinstance(value, Complex) else isnan(value)
