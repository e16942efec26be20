"""Subgroup operations, and the workgroup reductions that build on them, against NumPy."""

import numpy as np
import pytest

import anygpu as ag
from anygpu import lang
from anygpu.lang import Buffer, Const, global_id, i32, local_id

TYPES = ["int32", "uint32", "float32"]


@pytest.fixture
def lanes(device):
    return device.target.subgroup_size or pytest.skip(f"{device} has no subgroups")


def drawn(dtype, shape):
    """Values whose sums are exact in any order, of both signs or with the top bit set."""
    values = np.random.default_rng(0).integers(-1000, 1000, shape)
    return values.astype("int32").view(dtype) if "int" in dtype else values.astype(dtype) / 8


@ag.kernel
def apply_each(out: Buffer, x: Buffer, function: Const[object]):
    i = global_id()
    for row, value in enumerate(function(x[i])):
        out[row * x.size + i] = value


def check(device, function, x, expected, workgroup):
    expected = np.stack(np.broadcast_arrays(x, *expected)[1:])
    out = ag.asarray(np.full(expected.shape, 77, x.dtype), device=device)
    source = ag.asarray(x, device=device)
    apply_each(out, source, function, groups=x.size // workgroup, workgroup=workgroup)
    np.testing.assert_array_equal(out, expected)


def reductions(x):
    return [x.sum(1, x.dtype, keepdims=True), x.min(1, keepdims=True), x.max(1, keepdims=True)]


@pytest.mark.smoke
@pytest.mark.parametrize("subgroups", [1, 3])
@pytest.mark.parametrize("dtype", TYPES)
def test_reductions_span_neighbouring_local_indices(device, lanes, dtype, subgroups):
    operations = [lang.subgroup_sum, lang.subgroup_min, lang.subgroup_max, lang.subgroup_prefix_sum]
    x = drawn(dtype, (6, lanes))
    expected = [*reductions(x), x.cumsum(1, dtype)]
    check(device, lambda v: [each(v) for each in operations], x, expected, subgroups * lanes)


@pytest.mark.smoke
@pytest.mark.parametrize("dtype", TYPES)
def test_shuffles(device, lanes, dtype):
    lane = np.arange(lanes)
    masks = [1, 2, 3, lanes // 2, lanes - 1]

    def shuffle(value):
        sources = [0, lanes - 1, (local_id() + 1) % lanes, local_id() * local_id() % lanes]
        moved = [lang.subgroup_shuffle(value, source) for source in sources]
        return moved + [lang.subgroup_shuffle_xor(value, mask) for mask in masks]

    x = drawn(dtype, (4, lanes))
    sources = [[0], [lanes - 1], (lane + 1) % lanes, lane * lane % lanes]
    expected = [x[:, source] for source in sources + [lane ^ mask for mask in masks]]
    check(device, shuffle, x, expected, 2 * lanes)


def test_infinities_take_part(device, lanes):
    x = np.float32([[-np.inf] * lanes, [np.inf] * lanes, [-np.inf] * (lanes - 1) + [-5]])
    operations = [lang.subgroup_sum, lang.subgroup_min, lang.subgroup_max]
    check(device, lambda v: [each(v) for each in operations], x, reductions(x), lanes)


@ag.kernel
def sum_after_divergence(out: Buffer[i32], x: Buffer[i32]):
    i = global_id()
    subgroup = local_id() // lang.target().subgroup_size
    if subgroup == 1:
        return
    total = 0
    for _ in range(subgroup + 1):
        value = 0
        for k in range(x[i] % 4):
            value += k + 1
        if x[i] < 0:
            value = -value
        total += lang.subgroup_sum(value)
    out[i] = total


def test_lanes_meet_again_and_subgroups_may_differ(device, lanes):
    x = drawn("int32", (3, lanes))
    out = ag.asarray(np.full_like(x, 77), device=device)
    sum_after_divergence(out, ag.asarray(x, device=device), groups=1, workgroup=3 * lanes)
    sums = (np.sign(x) * (x % 4) * (x % 4 + 1) // 2).sum(1)
    np.testing.assert_array_equal(out, np.repeat([[sums[0]], [77], [3 * sums[2]]], lanes, axis=1))


@pytest.mark.parametrize(
    ("workgroup", "width"), [(128, 128), (128, 32), (128, 2), (96, 96), (96, 3), (37, 37), (1, 1)]
)
@pytest.mark.parametrize("dtype", ["int32", "float32"])
def test_workgroup_reductions(device, dtype, workgroup, width):
    operations = [lang.workgroup_sum, lang.workgroup_min, lang.workgroup_max]
    x = drawn(dtype, (3 * workgroup // width, width))
    check(device, lambda v: [each(v, width) for each in operations], x, reductions(x), workgroup)
