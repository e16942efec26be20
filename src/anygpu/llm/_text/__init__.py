"""Text to tokens and back: tokenizers, incremental decoding and chat templates."""

from anygpu.llm._errors import ModelError
from anygpu.llm._files import Checkpoint, Progress, Source
from anygpu.llm._files.gguf import open_gguf
from anygpu.llm._files.source import locate
from anygpu.llm._text.decoding import TextStream
from anygpu.llm._text.from_folder import tokenizer_from_folder
from anygpu.llm._text.from_gguf import tokenizer_from_gguf
from anygpu.llm._text.tokenizer import Tokenizer

__all__ = ["TextStream", "Tokenizer", "load_tokenizer", "tokenizer_of"]


def tokenizer_of(checkpoint: Checkpoint, *, pre_tokenizer: str | None = None) -> Tokenizer | None:
    """The model's own tokenizer, or None if its files hold none.

    `pre_tokenizer` overrides the name in a GGUF file ("llama-bpe", "qwen2" and so on).
    """
    if checkpoint.format == "gguf":
        return tokenizer_from_gguf(checkpoint.settings, checkpoint.end_ids, pre_tokenizer)
    return tokenizer_from_folder(checkpoint.path)


def load_tokenizer(
    source: Source, *, pre_tokenizer: str | None = None, progress: Progress | bool = True
) -> Tokenizer:
    """The tokenizer of a GGUF file, a model folder or a Hugging Face name.

    A folder needs no weights, and safetensors weights are not downloaded. `pre_tokenizer`
    overrides the name in a GGUF file ("llama-bpe", "qwen2" and so on).
    """
    path, _ = locate(source, progress, weights=False)
    if path.is_dir():
        tokenizer = tokenizer_from_folder(path)
    else:
        tokenizer = tokenizer_of(open_gguf(path), pre_tokenizer=pre_tokenizer)
    if tokenizer is None:
        raise ModelError(f"{path} has no tokenizer")
    return tokenizer
