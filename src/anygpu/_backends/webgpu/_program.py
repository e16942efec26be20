"""Turns a launch into a pipeline, bindings and parameters."""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from anygpu._backends.webgpu._device import Device, Layout
from anygpu._backends.webgpu._emitter import (
    Sharing,
    emit,
    parameter_bytes,
    shifted_buffers,
    unshared,
)
from anygpu._backends.webgpu._expressions import Dialect
from anygpu._errors import DeviceError
from anygpu._runtime.backend import Launch, Span
from anygpu.lang import _ir as ir

MAX_PARAMETER_BYTES = 16384  # the least that a uniform binding can hold
_ZERO_WORD = bytes(4)


class Variant(NamedTuple):
    pipeline: Any
    layout: Layout
    has_immediates: bool
    shifted: list[int]


def _any_overlap(spans: Sequence[Span]) -> bool:
    for i in range(1, len(spans)):
        allocation, start, size = spans[i]
        for other, other_start, other_size in spans[:i]:
            if other is allocation and -other_size < other_start - start < size:
                return True
    return False


def merge(spans: Sequence[Span], limit: int) -> tuple[Sharing, tuple[Span, ...]]:
    """Give spans that overlap one binding, since a shader assumes that no two bindings do.

    Spans that together pass `limit` stay apart, which wgpu accepts. They start at different
    places, so in-place work, which reads and writes one element through both, is not among them.
    """
    order = sorted(range(len(spans)), key=lambda i: (id(spans[i].allocation), *spans[i][1:]))
    merged: list[Span] = []
    homes = [0] * len(spans)
    for i in order:
        allocation, start, size = spans[i]
        last = merged[-1] if merged else None
        if last and last.allocation is allocation and start < last.offset + last.size:
            reach = max(last.size, start + size - last.offset)
            if reach <= limit:
                merged[-1], homes[i] = last._replace(size=reach), len(merged) - 1
                continue
        homes[i] = len(merged)
        merged.append(spans[i])
    used = list(dict.fromkeys(homes))
    return tuple(map(used.index, homes)), tuple(merged[home] for home in used)


class Program:
    """A kernel, with a pipeline for each way in which its buffers have overlapped."""

    def __init__(
        self, device: Device, dialect: Dialect, max_binding: int, kernel: ir.Kernel, wgsl: bytes
    ) -> None:
        self._device = device
        self._dialect = dialect
        self._max_binding = max_binding
        self._kernel = kernel
        self._wgsl = wgsl
        self._unshared = unshared(kernel)
        self.variants: dict[Sharing, Variant] = {}
        room = MAX_PARAMETER_BYTES // 4 - len(kernel.buffers) - 1
        if len(kernel.scalars) > room:
            raise DeviceError(
                f"kernel {kernel.name} has {len(kernel.scalars)} scalar arguments and this device "
                f"takes {room}; pass them in a buffer"
            )

    def bind(self, launch: Launch) -> tuple[Variant, tuple[Span, ...], bytes]:
        spans = launch.spans
        if not _any_overlap(spans):
            variant = self.variants.get(self._unshared) or self._build(self._unshared)
            return variant, spans, launch.scalars + _ZERO_WORD
        sharing, bound = merge(spans, self._max_binding)
        variant = self.variants.get(sharing) or self._build(sharing)
        shifts = [(spans[i].offset - bound[sharing[i]].offset) // 4 for i in variant.shifted]
        return variant, bound, launch.scalars + struct.pack(f"<{len(shifts) + 1}I", *shifts, 0)

    def _build(self, sharing: Sharing) -> Variant:
        kernel, dialect = self._kernel, self._dialect
        wgsl = self._wgsl if sharing == self._unshared else emit(kernel, dialect, sharing).encode()
        size = parameter_bytes(kernel, sharing)
        fits = size <= dialect.immediate_bytes
        try:
            layout = self._device.layout(len(set(sharing)), size if fits else 0)
            pipeline = self._device.pipeline(wgsl, layout)
        except DeviceError as error:
            raise type(error)(f"kernel {kernel.name}: {error}") from None
        self.variants[sharing] = Variant(pipeline, layout, fits, shifted_buffers(sharing))
        return self.variants[sharing]
