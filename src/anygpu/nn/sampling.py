"""Choosing tokens from logits on the device, for those who write an inference engine."""

from anygpu.nn._logits import EDIT, edit_logits, mask_logits
from anygpu.nn._sampling import NO_TOKEN, sample
from anygpu.nn._sampling_settings import COUNTER, SETTINGS_WORDS, sampling_settings

__all__ = [
    "COUNTER",
    "EDIT",
    "NO_TOKEN",
    "SETTINGS_WORDS",
    "edit_logits",
    "mask_logits",
    "sample",
    "sampling_settings",
]
