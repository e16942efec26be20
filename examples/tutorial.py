"""The steps of docs/tutorial.md: a matrix times a vector, checked and timed at each.

python examples/tutorial.py [rows and columns, a multiple of 4]
"""

import statistics
import sys
import time
from collections.abc import Callable

import numpy as np

import anygpu as ag
from anygpu.lang import (
    Buffer,
    Const,
    f32,
    global_id,
    group_id,
    i32,
    local_id,
    unroll,
    workgroup_size,
    workgroup_sum,
)

WORKGROUP = 128  # every device allows this many
CALLS, ROUNDS = 10, 7


@ag.kernel
def row_each(y: Buffer[f32], a: Buffer[f32], x: Buffer[f32], n: i32) -> None:
    row, total = global_id(), 0.0
    if row < n:
        for column in range(n):
            total += a[row * n + column] * x[column]
        y[row] = total


def shared_row(y: Buffer[f32], a: Buffer[f32], x: Buffer[f32], n: i32) -> None:
    row, total = group_id(), 0.0
    for column in range(local_id(), n, workgroup_size()):
        total += a[row * n + column] * x[column]
    total = workgroup_sum(total)
    if local_id() == 0:
        y[row] = total


def wide_loads(y: Buffer[f32], a: Buffer[f32], x: Buffer[f32], n: i32) -> None:
    row, total = group_id(), 0.0
    for column in range(4 * local_id(), n, 4 * workgroup_size()):
        total += sum(a.load(row * n + column, 4) * x.load(column, 4))
    total = workgroup_sum(total)
    if local_id() == 0:
        y[row] = total


def many_rows(y: Buffer[f32], a: Buffer[f32], x: Buffer[f32], n: i32, rows: Const[int]) -> None:
    first, totals = group_id() * rows, [0.0] * rows
    for column in range(4 * local_id(), n, 4 * workgroup_size()):
        part = x.load(column, 4)
        for i in unroll(rows):
            totals[i] += sum(a.load((first + i) * n + column, 4) * part)
    for i in unroll(rows):
        total = workgroup_sum(totals[i])
        if local_id() == 0:
            y[first + i] = total


def steps(y: ag.Array, a: ag.Array, x: ag.Array) -> dict[str, Callable[[], None]]:
    n, checked = len(x), ag.kernel(shared_row)
    plain, wide, many = (ag.kernel(f, checked=False) for f in (shared_row, wide_loads, many_rows))

    def built_in() -> None:
        y[...] = a @ x

    return {
        "1. an invocation for each row": lambda: row_each(y, a, x, n, threads=n),
        "2. a workgroup for each row": lambda: checked(y, a, x, n, groups=n, workgroup=WORKGROUP),
        "3. no index checks": lambda: plain(y, a, x, n, groups=n, workgroup=WORKGROUP),
        "4. 16-byte loads": lambda: wide(y, a, x, n, groups=n, workgroup=WORKGROUP),
        "5. four rows at once": lambda: many(y, a, x, n, 4, groups=n // 4, workgroup=WORKGROUP),
        "`a @ x`": built_in,
    }


def seconds_for(step: Callable[[], None]) -> float:
    """Calls only queue work, so the clock stops after `synchronize`. `jit` keeps Python out."""

    @ag.jit
    def repeated() -> None:
        for _ in range(CALLS):
            step()

    times = []
    for _ in range(1 + ROUNDS):
        began = time.perf_counter()
        repeated()
        ag.synchronize()
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:]) / CALLS


def main(n: int = 8192) -> None:
    if n % 4:
        sys.exit(f"the size must be a multiple of 4, not {n}")
    rng = ag.random.default_rng(0)
    y, a, x = ag.empty(n), rng.standard_normal((n, n)), rng.standard_normal(n)
    wanted, named = np.asarray(a) @ np.asarray(x), steps(y, a, x)
    for name, step in named.items():
        y[...] = np.nan  # a step must not pass on the result of the one before
        step()
        np.testing.assert_allclose(np.asarray(y), wanted, atol=1e-4 * n**0.5, err_msg=name)
    print(f"| {n} x {n} on {a.device} | ms | GB/s |\n|---|--:|--:|")
    for name, step in named.items():
        seconds = seconds_for(step)
        print(f"| {name} | {seconds * 1e3:.3f} | {a.nbytes / seconds / 1e9:.0f} |")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
