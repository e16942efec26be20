"""The bytes behind an array and all its views."""

from __future__ import annotations

from typing import TYPE_CHECKING

from anygpu._runtime.backend import Span

if TYPE_CHECKING:
    from anygpu._runtime.devices import Device
    from anygpu._runtime.pool import Allocator

NO_VALUES = (
    "this array was made while `jit` traced a function, and has no values; "
    "return it from that function"
)


class Storage:
    """Device memory, taken on first use and returned when the last view goes.

    A `placeholder` never takes any: it stands for memory that a recording assigns. With an
    `extent`, the memory is an image of that width and height.
    """

    __slots__ = ("_allocator", "_span", "device", "extent", "placeholder", "size")

    def __init__(
        self,
        device: Device,
        size: int,
        placeholder: bool = False,
        extent: tuple[int, int] | None = None,
    ) -> None:
        self._span: Span | None = None
        self._allocator: Allocator | None = None
        self.device = device
        self.size = size
        self.placeholder = placeholder
        self.extent = extent

    @staticmethod
    def borrowed(device: Device, span: Span) -> Storage:
        """Memory that is not the pool's, and lives as long as its allocation does."""
        storage = Storage(device, span.size)
        storage._span = span
        return storage

    @property
    def span(self) -> Span:
        if self._span is not None:
            return self._span
        with self.device._locked:
            return self._span or self.place()

    def place(self) -> Span:
        """Take the memory. The caller holds the device."""
        if self.placeholder:
            raise RuntimeError(NO_VALUES)
        device = self.device
        allocator = device._allocator or device._pool
        self._allocator = allocator if self.extent is None else device._pool.images(self.extent)
        self._span = span = self._allocator.allocate(self.size)
        return span

    def __del__(self) -> None:
        if self._span is not None and self._allocator is not None:
            self._allocator.release(self._span)
