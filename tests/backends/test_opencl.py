"""The OpenCL backend: binaries, recordings, failures, discovery, and the code for NVIDIA."""

import glob
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from driver_commands import find_device, load_step, open_driver, read_words, zeroed_spans

import anygpu as ag
from anygpu import lang, nn
from anygpu._backends.opencl._emitter import emit
from anygpu._backends.opencl._expressions import Dialect
from anygpu._errors import DeviceLostError
from anygpu._runtime.backend import Kind
from anygpu.lang import Buffer, f16, f32, global_id, i32, u32, unroll
from anygpu.lang._function import Function
from anygpu.lang._ir import Type
from anygpu.lang._target import Target
from anygpu.nn._linear import gemm


@pytest.fixture(scope="module")
def driver():
    return open_driver("opencl")


def test_a_cpu_implementation_ranks_as_software(driver):
    from anygpu._backends.opencl._loader import cl

    is_cpu = bool(driver._queue.device.type & cl.device_type.CPU)
    assert (find_device("opencl").adapter.kind is Kind.SOFTWARE) == is_cpu


@pytest.mark.parametrize("lacking", ["ROUND_TO_NEAREST", "INF_NAN"])
def test_a_device_without_ieee_floats_is_refused(driver, lacking):
    from anygpu._backends.opencl._loader import cl
    from anygpu._backends.opencl._survey import Survey

    real = driver._queue.device

    class Embedded:
        single_fp_config = real.single_fp_config & ~getattr(cl.device_fp_config, lacking)

        def __getattr__(self, name):
            return getattr(real, name)

    assert Survey(real).refusal() is None
    assert "round floats to nearest" in Survey(Embedded()).refusal()


@pytest.mark.parametrize("damaged", [False, True])
def test_a_binary_loads_in_another_context_and_a_refused_one_is_rebuilt(driver, damaged):
    other, binaries, builds = open_driver("opencl"), [], []
    from_source = other._compiler._from_source
    other._compiler._from_source = lambda kernel: builds.append(kernel) or from_source(kernel)

    def translate(kernel):
        binaries.append(driver.translate(kernel))
        return b"not a binary" * 9 if damaged else binaries[0]

    other.translate = translate
    (x,) = zeroed_spans(other, 1)
    other.dispatch(load_step(other)(x, x, 5))
    assert np.all(read_words(other, [x]) == 5)
    assert len(builds) == damaged


def test_a_replay_sets_no_argument_and_eager_launches_leave_it_alone(monkeypatch):
    driver = open_driver("opencl+no-int64")
    step, (x, y) = load_step(driver), zeroed_spans(driver, 2)
    recording = driver.record([step(x, x, 1), step(y, x, 2)])
    driver.dispatch(step(x, x, 10))
    monkeypatch.setattr(type(step(x, x, 0).program), "set_arguments", None)
    driver.replay(recording)
    driver.replay(recording)
    assert read_words(driver, [x, y])[:, 0].tolist() == [94, 284]


def test_a_kernel_past_its_own_workgroup_limit_is_refused(driver):
    from anygpu.lang import _ir as ir

    kernel = ir.Kernel("wide", 64)
    binary = driver.translate(kernel)
    kernel.workgroup = 1 << 20
    with pytest.raises(ag.DeviceError, match=r"kernel wide .* at most \d+ invocations"):
        driver.load(kernel, binary)


@pytest.mark.parametrize(
    ("code", "queue_fails", "error"),
    [(-4, False, MemoryError), (-54, False, ag.DeviceError), (-5, True, DeviceLostError)],
)
def test_a_failed_launch_names_its_kernel(driver, monkeypatch, code, queue_fails, error):
    from anygpu._backends.opencl._loader import cl

    class DeadQueue:
        def finish(self):
            cl.Buffer(driver._context, cl.mem_flags.READ_WRITE, 0)  # any of pyopencl's errors

    step, (x,) = load_step(driver), zeroed_spans(driver, 1)
    with monkeypatch.context() as patch, pytest.raises(error, match="kernel step") as caught:
        patch.setattr(driver, "_enqueue", lambda *_: code)
        patch.setattr(driver, "_queue", DeadQueue() if queue_fails else driver._queue)
        driver.dispatch(step(x, x, 1))
    assert type(caught.value) is error
    driver.dispatch(step(x, x, 2))
    assert np.all(read_words(driver, [x]) == 2)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the system's loader is used")
def test_drivers_missing_from_the_systems_list_are_added(driver, tmp_path, monkeypatch):
    from anygpu._backends.opencl import _loader

    system, local = tmp_path / "system", tmp_path / "etc/OpenCL/vendors"
    for folder, names in [(system, ["libone.so"]), (local, ["libone.so", "libtwo.so"])]:
        folder.mkdir(parents=True)
        for name in names:
            (folder / f"{name}.icd").write_text(name + "\n")
    monkeypatch.setattr(_loader, "_SYSTEM_VENDORS", system)
    monkeypatch.setattr(_loader, "_NVIDIA_MODULE", tmp_path)
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    for name in ("OCL_ICD_VENDORS", "OCL_ICD_FILENAMES"):
        monkeypatch.delenv(name, raising=False)
    assert _loader.overlooked_drivers() == ["libtwo.so", "libnvidia-opencl.so.1"]
    (system / "nvidia.icd").write_text("/usr/lib/libnvidia-opencl.so.1")
    assert _loader.overlooked_drivers() == ["libtwo.so"]
    monkeypatch.setenv("OCL_ICD_VENDORS", str(system))
    assert _loader.overlooked_drivers() == []


def uses_all_extensions(out: Buffer[f16], words: Buffer[u32], start: i32):
    i, total = global_id(), 0
    for k in unroll(3):
        total = lang.dot_bytes(words.load(start + 4 * (i + 32 * k), 4), lang.u32x4(u32(i)), total)
    for value in (total, u32(total), f32(total) + out[i]):
        for operation in (lang.subgroup_sum, lang.subgroup_min, lang.subgroup_max):
            value = operation(value)
        value = lang.subgroup_shuffle(lang.subgroup_prefix_sum(value), start)
        out[i] += f32(lang.subgroup_shuffle_xor(value, 3))


def through_clang(dialect, options):
    clang = shutil.which("clang") or max(glob.glob("/usr/bin/clang-[0-9]*"), default=None)  # noqa: PTH207
    if clang is None:
        pytest.skip("clang is not installed")
    target = replace(Target(), subgroup_size=32, int8_dot=True, binding_alignment=1)
    target = replace(target, narrow=frozenset({Type.U8, Type.U16, Type.F16}))
    arguments = (*(ag.empty(1, dtype=dtype, device="cpu") for dtype in ("float16", "uint32")), 0)
    kernel = Function(uses_all_extensions, False).specialize(arguments, target, (64, 1, 1)).kernel
    command = [clang, *f"-x cl {options} -O2 -Werror -S -o - -".split()]
    done = subprocess.run(command, input=emit(kernel, dialect), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_code_for_intel_compiles_and_numbers_invocations_by_subgroup():
    options = "-cl-std=CL3.0 -target spir64 -emit-llvm -cl-no-stdinc -include opencl-c.h"
    code = through_clang(Dialect(int64=True, float16=True, int8_dot=True), options)
    for name in ("intel_reqd_sub_group_size", "dot_4x8packed_ss_int", "get_sub_group_local_id"):
        assert name in code
    assert "get_local_id" not in code


def test_the_code_for_nvidia_compiles_to_the_intended_instructions():
    options = "-cl-std=CL1.2 -target nvptx64-nvidia-nvcl -march=sm_70"
    code = through_clang(Dialect(int64=True, fused=True, ptx=True), options)
    for instruction, count in [("dp4a", 12), ("bfly", 48), ("up", 15), ("idx", 3)]:
        assert len(re.findall(rf"\b{instruction}\.[sb]32", code)) == count
    wide_loads = re.findall(r"ld\.global\.v4\.u32.*\[(%rd\d+)\+?(\d*)\]", code)
    assert [offset for _, offset in wide_loads] == ["", "512", "1024"]
    assert len({register for register, _ in wide_loads}) == 1


def test_a_bound_holds_after_an_early_return(monkeypatch):
    """With this tile PoCL 3.1 dropped the epilogue's bound, and so overwrote the next row."""
    offers = gemm.offers
    monkeypatch.setattr(
        gemm, "offers", lambda *given: [x for x in offers(*given) if x.inner.tile[:2] == (16, 128)]
    )
    random, device = np.random.default_rng(0), find_device("opencl")
    x, weight = random.random((45, 4, 37), "f"), random.random((5, 37, 96), "f")
    ids = random.integers(0, 5, (45, 4), "i4")
    arrays = [ag.asarray(host, device=device) for host in (x, weight, ids)]
    found = nn.matmul_id(arrays[0], arrays[1].mT, arrays[2])
    np.testing.assert_allclose(found, np.einsum("tsk,tsko->tso", x, weight[ids]), rtol=1e-5)
