"""Which files of a folder or a repository make up a model, judged by their names."""

import re
from collections.abc import Collection

from anygpu.llm._errors import ModelError, ModelNotFoundError, printable
from anygpu.llm._files.reading import PICKLE_ADVICE

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
TOKENIZER = "tokenizer.json"
MODULES, POOLING = "modules.json", "1_Pooling/config.json"  # of sentence-transformers
_SMALL_FILES = (
    CONFIG,
    "generation_config.json",
    TOKENIZER,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    MODULES,
    POOLING,
)
_USUAL_QUANTIZATION = "Q4_K_M"
_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.\w+)")
_SHARD = re.compile(r"model(\.safetensors)?-\d+-of-\d+\.safetensors")


def part_names(name: str) -> list[str]:
    """Every part's name, from that of any one. A whole file is its own only part."""
    if not (match := _PART.fullmatch(name)) or not 1 <= int(match[2]) <= int(match[3]):
        return [name]
    stem, _, count, suffix = match.groups()
    return [f"{stem}-{index + 1:05}-of-{count}{suffix}" for index in range(int(count))]


def safetensors_weights(names: Collection[str]) -> list[str]:
    if WEIGHTS in names:
        return [WEIGHTS]
    shards = sorted(name for name in names if _SHARD.fullmatch(name))
    return sorted({*shards, *part_names(shards[0])}) if shards else []


def choose_files(
    names: Collection[str], origin: object, tag: str | None = None, *, weights: bool = True
) -> list[str]:
    """The files to load: a folder's small files and then its weights, or a GGUF model's parts.

    `tag` picks a GGUF model. With `weights=False`, only a tokenizer is wanted.
    """
    if tag is None:
        small = [name for name in _SMALL_FILES if name in names]
        if not weights and TOKENIZER in names:
            return small
        if (shards := safetensors_weights(names)) or INDEX in names:
            return [*small, *([INDEX] if INDEX in names else []), *shards] if weights else small
    models = sorted({part_names(name)[0] for name in names if _is_gguf_model(name)})
    if models:
        return part_names(_choose_gguf(models, origin, tag))
    if tag is not None:
        raise ModelNotFoundError(f"{origin} has no GGUF files, so :{tag} picks nothing")
    if any(name.endswith((".bin", ".pt", ".pth", ".ckpt", ".pkl")) for name in names):
        raise ModelError(f"{origin} has no {WEIGHTS}: {PICKLE_ADVICE}")
    raise ModelNotFoundError(f"{origin} holds no model: it has no {WEIGHTS} and no GGUF file")


def _is_gguf_model(name: str) -> bool:
    # Vision projectors and calibration data are GGUF files too.
    file = name.lower().rpartition("/")[2]
    return file.endswith(".gguf") and "mmproj" not in file and not file.startswith("imatrix")


def _choose_gguf(models: list[str], origin: object, tag: str | None) -> str:
    if tag is None and len(models) == 1:
        return models[0]
    wanted = re.escape(tag or _USUAL_QUANTIZATION)
    # An underscore continues a tag: Q6_K is not Q6_K_L, as F16 is not BF16.
    pattern = re.compile(rf"(^|[-._/]){wanted}($|[-./])", re.IGNORECASE)
    matches = [name for name in models if pattern.search(name)]
    if len(matches) == 1:
        return matches[0]
    listed = ", ".join(printable(name) for name in (matches or models)[:8])
    if tag is not None and not matches:
        raise ModelNotFoundError(f"{origin} has no {tag} file; it has {listed}")
    raise ModelError(f"{origin} has several GGUF models; name one of {listed}")
