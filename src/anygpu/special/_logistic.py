"""Between probabilities and logarithms."""

from __future__ import annotations

import math
from typing import Any

from anygpu.lang import isnan, select
from anygpu.lang._exponential import exp, log, log1p


def expit(x: Any) -> Any:
    decay = exp(-abs(x))
    smaller = decay / (1.0 + decay)
    return select(x < 0.0, smaller, 1.0 - smaller)


def logit(p: Any) -> Any:
    odds = select(p < 0.3, log(p / (1.0 - p)), log1p((2.0 * p - 1.0) / (1.0 - p)))
    return select(p == 1.0, math.inf, select((p < 0.0) | (p > 1.0) | isnan(p), math.nan, odds))


def xlogy(x: Any, y: Any) -> Any:
    return select((x == 0.0) & ~isnan(y), 0.0, x * log(y))
