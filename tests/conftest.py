"""The `device` fixture: each test that takes it runs on every configured device.

`ANYGPU_TEST_DEVICES` lists them, separated by commas, and then an absent one is a failure.
Otherwise everything runs on the CPU, and tests marked `smoke` also on each driver that is found.
"""

import os

import pytest

import anygpu as ag
from anygpu._runtime.discovery import get_device

REQUIRED = [name for name in os.environ.get("ANYGPU_TEST_DEVICES", "").split(",") if name]
DRIVERS = ["vulkan", "webgpu", "opencl"]


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        smoke = metafunc.definition.get_closest_marker("smoke")
        metafunc.parametrize(
            "device", REQUIRED or ["cpu", *(DRIVERS if smoke else [])], indirect=True
        )


@pytest.fixture
def device(request):
    try:
        return get_device(request.param)
    except ag.DeviceError as error:
        if REQUIRED:
            raise
        pytest.skip(str(error))
