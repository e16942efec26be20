"""Gemma 4's text model: Gemma 3 with shared caches, an input to each layer, and perhaps experts."""

from __future__ import annotations

from typing import Any

from anygpu import Array, nn
from anygpu.llm._engine.network import Batch, Cache, PagedState, SharedState, State
from anygpu.llm._families.gemma3 import ACTIVATION, WINDOW_PERIOD, ThenNorm
from anygpu.llm._families.shared.attention import Heads, head_count, is_local, window_of
from anygpu.llm._families.shared.decoder import Decoder, Layer
from anygpu.llm._families.shared.feed_forward import Experts, Gated, activation_of, gate_of
from anygpu.llm._families.shared.parts import Parts
from anygpu.llm._families.shared.rotary import Rotary, RotarySettings


class Attention:
    """Values have a norm too. They may be the keys' projection, or both may be another layer's."""

    def __init__(self, parts: Parts, heads: Heads, rotary: Rotary, state: State) -> None:
        self.size, self.precision, self.eps = heads.size, parts.precision, parts.eps
        self.state, self.k, self.v = state, None, None
        width, queries, keys = parts.width, heads.count * heads.size, heads.kv_count * heads.size
        parts.split("attn_qkv", attn_q=queries, attn_k=keys, attn_v=keys)
        self.q = parts.linear("attn_q", queries, width, rotary.order)
        self.q_norm = parts.norm("attn_q_norm", heads.size, rotary.order)
        self.output = parts.linear("attn_output", width, queries)
        if isinstance(state, SharedState):
            parts.checkpoint.skip(f"{parts.prefix}attn_[kv]*")
            return
        self.k = parts.linear("attn_k", keys, width, rotary.order)
        self.k_norm = parts.norm("attn_k_norm", heads.size, rotary.order)
        if rotary.interleaved:
            self.v = parts.linear("attn_v", keys, width)

    def __call__(self, h: Array, batch: Batch, rotation: nn.Rotation, cache: Cache) -> Array:
        by_head = len(h), -1, self.size
        q = self.q(h).reshape(by_head)
        k, v = (part(h).reshape(by_head) if part else None for part in (self.k, self.v))
        q = nn.rope(self.q_norm(q), rotation)
        if k is not None:
            v = nn.rms_norm(k if v is None else v, eps=self.eps)
            k = nn.rope(self.k_norm(k), rotation)
        heads = batch.attend(q, k, v, cache, self.precision, scale=1.0)
        return self.output(heads.reshape(len(h), -1))


class FeedForward:
    def __init__(self, parts: Parts) -> None:
        gate, self.eps = gate_of(parts, ACTIVATION), parts.eps
        self.before, self.after = parts.norm("ffn_norm"), parts.norm("post_ffw_norm")
        self.dense = Gated(parts, parts.length("ffn_up.weight"), gate)
        self.experts = Experts(parts, gate, norm=True) if parts.has("ffn_gate_inp.weight") else None
        if self.experts:
            self.router_weight = parts.array("ffn_gate_inp.scale", parts.width)
            self.after_dense = parts.norm("post_ffw_norm_1")
            self.before_experts = parts.norm("pre_ffw_norm_2")
            self.after_experts = parts.norm("post_ffw_norm_2")

    def __call__(self, x: Array) -> Array:
        y = self.dense(self.before(x))
        if self.experts:
            logits = self.experts.router(nn.rms_norm(x, self.router_weight, eps=self.eps))
            routed = self.experts(self.before_experts(x), logits * x.shape[1] ** -0.5)
            y = self.after_dense(y) + self.after_experts(routed)
        return self.after(y)


class Gemma4Layer(Layer):
    def __init__(self, parts: Parts, rotary: Rotary, attention: Attention, extra: int) -> None:
        mixer = ThenNorm(attention, parts.norm("post_attention_norm"))
        super().__init__(rotary, parts.norm("attn_norm"), mixer)
        self.mlp, self.scale = FeedForward(parts), parts.optional("layer_output_scale.weight", 1)
        if extra:
            self.gate = parts.linear("inp_gate", extra, parts.width)
            self.activation = activation_of(parts, ACTIVATION)
            self.up, self.norm = parts.linear("proj", parts.width, extra), parts.norm("post_norm")

    def __call__(
        self,
        x: Array,
        batch: Batch,
        rotation: nn.Rotation | None,
        state: Any,
        extra: Array | None = None,
    ) -> Array:
        x = self.mixed(x, batch, rotation, state)
        x = x + self.mlp(x)
        if extra is not None:
            extra = batch.wanted_rows(extra) if self.is_last else extra
            x = x + self.norm(self.up(self.activation(self.gate(x)) * extra))
        return x if self.scale is None else x * self.scale


class Gemma4(Decoder):
    def prepare(self, parts: Parts) -> None:
        integer = parts.settings.integer
        shared = integer("{arch}.attention.shared_kv_layers", "num_kv_shared_layers", default=0)
        self.first_shared = self.depth - shared
        self.kinds: dict[bool, tuple[Heads, Rotary]] = {}  # by `is_local`, as is the next
        self.last_owner: dict[bool, int] = {}
        keys = "{arch}.embedding_length_per_layer_input", "hidden_size_per_layer_input"
        self.extra = integer(*keys, default=0)
        if self.extra:
            total = self.depth * self.extra
            self.extra_table = parts.matrix("per_layer_token_embd.weight", self.vocabulary, total)
            self.extra_projection = parts.linear("per_layer_model_proj", total, self.width)
            self.extra_norm = parts.norm("per_layer_proj_norm", self.extra)

    def layer(self, parts: Parts, index: int) -> Layer:
        local, owns_cache = is_local(parts, index, WINDOW_PERIOD), index < self.first_shared
        if local not in self.kinds:
            if not owns_cache:
                raise parts.refusal(f"a layer {index} with no earlier cache of its kind to share")
            self.kinds[local] = self._kind(parts, local)
        heads, rotary = self.kinds[local]
        window = window_of(parts, index, WINDOW_PERIOD)
        state: State = PagedState(heads.kv_count, heads.size, window)
        if owns_cache:
            self.last_owner[local] = index
        else:
            state = SharedState(self.last_owner[local])
        return Gemma4Layer(parts, rotary, Attention(parts, heads, rotary, state), self.extra)

    def _kind(self, parts: Parts, local: bool) -> tuple[Heads, Rotary]:
        """The settings have said this in several ways, and the tensors in one."""
        count, size = head_count(parts), max(parts.tensor("attn_q_norm.weight").shape, default=1)
        if parts.has("attn_qkv.weight"):
            keys = (parts.length("attn_qkv.weight") - count * size) // 2
        else:
            keys = parts.length("attn_k.weight")
        heads = Heads(count, keys // max(size, 1), size).checked(parts)
        # Keys that are also values must keep the order of their channels.
        has_values = parts.has("attn_v.weight") or parts.has("attn_qkv.weight")
        return heads, RotarySettings(parts, local).read(size, interleaved=has_values)

    def __call__(self, batch: Batch, states: list[Any]) -> Array:
        x, extras = self.embedded(batch) * self.width**0.5, None
        if self.extra:
            by_layer = len(x), self.depth, self.extra
            looked_up = nn.embedding(batch.ids, self.extra_table).reshape(by_layer)
            projected = (self.extra_projection(x) * self.width**-0.5).reshape(by_layer)
            extras = (self.extra_norm(projected) + looked_up * self.extra**0.5) * 0.5**0.5
        for i, rotation in enumerate(self.rotations(batch)):
            extra = None if extras is None else extras[:, i]
            x = self.layers[i](x, batch, rotation, states[i], extra)
        return self.logits(x)
