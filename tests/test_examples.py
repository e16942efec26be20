"""Each program in examples/ checks its own result. Here they run at a small size."""

import runpy
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SIZES = {
    "fit_oscillator": 300,
    "heat_stencil": 70,
    "k_means": 2000,
    "n_body": 100,
    "option_pricing": 4000,
    "train_network": 32,
    "tutorial": 128,
}
# classify.py needs PyTorch, and runs with its tests.
PROGRAMS = [path for path in sorted(ROOT.glob("examples/*.py")) if path.stem != "classify"]


@pytest.mark.parametrize("path", PROGRAMS, ids=lambda path: path.stem)
def test_example_passes_its_own_check(path, device, monkeypatch, capsys):
    monkeypatch.setenv("ANYGPU_DEVICE", device.name)
    monkeypatch.setattr(sys, "argv", [str(path), str(SIZES[path.stem])])
    runpy.run_path(str(path), run_name="__main__")
    assert f" on {device}" in capsys.readouterr().out
