"""Registering changes PyTorch for good, so `test_eager_device.py` runs these in new processes."""

import os

import pytest

DEVICE = os.environ.get("ANYGPU_TEST_TORCH_DEVICE")
collect_ignore_glob = [] if DEVICE else ["*.py"]


@pytest.fixture(autouse=True)
def registered():
    import anygpu.torch

    anygpu.torch.register(DEVICE, strict=True)
