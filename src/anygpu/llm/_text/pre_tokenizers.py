"""How byte-level vocabularies split text before merging, by the name that a GGUF file gives.

A GGUF file holds only the name. The patterns are those that each model's tokenizer.json publishes.
"""

import warnings
from typing import NamedTuple

from anygpu.llm._errors import ModelError, printable


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]  # each one splits the pieces that the one before left
    whole_words: bool = False  # a piece that is in the vocabulary is not merged from its bytes
    adds_bos: bool = False  # for files older than the add_bos_token setting
    composes: bool = False  # NFC


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _words(digits: str, letters: str = r"\p{L}") -> str:
    symbols = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return "|".join((_CONTRACTION, f"{_LEAD}[{letters}]+", digits, symbols, _SPACES))


def _cased_words(digits: str, ending: str = "") -> str:
    words = (f"{_LEAD}{_UPPER}*{_LOWER}+{ending}", f"{_LEAD}{_UPPER}+{_LOWER}*{ending}")
    return "|".join((*words, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES))


_DEEPSEEK_V3 = (
    _THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _SPACES,
)
_DEEPSEEK_CODER = (
    r"[\r\n]",
    r"\s?\p{L}+",
    r"\s?\p{P}+",
    "[\u0800-\u9fa5\uac00-\ud7ff]+",
    _DIGIT,
)
_FAMILIES = {
    "gpt-2 phi-2 mpt olmo jais exaone4 roberta-bpe modern-bert": PreTokenizer((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b": PreTokenizer((_DIGIT, _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 lfm2": PreTokenizer(
        (_words(_THREE_DIGITS),), whole_words=True, adds_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": PreTokenizer((_words(_THREE_DIGITS),)),
    "glm4": PreTokenizer((_words(_THREE_DIGITS),), whole_words=True),
    "qwen2 deepseek-r1-qwen": PreTokenizer((_words(_DIGIT),), composes=True),
    "stablelm2 hunyuan": PreTokenizer((_words(_DIGIT),)),
    "qwen35": PreTokenizer((_words(_DIGIT, r"\p{L}\p{M}"),), composes=True),
    "gpt-4o llama4": PreTokenizer(
        (_cased_words(_THREE_DIGITS, f"{_CONTRACTION}?"),), whole_words=True
    ),
    "tekken pixtral": PreTokenizer((_cased_words(_DIGIT),), whole_words=True, adds_bos=True),
    "deepseek-v3 hunyuan-dense": PreTokenizer(_DEEPSEEK_V3),
    "deepseek-coder": PreTokenizer(_DEEPSEEK_CODER),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
}
PRE_TOKENIZERS = {name: rules for names, rules in _FAMILIES.items() for name in names.split()}


def find_pre_tokenizer(name: str, origin: str) -> PreTokenizer:
    if name in ("", "default"):
        warnings.warn(
            f"{printable(origin, 400)} names no pre-tokenizer, so GPT-2's is assumed and token ids"
            " may be wrong; convert the model again, or name one with pre_tokenizer=",
            stacklevel=2,
        )
        name = "gpt-2"
    if name not in PRE_TOKENIZERS:
        raise ModelError(
            f"{origin} needs the unknown pre-tokenizer '{printable(name)}'; use the model's"
            " safetensors files, or name an equivalent with pre_tokenizer="
        )
    return PRE_TOKENIZERS[name]
