"""PyTorch's own samples: a seeded few operators, or all with ANYGPU_TEST_FULL."""

import os
import random
import re
from pathlib import Path

import pytest
from device_sweep import NAMES, judge

from anygpu.torch import register

PAGE = (Path(__file__).parents[3] / "docs" / "pytorch-device.md").read_text(encoding="utf-8")
LISTED = re.findall(r"`([\w.]+)`", PAGE[PAGE.index("<!-- opinfo -->") :])
CHOSEN = NAMES if os.environ.get("ANYGPU_TEST_FULL") else random.Random(0).sample(NAMES, 20)


@pytest.mark.parametrize("name", CHOSEN)
def test_none_is_wrong_and_the_docs_list_every_gap(name):
    register(strict=False)
    gaps, errors, faults = judge(name, 2)
    assert faults == []
    assert name in LISTED or (gaps, errors) == (set(), [])
