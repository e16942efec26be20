"""How one row of logits is sampled, as the words that the device reads."""

from __future__ import annotations

import math
import operator
import os

import numpy as np
from numpy.typing import NDArray

SETTINGS_WORDS = 8
SHARPNESS, TOP_P, MIN_P_REACH, TOP_K, SEED_LOW, SEED_HIGH, COUNTER = range(7)
HUGE = float(np.finfo(np.float32).max)


def sampling_settings(
    temperature: float = 0.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    seed: int | None = None,
) -> NDArray[np.int32]:
    """One row of settings for `sample`. Give each draw of a seed its own value at `COUNTER`.

    The filters apply in the order of the arguments, and keep or drop equal logits together.
    """
    for name, value in (("top_p", top_p), ("min_p", min_p)):
        if not 0 <= value <= 1:
            raise ValueError(f"{name} must be from 0 to 1, not {value}")
    if not 0 <= temperature < math.inf:
        raise ValueError(f"temperature must be finite and 0 or more, not {temperature}")
    if operator.index(top_k) < 0:
        raise ValueError(f"top_k must be 0 (off) or more, not {top_k}")
    seed = int.from_bytes(os.urandom(8)) if seed is None else operator.index(seed)
    if not 0 <= seed < 2**64:
        raise ValueError(f"seed must be from 0 to 2**64 - 1, not {seed}")
    words = np.zeros(SETTINGS_WORDS, np.int32)
    floats = words.view(np.float32)
    if temperature:
        floats[SHARPNESS] = min(max(math.log2(math.e) / temperature, 1e-30), 1e30)
    floats[TOP_P] = top_p
    floats[MIN_P_REACH] = min(abs(temperature * math.log(min_p)), HUGE) if min_p else HUGE
    words[TOP_K] = min(top_k, 2**31 - 1)
    words.view(np.uint32)[[SEED_LOW, SEED_HIGH]] = seed & 0xFFFFFFFF, seed >> 32
    return words
