"""Paged attention: its checks and the choice of kernel."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from anygpu._array import dtypes, hooks
from anygpu._array.array import Array, allocate, upload
from anygpu._array.creation import arange
from anygpu._array.elementwise import Fusable
from anygpu._array.fast_paths import drawn, fast_path
from anygpu._array.indexing import check_indices
from anygpu._array.terms import Output
from anygpu._graph.operator import apply
from anygpu._runtime.device import Device
from anygpu._runtime.launcher import Command, device_of
from anygpu._runtime.storage import Storage
from anygpu.nn._attention import flash, matrix
from anygpu.nn._attention.cache import PAGE_MULTIPLE, Batch, KVCache
from anygpu.nn._checking import Precision, check_floats, is_fast

_FEW_TOKENS = 8
_GROUPS_PER_UNIT = 4  # what keeps a device busy while some workgroups wait for memory


@dataclass(eq=False)
class PagedAttention(Fusable):
    q: Array
    cache: KVCache
    page_table: Array
    sequences: Array
    positions: Array
    window: int | None
    scale: float
    fast: bool

    @property
    def rows(self) -> int:
        return self.q.shape[0]

    def operands(self) -> list[Storage]:
        cache = self.cache
        arrays = self.q, cache._keys, cache._values, self.page_table, self.sequences, self.positions
        # The last is counted twice, for the binding that reports bad indices.
        return [array._storage for array in (*arrays, self.positions)]

    def commands(self) -> Iterable[Command]:
        (tokens, heads, size), device = self.q.shape, self.q.device
        sharing, capacity = (
            heads // self.cache.heads,
            self.page_table.shape[1] * self.cache.page_size,
        )
        indices = map(hooks.strided, (self.page_table, self.sequences, self.positions))
        batch = Batch(*indices, tokens, self.page_table.shape[0], capacity, self.window)  # type: ignore[call-arg,arg-type]
        inputs = (
            hooks.strided(self.q),
            self.cache._view(),
            batch,
            self.scale * math.log2(math.e),
            sharing,
        )
        longest = min(capacity, self.window or capacity)
        work = 4.0 * self.q.size * longest
        rounds = self.fast and self.cache.dtype == dtypes.float16 and self.cache._run == 8
        if rounds and tokens > _FEW_TOKENS and (big := matrix.choose_tiling(device, sharing, size)):
            groups = (heads // big.heads, -(-tokens // big.tokens))
            yield matrix.matrix_flash(
                self.writer(), *inputs, big, groups=groups, workgroup=big.threads, work=work / 4
            )
            return
        tiling = flash.choose_tiling(device, tokens, sharing, size)
        grid = (heads // tiling.heads, -(-tokens // tiling.tokens))
        wanted = _GROUPS_PER_UNIT * device.capabilities.compute_units // math.prod(grid)
        most = min(wanted, flash.MOST_PARTS, longest // tiling.keys) if tiling.tokens == 1 else 1
        parts = 1 << max(most, 1).bit_length() - 1
        results = None
        if parts > 1:
            results = allocate((tokens, heads, parts, flash.STATE + size), dtypes.float32, device)
        yield flash.flash(
            *(self.writer() if results is None else None, results, *inputs, tiling),
            groups=(parts, *grid),
            workgroup=tiling.threads,
            work=work,
        )
        if results is not None:
            threads = tiling.threads if tiling.width == 1 else min(256, device.target.max_workgroup)
            yield flash.join_parts(
                *(self.writer(), results, parts, size, tiling.width),
                groups=(heads, tokens),
                workgroup=threads,
            )


@fast_path("paged_attention", limit=1e-4)  # the plain kernels do not round to float16
def _probe(
    device: Device, sharing: int, size: int, dtype: Any, tokens: str, precision: Precision
) -> Array:
    length, count = 100, 20 if tokens == "many" else 1
    cache = KVCache(2, PAGE_MULTIPLE, 1, size, dtype=dtype, device=device)
    slots = arange(length, dtype=dtypes.int32, device=device)
    cache.write(slots, *drawn(device, 2, length, 1, size))
    pages, sequences = slots[None, :2], upload(np.zeros(count, np.int32), device)
    q = drawn(device, count, sharing, size)
    return paged_attention(q, cache, pages, sequences, slots[-count:], precision=precision)


def paged_attention(
    q: Array,
    cache: KVCache,
    page_table: Array,
    sequences: Array,
    positions: Array,
    *,
    window: int | None = None,
    scale: float | None = None,
    precision: Precision = "exact",
) -> Array:
    """Causal attention of a flat batch of queries, of shape (tokens, heads, head_size).

    Token t sees the last `window` positions, up to and with `positions[t]`, of the sequence whose
    pages `page_table[sequences[t]]` lists. Neighbouring heads share a head of the cache. Precision
    "fast" may round queries and attention weights to float16.
    """
    name = "paged_attention"
    check_floats(name, q=q)
    for indices in (page_table, sequences, positions):
        check_indices(name, indices, 1)
    if q.ndim != 3 or q.shape[2] != cache.head_size or q.shape[1] % cache.heads:
        raise ValueError(
            f"{name}: queries of shape {q.shape} do not go with a cache of "
            f"{cache.heads} heads of {cache.head_size}"
        )
    if (
        page_table.ndim != 2
        or not page_table.size
        or not sequences.shape == positions.shape == q.shape[:1]
    ):
        raise ValueError(
            f"{name}: {q.shape[0]} tokens do not go with a page table of shape {page_table.shape}, "
            f"sequences of {sequences.shape} and positions of {positions.shape}"
        )
    if window is not None and window < 1:
        raise ValueError(f"{name}: the window is {window}, but must hold a position")
    result = allocate(q.shape, q.dtype, q.device)
    factor = q.shape[2] ** -0.5 if scale is None else scale
    fast, tokens = is_fast(name, precision), "many" if q.shape[0] > _FEW_TOKENS else "few"
    heads = q.shape[1] // cache.heads, cache.head_size
    with _probe.verified(q.device, *heads, cache.dtype, tokens, precision):
        attention = PagedAttention(
            Output.plain(result), q, cache, page_table, sequences, positions, window, factor, fast
        )
    device_of(name, attention.operands())
    if result.size:
        apply(attention)
    return result
