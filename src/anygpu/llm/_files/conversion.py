"""Presents the tensors of a transformers checkpoint as GGUF holds them."""

import re
from dataclasses import replace

import numpy as np

from anygpu.llm._errors import ModelError, printable
from anygpu.llm._files import views
from anygpu.llm._files.experts import stack_experts
from anygpu.llm._files.names import gguf_tensor_names, unwrapped_names
from anygpu.llm._files.settings import Settings
from anygpu.llm._files.tensor import Tensor

# These store a weight of 1 + w as w.
_NORMS_FROM_ZERO = ("gemma2", "gemma3", "qwen35", "qwen35moe", "qwen3next")
_GPT2_TRANSPOSED = re.compile(r"blk\.\d+\.(attn_qkv|attn_output|ffn_up|ffn_down)\.weight")


def as_in_gguf(architecture: str, config: Settings, stored: dict[str, Tensor]) -> dict[str, Tensor]:
    tensors = _renamed(_dequantized(config, stored), unwrapped_names(stored))
    tensors = stack_experts(tensors, alternating=architecture == "gpt-oss")
    tensors = _renamed(tensors, gguf_tensor_names(architecture, tensors))
    return {name: _converted(architecture, tensor) for name, tensor in tensors.items()}


def _renamed(tensors: dict[str, Tensor], names: dict[str, str]) -> dict[str, Tensor]:
    return {names[old]: replace(tensor, name=names[old]) for old, tensor in tensors.items()}


def _dequantized(config: Settings, stored: dict[str, Tensor]) -> dict[str, Tensor]:
    if "quantization_config" not in config and "quantization" not in config:
        return stored
    method = config.text("quantization_config.quant_method", default="unnamed")
    if method == "mxfp4":
        return stored
    if method != "fp8":
        raise ModelError(
            f"{config.origin}: the quantization '{printable(method)}' is not supported; use the"
            " model's GGUF or unquantized files"
        )
    block = config.integers("quantization_config.weight_block_size", default=[])
    if block and (len(block) != 2 or min(block) < 1):
        raise ModelError(f"{config.origin}: weight_block_size must be two sizes, not {block[:3]}")
    # Activations are not rounded to 8 bits, so they need no scales.
    tensors = {name: t for name, t in stored.items() if not name.endswith(".activation_scale")}
    for name, tensor in stored.items():
        if tensor.type == "F8_E4M3" and f"{name}_scale_inv" in tensors:
            tensors[name] = views.from_fp8(tensor, tensors.pop(f"{name}_scale_inv"), block)
    return tensors


def _converted(architecture: str, tensor: Tensor) -> Tensor:
    name = tensor.name
    if architecture == "gpt2" and _GPT2_TRANSPOSED.fullmatch(name):
        views.check_type(tensor, views.FLOATS)
        return views.transposed(tensor)
    if not name.startswith(("blk.", "output_norm.")):
        return tensor
    if name.endswith(".ssm_a"):
        return views.mapped(tensor, lambda logarithm: -np.exp(logarithm))
    if architecture in _NORMS_FROM_ZERO and re.search(r"(?<!ssm)_norm\.weight$", name):
        return views.mapped(tensor, lambda weight: weight + 1)
    return tensor
