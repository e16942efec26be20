"""The tutorial in docs/kernels.md: a product of square matrices, checked and timed at each step.

python examples/tutorial.py [rows and columns, a multiple of 64]
"""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import numpy as np

import anygpu as ag
from anygpu.lang import (
    Buffer,
    Vector,
    barrier,
    f32,
    f32x4,
    global_id,
    group_id,
    helper,
    i32,
    local_id,
    shared,
    unroll,
)

CALLS, ROUNDS = 5, 5


@helper
def dot(a: Buffer[f32], b: Buffer[f32], n: i32, row: i32, column: i32) -> f32:
    total = 0.0
    for k in range(n):
        total += a[row * n + k] * b[k * n + column]
    return total


def down_columns(c: Buffer[f32], a: Buffer[f32], b: Buffer[f32], n: i32) -> None:
    row, column = global_id(0), global_id(1)
    c[row * n + column] = dot(a, b, n, row, column)


def along_rows(c: Buffer[f32], a: Buffer[f32], b: Buffer[f32], n: i32) -> None:
    row, column = global_id(1), global_id(0)
    c[row * n + column] = dot(a, b, n, row, column)


def in_registers(c: Buffer[f32], a: Buffer[f32], b: Buffer[f32], n: i32) -> None:
    row, column = 8 * global_id(1), 4 * global_id(0)
    totals: list[Vector[f32]] = [f32x4(0.0)] * 8
    for k in range(0, n, 4):
        rights = [b.load((k + j) * n + column, 4) for j in range(4)]
        for i in unroll(8):
            left = a.load((row + i) * n + k, 4)
            for j in unroll(4):
                totals[i] += rights[j] * left[j]
    for i in unroll(8):
        c.store((row + i) * n + column, totals[i])


def in_tiles(c: Buffer[f32], a: Buffer[f32], b: Buffer[f32], n: i32) -> None:
    a_tile, b_tile = shared(f32, 64 * 32), shared(f32, 32 * 64)
    top, first = 64 * group_id(1), 64 * group_id(0)
    row, column = 8 * local_id(1), 4 * local_id(0)
    totals: list[Vector[f32]] = [f32x4(0.0)] * 8
    for start in range(0, n, 32):
        for part in unroll(4):
            at = 4 * (128 * part + 16 * local_id(1) + local_id(0))
            a_tile.store(at, a.load((top + at // 32) * n + start + at % 32, 4))
            b_tile.store(at, b.load((start + at // 64) * n + first + at % 64, 4))
        barrier()  # the tiles are whole
        for k in range(0, 32, 4):
            rights = [b_tile.load((k + j) * 64 + column, 4) for j in range(4)]
            for i in unroll(8):
                left = a_tile.load((row + i) * 32 + k, 4)
                for j in unroll(4):
                    totals[i] += rights[j] * left[j]
        barrier()  # everyone has finished with them
    for i in unroll(8):
        c.store((top + row + i) * n + first + column, totals[i])


def steps(c: ag.Array, a: ag.Array, b: ag.Array) -> dict[str, Callable[[], None]]:
    n = len(c)

    def step(function: Callable[..., None], checked: bool, *threads: int) -> Callable[[], None]:
        kernel = ag.kernel(function, checked=checked)
        return partial(kernel, c, a, b, n, threads=threads, workgroup=(16, 8))

    def built_in() -> None:
        c[...] = a @ b

    return {
        "1. an invocation for each result": step(down_columns, True, n, n),
        "2. neighbours load neighbours": step(along_rows, True, n, n),
        "3. no index checks": step(along_rows, False, n, n),
        "4. a block in registers": step(in_registers, False, n // 4, n // 8),
        "5. tiles in shared memory": step(in_tiles, False, n // 4, n // 8),
        "`a @ b`": built_in,
    }


def seconds_for(step: Callable[[], None]) -> float:
    """Calls only queue work, so the clock stops after `synchronize`. `jit` keeps Python out.

    The loop is outside `jit`, which would compute equal products only once.
    """
    replay, times = ag.jit(step), []
    for _ in range(1 + ROUNDS):
        began = time.perf_counter()
        for _ in range(CALLS):
            replay()
        ag.synchronize()
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:]) / CALLS


def main(n: int = 2048) -> None:
    if n % 64:
        sys.exit(f"the size must be a multiple of 64, not {n}")
    ag.set_default_float(ag.float32)
    c, (a, b) = ag.empty((n, n)), ag.random.default_rng(0).standard_normal((2, n, n))
    wanted, named = np.asarray(a) @ np.asarray(b), steps(c, a, b)
    for name, step in named.items():
        c[...] = np.nan  # a step must not pass on the result of the one before
        step()
        np.testing.assert_allclose(np.asarray(c), wanted, atol=1e-4 * n**0.5, err_msg=name)
    print(f"| {n} x {n} on {a.device} | ms | TFLOP/s |\n|---|--:|--:|")
    for name, step in named.items():
        seconds = seconds_for(step)
        print(f"| {name} | {seconds * 1e3:.2f} | {2 * n**3 / seconds / 1e12:.1f} |")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
