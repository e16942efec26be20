"""One file for each family of models."""

import importlib
from collections.abc import Callable

from anygpu.llm._engine.network import Network, Precision
from anygpu.llm._errors import ModelError
from anygpu.llm._files import Checkpoint
from anygpu.llm._weights import Weights

Family = Callable[[Checkpoint, Weights, Precision], Network]

# By GGUF's name for the architecture: the module, and the class in it.
_FAMILIES = {
    "llama": ("llama", "Llama"),
    "qwen3": ("qwen3", "Qwen3"),
    "qwen3moe": ("qwen3", "Qwen3"),
}


def family_of(checkpoint: Checkpoint) -> Family:
    if checkpoint.architecture not in _FAMILIES:
        raise ModelError(
            f"{checkpoint.path} has the architecture '{checkpoint.architecture}', which is not"
            f" supported; the supported ones are: {', '.join(_FAMILIES)}"
        )
    module, name = _FAMILIES[checkpoint.architecture]
    family: Family = getattr(importlib.import_module(f"{__name__}.{module}"), name)
    return family
