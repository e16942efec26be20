"""BERT and the encoders with its layers: RoBERTa, XLM-RoBERTa, MPNet and nomic-bert."""

from __future__ import annotations

import numpy as np

import anygpu as ag
from anygpu import Array, nn
from anygpu.llm._families.shared.attention import Heads
from anygpu.llm._families.shared.builder import Builder, Module
from anygpu.llm._families.shared.encoder import Encoder, FullAttention
from anygpu.llm._families.shared.feed_forward import Gated, activation_of, hidden_size, plain
from anygpu.llm._families.shared.rotary import Rotary, RotarySettings

_COUNTING_FROM_PADDING = ("roberta", "xlm-roberta", "camembert", "mpnet")
_BUCKETS, _FARTHEST = 32, 128  # MPNet's, whatever its settings say


class Layer:
    def __init__(self, builder: Builder, rotary: Rotary | None, mlp: Module) -> None:
        self.attention, self.mlp = FullAttention(builder, Heads.read(builder), rotary), mlp
        self.attention_norm = builder.layer_norm("attn_output_norm")
        self.output_norm = builder.layer_norm("layer_output_norm")

    def __call__(self, x: Array, mask: Array, rotation: nn.Rotation | None) -> Array:
        x = self.attention_norm(x + self.attention(x, mask, rotation))
        return self.output_norm(x + self.mlp(x))


class Bert(Encoder):
    rotary: Rotary | None = None
    places: Array | None = None
    kinds: Array | None = None

    def prepare(self, builder: Builder) -> None:
        if builder.settings.flag("is_decoder", default=False):
            raise builder.refusal("BERT as a decoder")
        self.read_positions(builder)
        if builder.checkpoint.architecture != "mpnet":
            count = max(builder.tensor("token_types.weight").rows, 1)
            self.kinds = builder.array("token_types.weight", count, builder.width)
        self.norm = builder.layer_norm("token_embd_norm")
        within = map(builder.layer, range(self.depth))
        self.layers = [Layer(each, self.rotary, self.feed_forward(each)) for each in within]

    def read_positions(self, builder: Builder) -> None:
        key, self.first = "position_embedding_type", 0
        builder.choice("kind of position", ["absolute"], key, default="absolute")
        self.places = builder.array("position_embd.weight", self.trained_context, builder.width)
        if builder.settings.get("model_type") in _COUNTING_FROM_PADDING:
            self.first = builder.settings.integer("pad_token_id", default=1) + 1
            if not 0 <= self.first < self.trained_context:
                raise builder.refusal(f"a pad_token_id of {self.first - 1}")
            self.trained_context -= self.first

    def feed_forward(self, builder: Builder) -> Module:
        return plain(builder, hidden_size(builder), activation_of(builder, "gelu"))

    def hidden(self, x: Array, places: Array, seen: Array, second: Array) -> Array:
        if self.places is not None:
            x = x + self.places[self.first : self.first + len(places)]
        if self.kinds is not None:
            x = x + ag.where(
                second[..., None], self.kinds[min(len(self.kinds) - 1, 1)], self.kinds[0]
            )
        x, rotation = self.norm(x), self.rotary(places) if self.rotary else None
        for layer in self.layers:
            x = layer(x, seen, rotation)
        return x


class MPNet(Bert):
    """Each head adds to its scores a number for the distance between the two tokens."""

    def prepare(self, builder: Builder) -> None:
        super().prepare(builder)
        self.biases = builder.array("attn_rel_b.weight", _BUCKETS, Heads.read(builder).count)

    def hidden(self, x: Array, places: Array, seen: Array, second: Array) -> Array:
        ahead = places - places[:, None]
        # Near distances have a bucket each. From there on, buckets widen evenly on a log scale.
        near = _BUCKETS // 4
        starts = near * (_FARTHEST / near) ** (np.arange(1, near) / near)
        buckets = ag.minimum(abs(ahead), near) + (ahead > 0).astype(ag.int32) * (2 * near)
        for start in np.ceil(starts - 1e-6):
            buckets = buckets + (abs(ahead) >= int(start)).astype(ag.int32)
        biases = ag.moveaxis(self.biases[buckets], -1, 0)
        return super().hidden(x, places, ag.where(seen, biases, -ag.inf), second)


class NomicBert(Bert):
    """Rotary positions, and a gated feed-forward block."""

    def read_positions(self, builder: Builder) -> None:
        settings = builder.settings
        for key in ("prenorm", "causal", "rotary_emb_interleaved", "moe_every_n_layers"):
            if settings.get(key):
                raise builder.refusal(f"nomic-bert with {key}")
        # It goes further only with dynamic rope scaling.
        trained = settings.size("max_trained_positions", default=self.trained_context)
        self.trained_context = min(self.trained_context, trained)
        self.rotary = RotarySettings(builder).read(Heads.read(builder).size)

    def feed_forward(self, builder: Builder) -> Module:
        keys = "hidden_act", "activation_function"
        builder.choice("activation", ["silu", "swiglu"], *keys, default="silu")
        return Gated(builder, gate=lambda gate, up: nn.silu(gate) * up)
