"""A model's rotary frequencies, from either file format."""

import math

import numpy as np
from numpy.typing import NDArray

from anygpu.llm._errors import ModelError
from anygpu.llm._files import Checkpoint, Settings
from anygpu.llm._weights import host_values


def _keys(name: str) -> tuple[str, str]:
    """Where transformers has kept a rotary setting, at one time or another."""
    return f"rope_scaling.{name}", f"rope_parameters.{name}"


def rotary_frequencies(checkpoint: Checkpoint, head_size: int) -> NDArray[np.float64]:
    """Radians per position, for each pair of a head's elements."""
    settings = checkpoint.settings
    share = settings.number("partial_rotary_factor", *_keys("partial_rotary_factor"), default=1.0)
    if share != 1 or settings.size("{arch}.rope.dimension_count", default=head_size) != head_size:
        raise ModelError(f"{settings.origin}: rotating only part of each head is not supported")
    if head_size % 2:
        raise ModelError(f"{settings.origin}: heads of size {head_size} cannot rotate in pairs")
    # Both formats define an absent base: files from before the setting existed rely on that.
    base = _positive(
        settings, "{arch}.rope.freq_base", *_keys("rope_theta"), "rope_theta", default=1e4
    )
    frequencies = base ** (np.arange(0, head_size, 2) / -head_size)

    checkpoint.skip("*.rotary_emb.inv_freq")  # old checkpoints saved what the settings imply
    if divisors := checkpoint.take_optional("rope_freqs.weight", (head_size // 2,)):
        values = host_values(divisors)
        if not np.all(values > 0):
            raise ModelError(f"{checkpoint.path} is damaged: rope_freqs.weight is not positive")
        frequencies = frequencies / values

    implied = "linear" if checkpoint.format == "gguf" else "default"
    kind = settings.text(
        "{arch}.rope.scaling.type", *_keys("rope_type"), *_keys("type"), default=implied
    )
    if kind == "linear":
        in_gguf = "{arch}.rope.scaling.factor", "{arch}.rope.scale_linear"
        return frequencies / _positive(settings, *in_gguf, *_keys("factor"), default=1.0)
    if kind == "llama3":
        return _stretch_long_waves(frequencies, settings)
    if kind not in ("default", "none"):
        raise ModelError(f"{settings.origin}: the rope scaling '{kind}' is not supported")
    return frequencies


def _stretch_long_waves(
    frequencies: NDArray[np.float64], settings: Settings
) -> NDArray[np.float64]:
    """Llama 3 slows the pairs that turned too seldom in its first training context."""
    factor, few, many, context = (
        _positive(settings, *_keys(name))
        for name in (
            "factor",
            "low_freq_factor",
            "high_freq_factor",
            "original_max_position_embeddings",
        )
    )
    turns = frequencies * context / math.tau
    return frequencies * np.interp(turns, [few, many], [1 / factor, 1.0])


def _positive(settings: Settings, *keys: str, default: float | None = None) -> float:
    value = settings.number(*keys, default=default)
    if value <= 0:
        raise ModelError(f"{settings.origin}: a rotary setting is {value}, but must be positive")
    return value
