"""Mistakes that show only when a kernel runs. The next read raises, and quotes the line."""

import numpy as np
import pytest
from fake_gpu import fake_gpu

import anygpu as ag
from anygpu.backend import ir
from anygpu.lang import (
    Buffer,
    Const,
    barrier,
    global_id,
    i32,
    local_id,
    shared,
    workgroup_size,
    workgroup_sum,
)


def integers(values, device):
    return ag.asarray(np.int32(values), device=device)


@ag.kernel
def pick(out: Buffer[i32], x: Buffer[i32], first: i32, second: i32):
    slots = shared(i32, 4)
    slots[local_id()] = x[first]
    barrier()
    out[local_id()] = slots[second]


def test_an_index_far_out_of_range_that_all_invocations_share(device):
    """llvmpipe makes such a load even in a branch that nobody takes."""
    out, x = integers([0] * 4, device), integers([5, 6], device)
    for indices, message in [
        ((2 * 10**9, 0), r"(?s)kernel pick: one into `x` .* line 29, in pick\n.*= x\[first]$"),
        ((0, 2 * 10**9), r"(?s)shared array is from 0 to 3.*= slots\[second]$"),
    ]:
        pick(out, x, *indices, groups=1, workgroup=4)
        with pytest.raises(IndexError, match=message):
            out.tolist()
    pick(out, x, 1, 3, groups=1, workgroup=4)
    assert out.tolist() == [6] * 4


def test_the_turn_after_the_last_loads_nothing(device):
    def strided(out: Buffer[i32], x: Buffer[i32], stride: i32):
        total = 0
        for turn in range(x[0]):
            total += x[turn * stride]
        out[local_id()] = total

    out, x = integers([0] * 4, device), integers([1], device)
    ag.kernel(strided, checked=False)(out, x, 2 * 10**9, groups=1, workgroup=4)
    assert out.tolist() == [1] * 4


@ag.kernel
def total_of(out: Buffer[i32], n: i32, loops: Const[bool]):
    if loops:
        for i in range(local_id(), n, workgroup_size()):
            out[i] = workgroup_sum(1)
    elif global_id() < n:
        out[global_id()] = workgroup_sum(1)


@pytest.mark.parametrize(("loops", "line"), [(False, "elif global_id"), (True, "for i in range")])
@pytest.mark.parametrize("subgroups", [1, 2])
def test_a_barrier_that_only_some_reach(device, loops, line, subgroups):
    size = subgroups * (device.target.subgroup_size or 16)
    out = integers([0] * 2 * size, device)
    total_of(out, 2 * size - 3, loops, groups=2, workgroup=size)
    with pytest.raises(ag.KernelError, match=f"(?s)only part of a workgroup.*{line}"):
        out.tolist()
    total_of(out, 2 * size, loops, groups=2, workgroup=size)
    assert out.tolist() == [size] * 2 * size


@ag.kernel
def count_to(out: Buffer[i32], n: i32):
    for _ in range(n):
        out[0] += 1


def test_a_long_loop_is_whole_or_reported(device):
    out = integers([0], device)
    count_to(out, 70_000, groups=1, workgroup=1)
    try:
        assert out.item() == 70_000
    except ag.DeviceError as error:
        assert "cut the loops" in str(error) and not device.target.long_loops


def test_a_loop_that_the_driver_cuts_short_is_reported():
    def ends_after_a_turn(kernel):
        for statement in list(ir.walk(kernel.body)):
            if isinstance(statement, ir.Loop):
                statement.body.append(ir.Break())

    out = integers([0], fake_gpu("no-long-loops", miscompile=ends_after_a_turn)[0])
    count_to(out, 3, groups=1, workgroup=1)
    with pytest.raises(ag.DeviceError, match=r"(?s)cut the loops of kernel count_to.*range\(n\):$"):
        out.item()
