"""GGUF files from Ollama's converter, restated as llama.cpp's writes the same models."""

import re
from dataclasses import replace
from typing import Any

from anygpu.llm._errors import ModelError
from anygpu.llm._files.tensor import Tensor

_PRE, _KIND = "tokenizer.ggml.pre", "tokenizer.ggml.model"
# By architecture: Ollama's name for a setting or for a tensor of a layer, and llama.cpp's.
_SETTINGS = {
    "gemma3": {
        "rope.global.freq_base": "rope.freq_base",
        "rope.local.freq_base": "rope.freq_base_swa",
    },
    "mistral3": {
        "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
        "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
        "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
        "rope.scaling_beta": "attention.temperature_scale",
    },
}
_TENSORS = {
    "gptoss": {
        "attn_out.weight": "attn_output.weight",
        "attn_out.bias": "attn_output.bias",
        "attn_sinks": "attn_sinks.weight",
        "ffn_norm.weight": "post_attention_norm.weight",
    },
    "nemotron_h_moe": {
        "ffn_latent_in.weight": "ffn_latent_down.weight",
        "ffn_latent_out.weight": "ffn_latent_up.weight",
    },
    "gemma4": {"ffn_gate_inp.per_expert_scale": "ffn_down_exps.scale"},
    **{name: {"ssm_dt": "ssm_dt.bias"} for name in ("qwen35", "qwen35moe", "qwen3next")},
}
_IN_A_LAYER = re.compile(r"(blk\.\d+\.)(.*)")
_GEMMA_3_MARKS = (
    "gemma3.mm.tokens_per_image",
    "gemma3.rope.global.freq_base",
    "gemma3.rope.local.freq_base",
    "tokenizer.ggml.add_padding_token",
    "tokenizer.ggml.add_unknown_token",
)
_STRETCHED_CONTEXT = 131_072  # of each Gemma 3 that scales its rope; the smallest ones do not
# Ollama keeps templates outside the file. Gemma has no system turn, so that text opens the first.
_GEMMA_TEMPLATE = (
    "{{ bos_token }}{% set system = messages[0].role == 'system' %}"
    "{% for message in messages[(1 if system else 0):] %}"
    "<start_of_turn>{{ 'model' if message.role == 'assistant' else 'user' }}\n"
    "{{ messages[0].content + '\n\n' if system and loop.first else '' }}"
    "{{ message.content | trim }}<end_of_turn>\n{% endfor %}"
    "{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)


def restated(
    values: dict[str, Any], tensors: dict[str, Tensor], origin: object
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """A header's settings and tensors. Those from another converter come back the same."""
    architecture, values = str(values.get("general.architecture")), dict(values)
    has_vision = any(name.startswith(("v.", "mm.")) for name in tensors)
    names_no_pre_tokenizer, renamed = values.get(_PRE, "") in ("", "default"), False
    for theirs, ours in _SETTINGS.get(architecture, {}).items():
        if (key := f"{architecture}.{theirs}") in values:
            values.setdefault(f"{architecture}.{ours}", values[key])
            renamed = True
    tensors = _renamed(tensors, _TENSORS.get(architecture, {}))
    if architecture == "gemma3" and (has_vision or values.keys() & _GEMMA_3_MARKS):
        _mend_gemma3(values)
    elif architecture == "gptoss":
        values = _as_gpt_oss(values, tensors, origin)
    elif architecture == "gemma4" and values.get(_KIND) == "llama":
        values[_KIND] = "gemma4"
    elif architecture == "lfm2" and "output_norm.weight" in tensors:
        values[_PRE] = "lfm2"
    elif architecture == "mistral3" and (has_vision or renamed) and names_no_pre_tokenizer:
        values[_PRE] = "tekken"
    return values, tensors


def _renamed(tensors: dict[str, Tensor], table: dict[str, str]) -> dict[str, Tensor]:
    result = {}
    for name, tensor in tensors.items():
        match = _IN_A_LAYER.fullmatch(name)
        if match and match[2] in table and match[1] + table[match[2]] not in tensors:
            tensor = replace(tensor, name=match[1] + table[match[2]])
        result[tensor.name] = tensor
    return result


def _mend_gemma3(values: dict[str, Any]) -> None:
    values.pop("gemma3.final_logit_softcapping", None)  # Gemma 2's, which Ollama never applies
    implied: dict[str, Any] = {
        "gemma3.attention.layer_norm_rms_epsilon": 1e-6,
        "gemma3.rope.freq_base": 1e6,
        "gemma3.rope.freq_base_swa": 1e4,
        "tokenizer.chat_template": _GEMMA_TEMPLATE,
    }
    context = values.get("gemma3.context_length")
    if isinstance(context, int) and context >= _STRETCHED_CONTEXT:
        implied |= {"gemma3.rope.scaling.type": "linear", "gemma3.rope.scaling.factor": 8.0}
    values.update(implied | values)


def _as_gpt_oss(
    values: dict[str, Any], tensors: dict[str, Tensor], origin: object
) -> dict[str, Any]:
    if "blk.0.ffn_gate_up_exps.weight" in tensors:  # whose rows alternate, where we expect halves
        raise ModelError(f"{origin} is Ollama's first form of gpt-oss; pull the model again")
    values = {re.sub(r"^gptoss\.", "gpt-oss.", key): value for key, value in values.items()}
    values.setdefault("gpt-oss.rope.scaling.type", "yarn")
    if (gate := tensors.get("blk.0.ffn_gate_exps.weight")) and len(gate.shape) == 3:
        values.setdefault("gpt-oss.expert_feed_forward_length", gate.shape[1])
    return values | {"general.architecture": "gpt-oss", _PRE: "gpt-4o"}
