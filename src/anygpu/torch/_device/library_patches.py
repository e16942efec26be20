"""All that `register` replaces in libraries that build on PyTorch, for want of a hook."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from wrapt import register_post_import_hook

from anygpu.torch._device import module
from anygpu.torch._device.memory import check_index
from anygpu.torch._device.state import NAME


def _tell_transformers() -> None:
    """Without the first variable, `Trainer` leaves its batches on the CPU while Accelerate moves
    the model here. Without the second, `train()` raises, as hub kernels know only some devices."""
    for name, value in (("ACCELERATE_TORCH_DEVICE", NAME), ("USE_HUB_KERNELS", "NO")):
        if name not in os.environ:
            os.environ[name] = value
            os.unsetenv(name)  # child processes, which lack the device, must not inherit it


def _train_on_device(training_args: Any) -> None:
    """`TrainingArguments` asks only the devices that it knows by name whether they have bfloat16.

    And it takes CUDA, Apple's MPS or Intel's XPU if there is one, even while Accelerate takes ours.
    """
    training_args.is_torch_bf16_gpu_available = module.is_bf16_supported
    original = training_args.TrainingArguments.device.fget

    def device(arguments: Any) -> Any:
        chosen, state = original(arguments), arguments.distributed_state
        is_ours = state is not None and state.device.type == NAME
        if not is_ours or arguments.use_cpu or chosen.type == NAME:
            return chosen
        arguments._n_gpu = 0  # which counts CUDA's, and multiplies the batch
        return state.device

    training_args.TrainingArguments.device = property(device)


def _read_safetensors_on_host(library: Any) -> None:
    """That library refuses devices that it does not know, and peft asks it for ours."""
    original = library.safe_open

    class Moved:
        def __init__(self, file: Any) -> None:
            self._file = file

        def __getattr__(self, name: str) -> Any:
            method = getattr(self._file, name)
            return lambda *given: pytree.tree_map_only(Tensor, lambda x: x.to(NAME), method(*given))

    @contextlib.contextmanager
    def open_on_host(*arguments: Any, **keywords: Any) -> Iterator[Moved]:
        with original(*arguments, **keywords) as file:
            yield Moved(file)

    def safe_open(*arguments: Any, **keywords: Any) -> Any:
        if not str(keywords.get("device")).startswith(NAME):
            return original(*arguments, **keywords)
        check_index(torch.device(keywords.pop("device")))
        return open_on_host(*arguments, **keywords)

    library.safe_open = safe_open  # which `load_file` calls


def apply() -> None:
    _tell_transformers()
    register_post_import_hook(_train_on_device, "transformers.training_args")
    register_post_import_hook(_read_safetensors_on_host, "safetensors.torch")
