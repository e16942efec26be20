"""Finding the loader and choosing memory, for hardware that the tests may not have."""

import os
import subprocess
import sys
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import pytest

import anygpu as ag
from anygpu._backends import vulkan
from anygpu._backends.vulkan import _bindings as vk
from anygpu._backends.vulkan import _loader
from anygpu._backends.vulkan._device import Purpose, rank_memory_types
from anygpu._backends.vulkan._plan import Plan, choose_heaps
from anygpu._backends.vulkan._spirv import Mode
from anygpu._backends.vulkan._survey import Survey
from anygpu._runtime.backend import Kind
from anygpu._runtime.profiles import AMD, INTEL, QUALCOMM, Chip, profile_of

LOCAL, MAPPABLE, CACHED = 1, 2 | 4, 8
# A card (heap 0), system memory (1), and the host's small window onto the card (2).
DISCRETE = {
    0: (0, 1),
    1: (LOCAL | MAPPABLE, 2),
    2: (LOCAL | MAPPABLE, 0),
    3: (LOCAL, 0),
    4: (MAPPABLE, 1),
    5: (MAPPABLE | CACHED, 1),
}


def test_bindings_are_current():
    pytest.importorskip("vulkan_object")
    script = Path(__file__).parents[2] / "scripts/generate_vulkan_bindings.py"
    subprocess.run([sys.executable, script, "--check"], check=True)


def test_memory_types_on_a_discrete_card():
    ranked = {purpose: rank_memory_types(DISCRETE, [0], purpose) for purpose in Purpose}
    assert ranked[Purpose.ARRAYS] == [3, 2]
    assert ranked[Purpose.UPLOADS][:2] == [4, 5]
    assert ranked[Purpose.DOWNLOADS][:2] == [5, 4]
    assert ranked[Purpose.PARAMETERS] == [1, 2, 4, 5]


@pytest.mark.parametrize("purpose", Purpose)
def test_unified_memory_serves_every_purpose(purpose):
    assert rank_memory_types({0: (LOCAL | MAPPABLE, 0)}, [0], purpose) == [0]


def test_only_an_integrated_gpu_uses_every_heap():
    sizes = [512 << 20, 16 << 30, 256 << 20]
    assert choose_heaps(DISCRETE, sizes, Kind.DISCRETE) == [0]
    assert choose_heaps(DISCRETE, sizes, Kind.INTEGRATED) == [1, 0, 2]
    assert rank_memory_types(DISCRETE, [1, 0, 2], Purpose.ARRAYS) == [0, 4, 5, 3, 2, 1]
    for local_size in (16 << 30, 96 << 30):
        assert choose_heaps(DISCRETE, [local_size, *sizes[1:]], Kind.INTEGRATED) == [0, 1, 2]


@pytest.mark.parametrize(
    ("independence", "offered", "used"),
    [
        (vk.SHADER_FLOAT_CONTROLS_INDEPENDENCE_ALL, (16, 32, 64), (16,)),
        (vk.SHADER_FLOAT_CONTROLS_INDEPENDENCE_ALL, (32, 64), ()),
        (vk.SHADER_FLOAT_CONTROLS_INDEPENDENCE_32_BIT_ONLY, (16, 32, 64), (16, 64)),
        (vk.SHADER_FLOAT_CONTROLS_INDEPENDENCE_32_BIT_ONLY, (32, 64), ()),
        (vk.SHADER_FLOAT_CONTROLS_INDEPENDENCE_32_BIT_ONLY, (16, 32), ()),
    ],
)
def test_float_modes_are_alike_for_widths_that_must_agree(independence, offered, used):
    controls = vk.PhysicalDeviceFloatControlsProperties(
        denormBehaviorIndependence=independence,
        roundingModeIndependence=independence,
        **{f"shaderDenormPreserveFloat{width}": True for width in offered},
        **{f"shaderRoundingModeRTEFloat{width}": True for width in offered},
    )
    survey = SimpleNamespace(query_properties=lambda _: controls, extensions_for=lambda _: set())
    modes = Plan._float_modes(SimpleNamespace(survey=survey, extensions=set()))
    assert set(modes) == set(product((Mode.ROUNDING_MODE_RTE, Mode.DENORM_PRESERVE), used))


@pytest.mark.parametrize(
    ("vendor", "narrowest", "widest", "pins", "width"),
    [
        (AMD, 32, 64, True, 32),  # RDNA
        (AMD, 64, 64, False, 64),  # GCN
        (INTEL, 8, 32, True, 8),
        (INTEL, 16, 32, True, 16),
        (QUALCOMM, 64, 128, True, 64),
        (0, 16, 16, True, 16),  # Mali
        (0, 4, 32, False, 0),  # a width that varies and cannot be pinned is of no use
    ],
)
def test_subgroups_have_one_known_width_or_are_not_used(vendor, narrowest, widest, pins, width):
    offered = vk.PhysicalDeviceSubgroupProperties(
        supportedStages=vk.SHADER_STAGE_COMPUTE_BIT, supportedOperations=0xFF
    )
    survey = SimpleNamespace(query_properties=lambda _: offered, is_subset=False)
    plan = SimpleNamespace(survey=survey, pins_subgroups=pins, _enable=lambda *_: True)
    plan.profile = profile_of(Chip(vendor, "", narrowest_subgroup=narrowest))
    control = SimpleNamespace(minSubgroupSize=narrowest, maxSubgroupSize=widest)
    assert Plan._subgroup_size(plan, control) == width


def test_a_missing_loader_is_named(monkeypatch):
    monkeypatch.setattr(_loader, "_LIBRARIES", ["libabsent-vulkan.so"])
    with pytest.raises(ag.DeviceError, match=r"loader is not installed.*libabsent-vulkan"):
        _loader.Instance()


def test_import_loads_no_driver_and_a_missing_driver_is_an_error(tmp_path):
    program = (
        "from anygpu._backends import vulkan\n"
        "print(vulkan.instance.cache_info().misses)\n"
        "vulkan.adapters()"
    )
    absent = dict.fromkeys(["VK_DRIVER_FILES", "VK_ICD_FILENAMES"], str(tmp_path / "absent.json"))
    finished = subprocess.run(
        [sys.executable, "-c", program], env=os.environ | absent, capture_output=True, text=True
    )
    assert finished.stdout == "0\n"
    assert "DeviceError: " in finished.stderr.splitlines()[-1]
    assert "installed" in finished.stderr.splitlines()[-1]


def test_a_device_with_few_storage_buffers_is_refused(monkeypatch):
    try:
        vulkan.adapters()
    except ag.DeviceError as error:
        pytest.skip(str(error))

    def weakened(handle):
        survey = Survey(handle)
        survey.limits.maxPerStageDescriptorStorageBuffers = 4
        return survey

    monkeypatch.setattr(vulkan, "Survey", weakened)
    with pytest.raises(ag.DeviceError, match="binds 4 storage buffers, and 8 are needed"):
        vulkan.adapters()
