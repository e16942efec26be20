"""Holds the arguments of an exported model to what it was exported for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from anygpu._core.array import Array
from anygpu._runtime.devices import Device
from anygpu.torch._aten.tensors import our_dtype
from anygpu.torch._compile.nodes import example


def check_arguments(
    nodes: Sequence[Node], values: Sequence[Any], ranges: Mapping[Any, Any], device: Device
) -> None:
    """`ranges` has the bounds of each size that was exported as dynamic."""
    sizes: list[tuple[str, Any, int]] = []
    for node, value in zip(nodes, values, strict=True):
        wanted = example(node)
        if isinstance(wanted, torch.Tensor):
            _check_array(node.name, wanted, value, device)
            pairs = enumerate(zip(wanted.shape, value.shape, strict=True))
            sizes += [(f"axis {axis} of {node.name}", *pair) for axis, pair in pairs]
        elif isinstance(wanted, torch.SymInt) and type(value) is int:
            sizes.append((node.name, wanted, value))
        elif isinstance(value, Array) or value != wanted:
            raise ValueError(f"the model was exported with {node.name}={wanted!r}, not {value!r}")
    symbols: dict[Any, int] = {}
    dynamic = [(n, s.node.expr, size) for n, s, size in sizes if isinstance(s, torch.SymInt)]
    for name, formula, size in sorted(dynamic, key=lambda entry: not entry[1].is_Symbol):
        if formula in ranges:
            # PyTorch records a lower bound of 2 where it also means 0 and 1.
            lower, upper = ranges[formula].lower, ranges[formula].upper
            if size > upper or size < lower > 2:
                raise ValueError(f"{name} is {size}, but was exported for {lower} to {upper}")
        wanted = symbols.setdefault(formula, size) if formula.is_Symbol else formula.subs(symbols)
        if not getattr(wanted, "free_symbols", None) and size != wanted:
            raise ValueError(f"{name} is {size}, but the other sizes require {wanted}")
    for name, wanted, size in sizes:
        if isinstance(wanted, int) and size != wanted:
            raise ValueError(
                f"{name} is {size}, but was exported as {wanted}; export with `dynamic_shapes`"
            )


def _check_array(name: str, wanted: torch.Tensor, value: Any, device: Device) -> None:
    if not isinstance(value, Array):
        raise TypeError(f"{name} must be an anygpu array, not {type(value).__name__}")
    if value.device is not device:
        raise ValueError(f"{name} is on {value.device}, but the model on {device}")
    if value.dtype != (dtype := our_dtype(wanted.dtype)):
        raise TypeError(f"{name} must be {dtype}, not {value.dtype}")
    if value.ndim != wanted.ndim:
        raise ValueError(f"{name} must have {wanted.ndim} axes, not shape {value.shape}")
