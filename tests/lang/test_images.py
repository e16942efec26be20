"""Images: their values, their refusals, and their life as an operator's scratch."""

import numpy as np
import pytest

import anygpu as ag
from anygpu import lang
from anygpu._core.image import DeviceImage
from anygpu._errors import KernelError
from anygpu._runtime.devices import Device
from anygpu.lang import Buffer, Image, f32, global_id, i32

pytestmark = [pytest.mark.smoke, pytest.mark.default_float32]


@pytest.fixture
def device(device):
    return device if device.target.images else pytest.skip(f"{device} has no images")


@ag.kernel
def fill(image: Image, x: Buffer[f32], shift: i32):
    column, row = global_id(0), global_id(1)
    if column < image.width and row < image.height:
        image.store(column + shift, row, x.load(4 * (row * image.width + column), 4))


@ag.kernel
def read(out: Buffer[f32], image: Image, margin: i32):
    column, row, width = global_id(0), global_id(1), image.width + 2 * margin
    if column < width and row < image.height + 2 * margin:
        out.store(4 * (row * width + column), image.load(column - margin, row - margin))


@ag.kernel
def double_transposed(out: Image, source: Image):
    column, row = global_id(0), global_id(1)
    if column < out.width and row < out.height:
        out.store(column, row, source.load(row, column) * 2.0)


def grid(image, margin=0):
    return {"threads": [side + 2 * margin for side in image.extent], "workgroup": (8, 4)}


def to_image(x):
    image = DeviceImage(x.shape[1], x.shape[0], x.device)
    fill(image, x, 0, **grid(image))
    return image


def to_array(image, device, margin=0):
    width, height = (side + 2 * margin for side in image.extent)
    out = ag.empty((height, width, 4), device=device)
    read(out, image, margin, **grid(image, margin))
    return out


def turned(image, device):
    out = DeviceImage(*image.extent[::-1], device)
    double_transposed(out, image, **grid(out))
    return out


def texels(seed=0, shape=(5, 19)):
    return np.random.default_rng(seed).integers(-99, 99, (*shape, 4)).astype("float32")


def test_texels_round_to_the_nearest_half_and_are_zeros_outside(device):
    values = np.random.default_rng(0).normal(size=(5, 19, 4)).astype("float32")
    values[0, :2] = [[np.inf, -np.inf, np.nan, 7e4], [65504, 1 + 2**-11, 1 + 3 * 2**-11, 3e-6]]
    image = to_image(ag.asarray(values, device=device))
    with np.errstate(over="ignore"):
        expected = np.pad(values.astype("float16"), [(2, 2), (2, 2), (0, 0)])
    np.testing.assert_array_equal(to_array(image, device, margin=2), expected.astype("float32"))


def four_turns(x):
    image = to_image(x)
    for _ in range(4):
        image = turned(image, x.device)
    return to_array(image, x.device) + x


def test_eager_scratch_is_reused(device):
    for seed in range(3):
        result = four_turns(ag.asarray(texels(seed), device=device))
        np.testing.assert_array_equal(result, 17 * texels(seed))
        if seed == 0:
            reserved = device._pool.reserved
    assert device._pool.reserved == reserved


def test_jit_shares_images_of_one_extent_and_orders_their_launches(device):
    fast = ag.jit(four_turns)
    for seed in range(3):
        np.testing.assert_array_equal(
            fast(ag.asarray(texels(seed), device=device)), 17 * texels(seed)
        )
    homes = [block for block in fast._last_plan._scratch.take() if block.extent]
    assert sorted(home.extent for home in homes) == [(5, 19), (19, 5)]
    (recording,) = fast._last_plan.recordings
    assert recording.barrier_count == recording.launch_count == 7


def test_jit_sees_changes_to_a_captured_image(device):
    image = to_image(ag.asarray(texels(0), device=device))
    fast = ag.jit(lambda: to_array(image, device))
    np.testing.assert_array_equal(fast(), texels(0))
    fill(image, ag.asarray(texels(1), device=device), 0, **grid(image))
    np.testing.assert_array_equal(fast(), texels(1))


def test_idle_images_make_room_and_a_shortage_is_a_memory_error(device):
    small = Device("small", device.adapter, device._options)
    small._pool.limit = 3 << 20
    first = DeviceImage(512, 512, small)
    assert first._storage.span.size == small._pool.reserved == 2 << 20
    with pytest.raises(MemoryError, match="an image needs 2 MiB"):
        _ = DeviceImage(256, 1024, small)._storage.span
    del first
    assert DeviceImage(256, 1024, small)._storage.span.size == small._pool.reserved == 2 << 20


def test_a_store_outside_is_skipped_and_reported(device):
    x = ag.asarray(texels(), device=device)
    image = to_image(x)
    fill(image, x, 1, **grid(image))
    with pytest.raises(IndexError):
        np.asarray(x)
    np.testing.assert_array_equal(to_array(image, device), texels()[:, [0, *range(18)]])


def test_mistakes_are_refused(device):
    image, x = DeviceImage(4, 4, device), ag.empty(64, device=device)

    def both(image: Image):
        image.store(0, 0, image.load(1, 1))

    def short(image: Image):
        image.store(0, 0, lang.f32x2(1.0))

    def between(image: Image):
        image.store(0.5, 0, lang.f32x4(1.0))

    for function, words in [
        (both, "cannot both load"),
        (short, "4 numbers"),
        (between, "integers"),
    ]:
        with pytest.raises(KernelError, match=words):
            ag.kernel(function)(image, threads=1)
    with pytest.raises(ValueError, match="one image both"):
        double_transposed(image, image, **grid(image))
    with pytest.raises(TypeError, match="expected an image, got Array"):
        fill(x, x, 0, threads=1)
    with pytest.raises(TypeError, match="expected an anygpu array"):
        fill(image, image, 0, threads=1)
    for extent in [(0, 1), (1, device.target.images + 1)]:
        with pytest.raises(ValueError, match="sides of 1 to"):
            DeviceImage(*extent, device)
    with pytest.raises(ag.DeviceError, match="has no images"):
        DeviceImage(1, 1, Device("floor", device.adapter, frozenset({"floor"})))
