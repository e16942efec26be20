"""BERT, as an embedding model: MiniLM, BGE, E5 and the like."""

from __future__ import annotations

import anygpu as ag
from anygpu import Array, nn
from anygpu.llm._engine.network import Precision
from anygpu.llm._families.shared.attention import Heads
from anygpu.llm._families.shared.builder import Builder
from anygpu.llm._families.shared.feed_forward import activation_of, hidden_size, plain
from anygpu.llm._families.shared.pooling import Pooling
from anygpu.llm._files import Checkpoint
from anygpu.llm._weights import Weights


class Layer:
    def __init__(self, builder: Builder, heads: Heads) -> None:
        self.heads, self.precision, width = heads, builder.precision, builder.width
        builder.split("attn_qkv", attn_q=width, attn_k=width, attn_v=width)
        self.projections = [builder.linear(f"attn_{name}", width, width) for name in "qkv"]
        self.output = builder.linear("attn_output", width, width)
        self.attention_norm = builder.layer_norm("attn_output_norm")
        self.mlp = plain(builder, hidden_size(builder), activation_of(builder, "gelu"))
        self.output_norm = builder.layer_norm("layer_output_norm")

    def __call__(self, x: Array, seen: Array) -> Array:
        by_head = *x.shape[:2], self.heads.count, -1
        q, k, v = (ag.moveaxis(part(x).reshape(by_head), 1, 2) for part in self.projections)
        heads = nn.attention(q, k, v, seen, precision=self.precision)
        x = self.attention_norm(x + self.output(ag.moveaxis(heads, 1, 2).reshape(x.shape)))
        return self.output_norm(x + self.mlp(x))


class Bert:
    def __init__(self, checkpoint: Checkpoint, weights: Weights, precision: Precision) -> None:
        builder, size = Builder(checkpoint, weights, precision), checkpoint.settings.size
        builder.choice(
            "kind of position", ["absolute"], "position_embedding_type", default="absolute"
        )
        if checkpoint.settings.flag("is_decoder", default=False):
            raise builder.refusal("BERT as a decoder")
        if builder.has("classifier.weight") or builder.has("cls.output.weight"):
            raise builder.refusal("a classifier or reranker")
        self.width, self.vocabulary = builder.width, builder.length("token_embd.weight")
        self.trained_context = size("{arch}.context_length", "max_position_embeddings")
        self.embedding = builder.matrix("token_embd.weight", self.vocabulary, self.width)
        self.places = builder.array("position_embd.weight", self.trained_context, self.width)
        kinds = max(builder.tensor("token_types.weight").rows, 1)
        self.kinds = builder.array("token_types.weight", kinds, self.width)
        self.norm, heads = builder.layer_norm("token_embd_norm"), Heads.read(builder)
        depth = size("{arch}.block_count", "num_hidden_layers")
        self.layers = [Layer(builder.layer(i), heads) for i in range(depth)]
        self.pooling, self.widest_row = Pooling.read(builder), max(builder.row_widths)
        checkpoint.skip("*pooler.dense.*", "*.position_ids", "cls.predictions.*", "cls.seq_*")

    def embed(self, ids: Array, lengths: Array) -> Array:
        tokens = ids.shape[1]
        places = ag.arange(tokens, dtype=ag.int32, device=ids.device)
        x = self.norm(nn.embedding(ids, self.embedding) + self.places[:tokens] + self.kinds[0])
        seen = (places < lengths[:, None])[:, None, None]
        for layer in self.layers:
            x = layer(x, seen)
        return self.pooling(x, places, lengths)
