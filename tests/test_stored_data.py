"""What a release stored still opens. Files in stored/ are never written again."""

import pickle
from pathlib import Path

import numpy as np
import pytest

import anygpu as ag

STORED = Path(__file__).with_name("stored")


def test_pickles_of_the_first_release():
    saved = pickle.loads((STORED / "first_release.pickle").read_bytes())
    assert (saved["array"].tolist(), saved["array"].dtype) == ([[0, 3], [1, 4], [2, 5]], ag.float32)
    assert (saved["bfloat16"].tolist(), saved["bfloat16"].dtype) == ([1.5, -2], ag.bfloat16)
    assert saved["packed"].dequantize().tolist() == [(np.arange(-16, 16) / 2).tolist()]
    assert saved["device"] == saved["array"].device == ag.ones(1, device="cpu").device
    assert saved["generator"].integers(1000, size=4).tolist() == [580, 784, 784, 379]


@pytest.mark.default_float32
def test_with_default_float32_a_stored_generator_draws_what_it_did():
    generator = pickle.loads((STORED / "first_release.pickle").read_bytes())["generator"]
    assert generator.random(2).tolist() == [0.5809862017631531, 0.7841630578041077]
    assert generator.normal(1, 2, 2).tolist() == pytest.approx([3.6318219, 0.8223456], rel=1e-6)
