"""Qwen3, and its mixtures of experts: Llama with a norm on each query and key head."""

from __future__ import annotations

from dataclasses import dataclass

from anygpu import Array, nn
from anygpu.llm._engine.network import Batch, Precision
from anygpu.llm._errors import ModelError
from anygpu.llm._families import llama
from anygpu.llm._files import Checkpoint
from anygpu.llm._weights import Weights


@dataclass(frozen=True)
class Mixture:
    experts: int
    used: int
    hidden: int
    normalised: bool

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> Mixture:
        settings, size = checkpoint.settings, checkpoint.settings.size
        experts = size("{arch}.expert_count", "num_experts", "num_local_experts")
        used = size("{arch}.expert_used_count", "num_experts_per_tok")
        if used > experts:
            raise ModelError(f"{settings.origin}: a token cannot use {used} of {experts} experts")
        return cls(
            experts,
            used,
            hidden=size("{arch}.expert_feed_forward_length", "moe_intermediate_size"),
            normalised=settings.flag("norm_topk_prob", default=checkpoint.format == "gguf"),
        )


class Experts:
    def __init__(
        self, name: str, width: int, mixture: Mixture, weights: Weights, precision: Precision
    ) -> None:
        self.mixture, self.precision = mixture, precision
        experts, hidden = mixture.experts, mixture.hidden
        self.router = weights.router(f"{name}.ffn_gate_inp.weight", (experts, width))
        self.gate = weights.matrix(f"{name}.ffn_gate_exps.weight", (experts, hidden, width))
        self.up = weights.matrix(f"{name}.ffn_up_exps.weight", (experts, hidden, width))
        self.down = weights.matrix(f"{name}.ffn_down_exps.weight", (experts, width, hidden))

    def __call__(self, h: Array) -> Array:
        logits = nn.linear(h, self.router)
        shares, ids = nn.topk_moe(logits, self.mixture.used, norm=self.mixture.normalised)
        gate, up = (nn.matmul_id(h, w, ids, precision=self.precision) for w in (self.gate, self.up))
        results = nn.matmul_id(nn.silu(gate) * up, self.down, ids, precision=self.precision)
        return (results * shares[..., None]).sum(axis=1)


class Layer:
    def __init__(
        self,
        name: str,
        config: llama.Config,
        weights: Weights,
        precision: Precision,
        mixture: Mixture | None,
    ) -> None:
        self.config, self.precision = config, precision
        width, size = config.width, config.head_size
        queries, keys = config.heads * size, config.kv_heads * size
        # Rotary partners become neighbours, so that the norm's kernel can also rotate.
        paired = weights.pairing_halves(size)
        self.attention_norm = weights.vector(f"{name}.attn_norm.weight", width)
        self.q = paired.linear(f"{name}.attn_q", (queries, width), precision)
        self.k = paired.linear(f"{name}.attn_k", (keys, width), precision)
        self.q_norm = paired.vector(f"{name}.attn_q_norm.weight", size)
        self.k_norm = paired.vector(f"{name}.attn_k_norm.weight", size)
        self.v = weights.linear(f"{name}.attn_v", (keys, width), precision)
        self.output = weights.linear(f"{name}.attn_output", (width, queries), precision)
        self.feed_forward_norm = weights.vector(f"{name}.ffn_norm.weight", width)
        self.mlp: Experts | llama.SwiGLU = (
            llama.SwiGLU(name, config, weights, precision)
            if mixture is None
            else Experts(name, width, mixture, weights, precision)
        )

    def attention(self, x: Array, batch: Batch, rotation: nn.Rotation, cache: nn.KVCache) -> Array:
        h, eps = nn.rms_norm(x, self.attention_norm, eps=self.config.eps), self.config.eps
        by_head = (len(x), -1, self.config.head_size)
        q, k, v = (project(h).reshape(by_head) for project in (self.q, self.k, self.v))
        q = nn.rope(nn.rms_norm(q, self.q_norm, eps=eps), rotation)
        k = nn.rope(nn.rms_norm(k, self.k_norm, eps=eps), rotation)
        return self.output(batch.attend(q, k, v, cache, self.precision).reshape(len(x), -1))

    def feed_forward(self, x: Array) -> Array:
        return self.mlp(nn.rms_norm(x, self.feed_forward_norm, eps=self.config.eps))


class Qwen3(llama.Llama):
    def __init__(self, checkpoint: Checkpoint, weights: Weights, precision: Precision) -> None:
        if checkpoint.settings.flag("use_sliding_window", default=False):
            raise ModelError(f"{checkpoint.path}: Qwen3 with a sliding window is not supported")
        self.mixture = Mixture.read(checkpoint) if checkpoint.architecture == "qwen3moe" else None
        self._tensors = checkpoint.tensors
        super().__init__(checkpoint, weights, precision)
        if self.mixture is not None:
            widest = self.mixture.used * max(self.config.width, self.mixture.hidden)
            self.widest_row = max(self.widest_row, widest)

    def _layer(self, name: str, weights: Weights) -> llama.Block:
        sparse = f"{name}.ffn_gate.weight" not in self._tensors  # a mixture may have dense layers
        return Layer(name, self.config, weights, self.precision, self.mixture if sparse else None)
