"""Calls an elementwise function of the table, with PyTorch's rules for dtypes and numbers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import anygpu as ag
from anygpu._core import dtypes
from anygpu._core.array import Array
from anygpu._core.dtypes import DType
from anygpu._core.layout import broadcast_shapes
from anygpu.torch._aten import scalars
from anygpu.torch._aten.memory_order import cast, inverse, memory_order, permuted
from anygpu.torch._aten.table import Mapping
from anygpu.torch._aten.tensors import our_dtype

_CONVERTERS = {"wrapped": scalars.wrapped, "rounded": scalars.rounded, "checked": scalars.checked}


def _plain(value: Any) -> Any:
    """Something of the same kind and dtype, to ask PyTorch how it would promote."""
    if isinstance(value, Tensor):
        return torch.empty((1,) * min(value.ndim, 1), dtype=value.dtype, device="meta")
    return {torch.SymInt: 1, torch.SymFloat: 1.0, torch.SymBool: True}.get(type(value), value)


def operand_dtype(mapping: Mapping, examples: Sequence[Any], result: torch.dtype) -> DType | None:
    """The dtype that PyTorch gives the operands, or None if each keeps its own."""
    if mapping.elementwise == "compared":
        return our_dtype(torch.result_type(*map(_plain, examples[:2])))
    return our_dtype(result) if mapping.elementwise == "promoted" else None


def combined(
    mapping: Mapping, dtype: DType | None, operands: Sequence[Any], keywords: dict[str, Any]
) -> Array:
    """Narrow floats are computed in float32, and the caller rounds the result once."""
    if dtype is not None:
        widens = dtypes.is_float(dtype) and mapping.elementwise == "promoted"
        wide, convert = dtypes.widened(dtype) if widens else dtype, _CONVERTERS[mapping.numbers]
        operands = list(operands)
        for i, x in enumerate(operands):
            if isinstance(x, Array) and i != mapping.condition:
                operands[i] = cast(cast(x, dtype) if mapping.numbers == "rounded" else x, wide)
            elif type(x) in scalars.NUMBERS:
                operands[i] = convert(x, dtype)
        for i in {0, mapping.condition or 0}:  # the table wants arrays there
            if not isinstance(operands[i], Array):
                device = next(x.device for x in operands if isinstance(x, Array))
                own = dtypes.bool_ if i == mapping.condition else wide
                operands[i] = ag.full((), operands[i], own, device=device)
        keywords = {
            name: scalars.checked(x, wide) if type(x) in scalars.NUMBERS else x
            for name, x in keywords.items()
        }
    return _in_memory_order(mapping, operands, keywords)


def _in_memory_order(mapping: Mapping, operands: Sequence[Any], keywords: dict[str, Any]) -> Array:
    """With the axes in the order that the largest operand has in memory, so that it can fuse."""
    arrays = [x for x in operands if isinstance(x, Array)]
    function: Callable[..., Array] = mapping.function
    if all(x._layout.is_dense for x in arrays):
        return function(*operands, **keywords)
    shape = broadcast_shapes("an elementwise operator", [x.shape for x in arrays])
    whole = next((x for x in arrays if x.shape == shape and not x._layout.repeats), None)
    order = tuple(range(len(shape))) if whole is None else memory_order(whole)
    ordered = [
        permuted(x[(None,) * (len(shape) - x.ndim) + (...,)], order) if isinstance(x, Array) else x
        for x in operands
    ]
    return permuted(function(*ordered, **keywords), inverse(order))
