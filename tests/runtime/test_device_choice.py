"""Finding, ranking and naming devices, with fake backends and with one from an entry point."""

import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import anygpu as ag
from anygpu._runtime import discovery
from anygpu._runtime.discovery import get_device, skipped_backends
from anygpu.backend import Adapter, Capabilities, DeviceError, Kind


def adapter(description, kind, layered=False):
    return Adapter(description, "1", kind, lambda _: pytest.fail("opened"), layered=layered)


@pytest.fixture
def install(monkeypatch):
    """Replaces the backends. Each is a list of adapters, or a function that gives one."""
    for table in ("_found", "_skipped", "_by_name", "_BUILT_IN"):
        monkeypatch.setattr(discovery, table, {})
    monkeypatch.delenv("ANYGPU_DEVICE", raising=False)

    def add(**backends):
        for name, found in backends.items():
            module = SimpleNamespace(adapters=found if callable(found) else found.copy)
            monkeypatch.setitem(sys.modules, f"fake_{name}", module)
            discovery._BUILT_IN[name] = f"fake_{name}"

    return add


def test_kind_decides_the_rank_and_not_order(install):
    install(
        a=[adapter("llvmpipe", Kind.SOFTWARE), adapter("integrated", Kind.INTEGRATED)],
        cpu=[adapter("processor", Kind.CPU)],
        b=[adapter("layered card", Kind.DISCRETE, True), adapter("card", Kind.DISCRETE)],
    )
    assert [(d.name, d.adapter.description) for d in ag.devices()] == [
        ("b:0", "card"),
        ("b:1", "layered card"),
        ("a:0", "integrated"),
        ("cpu", "processor"),
        ("a:1", "llvmpipe"),
    ]
    assert get_device() is get_device("b") is get_device("b:0")
    assert get_device("b:1").adapter.layered


def test_the_cpu_beats_a_software_driver_which_warns(install):
    install(a=[adapter("llvmpipe", Kind.SOFTWARE)], cpu=[adapter("processor", Kind.CPU)])
    assert get_device().name == "cpu"
    with pytest.warns(UserWarning, match=r"software driver \(llvmpipe\)"):
        get_device("a")


def test_a_discrete_card_spares_loading_other_drivers(install):
    install(a=[adapter("card", Kind.DISCRETE)], b=lambda: pytest.fail("probed"))
    assert get_device().name == "a:0"


def test_the_environment_chooses_the_default(install, monkeypatch):
    install(a=[adapter("card", Kind.DISCRETE)], cpu=[adapter("processor", Kind.CPU)])
    monkeypatch.setenv("ANYGPU_DEVICE", "cpu")
    assert get_device().name == "cpu"


def broken():
    raise OSError("libfake.so is missing")


def test_a_dead_backend_is_skipped_with_its_reason(install):
    install(dead=broken, bare=[], cpu=[adapter("processor", Kind.CPU)])
    assert get_device().name == "cpu"
    assert skipped_backends() == {"dead": "libfake.so is missing", "bare": "it found no device"}


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("dead", "'dead' is not available: libfake.so is missing"),
        ("cuda", "unknown device 'cuda'; there are a:0"),
        ("a 0", "unknown device"),
        ("a:1", "there is no device 'a:1', only a:0"),
        ("a+turbo", "no option 'turbo', only .*floor"),
    ],
)
def test_an_absent_device_is_never_replaced(install, name, message):
    install(dead=broken, a=[adapter("card", Kind.DISCRETE)])
    with pytest.raises(DeviceError, match=message):
        get_device(name)


def test_no_device_at_all(install):
    install(dead=broken)
    with pytest.raises(DeviceError, match="no device: dead: libfake"):
        get_device()


def test_a_device_is_one_object_however_it_is_spelled():
    assert get_device("cpu+floor+checked") is get_device("cpu:0+checked+floor")


def test_the_floor_is_the_floor():
    found, floor = get_device("cpu+floor").capabilities, Capabilities()
    assert (found.max_binding, found.max_groups) == (128 << 20, (65535,) * 3)
    assert {**vars(found.target), "native_exp": True, "calls": False} == vars(floor.target)
    assert ag.asarray([1], device="cpu+floor").dtype == ag.int64


def test_importing_touches_no_driver():
    heavy = ("anygpu._backends", "llvmlite", "wgpu", "pyopencl", "rich", "typer", "torch")
    code = f"import sys, anygpu; print([m for m in sys.modules if m.startswith({heavy})])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_another_package_adds_a_backend(install, tmp_path, monkeypatch):
    shutil.copy(Path(__file__).with_name("interpreting_backend.py"), tmp_path / "anygpu_toy.py")
    metadata = tmp_path / "anygpu_toy-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: anygpu-toy\nVersion: 1\n")
    entries = "[anygpu.backends]\ntoy = anygpu_toy\nhalf = anygpu_not_installed\n"
    (metadata / "entry_points.txt").write_text(entries)
    monkeypatch.syspath_prepend(tmp_path)
    assert [device.name for device in ag.devices()] == ["toy:0"]
    assert "anygpu_not_installed" in skipped_backends()["half"]

    def formula(x, y):
        return x * 2 + y

    x, y = np.random.default_rng(0).standard_normal((2, 3, 12), np.float32)
    for function in (formula, ag.jit(formula)):
        result = function(ag.asarray(x, device="toy:0"), ag.asarray(y, device="toy:0"))
        np.testing.assert_array_equal(result, formula(x, y))
