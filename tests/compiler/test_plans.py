"""Plans share their scratch memory, and may span devices."""

import gc

import numpy as np
from fake_gpu import fake_gpu

import anygpu as ag


def two_temporaries(x):
    return ag.cumsum(ag.cumsum(x, axis=0), axis=1).sum(axis=0)


def test_traces_and_functions_share_scratch():
    device, _ = fake_gpu(memory_bytes=24 << 20)
    functions = [ag.jit(two_temporaries) for _ in range(2)]
    x = ag.ones((1024, 1024), dtype=ag.int32, device=device)[:, :256]
    for rows in (*range(1000, 1021), 1000):  # each takes 4 MB
        wanted = np.ones((rows, 256), np.int32).cumsum(0).cumsum(1).sum(0)
        np.testing.assert_array_equal(functions[rows % 2](x[:rows]), wanted)


def test_scratch_shrinks_when_its_largest_user_goes():
    device, _ = fake_gpu()
    small, large = ag.jit(two_temporaries), ag.jit(two_temporaries)
    x = ag.ones((512, 512), dtype=ag.int32, device=device)
    before, first = device._pool.used, small(x[:8]).tolist()
    large(x)
    assert device._pool.used > before + 2 * x.nbytes
    del large
    gc.collect()
    assert small(x[:8]).tolist() == first
    assert device._pool.used < before + x.nbytes // 2


def test_arrays_cross_between_devices(device):
    other, driver = fake_gpu()

    def function(x, y):
        a, b = (x + 1).to_device(other), ag.asarray(x.T[1:], dtype=ag.int8, device=other)
        x.to_device(other)  # which nothing reads
        y += a.sum()
        a *= b[0]
        product, total = (a @ a).to_device(device), y.to_device(device)
        return product - x, b, total, x[:0].to_device(other)

    def arguments():
        x = ag.arange(9, dtype=ag.int32, device=device).reshape(3, 3)
        return x, ag.zeros(2, dtype=ag.int64, device=other)

    jitted, wanted = ag.jit(function), function(*arguments())
    for _ in range(2):
        given = arguments()
        driver.calls.clear()
        results = jitted(*given)
        assert len(driver.arguments_of("download")) == 1  # both results cross in one copy
        for ours, eager in zip(
            (*results, given[1]), (*wanted, wanted[2].to_device(other)), strict=True
        ):
            assert (ours.device, ours.dtype, ours.tolist()) == (
                eager.device,
                eager.dtype,
                eager.tolist(),
            )
