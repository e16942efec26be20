"""Products of complex arrays, and the choices behind a matrix product."""

import numpy as np
import pytest
from random_arrays import assert_same, twins

import anygpu as ag


@pytest.mark.many_kernels
@pytest.mark.parametrize("seed", range(8))
def test_complex_products_equal_numpys(device, seed):
    random = np.random.default_rng(seed)
    m, n, k = random.choice([1, 3, 20], 3).tolist()
    shapes = [(2, 1, m, k), (k,), (m, k)][seed % 3], [(3, k, n), (k, n), (k,)][seed // 3]
    (a, x), (b, y) = (twins(random, shape, ag.complex64, device) for shape in shapes)
    a[...] += 1j * random.integers(-5, 5, a.shape)
    x[...] = ag.asarray(a, device=device)
    if seed % 4:
        b[...] += 1j * random.integers(-5, 5, b.shape)
        y[...] = ag.asarray(b, device=device)
    else:
        b, y = b.real, y.real
    for call in (ag.matmul, ag.jit(ag.matmul)):
        assert_same(call(x, y), a @ b, ag.complex64)
