"""Finding the loader and choosing memory, for hardware that the tests may not have."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import anygpu as ag
from anygpu._backends import vulkan
from anygpu._backends.vulkan import _loader
from anygpu._backends.vulkan._device import Purpose, rank_memory_types
from anygpu._backends.vulkan._survey import Survey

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
    ranked = {purpose: rank_memory_types(DISCRETE, 0, purpose) for purpose in Purpose}
    assert ranked[Purpose.ARRAYS] == [3, 2]
    assert ranked[Purpose.UPLOADS][:2] == [4, 5]
    assert ranked[Purpose.DOWNLOADS][:2] == [5, 4]
    assert ranked[Purpose.PARAMETERS] == [1, 2, 4, 5]


@pytest.mark.parametrize("purpose", Purpose)
def test_unified_memory_serves_every_purpose(purpose):
    assert rank_memory_types({0: (LOCAL | MAPPABLE, 0)}, 0, purpose) == [0]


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
