"""How byte-level vocabularies split text before merging, by the name that a GGUF file gives.

A GGUF file holds only the name. The patterns are those that each model's tokenizer.json publishes.
"""

import hashlib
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
_CASED_LETTERS = (
    "A-Za-z\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af"
    "\u0370-\u0373\u0376\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1"
    "\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd"
    "\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d"
    "\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4"
    "\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec"
    "\u1ff2-\u1ff4\u1ff6-\u1ffc\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128"
    "\u212a-\u212d\u212f-\u2134\u2139\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b"
    "\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b\ua722-\ua76f\ua771-\ua787"
    "\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a"
    "\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2"
    "\U00010cc0-\U00010cf2\U000118a0-\U000118df\U0001e900-\U0001e943"
)
_DEEPSEEK_LLM = (
    r"[\r\n]",
    rf"\s?[{_CASED_LETTERS}]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    "[\u0800-\u9fa5\uac00-\ud7ff]+",
    r"\p{N}+",
)
_FAMILIES = {
    "gpt-2 phi-2 mpt olmo jais exaone4 roberta-bpe modern-bert granite-docling": PreTokenizer(
        (_GPT2,)
    ),
    "smollm starcoder refact command-r codeshell exaone minerva-7b": PreTokenizer((_DIGIT, _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 lfm2": PreTokenizer(
        (_words(_THREE_DIGITS),), whole_words=True, adds_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": PreTokenizer((_words(_THREE_DIGITS),)),
    "glm4 glm5": PreTokenizer((_words(_THREE_DIGITS),), whole_words=True),
    "qwen2 deepseek-r1-qwen": PreTokenizer((_words(_DIGIT),), composes=True),
    "stablelm2 hunyuan": PreTokenizer((_words(_DIGIT),)),
    "qwen35": PreTokenizer((_words(_DIGIT, r"\p{L}\p{M}"),), composes=True),
    "gpt-4o llama4": PreTokenizer(
        (_cased_words(_THREE_DIGITS, f"{_CONTRACTION}?"),), whole_words=True
    ),
    "tekken pixtral": PreTokenizer((_cased_words(_DIGIT),), whole_words=True, adds_bos=True),
    "deepseek-v3 hunyuan-dense": PreTokenizer(_DEEPSEEK_V3),
    "minimax-m2": PreTokenizer((_cased_words(_THREE_DIGITS, f"{_CONTRACTION}?"),), composes=True),
    "deepseek-llm": PreTokenizer(_DEEPSEEK_LLM),
    "deepseek-coder": PreTokenizer(_DEEPSEEK_CODER),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
}
PRE_TOKENIZERS = {name: rules for names, rules in _FAMILIES.items() for name in names.split()}
# Files from before the setting existed name none. Merges are learnt through one pre-tokenizer, so
# a published list of them, known here by the start of its SHA-256, proves which.
_BY_MERGES = {
    "04e3597d7996f292": "gpt-2",
    "0a1f07b1d32153dc": "mpt",
    "0cd100e0ab7dbd83": "llama-bpe",
    "1101bfa1f9e8faaa": "command-r",
    "26a620e10c7991c8": "falcon",
    "3c86e94c54c92cfe": "deepseek-coder",
    "8715d8d6d92d1b0c": "starcoder",
    "aea6ed50becdb3be": "smollm",
    "bbeef245f0b03a96": "qwen2",
    "cb5bed793622288a": "deepseek-llm",
    "da302fc35c8c3284": "refact",
}


def find_pre_tokenizer(name: str, merges: list[str], origin: str) -> PreTokenizer:
    if name in ("", "default"):
        digest = hashlib.sha256("\n".join(merges).encode()).hexdigest()[:16]
        if digest not in _BY_MERGES:
            raise ModelError(
                f"{origin} names no pre-tokenizer, so its token ids cannot be known; use a newer"
                " conversion of the model, or add the name with gguf-new-metadata --pre-tokenizer"
            )
        name = _BY_MERGES[digest]
    if name not in PRE_TOKENIZERS:
        raise ModelError(
            f"{origin} needs the unknown pre-tokenizer '{printable(name)}'; use the model's"
            " safetensors files, or name an equivalent with pre_tokenizer="
        )
    return PRE_TOKENIZERS[name]
