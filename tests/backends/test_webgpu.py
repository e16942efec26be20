"""The WebGPU backend: shared bindings, the WGSL that it emits, and wgpu's ways of failing."""

import itertools
import os
import re
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
from driver_commands import BYTES, find_device, load_step, open_driver, read_words, zeroed_spans

import anygpu as ag
from anygpu import lang
from anygpu._runtime.backend import Span
from anygpu._runtime.launcher import Kernel
from anygpu.lang import Buffer, Const, f16, f32, global_id, i32, u32, unroll

pytestmark = pytest.mark.default_float32
PLAIN = "webgpu+no-f16+no-immediates+no-int64+whole-vectors"

kernel = partial(ag.kernel, checked=False)


@pytest.fixture(params=["webgpu", PLAIN])
def webgpu(request):
    return find_device(request.param)


@pytest.fixture(scope="module")
def driver():
    return open_driver("webgpu")


def on(device, *values):
    return [ag.asarray(each, device=device) for each in values]


def test_merged_bindings_cover_their_spans_and_do_not_overlap(driver):
    from anygpu._backends.webgpu._program import merge

    rng, allocations = np.random.default_rng(0), [object(), object()]
    for _ in range(500):
        places = rng.integers([0, 0, 1], [2, 30, 8], (rng.integers(1, 9), 3)).tolist()
        spans = [Span(allocations[which], 16 * start, 16 * size) for which, start, size in places]
        sharing, bound = merge(spans, 1 << 20)
        assert list(dict.fromkeys(sharing)) == list(range(len(bound)))
        for (allocation, start, size), number in zip(spans, sharing, strict=True):
            home = bound[number]
            assert home.allocation is allocation
            assert home.offset <= start and start + size <= home.offset + home.size
        for a, b in itertools.combinations(bound, 2):
            assert a.allocation is not b.allocation or not -b.size < b.offset - a.offset < a.size
        assert max(span.size for span in merge(spans, 128)[1]) <= 128


def test_spans_too_large_to_merge_stay_apart(driver):
    limit = driver.capabilities.max_binding
    if limit > 1 << 28:
        pytest.skip("a binding on this device is too large to fill in a test")
    allocation = driver.allocate(limit + BYTES)
    out, x = Span(allocation, 0, limit), Span(allocation, BYTES, limit)
    driver.upload(x._replace(size=BYTES), np.ones(BYTES // 4, "uint32").view("uint8"))
    driver.dispatch(load_step(driver)(out, x, 2))
    assert np.all(read_words(driver, [out._replace(size=BYTES)]) == 5)
    driver.free(allocation)


def add_runs(out: Buffer, a: Buffer, b: Buffer, count: i32, n: Const[int]):
    i = global_id()
    if i < count:
        out.store(i * n, a.load(i * n, n) + b.load(i * n, n))


@pytest.mark.parametrize(("dtype", "n"), [("float32", 4), ("float16", 1), ("uint8", 1)])
def test_views_of_one_array_need_few_pipelines(webgpu, dtype, n):
    adding, rng = Kernel(add_runs), np.random.default_rng(0)
    expected = rng.integers(0, 3, 4000 * n).astype(dtype)
    (x,) = on(webgpu, expected)
    for _ in range(8):
        # The views overlap, though the parts that are used do not, or else are the same.
        starts = (rng.permutation(30)[:2] * 100 + rng.integers(0, 50, 2)) * n
        out, b = (slice(start, None) for start in starts)
        command = adding(x[out], x[out], x[b], 50, n, threads=50, workgroup=64)
        webgpu._run(command)
        expected[out][: 50 * n] += expected[b][: 50 * n]
        fresh = on(webgpu, expected, expected, expected)
        webgpu._run(adding(*fresh, 50, n, threads=50, workgroup=64))
    np.testing.assert_array_equal(x, expected)
    assert set(command.program.handle.variants) == {(0, 0, 0), (0, 1, 2)}


def sum_and_mark(out: Buffer[f32], x: Buffer[f32]):
    i = global_id()
    total = lang.f32x4(x[0])
    for k in unroll(3):
        total += x.load(12 * i + 4 * k, 4)
    out.store(4 * i, total)
    if i == 0:
        out[out.size - 1] = -1.0


def test_wide_accesses_stay_wide_unless_a_narrow_store_would_race(webgpu):
    values = np.arange(1, 64 * 12 + 1, dtype="float32")
    out, x = on(webgpu, np.zeros(257, "float32"), values)
    command = Kernel(sum_and_mark)(out, x, groups=1, workgroup=64)
    webgpu._run(command)
    np.testing.assert_array_equal(out, [*(values.reshape(64, 3, 4).sum(1) + 1).ravel(), -1])
    wgsl = command.program.handle._wgsl.decode()
    whole = "whole-vectors" in webgpu._options or "on Vulkan" not in webgpu.adapter.driver
    items = re.findall(r"binding\d: array<(.*)>;", wgsl)
    assert items == ["u32" if whole else "vec4<u32>", "vec4<u32>"]
    assert len(re.findall(r"= binding1\[[^\]]*\];", wgsl)) == 3


@kernel
def mix_halves(words: Buffer[u32], seen: Buffer[f32], stores: Const[bool]):
    i = global_id()
    seen[i] = words.view(f16)[8 + i] + f32(sum(words.load(0, 4)))
    if stores:
        words.view(f16)[8 + i] = f32(i)


@pytest.mark.parametrize("stores", [False, True])
def test_single_halves_in_a_buffer_of_words(webgpu, stores):
    halves = np.arange(64, dtype="float16") / 4
    data = np.concatenate([np.uint32([1, 2, 3, 4]), halves.view("uint32")])
    words, seen = on(webgpu, data, np.zeros(64, "float32"))
    mix_halves(words, seen, stores, groups=1, workgroup=64)
    np.testing.assert_array_equal(seen, halves + 10)
    after = np.asarray(words)[4:].view("float16")
    np.testing.assert_array_equal(after, np.arange(64) if stores else halves)


@kernel
def both_extremes(cells: Buffer[i32]):
    value = global_id() - 20
    lang.atomic_min(cells, 0, value)
    lang.atomic_max(cells.view(u32), 1, u32(value * 2))


def test_signed_and_unsigned_extremes_share_a_binding(webgpu):
    (cells,) = on(webgpu, np.zeros(2, "int32"))
    both_extremes(cells, groups=2, workgroup=32)
    assert np.asarray(cells).tolist() == [-20, -2]


@kernel
def constants_only(out: Buffer[f32], words: Buffer[u32]):
    large = f32(3e38)
    out.store(0, (large * large, f32(1.0) / f32(0.0), lang.sqrt(f32(-1.0)), -f32(0.0)))
    words[0] = lang.pack_halves(1e9, 1.0)
    words[1] = lang.mul_high(words[1], 0xFFFFFFFF)


def test_constant_expressions_that_wgsl_would_refuse(webgpu):
    out, words = on(webgpu, np.zeros(4, "float32"), np.uint32([0, 0xFFFFFFFF]))
    constants_only(out, words, threads=1, workgroup=1)
    np.testing.assert_array_equal(out, [np.inf, np.inf, np.nan, 0])
    assert np.asarray(words).tolist() == [0x3C007C00, 0xFFFFFFFE]


def test_a_difference_is_hidden_before_a_product_is_taken_from_it(webgpu):
    """Software drivers do not reorder these, so only the text shows it."""

    def distance(x: Buffer[f32]):
        x[0] = (x[0] - x[1]) - x[2] * x[3]

    command = Kernel(distance)(*on(webgpu, np.ones(4, "float32")), threads=1)
    wgsl = command.program.handle._wgsl.decode()
    inner = re.search(r"let (v\d+) = \(v\d+ - v\d+\)", wgsl)[1]
    assert re.search(rf"\({inner}\) \^ u32\(parameters.zero\)\) - v\d+", wgsl)


def test_a_comparison_does_not_show_what_it_chooses_between(webgpu):
    """NVIDIA's driver would take its own maximum, which drops a NaN."""

    def larger(x: Buffer[f32]):
        a, b = x[0], x[1]
        x[0] = b if a < b else a

    command = Kernel(larger)(*on(webgpu, np.ones(2, "float32")), threads=1)
    assert re.search(r"\^ u32\(parameters.zero\)\) < v\d+", command.program.handle._wgsl.decode())


def test_a_replay_makes_no_bind_group_and_is_one_submission(driver, monkeypatch):
    step, (x, y) = load_step(driver, 100), zeroed_spans(driver, 2)
    recording = driver.record([step(x, x, 1)])
    driver.synchronize()
    monkeypatch.setattr(driver._device, "bind_group", None)
    before = driver.submissions
    for n in range(5):
        driver.upload(x, np.full(BYTES // 4, n, "uint32").view("uint8"))
        driver.replay(recording)
        driver.copy(y, x)
        recording.encode_ahead()
        assert np.all(read_words(driver, [y]) == 3 * n + 100)
    assert driver.submissions == before + 5
    driver.discard(recording)


def test_invalid_commands_raise_and_leave_the_device_usable(driver):
    step, (x,), (freed,) = load_step(driver), zeroed_spans(driver, 1), zeroed_spans(driver, 1)
    recording = driver.record([step(x, freed, 1)])
    recording.encode_ahead()
    driver.free(freed.allocation)
    broken = driver.load(step(x, x, 1).program._kernel, b"fn {")
    driver.dispatch(step(x, x, 7))
    for mistake in [
        lambda: driver.replay(recording),
        lambda: driver.dispatch(step(x, freed, 1)),
        lambda: driver.dispatch(step(x._replace(offset=BYTES), x, 1)),
        lambda: driver.dispatch(
            step(x._replace(size=16), Span(x[0], 128, 16), 1)._replace(program=broken)
        ),
        lambda: driver.download([x._replace(size=2 * BYTES)]),
        lambda: driver.copy(x._replace(size=6), x._replace(offset=8, size=6)),
        lambda: load_step(driver, 5000),
    ]:
        with pytest.raises(ag.DeviceError):
            mistake()
    assert np.all(read_words(driver, [x]) == 7)


def run_script(script, **environment):
    command = [sys.executable, "-W", "ignore", "-c", script]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.mark.skipif(sys.platform != "linux", reason="it limits the address space")
def test_the_device_works_after_the_driver_runs_out_of_memory():
    script = """
import os, resource, sys, numpy, anygpu as ag
os.environ.pop("VK_DRIVER_FILES", None)
old = [d for d in ag.devices() if "wgpu on Vulkan, llvmpipe Mesa 22" in d.adapter.driver]
x = ag.ones(100, device=old[0]) if old else sys.exit(print("absent"))
numpy.asarray(x + x)
pages = int(open("/proc/self/statm").read().split()[0])
resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + (600 << 20), -1))
try:
    ag.empty(300 << 20, device=x.device)._storage.span
except MemoryError:
    print(numpy.asarray(x + x).sum())
"""
    if (answer := run_script(script)) == "absent":
        pytest.skip("it needs llvmpipe 22; later ones report success when they get no memory")
    assert answer == "200.0"


@pytest.mark.parametrize("action", ["x + x", "fast(x)", "ag.asarray([1.0])", "x"])
def test_a_lost_device_raises(driver, action):
    script = f"""
import numpy, anygpu as ag
from anygpu._backends.webgpu._native import lib
from anygpu._errors import DeviceLostError
x, fast = ag.ones(100), ag.jit(lambda x: x * x)
numpy.asarray(fast(fast(x + x)))
with x.device._locked as driver:
    lib.wgpuDeviceDestroy(driver._device.handle)
for _ in range(2):
    try:
        numpy.asarray({action})
    except DeviceLostError:
        print("lost", end=" ")
"""
    assert run_script(script, ANYGPU_DEVICE="webgpu") == "lost lost"


def test_ctrl_c_in_a_callback_is_raised_and_loses_nothing(driver, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    device, (x,) = driver._device, zeroed_spans(driver, 1)
    driver.dispatch(load_step(driver)(x, x, 9))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        callback = device._callback("WGPUBufferMapCallback", interrupt)
        patch.setattr(device.when_mapped, "callback", callback)
        read_words(driver, [x])
    assert np.all(read_words(driver, [x]) == 9)


@pytest.mark.parametrize("bits", [128, 512])
def test_the_subgroup_width_is_measured(bits):
    device = find_device("webgpu")
    if not device.adapter.description.startswith("llvmpipe") or not device.target.subgroup_size:
        pytest.skip("only llvmpipe has subgroups whose width can be chosen")
    script = "import anygpu as ag; print(ag.empty(1, device='webgpu').device.target.subgroup_size)"
    # An old llvmpipe would take the code for another width from its cache.
    settings = {"LP_NATIVE_VECTOR_WIDTH": str(bits), "MESA_SHADER_CACHE_DISABLE": "true"}
    assert run_script(script, **settings) == str(bits // 32)


def test_metal_gets_workgroups_that_any_kernel_can_fill(driver):
    from anygpu._backends.webgpu import _surveys
    from anygpu._backends.webgpu._survey import Survey

    survey = Survey(_surveys()[0].handle)
    survey.limits.maxComputeInvocationsPerWorkgroup = survey.limits.maxComputeWorkgroupSizeX = 1024
    for survey.api, most in [("Vulkan", 1024), ("Metal", 256)]:
        assert survey.capabilities(frozenset()).target.max_workgroup == most
