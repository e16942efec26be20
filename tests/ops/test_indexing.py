"""Masks and index arrays, for reading and writing; gathers and scatters."""

import numpy as np
import pytest
from against_numpy import Drawing, Twin, agree, assert_close, on_side, same_function, seeds
from fake_gpu import fake_gpu

import anygpu as ag
from anygpu._core import dtypes

pytestmark = pytest.mark.default_float32


def some_key(draw, shape):
    """Any mixture of parts, and whether it holds a mask that is on the device."""
    extents, parts, common = list(shape), [], draw.shape(extents=(1, 2, 3), most=2)
    has_mask, skips = False, draw.flag()
    while extents and draw.random.random() < 0.9:
        kind, length = draw.one("slice", "int", "array", "array", "mask", "new", "skip"), extents[0]
        if kind == "new":
            parts.append(draw.one(None, None, True))
        elif kind == "skip" and skips:
            return (*parts, ..., *([-1] if extents[-1] else [])), has_mask
        elif kind == "mask" and common is not None:
            count = min(len(extents), draw.one(1, 1, 2))
            mask, extents, common = draw.mask(tuple(extents[:count])), extents[count:], None
            parts.append(draw.one(mask, mask, mask.host))
            has_mask = parts[-1] is mask
        else:
            del extents[0]
            if kind == "int" and length:
                parts.append(draw.one(0, -1, np.int64(length - 1)))
            elif kind == "array" and length:
                index = draw.indices(length, draw.one(common or (), (1,)))
                parts.append(draw.one(index, index, index.host, index.host.tolist()))
            else:
                parts.append(slice(draw.one(None, 1), None, draw.one(None, -1, 2)))
    return tuple(parts), has_mask


def valid_key(draw, x):
    while True:
        key, has_mask = some_key(draw, x.shape)
        try:
            return key, has_mask, x.host[on_side(key, "host")].shape
        except IndexError:
            with pytest.raises(IndexError):
                x.ours[on_side(key, "ours")]


@pytest.mark.many_kernels
@seeds(12)
def test_any_key_reads_and_writes_as_in_numpy(device, seed):
    draw = Drawing(device, seed)
    x = draw.array(draw.shape(1, (0, 1, 2, 3, 3, 4, 4, 5, 5, 8), 5))
    key, has_mask, shape = valid_key(draw, x)
    agree(lambda xp, x, key: x[key], x, key, jit=not has_mask)

    def written(xp, x, key, values):
        x = x.copy()
        x[key] = values
        return x

    fitting = tuple(draw.one(n, n, n, 1) for n in shape[draw.one(0, 0, 1) :])
    values = draw.one(1, *[draw.array(fitting, x.dtype)] * 3)
    is_row_write = len(key) and isinstance(key[0], Twin) and len(key[0].shape) == 1
    agree(written, x, key, values, jit=not has_mask and not is_row_write)


@pytest.mark.many_kernels
def test_arrays_that_are_not_neighbours_go_first(device):
    host = np.arange(120, dtype=np.int32).reshape(2, 3, 4, 5)
    x = ag.asarray(host, device=device)
    for key in (
        np.s_[:, [0, 2], [1, 3]],
        np.s_[:, [0, 2], :, [1, 3]],
        np.s_[0, :, [1, 3, 0]],
        np.s_[:, :, [[1], [2]], ..., [0, 4]],
        np.s_[:, True, 1],
        np.s_[False],
        np.s_[[]],
    ):
        assert_close(x[key], host[key])


@pytest.mark.many_kernels
def test_an_array_for_each_of_nine_axes(device):
    draw = Drawing(device)
    x = draw.placed(np.arange(2**9, dtype=np.int32).reshape((2,) * 9))
    key = tuple(draw.placed(draw.random.integers(-2, 2, 7, np.int32)) for _ in range(9))
    agree(lambda xp, x, key: x[key], x, key)


@pytest.mark.parametrize("dtype", [np.int8, np.float32])
def test_the_last_value_for_a_place_wins(device, dtype):
    random = np.random.default_rng(0)
    index, values = (
        random.integers(-7, 7, 5000, np.int32),
        random.integers(0, 99, 5000).astype(dtype),
    )
    host, x = np.zeros(9, dtype), ag.zeros(9, dtype=dtype, device=device)
    host[index] = values
    x[ag.asarray(index, device=device)] = ag.asarray(values, device=device)
    assert_close(x, host)


def test_a_write_reads_its_own_array_first(device):
    host = np.random.default_rng(0).permutation(3000).astype(np.int32)
    x = ag.asarray(host, device=device)
    host[host.copy()] = host[::-1].copy()
    x[x] = x[::-1]
    host[host > 9] += 5
    x[x > 9] += 5
    assert_close(x, host)


def test_a_mask_takes_one_value_under_jit(device):
    def clean(xp, x):
        x = x.copy()
        x[x < 0] = 0
        x[:, x[0] > 2] = x[:, :1]
        return x

    agree(clean, Drawing(device).array((5, 17), dtypes.float32))


@pytest.mark.parametrize("bad", [3, -4, 2**31 - 1])
def test_a_bad_index_on_one_axis_never_reaches_the_next(device, bad):
    x = ag.zeros((3, 3), dtype=dtypes.int32, device=device)
    rows, columns = (ag.asarray(v, dtype=dtypes.int32, device=device) for v in ([0, 1], [bad, 1]))
    with pytest.raises(IndexError, match="out of range"):
        x[rows, columns].tolist()
    x[rows, columns] = rows + 4
    with pytest.raises(IndexError, match="out of range"):
        x.tolist()
    assert x.tolist() == [[0, 0, 0], [0, 5, 0], [0, 0, 0]]
    summed = ag.scatter_reduce(x, 1, columns[None], 1, "sum")
    with pytest.raises(IndexError, match="out of range"):
        summed.tolist()
    assert summed.tolist() == [[0, 1, 0], [0, 5, 0], [0, 0, 0]]


def scattered(xp, x, axis, index, src, reduce, include_self):
    found = {}
    for place in np.ndindex(index.shape):
        target = list(place)
        target[axis] = int(index[place]) % x.shape[axis]
        found.setdefault(tuple(target), [x[tuple(target)]] * include_self).append(src[place])
    result = x.copy()
    for target, values in found.items():
        value = getattr(np, "sum" if reduce == "mean" else reduce)(values)
        if reduce == "mean":
            value = value / len(values) if x.dtype.kind in "fc" else value // len(values)
        result[target] = np.asarray(value).astype(x.dtype)
    return result


@pytest.mark.many_kernels
@pytest.mark.parametrize("reduce", ["sum", "prod", "mean", "min", "max"])
@seeds(1)
def test_scatter_reduce(device, reduce, seed):
    draw = Drawing(device, reduce, seed)
    dtype = draw.dtype("bif" if reduce in ("min", "max") else "ifc")
    special, high = dtype.kind != "c", 2 if reduce == "prod" else 6
    x = draw.array(draw.shape(1, (1, 2, 3, 5)), dtype, special, high)
    axis = draw.axis(x)
    shape = [draw.one(n, n, n - 1) for n in x.shape]
    shape[axis] = draw.one(1, 4, 9 if reduce == "prod" else 150)
    index = draw.indices(x.shape[axis], [draw.one(n, 1) for n in shape])
    index = Twin(np.broadcast_to(index.host, shape), ag.broadcast_to(index.ours, shape))
    src = draw.array([n + draw.one(0, 1) for n in shape], dtype, special, high)

    def call(xp, *arguments):
        return ag.scatter_reduce(*arguments[:-1], include_self=arguments[-1])

    agree(call, x, axis, index, src, reduce, draw.flag(), reference=scattered)


@pytest.mark.many_kernels
def test_long_runs_of_one_index_are_summed_exactly(device):
    index = np.repeat(np.int32([3, 0, 300, 1]), [32 * 32, 1, 40_000, 31])
    values = np.random.default_rng(0).integers(0, 99, index.size, np.int32)
    x = ag.zeros(302, dtype=dtypes.int32, device=device)
    wanted = np.bincount(index, values, 302).astype(np.int32)
    assert_close(ag.scatter_reduce(x, 0, index, values, "sum"), wanted)


@pytest.mark.many_kernels
def test_gathers_scatters_and_masks(device):
    x = ag.asarray([[1, 2, 3], [4, 5, 6]], dtype=dtypes.int32, device=device)
    assert ag.gather(x, 1, [[2, -3]]).tolist() == [[3, 1]]
    assert ag.scatter(x, 0, [[1, 0]], x * 10).tolist() == [[1, 20, 3], [10, 5, 6]]
    assert ag.scatter(x, 1, [[-1], [0]], 0).tolist() == [[1, 2, 0], [0, 5, 6]]
    assert ag.index_select(x, 1, [2, 0]).tolist() == [[3, 1], [6, 4]]
    assert ag.gather_nd(x, [[1, 2], [0, -2]]).tolist() == [6, 2]
    assert ag.gather_nd(x, [[1]]).tolist() == [[4, 5, 6]]
    assert ag.gather_nd(x, [[2], [0]], batch_dims=1).tolist() == [3, 4]
    assert ag.masked_fill(x, [True, False, True], -1).tolist() == [[-1, 2, -1], [-1, 5, -1]]
    assert ag.masked_select(x, [False, True, True]).tolist() == [2, 3, 5, 6]
    assert x.tolist() == [[1, 2, 3], [4, 5, 6]]


@pytest.mark.many_kernels
@seeds(2)
def test_takes_and_positions(device, seed):
    draw = Drawing(device, seed)
    x = draw.array(draw.shape(1, (1, 2, 3, 5, 36)))
    axis = draw.axis(x)
    same_function("take", x, draw.indices(x.shape[axis], draw.shape(most=2)), draw.one(axis, None))
    shape = [draw.one(n, 1) for n in x.shape]
    same_function("take_along_axis", x, draw.indices(x.shape[axis], shape), axis)
    for name in ("nonzero", "argwhere", "flatnonzero"):
        same_function(name, x, jit=False)


def test_arrays_larger_than_a_binding():
    draw = Drawing(fake_gpu("safe", max_binding=48 << 10)[0])
    x = draw.placed(draw.random.integers(0, 99, (3, 130, 100), np.int32))
    rows, columns = (draw.placed(draw.random.integers(0, n, 13_000, np.int32)) for n in (130, 100))

    def written(xp, x, rows, columns):
        x = x.copy()
        x[:, rows, columns] = rows * 3
        return x

    agree(
        lambda xp, x, *key: (x[:, key[0], key[1]], x[x > 5], x.T[key[1][:9]]),
        x,
        rows,
        columns,
        jit=False,
    )
    agree(written, x, rows, columns, jit=False)
    agree(lambda xp, x: xp.cumsum(x, dtype=np.int32), x, jit=False)
    agree(lambda xp, x: xp.cumsum(x, 0, np.int32), x, jit=False)
    late = draw.placed(np.minimum(np.arange(x.host.size, dtype=np.int32), 30_000).reshape(x.shape))
    agree(lambda xp, x, late: (x.argmin(), late.argmax(), late.T.argmax()), x, late, jit=False)
    same_function("searchsorted", draw.placed(np.sort(x.host, None)), rows, "right", jit=False)
    agree(lambda xp, a, b: xp.bincount(a, b).astype(np.int32), rows, columns, jit=False)


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda x: x[[0, 2]], IndexError, "index 2 is out of range for an axis of 2"),
        (lambda x: x[[0, 1], [0, 1, 2]], IndexError, r"\(2,\), \(3,\) do not broadcast"),
        (lambda x: x[x.T > 0], IndexError, r"mask of shape \(3, 2\) cannot index axes of \(2, 3\)"),
        (lambda x: x[x], IndexError, "bools or integers, not float32"),
        (lambda x: x[[0], 0.5], IndexError, "not 0.5"),
        (lambda x: x[[0], 0, 0], IndexError, "too many indices"),
        (lambda x: x.__setitem__([0], x), ValueError, r"\(2, 3\) do not fit in \(1, 3\)"),
        (lambda x: ag.broadcast_to(x, (2, 2, 3)).__setitem__([0], 1), ValueError, "read-only"),
        (lambda x: ag.broadcast_to(x[0, 0], 2**31 + 1)[[2**31]], IndexError, "reach at most"),
        (lambda x: ag.topk(ag.broadcast_to(x[0, 0], 2**31), 1), ValueError, "along at most"),
        (ag.jit(lambda x: x[x > 0]), RuntimeError, "mask gives a shape that depends on the values"),
        (ag.jit(lambda x: ag.nonzero(x)), RuntimeError, "nonzero gives a shape that depends"),
        (lambda x: ag.gather(x, 0, [[0] * 4]), ValueError, r"gather: an index of shape \(1, 4\)"),
        (lambda x: ag.scatter(x, 0, [[0]] * 3, x), ValueError, "scatter: src of shape"),
        (lambda x: ag.scatter_reduce(x, 0, [[0]], x, "add"), ValueError, "not 'add'"),
        (lambda x: ag.gather_nd(x, [[0, 0, 0]]), ValueError, "gather_nd: indices of shape"),
        (lambda x: ag.masked_fill(x, x, 0), TypeError, "mask of bools, not float32"),
    ],
)
def test_refusals(device, action, error, message):
    with pytest.raises(error, match=message):
        action(ag.ones((2, 3), device=device))
