"""BERT, as an embedding model: MiniLM, BGE, E5 and the like."""

from __future__ import annotations

import anygpu as ag
from anygpu import Array, nn
from anygpu.llm._engine.network import Precision
from anygpu.llm._families.shared.attention import Heads
from anygpu.llm._families.shared.feed_forward import activation_of, hidden_size, plain
from anygpu.llm._families.shared.parts import Parts
from anygpu.llm._families.shared.pooling import Pooling
from anygpu.llm._files import Checkpoint
from anygpu.llm._weights import Weights


class Layer:
    def __init__(self, parts: Parts, heads: Heads) -> None:
        self.heads, self.precision, width = heads, parts.precision, parts.width
        parts.split("attn_qkv", attn_q=width, attn_k=width, attn_v=width)
        self.projections = [parts.linear(f"attn_{name}", width, width) for name in "qkv"]
        self.output = parts.linear("attn_output", width, width)
        self.attention_norm = parts.layer_norm("attn_output_norm")
        self.mlp = plain(parts, hidden_size(parts), activation_of(parts, "gelu"))
        self.output_norm = parts.layer_norm("layer_output_norm")

    def __call__(self, x: Array, seen: Array) -> Array:
        by_head = *x.shape[:2], self.heads.count, -1
        q, k, v = (ag.moveaxis(part(x).reshape(by_head), 1, 2) for part in self.projections)
        heads = nn.attention(q, k, v, seen, precision=self.precision)
        x = self.attention_norm(x + self.output(ag.moveaxis(heads, 1, 2).reshape(x.shape)))
        return self.output_norm(x + self.mlp(x))


class Bert:
    def __init__(self, checkpoint: Checkpoint, weights: Weights, precision: Precision) -> None:
        parts, size = Parts(checkpoint, weights, precision), checkpoint.settings.size
        parts.choice(
            "kind of position", ["absolute"], "position_embedding_type", default="absolute"
        )
        if checkpoint.settings.flag("is_decoder", default=False):
            raise parts.refusal("BERT as a decoder")
        if parts.has("classifier.weight") or parts.has("cls.output.weight"):
            raise parts.refusal("a classifier or reranker")
        self.width, self.vocabulary = parts.width, parts.length("token_embd.weight")
        self.trained_context = size("{arch}.context_length", "max_position_embeddings")
        self.embedding = parts.matrix("token_embd.weight", self.vocabulary, self.width)
        self.places = parts.array("position_embd.weight", self.trained_context, self.width)
        kinds = max(parts.tensor("token_types.weight").rows, 1)
        self.kinds = parts.array("token_types.weight", kinds, self.width)
        self.norm, heads = parts.layer_norm("token_embd_norm"), Heads.read(parts)
        depth = size("{arch}.block_count", "num_hidden_layers")
        self.layers = [Layer(parts.layer(i), heads) for i in range(depth)]
        self.pooling, self.widest_row = Pooling.read(parts), max(parts.row_widths)
        checkpoint.skip("*pooler.dense.*", "*.position_ids", "cls.predictions.*", "cls.seq_*")

    def embed(self, ids: Array, lengths: Array) -> Array:
        tokens = ids.shape[1]
        places = ag.arange(tokens, dtype=ag.int32, device=ids.device)
        x = self.norm(nn.embedding(ids, self.embedding) + self.places[:tokens] + self.kinds[0])
        seen = (places < lengths[:, None])[:, None, None]
        for layer in self.layers:
            x = layer(x, seen)
        return self.pooling(x, places, lengths)
