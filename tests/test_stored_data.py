"""What a release stored still opens. Files in stored/ are never written again."""

import pickle
from pathlib import Path

import numpy as np

import anygpu as ag

STORED = Path(__file__).with_name("stored")


def test_pickles_of_the_first_release():
    saved = pickle.loads((STORED / "first_release.pickle").read_bytes())
    assert (saved["array"].tolist(), saved["array"].dtype) == ([[0, 3], [1, 4], [2, 5]], ag.float32)
    assert (saved["bfloat16"].tolist(), saved["bfloat16"].dtype) == ([1.5, -2], ag.bfloat16)
    assert saved["packed"].dequantize().tolist() == [(np.arange(-16, 16) / 2).tolist()]
    assert saved["device"] == saved["array"].device == ag.ones(1, device="cpu").device
    assert saved["generator"].integers(1000, size=4).tolist() == [580, 784, 784, 379]
