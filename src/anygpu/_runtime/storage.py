"""The bytes behind an array and all its views."""

from __future__ import annotations

from typing import TYPE_CHECKING

from anygpu._runtime.backend import Span

if TYPE_CHECKING:
    from anygpu._runtime.device import Device


class Storage:
    """Device memory, taken on first use and returned when the last view goes.

    A `placeholder` never takes any: it stands for memory that a recording assigns.
    """

    __slots__ = ("_allocator", "_span", "device", "placeholder", "size")

    def __init__(self, device: Device, size: int, placeholder: bool = False) -> None:
        self._span: Span | None = None
        self.device = device
        self.size = size
        self.placeholder = placeholder

    @property
    def span(self) -> Span:
        if self._span is None:
            if self.placeholder:
                raise RuntimeError(
                    "this array was made while `jit` traced a function, and has no values; "
                    "return it from that function"
                )
            with self.device:
                if self._span is None:
                    self._allocator = self.device.allocator or self.device.pool
                    self._span = self._allocator.allocate(self.size)
        return self._span

    def __del__(self) -> None:
        if self._span is not None:
            self._allocator.release(self._span)
