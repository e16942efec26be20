"""GGUF's names for the architectures and tensors of transformers models."""

import re
from collections.abc import Callable, Collection

_ARCHITECTURES = {
    "mistral": "llama",
    "qwen2_moe": "qwen2moe",
    "qwen3_moe": "qwen3moe",
    "qwen3_5": "qwen35",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe": "qwen35moe",
    "qwen3_5_moe_text": "qwen35moe",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "gpt_oss": "gpt-oss",
    "deepseek_v3": "deepseek2",
}

# The commonest layout is spelt out, so that it loads without importing the `gguf` package.
_LLAMA_LAYOUT = {"llama", "smollm3", "qwen2", "qwen3", "qwen3moe"}
_LLAMA_MODULES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
}
_LLAMA_LAYER_MODULES = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate": "ffn_gate_inp",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
_LLAMA_LAYER = re.compile(r"model\.layers\.(\d+)\.(.+)")
_LAYER_NUMBER = re.compile(r"\.(\d{1,3})\.")


def gguf_architecture(model_type: str) -> str:
    return _ARCHITECTURES.get(model_type, model_type)


def gguf_tensor_names(architecture: str, names: Collection[str]) -> dict[str, str]:
    """Each stored name's GGUF name. One that has none, or would share it, keeps its own."""
    rename = _llama_module if architecture in _LLAMA_LAYOUT else _library_map(architecture, names)
    renamed, taken = {}, set(names)
    for name in names:
        module = name.removesuffix(".weight").removesuffix(".bias")
        new = (rename(module) or module) + name[len(module) :]
        renamed[name] = name if new in taken else new
        taken.add(new)
    return renamed


def _llama_module(module: str) -> str | None:
    if (match := _LLAMA_LAYER.fullmatch(module)) and match[2] in _LLAMA_LAYER_MODULES:
        return f"blk.{match[1]}.{_LLAMA_LAYER_MODULES[match[2]]}"
    return _LLAMA_MODULES.get(module)


def _library_map(architecture: str, names: Collection[str]) -> Callable[[str], str | None]:
    from gguf.constants import MODEL_ARCH_NAMES
    from gguf.tensor_mapping import TensorNameMap

    known = {name: key for key, name in MODEL_ARCH_NAMES.items()}
    if architecture not in known:
        return lambda module: None
    numbers = [int(match[1]) for name in names if (match := _LAYER_NUMBER.search(name))]
    return TensorNameMap(known[architecture], max(numbers, default=0) + 1).get_name
