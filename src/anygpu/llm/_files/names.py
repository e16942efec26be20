"""GGUF's names for the architectures and tensors of transformers models."""

import re
from collections.abc import Callable, Collection

from anygpu.llm._files.settings import Settings

_ARCHITECTURES = {
    "mistral": "llama",
    "mixtral": "llama",
    "ministral": "llama",
    "ministral3": "mistral3",
    "qwen2_moe": "qwen2moe",
    "qwen3_moe": "qwen3moe",
    "qwen3_vl_text": "qwen3vl",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "gemma4_unified_text": "gemma4",
    "gpt_oss": "gpt-oss",
    "qwen3_next": "qwen3next",
    "glm4_moe": "glm4moe",
    "minimax_m2": "minimax-m2",
    "granitemoeshared": "granitemoe",
    "granitemoehybrid": "granitehybrid",
    "lfm2_moe": "lfm2moe",
    "deepseek_v3": "deepseek2",
    **dict.fromkeys(("roberta", "xlm-roberta", "camembert"), "bert"),
    "nomic_bert": "nomic-bert",
    "modernbert": "modern-bert",
}
# By a folder's model_type, GGUF's name for its projector; and the architectures that take one.
VISION_ENCODERS = {
    **dict.fromkeys(("idefics3", "smolvlm"), "idefics3"),
    **dict.fromkeys(("qwen3_vl", "qwen3_5", "qwen3_5_moe"), "qwen3vl_merger"),
    "gemma4": "gemma4v",
}
_SIGHTED = ("llama", "qwen3vl", "qwen35", "qwen35moe")
ENCODERS = ("bert", "mpnet", "nomic-bert", "modern-bert")
# Each table names modules, or else whole tensors. Those of a layer go without its prefix.
_LLAMA = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.qkv_proj": "attn_qkv",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate": "ffn_gate_inp",
    "block_sparse_moe.gate": "ffn_gate_inp",
    "block_sparse_moe.e_score_correction_bias": "exp_probs_b.bias",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.gate_up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
_POST_NORM = {"post_attention_layernorm": "post_attention_norm"}
_QWEN35 = {
    **_LLAMA,
    **_POST_NORM,
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_qkvz": "ssm_in",
    "linear_attn.in_proj_ba": "ssm_ba",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    **{f"mlp.shared_expert.{role}_proj": f"ffn_{role}_shexp" for role in ("gate", "up", "down")},
}
_GEMMA = {
    **_LLAMA,
    **_POST_NORM,
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
    "router.proj": "ffn_gate_inp",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "layer_scalar": "layer_output_scale.weight",
    "embed_tokens_per_layer": "per_layer_token_embd",
    "per_layer_model_projection": "per_layer_model_proj",
    "per_layer_projection_norm": "per_layer_proj_norm",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
}
_GPT_OSS = {
    **_LLAMA,
    **_POST_NORM,
    "self_attn.sinks": "attn_sinks.weight",
    "mlp.router": "ffn_gate_inp",
}
_DEEPSEEK = {
    **_LLAMA,
    "self_attn.q_a_proj": "attn_q_a",
    "self_attn.q_a_layernorm": "attn_q_a_norm",
    "self_attn.q_b_proj": "attn_q_b",
    "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "self_attn.kv_a_layernorm": "attn_kv_a_norm",
    "self_attn.kv_b_proj": "attn_kv_b",
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    **{f"mlp.shared_experts.{role}_proj": f"ffn_{role}_shexp" for role in ("gate", "up", "down")},
}
_MAMBA2 = {
    "embeddings": "token_embd",
    "embedding": "token_embd",
    "norm_f": "output_norm",
    "lm_head": "output",
    "norm": "attn_norm",
    "mixer.in_proj": "ssm_in",
    "mixer.conv1d": "ssm_conv1d",
    "mixer.dt_bias": "ssm_dt.bias",
    "mixer.A_log": "ssm_a",
    "mixer.D": "ssm_d",
    "mixer.norm": "ssm_norm",
    "mixer.out_proj": "ssm_out",
}
_GRANITE = {
    **_LLAMA,
    **{own.replace("mixer.", "mamba."): name for own, name in _MAMBA2.items() if "mixer." in own},
    "block_sparse_moe.router.layer": "ffn_gate_inp",
    "block_sparse_moe.input_linear": "ffn_gate_up_exps",
    "block_sparse_moe.output_linear": "ffn_down_exps",
    "shared_mlp.input_linear": "ffn_gate_up_shexp",
    "shared_mlp.output_linear": "ffn_down_shexp",
}
_NEMOTRON_H = {
    **_MAMBA2,
    **{f"mixer.{role}_proj": f"attn_{role}" for role in "qkv"},
    "mixer.o_proj": "attn_output",
    **{f"mixer.{role}_proj": f"ffn_{role}" for role in ("up", "down")},
    **{f"mixer.shared_experts.{role}_proj": f"ffn_{role}_shexp" for role in ("up", "down")},
    "mixer.gate": "ffn_gate_inp",
    "mixer.gate.e_score_correction_bias": "exp_probs_b.bias",
    "mixer.fc1_latent_proj": "ffn_latent_down",
    "mixer.fc2_latent_proj": "ffn_latent_up",
}
_LFM2 = {
    **_LLAMA,
    "embedding_norm": "output_norm",
    "operator_norm": "attn_norm",
    "ffn_norm": "ffn_norm",
    "self_attn.out_proj": "attn_output",
    "self_attn.q_layernorm": "attn_q_norm",
    "self_attn.k_layernorm": "attn_k_norm",
    **{f"conv.{name}": f"shortconv.{name}" for name in ("in_proj", "conv", "out_proj")},
    "feed_forward.w1": "ffn_gate",
    "feed_forward.w3": "ffn_up",
    "feed_forward.w2": "ffn_down",
    "feed_forward.gate": "ffn_gate_inp",
    "feed_forward.expert_bias": "exp_probs_b.bias",
}
_GPT2 = {
    "wte": "token_embd",
    "wpe": "position_embd",
    "ln_f": "output_norm",
    "lm_head": "output",
    "ln_1": "attn_norm",
    "attn.c_attn": "attn_qkv",
    "attn.c_proj": "attn_output",
    "ln_2": "ffn_norm",
    "mlp.c_fc": "ffn_up",
    "mlp.c_proj": "ffn_down",
}
_BERT = {
    "embeddings.word_embeddings": "token_embd",
    "embeddings.position_embeddings": "position_embd",
    "embeddings.token_type_embeddings": "token_types",
    "embeddings.LayerNorm": "token_embd_norm",
    "attention.self.query": "attn_q",
    "attention.self.key": "attn_k",
    "attention.self.value": "attn_v",
    "attention.output.dense": "attn_output",
    "attention.output.LayerNorm": "attn_output_norm",
    "intermediate.dense": "ffn_up",
    "output.dense": "ffn_down",
    "output.LayerNorm": "layer_output_norm",
    "pooler.dense": "pooler",
    "classifier.dense": "cls",
    **dict.fromkeys(("classifier", "classifier.out_proj"), "cls.output"),
}
_MPNET = {
    **_BERT,
    **{f"attention.attn.{role}": f"attn_{role}" for role in "qkv"},
    "attention.attn.o": "attn_output",
    "attention.LayerNorm": "attn_output_norm",
    "encoder.relative_attention_bias": "attn_rel_b",
}
_NOMIC_BERT = {
    **_BERT,
    "emb_ln": "token_embd_norm",
    "attn.Wqkv": "attn_qkv",
    "attn.out_proj": "attn_output",
    "norm1": "attn_output_norm",
    "mlp.fc11": "ffn_up",
    "mlp.fc12": "ffn_gate",
    "mlp.fc2": "ffn_down",
    "norm2": "layer_output_norm",
}
_MODERN_BERT = {
    "embeddings.tok_embeddings": "token_embd",
    "embeddings.norm": "token_embd_norm",
    "attn_norm": "attn_norm",
    "attn.Wqkv": "attn_qkv",
    "attn.Wo": "attn_output",
    "mlp_norm": "ffn_norm",
    "mlp.Wi": "ffn_up",
    "mlp.Wo": "ffn_down",
    "final_norm": "output_norm",
    "head.dense": "cls",
    "head.norm": "cls.norm",
    "classifier": "cls.output",
}
_TABLES = {
    **dict.fromkeys(("qwen35", "qwen35moe", "qwen3next"), _QWEN35),
    **dict.fromkeys(("gemma2", "gemma3", "gemma4"), _GEMMA),
    **dict.fromkeys(("granitemoe", "granitehybrid"), _GRANITE),
    **dict.fromkeys(("lfm2", "lfm2moe"), _LFM2),
    "nemotron_h": _NEMOTRON_H,
    "glm4moe": _DEEPSEEK | _POST_NORM,
    "gpt-oss": _GPT_OSS,
    "deepseek2": _DEEPSEEK,
    "mamba2": _MAMBA2,
    "gpt2": _GPT2,
    "bert": _BERT,
    "mpnet": _MPNET,
    "nomic-bert": _NOMIC_BERT,
    "modern-bert": _MODERN_BERT,
}
_NAME = re.compile(
    r"(?:(?:model|transformer|backbone|bert|roberta|mpnet|nomic_bert)\.)?"
    r"(?:(?:layers|h|encoder\.layers?)\.(\d+)\.)?"
    r"(.*?)(?:\.(weight|bias|gamma|beta))?",
    re.DOTALL,
)
_SUFFIXES = {None: "", "weight": ".weight", "gamma": ".weight", "bias": ".bias", "beta": ".bias"}
_WRAPPED = re.compile(r"^(?:model\.)?(?:language|text)_model\.(?:model\.)?")


def gguf_architecture(model_type: str) -> str:
    return _ARCHITECTURES.get(model_type, model_type)


def may_read_pictures(architecture: str, settings: Settings) -> bool:
    if architecture != "gemma4":
        return architecture in _SIGHTED
    # In the larger ones, which have no input to each layer, a picture's tokens also attend ahead.
    keys = "{arch}.embedding_length_per_layer_input", "hidden_size_per_layer_input"
    return bool(settings.get(*keys)) and not settings.get("use_bidirectional_attention")


def unwrapped_names(names: Collection[str]) -> dict[str, str]:
    """The text part of a multimodal model, named as a model on its own."""
    return _without_clashes(names, lambda name: _WRAPPED.sub("model.", name))


def gguf_tensor_names(architecture: str, names: Collection[str]) -> dict[str, str]:
    """Each stored name's GGUF name. One that has none, or would share it, keeps its own."""
    table = _TABLES.get(architecture, _LLAMA)

    def rename(name: str) -> str:
        match = _NAME.fullmatch(name)
        if not match or match[2] not in table:
            return name
        return (f"blk.{match[1]}." if match[1] else "") + table[match[2]] + _SUFFIXES[match[3]]

    return _without_clashes(names, rename)


def transformers_name(architecture: str, module: str, wrapper: str = "") -> str | None:
    """The usual name of a layer's module, given GGUF's; None if transformers has no such one."""
    _, layer, name = module.split(".", 2)
    found = [own for own, ours in _TABLES.get(architecture, _LLAMA).items() if ours == name]
    if architecture == "gpt2":
        return f"transformer.h.{layer}.{found[0]}"
    if not found or (name == "attn_qkv" and architecture != "phi3"):
        return None
    return f"model.{wrapper}layers.{layer}.{found[-(architecture == 'phi3')]}"  # which fuses


def _without_clashes(names: Collection[str], rename: Callable[[str], str]) -> dict[str, str]:
    renamed, taken = {}, set(names)
    for name in names:
        new = rename(name)
        renamed[name] = name if new in taken else new
        taken.add(new)
    return renamed
