"""What models share that read whole texts at once, for a vector or a score."""

from __future__ import annotations

import anygpu as ag
from anygpu import Array, nn
from anygpu.llm._engine.network import Precision
from anygpu.llm._families.shared.attention import Heads
from anygpu.llm._families.shared.builder import Builder, Module, as_stored
from anygpu.llm._families.shared.pooling import Pooling
from anygpu.llm._families.shared.rotary import Rotary
from anygpu.llm._files import Checkpoint
from anygpu.llm._weights import Weights


class FullAttention:
    """Each token sees all of its text, or as far as `reach` on either side."""

    def __init__(
        self,
        builder: Builder,
        heads: Heads,
        rotary: Rotary | None = None,
        reach: int | None = None,
    ) -> None:
        self.heads, self.precision, self.rotary = heads, builder.precision, rotary
        self.window = None if reach is None else reach + 1
        width, inner = builder.width, heads.count * heads.size
        order = as_stored if rotary is None else rotary.order
        builder.split("attn_qkv", attn_q=inner, attn_k=inner, attn_v=inner)
        self.q = builder.linear("attn_q", inner, width, order)
        self.k = builder.linear("attn_k", inner, width, order)
        self.v = builder.linear("attn_v", inner, width)
        self.output = builder.linear("attn_output", width, inner)

    def __call__(self, x: Array, mask: Array | None, rotation: nn.Rotation | None = None) -> Array:
        """`x` is (texts, tokens, width)."""
        by_head = *x.shape[:2], self.heads.count, -1
        q, k, v = (part(x).reshape(by_head) for part in (self.q, self.k, self.v))
        if rotation is not None:
            q, k = nn.rope(q, rotation), nn.rope(k, rotation)
        q, k, v = (ag.moveaxis(part, 1, 2) for part in (q, k, v))
        heads = nn.attention(q, k, v, mask, window=self.window, precision=self.precision)
        return self.output(ag.moveaxis(heads, 1, 2).reshape(*x.shape[:2], -1))


class Encoder:
    """A family builds its layers in `prepare`, and runs them in `hidden`."""

    def __init__(self, checkpoint: Checkpoint, weights: Weights, precision: Precision) -> None:
        builder, size = Builder(checkpoint, weights, precision), checkpoint.settings.size
        self.vocabulary = builder.length("token_embd.weight")
        self.trained_context = size(
            "{arch}.context_length", "max_position_embeddings", "n_positions"
        )
        self.depth = size("{arch}.block_count", "num_hidden_layers", "n_layer")
        self.embedding = builder.matrix("token_embd.weight", self.vocabulary, builder.width)
        self.prepare(builder)
        # For lack of label names, llama.cpp's converter may call BERT's last matrix "cls".
        is_last = builder.has("cls.weight") and builder.length("cls.weight") != builder.width
        self.scores = is_last or builder.has("cls.output.weight")
        if self.scores:
            mode, head = self.scoring(builder)
            if (labels := builder.length("cls.output.weight")) != 1:
                raise builder.refusal(
                    f"a classifier with {labels} labels, where a reranker has one,"
                )
            score = builder.linear("cls.output", 1, builder.width, delicate=True)
            self.pooling = Pooling(1, mode, (head, score))
        else:
            self.pooling = Pooling.read(builder)
        self.width, self.widest_row = self.pooling.width, max(builder.row_widths)
        # What only training needed.
        checkpoint.skip("pooler.*", "*.position_ids", "lm_head.*", "decoder.*", "cls.*")

    def prepare(self, builder: Builder) -> None:
        raise NotImplementedError

    def scoring(self, builder: Builder) -> tuple[str, Module]:
        """A reranker's pooling, and what lies between that and its last matrix."""
        name = "pooler" if builder.has("pooler.weight") else "cls"
        if not (builder.has(f"{name}.weight") and builder.has("cls.output.weight")):
            raise builder.refusal(
                "a classifier with no pooler, which llama.cpp's converter drops from BERT's GGUF,"
            )
        dense = builder.linear(name, builder.width, builder.width, delicate=True)
        return "cls", lambda x: ag.tanh(dense(x))

    def hidden(self, x: Array, places: Array, seen: Array, second: Array) -> Array:
        """`seen` masks the padding, and `second` is True in the second text of a pair."""
        raise NotImplementedError

    def embed(self, ids: Array, lengths: Array, splits: Array) -> Array:
        places = ag.arange(ids.shape[1], dtype=ag.int32, device=ids.device)
        seen, second = (places < lengths[:, None])[:, None, None], places >= splits[:, None]
        x = self.hidden(nn.embedding(ids, self.embedding), places, seen, second)
        return self.pooling(x, places, lengths)
