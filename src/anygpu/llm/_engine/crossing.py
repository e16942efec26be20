"""Runs the parts of a model that live on another device than the rest."""

from __future__ import annotations

from collections.abc import Callable

from anygpu import Array
from anygpu.quant import PackedArray


def beside(weight: Array | PackedArray, function: Callable[..., Array], *arrays: Array) -> Array:
    """`function(*arrays)`, computed on the device of `weight` and given on that of `arrays[0]`."""
    if weight.device is arrays[0].device:
        return function(*arrays)
    return function(*(array.to_device(weight.device) for array in arrays)).to_device(
        arrays[0].device
    )
