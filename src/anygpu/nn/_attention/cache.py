"""The paged cache, and its layout in memory."""

from __future__ import annotations

from typing import Any

from anygpu._compiler import fused_io, terms
from anygpu._compiler.fused_io import Strided
from anygpu._compiler.terms import Input, Output
from anygpu._core import dtypes
from anygpu._core.array import Array
from anygpu._core.kernel import launch
from anygpu._core.layout import Shape
from anygpu._core.operator import is_tracing
from anygpu._ops.index.indexing import check_indices
from anygpu._ops.index.views import moveaxis
from anygpu._ops.map import elementwise
from anygpu._ops.map.creation import DeviceLike, empty
from anygpu._runtime.devices import Device
from anygpu._runtime.discovery import get_device
from anygpu._runtime.launcher import Kernel, device_of
from anygpu.lang import (
    Buffer,
    Const,
    Vector,
    bitcast,
    checked_index,
    f16,
    f32,
    global_id,
    i32,
    struct,
    u32,
    unpack_halves,
    unroll,
)
from anygpu.nn._attention.batch import Source
from anygpu.nn._checking import check_floats
from anygpu.quant._format import GROUP, Codes
from anygpu.quant._formats import FORMATS

PAGE_MULTIPLE = 64  # no kernel's tile of keys straddles two pages
QUANTIZED = "Q8_0"


def key_run(device: Device) -> int:
    """Each invocation takes one key, so runs of neighbouring keys lie side by side.

    They are as long as one load on a GPU, and of one element where invocations are SIMD lanes.
    """
    return 1 if device.capabilities.simd_registers else 8


class KVCache:
    """One layer's keys and values, in pages that any sequence may use.

    A slot is `page * page_size + offset`. Slots hold nothing until they are written. `dtype` is a
    float type, or "Q8_0", which takes 8.5 bits a number and heads of a multiple of 32 channels.
    With `latent`, the values are the first so many channels of the keys, and take no memory.
    """

    def __init__(
        self,
        pages: int,
        page_size: int,
        heads: int,
        head_size: int,
        *,
        latent: int | None = None,
        dtype: Any = dtypes.float16,
        device: DeviceLike = None,
    ) -> None:
        self._quantized = isinstance(dtype, str) and dtype.upper() == QUANTIZED
        unit = GROUP if self._quantized else 8
        if (
            min(pages, page_size, heads, head_size) < 1
            or page_size % PAGE_MULTIPLE
            or head_size % unit
        ):
            raise ValueError(
                f"KVCache: pages hold a multiple of {PAGE_MULTIPLE} slots and heads a multiple of "
                f"{unit} channels, not {pages} pages of {page_size} "
                f"and {heads} heads of {head_size}"
            )
        if latent is not None and (not 0 < latent <= head_size or latent % 8):
            raise ValueError(
                f"KVCache: latent is a multiple of 8, up to the heads' {head_size}, not {latent}"
            )
        place = get_device(device)
        self.pages, self.page_size, self.heads, self.head_size = pages, page_size, heads, head_size
        self.latent, self._run = latent, key_run(place)
        keys: Shape = (pages, heads, head_size // self._run, page_size, self._run)
        values: Shape = (pages, heads, page_size, head_size)
        if self._quantized:
            keys = values = (pages, heads, page_size * FORMATS[QUANTIZED].row_bytes(head_size))
            dtype = dtypes.int8
        self._keys = empty(keys, dtype=dtype, device=place)
        self._values = self._keys if latent else empty(values, dtype=dtype, device=place)
        if not self._quantized:
            check_floats("KVCache", dtype=self._keys)

    @property
    def dtype(self) -> Any:
        """A float dtype, or "Q8_0"."""
        return QUANTIZED if self._quantized else self._keys.dtype

    @property
    def device(self) -> Device:
        """Where it lives."""
        return self._keys.device

    @property
    def nbytes(self) -> int:
        """The memory that it takes there."""
        return self._keys.nbytes + (0 if self.latent else self._values.nbytes)

    def write(self, slots: Array, keys: Array, values: Array | None = None) -> None:
        """Put each token's keys and values, of shape (tokens, heads, head_size), in its slot."""
        name, capacity = "KVCache.write", self.pages * self.page_size
        if (values is None) != bool(self.latent):
            raise ValueError(f"{name}: a latent cache takes keys alone, and any other values too")
        values = keys if values is None else values
        check_indices(name, slots, capacity)
        check_floats(name, keys=keys, values=values)
        wanted = (slots.size, self.heads, self.head_size)
        if slots.ndim != 1 or keys.shape != wanted or values.shape != wanted:
            raise ValueError(
                f"{name}: slots of shape {slots.shape} take keys and values of {wanted}, "
                f"not {keys.shape} and {values.shape}"
            )
        device_of(name, [array._storage for array in (self._keys, slots, keys, values)])
        if self._quantized:
            narrow = [x.astype(dtypes.float32) if x.itemsize > 4 else x for x in (keys, values)]
            inputs = map(fused_io.strided, (slots, *narrow))
            grid = (self.head_size // GROUP * self.heads, slots.size)
            launch(_write_codes(self._view(), *inputs, slots.size, capacity, threads=grid))
            return
        by_slot = moveaxis(self._keys, 3, 1)
        writes = [(by_slot[..., 0] if self._run == 1 else by_slot, keys)]
        if not self.latent:
            writes.append((moveaxis(self._values, 2, 1), values))
        for target, source in writes:
            term = terms.converted(Input(source.reshape(slots.size, *target.shape[2:])), self.dtype)
            elementwise.write(name, Output(target, term, slots, row_axes=2))

    def copy_page(self, source: int, target: int) -> None:
        """Give page `target` the keys and values of page `source`."""
        if source == target or not (0 <= source < self.pages and 0 <= target < self.pages):
            raise IndexError(
                f"KVCache.copy_page takes two of the {self.pages} pages, not {source} and {target}"
            )
        for array in (self._keys,) if self.latent else (self._keys, self._values):
            if is_tracing():
                array[target] = array[source]
                continue
            # The driver's own copy, for which no kernel has to be compiled.
            span, size = array._storage.span, array.nbytes // self.pages
            into, origin = (span._replace(offset=span.offset + n * size) for n in (target, source))
            self.device._copy(into, origin, size)

    def _view(self) -> Pages:
        arrays = fused_io.as_buffer(self._keys), fused_io.as_buffer(self._values)
        layout = CodePages if self._quantized else Pages
        sizes = self.head_size, self.latent or self.head_size
        return layout(*sizes, *arrays, self.heads, self.page_size, self._run, bool(self.latent))


@struct
class Pages(Source):
    keys: Buffer[Any]  # (pages, heads, key_size / run, page_size, run)
    values: Buffer[Any]  # (pages, heads, page_size, value_size)
    heads: i32
    page_size: Const[int]
    run: Const[int]
    latent: Const[bool]  # whether `values` are the keys, in their layout

    def start(self, page: int, head: int, size: int) -> int:
        return (page * self.heads + head) * (self.page_size * size)

    def key_index(self, page: int, head: int, slot: int, channel: int) -> int:
        """For a channel that begins a run."""
        return self.start(page, head, self.key_size) + slot * self.run + channel * self.page_size

    def value_index(self, page: int, head: int, slot: int, channel: int) -> int:
        if self.latent:
            within = channel & self.run - 1
            return self.key_index(page, head, slot, channel - within) + within
        return self.start(page, head, self.value_size) + slot * self.value_size + channel

    def key(self, page: int, head: int, slot: int, channel: int) -> Vector[float]:
        start = self.key_index(page, head, slot, channel)
        runs = (start + i * self.page_size for i in range(0, 8, self.run))
        return Vector(value for at in runs for value in self.keys.load(at, self.run))

    def value(self, page: int, head: int, slot: int, channel: int, count: int) -> Vector[float]:
        return self.values.load(self.value_index(page, head, slot, channel), count)

    def key_float16(self, page: int, head: int, slot: int, channel: int) -> Vector[int]:
        start = self.key_index(page, head, 0, 0) // 2
        return self.keys.view(u32).load(start + (channel // 8 * self.page_size + slot) * 4, 4)

    def value_float16(self, page: int, head: int, slot: int, channel: int) -> Vector[int]:
        if self.latent:
            return self.key_float16(page, head, slot, channel)
        start = self.value_index(page, head, 0, 0) // 2
        return self.values.view(u32).load(start + slot * (self.value_size // 2) + channel // 2, 4)


@struct
class CodePages(Pages):
    """A head's page holds signed bytes in the order of `Pages`, then an f16 scale for every 32."""

    def start(self, page: int, head: int, size: int) -> int:
        return super().start(page, head, FORMATS[QUANTIZED].row_bytes(size))

    def scale_index(self, page: int, head: int, slot: int, channel: int) -> int:
        after_codes = self.start(page, head, self.key_size) + self.page_size * self.key_size
        return after_codes // 2 + channel // GROUP * self.page_size + slot

    def key(self, page: int, head: int, slot: int, channel: int) -> Vector[float]:
        scale = self.keys.view(f16)[self.scale_index(page, head, slot, channel)]
        return Vector(f32(code) * scale for code in super().key(page, head, slot, channel))

    def value(self, page: int, head: int, slot: int, channel: int, count: int) -> Vector[float]:
        scale = self.values.view(f16)[self.scale_index(page, head, slot, channel)]
        return Vector(f32(c) * scale for c in super().value(page, head, slot, channel, count))

    def key_float16(self, page: int, head: int, slot: int, channel: int) -> Vector[int]:
        place = page, head, slot, channel
        return _halves(self.keys, self.key_index(*place), self.scale_index(*place))

    def value_float16(self, page: int, head: int, slot: int, channel: int) -> Vector[int]:
        place = page, head, slot, channel
        return _halves(self.values, self.value_index(*place), self.scale_index(*place))


def _halves(data: Buffer[Any], index: int, scale_index: int) -> Vector[int]:
    words = list(data.view(u32).load(index // 4, 2))
    return Vector(Codes(words, data.view(f16)[scale_index]).halves())


def _encoded(values: list[float]) -> tuple[list[int], float]:
    encode = FORMATS[QUANTIZED].encode
    assert encode is not None
    block = encode(values)
    codes = [bitcast(word << 24 - 8 * i, i32) >> 24 for word in block["codes"] for i in range(4)]
    return codes, unpack_halves(block["scale"][0])[0]


@Kernel
def _write_codes(
    pages: CodePages, slots: Strided, keys: Strided, values: Strided, tokens: i32, capacity: i32
) -> None:
    blocks, token = pages.key_size // GROUP, global_id(1)
    head, channel = global_id(0) // blocks, global_id(0) % blocks * GROUP
    if head >= pages.heads or token >= tokens:
        return
    slot = checked_index(slots.load([token], 1)[0], capacity, -1)
    if slot < 0:
        return
    place = slot // pages.page_size, head, slot % pages.page_size, channel
    codes, scale = _encoded(keys.load([token, head, channel], GROUP))
    for first in unroll(0, GROUP, pages.run):
        index = pages.key_index(*place) + first * pages.page_size
        pages.keys.store(index, codes[first : first + pages.run])
    pages.keys.view(f16)[pages.scale_index(*place)] = scale
    if pages.latent:
        return
    codes, scale = _encoded(values.load([token, head, channel], GROUP))
    pages.values.store(pages.value_index(*place), codes)
    pages.values.view(f16)[pages.scale_index(*place)] = scale
