"""Where NumPy's habits or a fast kernel's shortcuts would give another answer than PyTorch."""

import itertools

import pytest
import torch
from compiling import compiled, launches, nmse
from torch import func, nn
from torch.nn import functional as F

import anygpu as ag

pytestmark = pytest.mark.oracle

X = torch.randn(3, 4, generator=torch.Generator().manual_seed(0))
ODD = torch.tensor([[1.0, torch.nan, 3.0, 1.0, -torch.nan], [-torch.inf] * 5])


def agree(function, *inputs, device="cpu", **limits):
    got = compiled(function, device, fullgraph=True)(*inputs)
    torch.testing.assert_close(got, function(*inputs), equal_nan=True, **limits)


def cubes(x):
    return (x * x * x).sum()


@pytest.mark.parametrize("enabled", [True, False])
def test_gradients_that_the_graph_takes_itself(enabled):
    model = nn.Linear(4, 2)

    def gradients(x):
        loss = func.grad(lambda p: func.functional_call(model, p, x).square().sum())
        return [
            func.grad(lambda x: (x * x).sum())(x),
            func.vmap(func.grad(cubes))(x),
            func.jacrev(torch.sin)(x[0]),
            func.jvp(cubes, (x,), (x,))[1],
            func.grad(lambda x: func.grad(cubes)(x).sum())(x),
            func.grad(lambda x: model(x).tanh().sum())(x),
            loss(dict(model.named_parameters())),
        ]

    with torch.set_grad_enabled(enabled):
        agree(gradients, X)


REFUSED = {
    "label": (lambda i: F.cross_entropy(X, i), [0, 1, 2], [0, -1, 2]),
    "embedding": (lambda i: F.embedding(i, X), [0], [-1]),
    "index_select": (lambda i: X.index_select(1, i), [0], [-4]),
    "gather": (lambda i: X.gather(1, i), [[3]], [[-1]]),
    "scatter": (lambda i: X.scatter(1, i, 5.0), [[3]], [[-1]]),
    "scatter_add": (lambda i: X.scatter_add(1, i, X), [[3]], [[-1]]),
    "index_add": (lambda i: X.index_add(0, i, X[:1]), [2], [-1]),
    "index_copy": (lambda i: X.index_copy(0, i, X[:1]), [2], [-1]),
    "index": (lambda i: X[i], [-3], [-4]),
    "floor_divide": (lambda i: 5 // i, [2], [0]),
    "remainder": (lambda i: (i + 5) % i, [2], [0]),
    "fmod": (lambda i: (i + 5).fmod(i), [2], [0]),
    "trunc": (lambda i: (i + 5).div(i, rounding_mode="trunc"), [2], [0]),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_bad_value_raises_pytorchs_error_and_the_next_call_works(name):
    function, good, bad = REFUSED[name]
    ours, good, bad = compiled(function, fullgraph=True), torch.tensor(good), torch.tensor(bad)
    with pytest.raises((IndexError, RuntimeError)) as theirs:
        function(bad)
    with pytest.raises(theirs.type) as raised:
        ours(bad)
    assert str(raised.value) == str(theirs.value)
    torch.testing.assert_close(ours(good), function(good))


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda u: u // 0, "ZeroDivisionError"),
        (lambda u: u.clamp(max=300), "without overflow"),
        (lambda u: u.half().masked_fill(u > 0, -1e9), "without overflow"),
        (lambda u: F.pad(u, (1, 1), value=300), "without overflow"),
    ],
)
def test_a_bad_number_raises(function, words):
    with pytest.raises(RuntimeError, match=words):
        compiled(function)(torch.tensor([1, 200], dtype=torch.uint8))


def test_nan(device):
    def orders(x):
        return x.softmax(1), x.sort(dim=1, descending=True, stable=True), x[0] // x[1], x[1] // 2

    agree(orders, ODD, device=device)


@pytest.mark.many_kernels
@pytest.mark.parametrize("queries", [3, 40])
def test_a_huge_finite_mask_still_averages(queries, device):
    q, k, v = torch.randn(2, queries, 8), torch.randn(2, 9, 8), torch.randn(2, 9, 8)
    mask = torch.zeros(queries, 9)
    mask[0], mask[1], mask[2] = torch.finfo(torch.float32).min, -1e30, -3e38
    mask[2, 4:6] = -2e38
    agree(F.scaled_dot_product_attention, q, k, v, mask, device=device)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64])
def test_extreme_integers(dtype):
    least, most = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    x = torch.tensor([least, least + 1, 0, 7, most - 1, most], dtype=dtype)

    def results(x):
        divisions = [(x.div(n, rounding_mode="trunc"), x.fmod(n), x // n) for n in (1000, -7)]
        return divisions, x + 300, x * 70000, x - 2**40, x < 300, x & 1000

    agree(results, x)


def test_64_bit_integers_on_a_device_without_them():
    x = torch.tensor([50000, 1 << 40, -5])
    agree(lambda x: (x * 1000003 + 7) % (2**31 - 1), x, device="cpu+floor")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_narrow_batch_norm_is_computed_in_float32(dtype):
    convolution, norm = nn.Conv2d(1, 1, 1, bias=False), nn.BatchNorm2d(1)
    nn.init.ones_(convolution.weight), norm.running_mean.fill_(100), norm.running_var.fill_(0.3)
    x = torch.tensor([99.0, 100, 101], dtype=dtype).view(1, 1, 1, 3)
    model = nn.Sequential(convolution, norm).eval().to(dtype)
    agree(lambda x: (norm(x), model(x)), x, atol=1e-4, rtol=0)


def test_fractional_factors():
    modes = {1: ["linear"], 2: ["bilinear", "bicubic"], 3: ["trilinear"]}

    def resized(x):
        return [
            F.interpolate(x[(slice(None),) * 2 + (0,) * (3 - n)], None, factor, mode, antialias=aa)
            for n, factor in itertools.product(modes, (1.1, 2.1))
            for mode in ("nearest", "nearest-exact", *modes[n])
            for aa in (False, True)[: 1 + mode.startswith("bi")]
        ]

    agree(resized, torch.randn(1, 2, 5, 5, 5))


@pytest.mark.parametrize("default", [ag.float32, ag.float64])
def test_the_default_float_changes_nothing(default):
    def mixed(x, i):
        return torch.where(x > 0, x, i) / 3, i / 7, torch.cat([x, i]).sin(), x.double().sign() / 3

    with ag.set_default_float(default):
        ours, i = compiled(mixed), torch.arange(12).view(3, 4) << 30
        assert nmse(ours(X, i), mixed(X, i)) < 1e-13
        assert torch.equal(ours(X, i)[-1], mixed(X, i)[-1])
        assert launches(ours, X, i)
