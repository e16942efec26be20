"""Fourier transforms, against NumPy's in double precision."""

import os
import subprocess
import sys

import numpy as np
import pytest
from accuracy import limits, run

import anygpu as ag
from anygpu import fft
from anygpu._core import dtypes
from anygpu._core.complexes import Complex
from anygpu._runtime.discovery import get_device
from anygpu.fft import _plan, _transform
from anygpu.fft._butterflies import butterfly

many_kernels = pytest.mark.many_kernels


def signal(shape, dtype, seed=0):
    values = np.random.default_rng(seed).normal(size=(*shape, 2)).view(complex)[..., 0]
    return (values if np.dtype(dtype).kind == "c" else values.real).astype(dtype)


def assert_close(got, wanted):
    """Each pass adds about an ULP of the typical output, and no output is far worse."""
    assert got.shape == wanted.shape
    assert (got.dtype.kind == "c") == (wanted.dtype.kind == "c")
    unit = float(limits(got.dtype).eps) * np.sqrt(np.mean(abs(wanted) ** 2))
    assert np.sqrt(np.mean(abs(got - wanted) ** 2)) <= 5 * unit
    assert abs(got - wanted).max() <= 30 * unit


def compare(name, device, x, view=lambda a: a, wrap=lambda f: f, **options):
    got = run(wrap(lambda a: getattr(fft, name)(view(a), **options)), device, x)
    assert limits(got.dtype).dtype == limits(x.dtype).dtype
    assert_close(got, getattr(np.fft, name)(view(x).astype(np.result_type(x, float)), **options))


@pytest.mark.parametrize(
    ("shape", "axis", "dtype"),
    [
        pytest.param((37, 64), 1, "complex64", id="two stages"),
        pytest.param((19, 1001), 1, "complex64", marks=many_kernels, id="7, 11 and 13"),
        pytest.param((3, 360, 21), 1, "complex128", marks=many_kernels, id="middle axis"),
        pytest.param((2, 60, 3), 1, "complex128", id="short passes"),
        pytest.param((1 << 16,), 0, "complex64", marks=many_kernels, id="two passes"),
        pytest.param((3, 17), 1, "complex64", id="prime"),
        pytest.param((1, 32749), 1, "complex64", marks=many_kernels, id="long prime"),
    ],
)
def test_lengths_forward_and_back(device, shape, axis, dtype):
    compare("fft", device, signal(shape, dtype), axis=axis)
    compare("ifft", device, signal(shape, dtype), axis=axis)


@pytest.mark.parametrize("size", range(1, 17))
def test_every_butterfly(size):
    x = signal((size,), complex)
    got = butterfly([Complex(z.real, z.imag) for z in x.tolist()])
    assert_close(np.array([complex(*z) for z in got]), np.fft.fft(x))


@pytest.mark.parametrize(
    "name", ["rfft", "irfft", *(pytest.param(n, marks=many_kernels) for n in ("hfft", "ihfft"))]
)
@pytest.mark.parametrize("wrap", [lambda f: f, ag.jit], ids=["eager", "jit"])
def test_real_transforms_pad_crop_and_scale(device, name, wrap):
    dtype = "float32" if name in ("rfft", "ihfft") else "complex64"
    for n, norm in [(None, None), (1, "backward"), (9, "ortho"), (16, "forward"), (64, "ortho")]:
        compare(name, device, signal((3, 9), dtype), wrap=wrap, n=n, norm=norm)


@many_kernels
@pytest.mark.parametrize("shape", [(2, 17), (367, 90), (1, 1 << 17)])
def test_real_transforms_of_longer_lengths(device, shape):
    compare("rfft", device, signal(shape, "float32"), wrap=ag.jit)
    compare("ihfft", device, signal(shape, "float32"), lambda a: a[:, 3:-1], n=shape[1])
    compare("irfft", device, signal(shape, "complex64"), n=shape[1])
    compare("hfft", device, signal(shape, "complex64"), lambda a: a[:, :7], n=shape[1])


@many_kernels
@pytest.mark.parametrize(
    "name", ["fftn", "ifftn", "rfftn", "irfftn", "fft2", "ifft2", "rfft2", "irfft2"]
)
def test_random_axes_lengths_and_views(device, name):
    random = np.random.default_rng(len(name) + ord(name[0]))
    views = [lambda a: a, lambda a: a.T, lambda a: a[::-1, 1:, ::2], lambda a: a[:, ::-1]]
    for view in views:
        x = signal(random.integers(3, 8, 3), "float32" if name[0] == "r" else "complex64")
        axes = (random.permutation(3)[: random.integers(1, 4)] - 3 * random.integers(2)).tolist()
        s = random.choice([2, 3, 4, 6], len(axes)).tolist()
        norm = str(random.choice(["backward", "ortho", "forward"]))
        compare(name, device, x, view, ag.jit, s=s, axes=axes, norm=norm)
    compare(name, device, signal((4, 3, 4), x.dtype))


@many_kernels
def test_other_dtypes_and_empty_arrays(device):
    for dtype, wanted in ((dtypes.int16, dtypes.complex128), (dtypes.float16, dtypes.complex64)):
        result = fft.fft(ag.asarray([1, 2], dtype=dtype, device=device))
        assert (result.dtype, result.tolist()) == (wanted, [3, -1])
    assert fft.rfft(ag.ones((0, 8), ag.float32, device=device)).shape == (0, 5)
    assert fft.fft(ag.ones(0, ag.float32, device=device), n=2).tolist() == [0, 0]


@many_kernels
def test_batches_are_cut_to_fit_a_binding(device, monkeypatch):
    monkeypatch.setattr("anygpu._compiler.splitting.binding_limit", lambda device: 10_000)
    cut = []
    real = _transform.in_passes
    monkeypatch.setattr(_transform, "in_passes", lambda *a: (cut.append(a), real(*a)))
    compare("fft", device, signal((37, 64), "complex64"))
    assert len(cut) > 1
    # Each part is then one column of the result, whose reals do not lie in pairs.
    compare("irfft", device, signal((32769, 2), "complex64"), axis=0)


@pytest.mark.parametrize("itemsize", [8, 16])
def test_every_tile_fits_the_weakest_gpu(itemsize):
    class Floor:
        capabilities = type(get_device("cpu").capabilities)()
        target = capabilities.target

    for length in filter(_plan.small_factors, range(2, 6000)):
        sizes = _plan.pass_sizes(length, 1 << 20, 1, itemsize, Floor)
        assert np.prod(sizes) == length
        for tile in (_plan.tile_for(size, True, True, itemsize, Floor) for size in sizes):
            used = tile.transforms * tile.pitch * itemsize * (len(tile.radices) > 1)
            assert tile.transforms >= 1
            assert used <= Floor.target.shared_bytes


@many_kernels
def test_frequencies_and_shifts(device):
    for name in ("fftfreq", "rfftfreq"):
        got = getattr(fft, name)(7, d=0.25, device=device)
        np.testing.assert_array_equal(got, getattr(np.fft, name)(7, 0.25), strict=True)
    x = signal((4, 5), "complex64")
    for name in ("fftshift", "ifftshift"):
        for axes in (None, -1):
            got = getattr(fft, name)(ag.asarray(x, device=device), axes=axes)
            np.testing.assert_array_equal(got, getattr(np.fft, name)(x, axes))


REFUSED = {
    "fft: a transform has from 1 to 2\\*\\*28 points, not 0": lambda x: fft.fft(x, n=0),
    "ifft: a transform .* not 1099511627776": lambda x: fft.ifft(x, n=1 << 40),
    "irfft: a transform .* not 0": lambda x: fft.irfft(x[:, :1]),
    "fft: norm is": lambda x: fft.fft(x, norm="none"),
    "fft: axis 2": lambda x: fft.fft(x, axis=2),
    "fftn: s has 1 lengths, for 2 axes": lambda x: fft.fftn(x, s=[2], axes=[0, 1]),
    "rfft takes real numbers, not complex64": lambda x: fft.rfft(x * 1j),
    "rfftn needs at least one axis": lambda x: fft.rfftn(x, axes=[]),
    "fft takes anygpu arrays, not set": lambda x: fft.fft({1, 2}),
    "fftfreq needs a positive length": lambda x: fft.fftfreq(0),
    "fftfreq gives real floats, not int32": lambda x: fft.fftfreq(3, dtype=dtypes.int32),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals_name_the_cause(message):
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        REFUSED[message](ag.ones((2, 3), ag.float32, device="cpu"))


THROUGH_SCIPY = """
import numpy as np, scipy.fft, scipy.special
import anygpu as ag

host = np.random.default_rng(0).uniform(0.1, 0.9, (4, 8)).astype(np.float32)
x = ag.asarray(host, device="cpu")
names = {scipy.fft: "fft irfft rfft2 ifftn fftshift", scipy.special: "erf erfc gammaln expit ndtr"}
for module, functions in names.items():
    for function in (getattr(module, name) for name in functions.split()):
        result = ag.jit(function)(x)  # tracing refuses any detour through the host
        assert isinstance(result, ag.Array), function
        np.testing.assert_allclose(np.asarray(result), function(host), rtol=1e-5, atol=1e-5)
"""


@pytest.mark.oracle
def test_scipy_computes_on_our_arrays():
    pytest.importorskip("scipy")
    environment = os.environ | {"SCIPY_ARRAY_API": "1"}  # read when SciPy is imported
    subprocess.run([sys.executable, "-c", THROUGH_SCIPY], env=environment, check=True, timeout=120)
