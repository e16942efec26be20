"""The paged cache, and how kernels find their way through it."""

from __future__ import annotations

from typing import Any, NamedTuple

from anygpu._array import dtypes, elementwise, terms
from anygpu._array.array import Array
from anygpu._array.creation import DeviceLike, empty
from anygpu._array.hooks import Strided
from anygpu._array.indexing import check_indices
from anygpu._array.terms import Input, Output
from anygpu._array.views import moveaxis
from anygpu._runtime.device import Device
from anygpu._runtime.discovery import get_device
from anygpu.lang import (
    Buffer,
    Const,
    Vector,
    checked_index,
    helper,
    i32,
    select,
    struct,
    workgroup_max,
    workgroup_min,
)
from anygpu.nn._checking import check_floats

PAGE_MULTIPLE = 64  # no kernel's tile of keys straddles two pages
NO_SEQUENCE = 2**31 - 1


class KVCache:
    """One layer's keys and values, in pages that any sequence may use.

    A slot is `page * page_size + offset`. Slots hold nothing until they are written.
    """

    def __init__(
        self,
        pages: int,
        page_size: int,
        heads: int,
        head_size: int,
        *,
        dtype: Any = dtypes.float16,
        device: DeviceLike = None,
    ) -> None:
        if (
            min(pages, page_size, heads, head_size) < 1
            or page_size % PAGE_MULTIPLE
            or head_size % 8
        ):
            raise ValueError(
                f"KVCache: pages hold a multiple of {PAGE_MULTIPLE} slots and heads a multiple of "
                f"8 channels, not {pages} pages of {page_size} and {heads} heads of {head_size}"
            )
        place = get_device(device)
        self.pages, self.page_size, self.heads, self.head_size = pages, page_size, heads, head_size
        # Each invocation takes one key, so runs of neighbouring keys lie side by side: as long as
        # one load on a GPU, and of one element where invocations are SIMD lanes.
        self._run = 1 if place.capabilities.simd_registers else 8
        key_shape = (pages, heads, head_size // self._run, page_size, self._run)
        self._keys = empty(key_shape, dtype=dtype, device=place)
        self._values = empty((pages, heads, page_size, head_size), dtype=dtype, device=place)
        check_floats("KVCache", dtype=self._keys)

    @property
    def dtype(self) -> dtypes.DType:
        return self._keys.dtype

    @property
    def device(self) -> Device:
        return self._keys.device

    @property
    def nbytes(self) -> int:
        return self._keys.nbytes + self._values.nbytes

    def write(self, slots: Array, keys: Array, values: Array) -> None:
        """Put each token's keys and values, of shape (tokens, heads, head_size), in its slot."""
        check_indices("KVCache.write", slots, self.pages * self.page_size)
        check_floats("KVCache.write", keys=keys, values=values)
        wanted = (slots.size, self.heads, self.head_size)
        if slots.ndim != 1 or keys.shape != wanted or values.shape != wanted:
            raise ValueError(
                f"KVCache.write: slots of shape {slots.shape} take keys and values of {wanted}, "
                f"not {keys.shape} and {values.shape}"
            )
        by_slot = moveaxis(self._keys, 3, 1)
        for target, source in (
            (by_slot[..., 0] if self._run == 1 else by_slot, keys),
            (moveaxis(self._values, 2, 1), values),
        ):
            term = terms.converted(Input(source.reshape(slots.size, *target.shape[2:])), self.dtype)
            elementwise.write("KVCache.write", Output(target, term, slots, row_axes=2))

    def _view(self) -> Pages:
        arrays: Any = self._keys, self._values
        return Pages(*arrays, self.pages, self.heads, self.page_size, self.head_size, self._run)


@struct
class Pages:
    keys: Buffer[Any]
    values: Buffer[Any]
    count: i32
    heads: i32
    page_size: Const[int]
    head_size: Const[int]
    run: Const[int]

    def key(self, page: int, head: int, slot: int, channel: int, count: int) -> Vector[Any]:
        """`count` channels of a key, from a multiple of `run`."""
        start = (page * self.heads + head) * (self.page_size * self.head_size) + slot * self.run
        runs = (start + (channel + i) * self.page_size for i in range(0, count, self.run))
        return Vector(value for at in runs for value in self.keys.load(at, self.run))

    def value_index(self, page: int, head: int, slot: int, channel: int) -> int:
        return ((page * self.heads + head) * self.page_size + slot) * self.head_size + channel


class Reach(NamedTuple):
    """The keys from `start` up to `end` of one sequence."""

    sequence: int
    start: int
    end: int


@struct
class Batch:
    """Where each token stands."""

    table: Strided
    sequences: Strided
    positions: Strided
    tokens: i32
    sequence_count: i32
    capacity: i32  # positions that a row of the table covers
    window: i32 | None

    def reach(self, token: int) -> Reach:
        """What a token sees. One past the batch sees nothing."""
        at = [select(token < self.tokens, token, 0)]
        sequence, position = self.sequences.load(at, 1)[0], self.positions.load(at, 1)[0]
        sequence = checked_index(sequence, self.sequence_count)
        end = checked_index(position, self.capacity) + 1
        start = 0 if self.window is None else select(end > self.window, end - self.window, 0)
        return Reach(select(token < self.tokens, sequence, NO_SEQUENCE), start, end)

    def page(self, pages: Pages, sequence: int, key: int) -> int:
        return checked_index(self.table.load([sequence, key // pages.page_size], 1)[0], pages.count)

    @helper
    def next_reach(self, own: Reach, after: int) -> Reach:
        """All that the workgroup's tokens see of the lowest sequence above `after`."""
        sequence = workgroup_min(select(own.sequence > after, own.sequence, NO_SEQUENCE))
        mine = own.sequence == sequence
        end = workgroup_max(select(mine, own.end, 0))
        start = 0 if self.window is None else workgroup_min(select(mine, own.start, end))
        return Reach(sequence, start, end)


def sees(reach: Reach, sequence: int, key: int) -> bool:
    return (reach.sequence == sequence) & (key >= reach.start) & (key < reach.end)
