"""GGUF models with random weights, in well-known shapes or tiny ones.

Speed does not depend on what the weights say, so such a file stands in for a download in
benchmarks, demonstrations and tests. llama.cpp loads these files too.

    python -m anygpu.llm._synthetic llama-3.1-8b 8b.gguf
"""

import argparse
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from anygpu.llm._errors import ModelError
from anygpu.llm._text.decoding import byte_alphabet

TYPES = ("F32", "F16", "BF16", "Q8_0", "Q4_0", "Q5_0", "Q4_K", "Q5_K", "Q6_K")
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
_CONTROL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")

# The byte offset of each float16 scale in a block, and its size relative to the first. The second
# scale of a K format is that of its minimums, and this ratio centres the values on zero.
_SCALES = {
    Type.Q8_0: {0: 1.0},
    Type.Q4_0: {0: 1.0},
    Type.Q5_0: {0: 1.0},
    Type.Q4_K: {0: 1.0, 2: 7.5},
    Type.Q5_K: {0: 1.0, 2: 15.5},
    Type.Q6_K: {208: 1.0},
}
# Large tensors repeat a pool of blocks. Its size is a prime above any vocabulary's, so that no two
# rows of a matrix are equal.
_POOL_BLOCKS = 262_147


@dataclass(frozen=True)
class Shape:
    """A model's sizes. Derive others with `dataclasses.replace`."""

    architecture: str
    layers: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    tied: bool = False
    types: str | Sequence[str] = "Q4_K_M"
    experts: int = 0
    experts_used: int = 0
    context: int = 32768
    rope_base: float = 500_000.0


SHAPES = {
    "tiny": Shape("llama", 2, 256, 512, 4, 2, 64, 512, types=TYPES, context=2048),
    "smollm2-135m": Shape("llama", 30, 576, 1536, 9, 3, 64, 49152, tied=True, types="Q8_0"),
    "llama-3.2-1b": Shape("llama", 16, 2048, 8192, 32, 8, 64, 128256, tied=True),
    "llama-3.1-8b": Shape("llama", 32, 4096, 14336, 32, 8, 128, 128256),
    "qwen3-30b-a3b": Shape(
        "qwen3moe", 48, 2048, 768, 32, 4, 128, 151936, experts=128, experts_used=8
    ),
}


def write_model(
    path: str | os.PathLike[str],
    shape: Shape | str = "tiny",
    *,
    types: str | Sequence[str] | None = None,
    layers: int | None = None,
    tokenizer: bool = False,
    seed: int = 0,
) -> Path:
    """Write a model, and return its path. The same arguments give the same bytes.

    `shape` is a `Shape` or a key of `SHAPES`. `types` overrides its matrices' types: one of
    `TYPES`, "Q4_K_M" for that mix, or a list that the matrices take in turn. `tokenizer` adds a
    byte-level one with a ChatML template: id n below 256 is byte n, and 256 to 258 are
    <|endoftext|>, <|im_start|> and <|im_end|>, which is the end id.
    """
    if isinstance(shape, str):
        if shape not in SHAPES:
            raise ModelError(f"unknown model shape '{shape}'; choose from {', '.join(SHAPES)}")
        shape = SHAPES[shape]
    shape = replace(shape, types=types or shape.types, layers=layers or shape.layers)
    tensors = list(_typed_tensors(shape))
    path = Path(path)
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        _write_header(partial, shape, tensors, tokenizer)
        weights = _RandomWeights(seed)
        with partial.open("ab") as file:
            for _, dimensions, kind in tensors:
                file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))
                weights.write(file, dimensions, kind)
            file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    return path


def _tensors(model: Shape) -> Iterator[tuple[str, tuple[int, ...], bool]]:
    """Each tensor's name and shape, and whether the Q4_K_M mix gives it more bits."""
    width, hidden, eighth = model.width, model.hidden, model.layers // 8
    queries, keys = model.heads * model.head_size, model.kv_heads * model.head_size
    stack, suffix = ((model.experts,), "_exps") if model.experts else ((), "")
    yield "token_embd", (model.vocabulary, width), model.tied
    for layer in range(model.layers):
        finer = layer < eighth or layer >= 7 * model.layers // 8 or (layer - eighth) % 3 == 2
        block = f"blk.{layer}"
        yield f"{block}.attn_norm", (width,), False
        yield f"{block}.attn_q", (queries, width), False
        yield f"{block}.attn_k", (keys, width), False
        yield f"{block}.attn_v", (keys, width), finer
        yield f"{block}.attn_output", (width, queries), False
        if model.architecture.startswith("qwen3"):
            yield f"{block}.attn_q_norm", (model.head_size,), False
            yield f"{block}.attn_k_norm", (model.head_size,), False
        if model.experts:
            yield f"{block}.ffn_gate_inp", (model.experts, width), False
        yield f"{block}.ffn_norm", (width,), False
        yield f"{block}.ffn_gate{suffix}", (*stack, hidden, width), False
        yield f"{block}.ffn_up{suffix}", (*stack, hidden, width), False
        yield f"{block}.ffn_down{suffix}", (*stack, width, hidden), finer
    yield "output_norm", (width,), False
    if not model.tied:
        yield "output", (model.vocabulary, width), True


def _typed_tensors(model: Shape) -> Iterator[tuple[str, tuple[int, ...], Type]]:
    turns = [model.types] if isinstance(model.types, str) else model.types
    matrices = 0
    for name, dimensions, finer in _tensors(model):
        kind = "F32"
        if len(dimensions) > 1 and not name.endswith("ffn_gate_inp"):
            kind = turns[matrices % len(turns)].upper()
            matrices += 1
        if kind == "Q4_K_M":
            low, high = ("Q5_0", "Q8_0") if dimensions[-1] % gguf.QK_K else ("Q4_K", "Q6_K")
            kind = high if finer else low
        if kind not in TYPES:
            raise ModelError(f"unknown type '{kind}'; choose from {', '.join(TYPES)} or Q4_K_M")
        if dimensions[-1] % gguf.GGML_QUANT_SIZES[Type[kind]][0]:
            raise ModelError(f"the rows of {name} ({dimensions[-1]}) are not whole {kind} blocks")
        yield f"{name}.weight", dimensions, Type[kind]


def _write_header(
    path: Path, model: Shape, tensors: list[tuple[str, tuple[int, ...], Type]], tokenizer: bool
) -> None:
    writer = gguf.GGUFWriter(path, model.architecture)
    writer.add_block_count(model.layers)
    writer.add_context_length(model.context)
    writer.add_embedding_length(model.width)
    writer.add_feed_forward_length(model.hidden)
    writer.add_head_count(model.heads)
    writer.add_head_count_kv(model.kv_heads)
    writer.add_key_length(model.head_size)
    writer.add_value_length(model.head_size)
    writer.add_rope_dimension_count(model.head_size)
    writer.add_rope_freq_base(model.rope_base)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(model.vocabulary)
    if (file_type := f"MOSTLY_{model.types}") in gguf.LlamaFileType.__members__:
        writer.add_file_type(gguf.LlamaFileType[file_type])
    if model.experts:
        writer.add_expert_count(model.experts)
        writer.add_expert_used_count(model.experts_used)
        writer.add_expert_feed_forward_length(model.hidden)
    if tokenizer:
        _add_tokenizer(writer, model.vocabulary)
    else:
        writer.add_tokenizer_model("none")
    for name, dimensions, kind in tensors:
        block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        size = math.prod(dimensions) // block_values * block_bytes
        writer.add_tensor_info(name, dimensions, np.dtype(np.float32), size, kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()


def _add_tokenizer(writer: gguf.GGUFWriter, size: int) -> None:
    tokens = [*byte_alphabet(), *_CONTROL_TOKENS]
    if size <= len(tokens):
        raise ModelError(f"a tokenizer needs a vocabulary of over {len(tokens)}, not {size}")
    # The rest are a space and one letter, then two letters, and so on: each extends an earlier one.
    stems, merges = [tokens[ord(" ")]], []
    for index in range(size - len(tokens)):
        stem, letter = stems[index // 26], chr(ord("a") + index % 26)
        stems.append(stem + letter)
        merges.append(f"{stem} {letter}")
    tokens += stems[1:]
    normal, control = gguf.TokenType.NORMAL, gguf.TokenType.CONTROL
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types([control if token in _CONTROL_TOKENS else normal for token in tokens])
    writer.add_token_merges(merges)
    writer.add_bos_token_id(tokens.index("<|endoftext|>"))
    writer.add_eos_token_id(tokens.index("<|im_end|>"))
    writer.add_add_bos_token(False)
    writer.add_chat_template(CHAT_TEMPLATE)


class _RandomWeights:
    """Norm weights near 1, and matrices that keep the size of what they multiply."""

    def __init__(self, seed: int) -> None:
        self._random = np.random.default_rng(seed)
        self._pools: dict[tuple[Type, int], NDArray[np.uint8]] = {}

    def write(self, file: BinaryIO, dimensions: tuple[int, ...], kind: Type) -> None:
        if len(dimensions) == 1:
            file.write(self._random.normal(1.0, 0.1, dimensions).astype("<f4").data)
            return
        count = math.prod(dimensions) // gguf.GGML_QUANT_SIZES[kind][0]
        columns = dimensions[-1]
        if count <= _POOL_BLOCKS // 8:
            file.write(self._blocks(kind, count, columns**-0.5).data)
            return
        if (kind, columns) not in self._pools:
            self._pools[kind, columns] = self._blocks(kind, _POOL_BLOCKS, columns**-0.5)
        start = int(self._random.integers(_POOL_BLOCKS))
        while count:
            run = self._pools[kind, columns][start : start + count]
            file.write(run.data)
            start, count = 0, count - len(run)

    def _blocks(self, kind: Type, count: int, deviation: float) -> NDArray[np.uint8]:
        if kind not in _SCALES:
            values = self._random.normal(0.0, deviation, (count, 1)).astype(np.float32)
            return gguf.quantize(values, kind).view(np.uint8)
        blocks = self._random.integers(0, 256, (count, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
        # Scales differ between blocks, so that a kernel which reads the wrong one is caught.
        scales = self._random.uniform(0.5, 1.5, (count, 1))
        if len(_SCALES[kind]) == 1:
            scales *= self._random.choice((-1.0, 1.0), scales.shape)

        def set_scales(factor: float) -> None:
            for offset, ratio in _SCALES[kind].items():
                blocks[:, offset : offset + 2] = (scales * factor * ratio).astype("<f2").view("u1")

        set_scales(1.0)
        set_scales(deviation / float(gguf.dequantize(blocks[:1000], kind).std()))
        return blocks


def _main() -> None:
    parser = argparse.ArgumentParser(description="Write a GGUF model with random weights.")
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("path")
    parser.add_argument("--types", nargs="+", choices=(*TYPES, "Q4_K_M"))
    parser.add_argument("--layers", type=int, help="fewer layers, for a quick check")
    parser.add_argument("--tokenizer", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    try:
        write_model(**vars(parser.parse_args()))
    except (ModelError, OSError) as error:
        parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    _main()
