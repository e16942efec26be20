"""LoRA adapters, from PEFT's folders and llama.cpp's GGUF files.

An adapter adds `B @ A` to some matrices. Its factors join a checkpoint as further tensors of those
modules, such as "blk.0.attn_q.lora_a" and "blk.0.attn_q.lora_b", with the scale folded into B.
"""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from anygpu.llm._errors import ModelError, ModelNotFoundError, printable
from anygpu.llm._files import views
from anygpu.llm._files.checkpoint import Checkpoint
from anygpu.llm._files.gguf_header import read_header
from anygpu.llm._files.layout import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from anygpu.llm._files.names import gguf_tensor_names, unwrapped_names
from anygpu.llm._files.reading import PICKLE_ADVICE
from anygpu.llm._files.safetensors import read_tensors
from anygpu.llm._files.settings import Settings
from anygpu.llm._files.source import Source
from anygpu.llm._files.tensor import LOCAL, Tensor

PEFT_PREFIX = "base_model.model."
_IN_PEFT = re.compile(re.escape(PEFT_PREFIX) + r"(.+)\.lora_([AB])\.weight")
_IN_GGUF = re.compile(r"(.+)\.weight\.lora_([ab])")
_OTHER_METHODS = ("use_dora", "use_qalora", "alora_invocation_tokens", "layer_replication")
_CHANGING_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")  # values of init_lora_weights
# GGUF orders these modules' rows otherwise than transformers: by rotary pairs, and by value heads.
_INTERLEAVED = ("llama", "mistral3", "smollm3", "granite", "granitemoe", "granitehybrid")
_REORDERED = re.compile(r"qwen3(5|5moe|next) blk\.\d+\.(attn_qkv|attn_gate|ssm_\w+)")

Pair = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Adapter:
    path: Path
    pairs: Mapping[str, Pair]  # by module, under the names of its own format
    architecture: str | None = None  # only GGUF files state one

    def attach(self, checkpoint: Checkpoint) -> Checkpoint:
        """Add its tensors to the checkpoint, and give that."""
        is_gguf = self.architecture is not None
        if is_gguf and self.architecture != checkpoint.architecture:
            raise self._mismatch(checkpoint, f"it adapts a {printable(str(self.architecture))}")
        for own, (a, b) in self.pairs.items():
            module = own if is_gguf else _gguf_name(checkpoint.architecture, own)
            if not module.startswith("blk."):
                raise _unsupported(self.path, f"adapting {printable(own)}")
            base, shape = checkpoint.tensors.get(f"{module}.weight"), (b.shape[0], a.shape[1])
            if base is not None and base.shape != shape:
                raise self._mismatch(checkpoint, f"its {module} is {shape}, not {base.shape}")
            if is_gguf != (checkpoint.format == "gguf"):
                b = self._in_other_format(checkpoint, module, b)
            for kind, tensor in ("lora_a", a), ("lora_b", b):
                checkpoint.tensors[f"{module}.{kind}"] = replace(tensor, name=f"{module}.{kind}")
        return checkpoint

    def _in_other_format(self, checkpoint: Checkpoint, module: str, b: Tensor) -> Tensor:
        if _REORDERED.fullmatch(f"{checkpoint.architecture} {module}"):
            raise _unsupported(self.path, f"adapting {module} of a model in another file format")
        if checkpoint.architecture not in _INTERLEAVED or not module.endswith(("_q", "_k")):
            return b
        size = checkpoint.settings.size
        heads = size("{arch}.attention.head_count", "num_attention_heads")
        usual = size("{arch}.embedding_length", "hidden_size") // heads
        channels = size("{arch}.attention.key_length", "head_dim", default=usual)
        if channels % 2 or b.shape[0] % channels:
            raise self._mismatch(checkpoint, f"its {module} has no heads of size {channels}")
        order = np.arange(b.shape[0]).reshape(-1, 2, channels // 2).swapaxes(1, 2).reshape(-1)
        return b.take(order if checkpoint.format == "gguf" else np.argsort(order))

    def _mismatch(self, checkpoint: Checkpoint, why: str) -> ModelError:
        return ModelError(f"{self.path} is for another model than {checkpoint.name}: {why}")


def _unsupported(path: Path, what: str) -> ModelError:
    return ModelError(f"{path}: {what} is not supported; merge the adapter into its model")


def _gguf_name(architecture: str, module: str) -> str:
    (plain,) = unwrapped_names([f"{module}.weight"]).values()
    return gguf_tensor_names(architecture, [plain])[plain].removesuffix(".weight")


def check_applied(checkpoint: Checkpoint) -> None:
    """Refuse an adapter of which a built model has left a part unused."""
    for name in checkpoint.left_over:
        if name.endswith(".lora_a"):
            what = f"adapting {printable(name.removesuffix('.lora_a'))} of {checkpoint.name}"
            raise _unsupported(checkpoint.tensors[name].file.path, what)


def open_adapter(source: Source) -> Adapter:
    """Read and check the headers of a PEFT folder or a GGUF file."""
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path raises for an unknown ~user)
    if not os.fspath(source) or not path.exists():
        raise ModelNotFoundError(f"{source} does not exist; give a PEFT folder or a GGUF adapter")
    if path.name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
        path = path.parent
    return _open_peft(path) if path.is_dir() else _open_gguf(path)


def _open_gguf(path: Path) -> Adapter:
    header = read_header(path, LOCAL)
    settings = Settings(header.metadata, path)
    if (settings.get("general.type"), settings.get("adapter.type")) != ("adapter", "lora"):
        raise ModelError(f"{path} is not a LoRA adapter")
    if settings.get("adapter.alora.invocation_tokens"):
        raise _unsupported(path, "activated LoRA")
    alpha = settings.number("adapter.lora.alpha", default=0.0)  # 0 stands for the rank
    pairs = _pairs(path, header.tensors, _IN_GGUF, lambda _, rank: (alpha or rank) / rank)
    return Adapter(path, pairs, settings.text("general.architecture"))


def _open_peft(folder: Path) -> Adapter:
    if not (folder / ADAPTER_WEIGHTS).exists():
        advice = f": {PICKLE_ADVICE}" if (folder / "adapter_model.bin").exists() else ""
        raise ModelNotFoundError(f"{folder} has no {ADAPTER_WEIGHTS}{advice}")
    config = Settings.from_json(folder / ADAPTER_CONFIG)
    if (method := config.text("peft_type")) != "LORA":
        raise _unsupported(folder, f"the method {printable(method)}")
    for key in _OTHER_METHODS:
        if config.get(key):
            raise _unsupported(folder, key)
    if (start := str(config.get("init_lora_weights"))).lower().startswith(_CHANGING_THE_BASE):
        raise _unsupported(folder, f"starting from {printable(start)}, which changes the base,")

    def scale(module: str, rank: int) -> float:
        stabilised = config.flag("use_rslora", default=False)
        return _alpha(config, module) / (math.sqrt(rank) if stabilised else rank)

    tensors = read_tensors(LOCAL.open(folder / ADAPTER_WEIGHTS))
    return Adapter(folder, _pairs(folder, tensors, _IN_PEFT, scale))


def _alpha(config: Settings, module: str) -> float:
    """That of the first pattern that matches the end of the module's name, or else the usual."""
    patterns = config.get("alpha_pattern")
    for pattern in patterns if isinstance(patterns, dict) else ():
        try:
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return Settings({"alpha": patterns[pattern]}, config.origin).number("alpha")
        except re.error as error:
            raise ModelError(f"{config.origin}: alpha_pattern is invalid: {error}") from None
    return config.number("lora_alpha", default=8)


def _pairs(
    path: Path, tensors: list[Tensor], form: re.Pattern[str], scale: Callable[[str, int], float]
) -> dict[str, Pair]:
    factors: dict[str, dict[str, Tensor]] = {}
    for tensor in tensors:
        if not (match := form.fullmatch(tensor.name)) or len(tensor.shape) != 2:
            raise _unsupported(path, f"the tensor {printable(tensor.name)}")
        factors.setdefault(match[1], {})[match[2].lower()] = tensor
    if not factors:
        raise ModelError(f"{path} holds no tensors")
    pairs = {}
    for module, found in factors.items():
        if len(found) < 2 or not 0 < (rank := found["a"].shape[0]) == found["b"].shape[1]:
            raise ModelError(f"{path} is damaged: the factors of {printable(module)} do not match")
        pairs[module] = _scaled(found["a"], 1.0), _scaled(found["b"], scale(module, rank))
    return pairs


def _scaled(tensor: Tensor, scale: float) -> Tensor:
    """In float32, even if llama.cpp's converter packed it."""
    views.check_type(tensor, (*views.FLOATS, "Q8_0"))
    seen = replace(tensor, type="F32", row_bytes=4 * tensor.shape[1])
    return views.by_matrix(seen, lambda _: views.float_rows(tensor).astype(np.float32) * scale)
