"""The one GEMM: a loader for each factor, an inner product, and an epilogue.

A `Job` says where a workgroup's factors and results are. In each K step, the loaders bring their
tiles to shared memory, or straight to registers, and the inner product adds to the sums.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from anygpu._ops.gemm.inner_products import InnerProduct, Sums
from anygpu._ops.gemm.matmul_tiles import own_cells
from anygpu._runtime.launcher import Kernel
from anygpu.lang import Buffer, Const, barrier, bitcast, helper, shared, struct, unroll

PAIRED = 16  # columns; two right factors take turns in runs of this many


class Loader:
    """Brings one factor's tiles. A step is known by the depth at which it starts."""

    def fetch(self, start: int, kept: Any = None) -> Any:
        """Start a step's loads, without waiting for any. It may lie past the end, and go unused.

        A short step says how much is `kept`.
        """
        raise NotImplementedError

    def stage(self, fetched: Any, start: int, cells: Buffer[Any], at: int, wanted: Any) -> Any:
        """Put a fetched step into shared memory from `at`, or give what stays in registers.

        Branches on `wanted` must not nest with others, since PoCL aborts on that.
        """
        return fetched


class Destination(Protocol):
    """The epilogue. Places beyond the product's edges come too, and must be left out."""

    def preloaded(self, row: int, column: int, count: int) -> Destination:
        """For storing at this one place. What the epilogue reads there starts to load now."""

    def store(self, row: int, column: int, *results: Any) -> None: ...


class Work(NamedTuple):
    """One workgroup's share."""

    loaders: Sequence[Loader]
    first: int  # depth
    end: int
    corner: tuple[int, int]  # the first row and column of its results
    out: Any  # a `Destination`
    width: int  # of the runs that `out` takes
    at_once: int  # runs that an invocation stores together, so that their loads overlap
    ragged: bool = False  # whether the depth may not be whole steps
    results: int = 1  # with two right factors, two results meet in the epilogue
    stages_first: bool = False  # only for whole steps, with one stage and a prefetch


@struct
class Job:
    """What the kernel is launched with."""

    def is_idle(self) -> bool:
        """Whether this workgroup has nothing to do."""
        return False

    def work(self, inner: InnerProduct) -> Work:
        raise NotImplementedError


def paired_column(column: int, which: int, results: int) -> int:
    """Where in the tile a column of one of the right factors lies."""
    return column if results == 1 else (column // PAIRED * 2 + which) * PAIRED + column % PAIRED


@helper
def _k_loop(work: Work, inner: InnerProduct, cells: Buffer[Any]) -> Sums:
    """Each step is summed while the loads of the next are under way."""
    tile, loaders, is_staged = inner.tile, work.loaders, inner.stage_cells > 0

    def fetch(start: int, kept: Any) -> list[Any]:
        # The right one first: if it must wait at a branch, it then waits only for its own loads.
        return [loader.fetch(start, kept) for loader in loaders[::-1]][::-1]

    def stage(fetched: list[Any], start: int, at: int, wanted: Any) -> list[Any]:
        pairs = zip(loaders, fetched, strict=True)
        return [loader.stage(own, start, cells, at, wanted) for loader, own in pairs]

    # A short step goes first, so that the loop needs no bounds.
    kept = (work.end - 1 - work.first) % tile.depth + 1 if work.ragged else None
    second = work.first + (tile.depth if kept is None else kept)
    held, sums, at = stage(fetch(work.first, kept), work.first, 0, True), inner.zeros(), 0
    for following in range(second, work.end + 1, tile.depth * inner.unrolled_steps):
        for step in unroll(inner.unrolled_steps):
            start = following + step * tile.depth
            if is_staged:
                barrier()
            if inner.prefetches:  # after the barrier and outside any branch, which would wait
                fetched = fetch(start, None)
            sums = inner.add(sums, cells, at, held)
            if not inner.prefetches:
                fetched = fetch(start, None)
            if tile.stages == 2:
                at = inner.stage_cells - at
            elif is_staged:
                barrier()
            # With two stages, a branch would keep the stores from moving up among the sums.
            held = stage(fetched, start, at, tile.stages == 2 or start < work.end)
    return sums


@helper
def _staging_first(work: Work, inner: InnerProduct, cells: Buffer[Any]) -> Sums:
    """As `_k_loop`, but a turn starts by staging, so that the code for it is there only once."""
    depth, loaders = inner.tile.depth, work.loaders

    def fetch(start: int) -> list[Any]:
        return [loader.fetch(start) for loader in loaders[::-1]][::-1]

    fetched, sums = fetch(work.first), inner.zeros()
    for start in range(work.first, work.end, depth):
        barrier()
        pairs = zip(loaders, fetched, strict=True)
        held = [loader.stage(own, start, cells, 0, True) for loader, own in pairs]
        barrier()
        fetched = fetch(start + depth)
        sums = inner.add(sums, cells, 0, held)
    return sums


@helper
def _epilogue(work: Work, inner: InnerProduct, sums: Sums, cells: Buffer[Any]) -> None:
    """The sums pass through shared memory, so that neighbours store neighbouring results.

    Its loops are real ones, so that the fused work is compiled only `at_once` times.
    """
    (top, left), width, each = work.corner, work.width, inner.rows_per_turn
    runs = inner.tile.columns // work.results // width
    most = max(1, (work.at_once if inner.prefetches else 1) * inner.threads // runs)
    lines = max(n for n in range(1, most + 1) if inner.turn_lines % n == 0)
    own = own_cells(lines, runs)

    def results_at(line: int, column: int) -> list[Any]:
        places = [paired_column(column, which, work.results) for which in range(work.results)]
        found = [cells.load(line * inner.result_stride + at, width) for at in places]
        return [bitcast(values, inner.element) for values in found]

    for turn in range(len(sums) // each):
        barrier()
        for number in unroll(len(sums) // each):
            if turn == number:
                inner.hand_over(sums[number * each : (number + 1) * each], cells)
        barrier()
        for first in range(0, inner.turn_lines, lines):
            places = [
                (top + inner.result_row(turn, first + line), left + run * width)
                for line, run, _ in own
            ]
            outs = [work.out.preloaded(*place, width) for place in places]
            results = [results_at(first + line, run * width) for line, run, _ in own]
            for i, (_, _, inside) in enumerate(own):
                if inside:
                    outs[i].store(*places[i], *results[i])


@Kernel
def matmul(job: Job, inner: Const[InnerProduct]) -> None:
    if job.is_idle():
        return
    cells, work = shared(inner.cell, inner.shared_cells), job.work(inner)
    k_loop = _staging_first if work.stages_first else _k_loop
    _epilogue(work, inner, k_loop(work, inner, cells), cells)
