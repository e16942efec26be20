"""A model's files, whatever their format."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal

import numpy as np

from anygpu.llm._errors import ModelError, printable
from anygpu.llm._files.settings import Settings
from anygpu.llm._files.tensor import Tensor


@dataclass(frozen=True)
class SamplingDefaults:
    """What the model's authors recommend; None where they say nothing."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None

    @classmethod
    def read(
        cls, settings: Settings, prefix: str, temperature: str, penalty: str
    ) -> "SamplingDefaults":
        def number(key: str) -> float | None:
            return settings.number(prefix + key) if prefix + key in settings else None

        top_k = settings.integer(f"{prefix}top_k") if f"{prefix}top_k" in settings else None
        return cls(number(temperature), top_k, number("top_p"), number("min_p"), number(penalty))


@dataclass(eq=False, repr=False)
class Checkpoint:
    """A model's settings and lazy tensors.

    Tensors have their GGUF names in both formats ("blk.0.attn_q.weight"); one with no GGUF name
    keeps its own. They read as GGUF holds them, but for the order of rows within and among heads:
    see `Tensor.interleave_heads`. A loader calls `take` for what it uses and `skip` for what it
    knows it can do without, then `check_all_used`.
    """

    name: str  # safe to print, as is `architecture`
    format: Literal["gguf", "safetensors"]
    path: Path  # the first GGUF file, or the folder
    architecture: str  # GGUF's name for it where there is one: Mistral is "llama"
    settings: Settings
    tensors: dict[str, Tensor]
    end_ids: frozenset[int]  # all that the files declare; `Tokenizer.end_ids` may add more
    sampling: SamplingDefaults
    suppressed_ids: frozenset[int] = frozenset()  # never to be generated
    vision: Path | None = None  # the mmproj file or the folder with its vision encoder
    used: set[str] = field(default_factory=set)
    skipped: set[str] = field(default_factory=set)

    def __repr__(self) -> str:
        return f"<Checkpoint {self.name}: {self.architecture}, {self.format}>"

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    @property
    def left_over(self) -> list[str]:
        accounted = self.used | self.skipped
        return [name for name in self.tensors if name not in accounted]

    def take(self, name: str, shape: tuple[int, ...] | None = None) -> Tensor:
        """The tensor, now counted as used. It must exist, and have `shape` if that is given."""
        if name not in self.tensors:
            raise ModelError(f"{self.path} lacks the tensor {name}")
        tensor = self.tensors[name]
        if shape is not None and tensor.shape != shape:
            raise ModelError(
                f"{self.path}: tensor {name} is {tensor.shape}, but the settings imply {shape}"
            )
        self.used.add(name)
        return tensor

    def take_optional(self, name: str, shape: tuple[int, ...] | None = None) -> Tensor | None:
        return self.take(name, shape) if name in self.tensors else None

    def split(self, fused: str, parts: Mapping[str, int], repeats: int = 1) -> None:
        """Replace a fused module's weight and bias, if there is one, by those of its parts.

        `parts` gives each one's name and number of rows. That pattern comes `repeats` times.
        """
        total = sum(parts.values())
        for kind in ("weight", "bias", "lora_b"):
            if (tensor := self.tensors.get(f"{fused}.{kind}")) is None:
                continue
            if tensor.shape[-2:][:1] != (total * repeats,) or min(parts.values()) < 1:
                raise ModelError(
                    f"{self.path}: tensor {tensor.name} is {tensor.shape}, but the settings imply"
                    f" {total * repeats} rows"
                )
            if twice := [p for p in parts if p != fused and f"{p}.{kind}" in self.tensors]:
                raise ModelError(f"{self.path} has both {tensor.name} and {twice[0]}.{kind}")
            rows, first = np.arange(total * repeats).reshape(repeats, total), 0
            del self.tensors[tensor.name]
            for part, count in parts.items():
                chosen = tensor.take(rows[:, first : first + count].reshape(-1))
                self.tensors[f"{part}.{kind}"] = replace(chosen, name=f"{part}.{kind}")
                first += count
        for kind in ("scale", "input_scale"):  # of the whole matrix, and so of each part
            if (tensor := self.tensors.pop(f"{fused}.{kind}", None)) is not None:
                for part in parts:
                    self.tensors[f"{part}.{kind}"] = replace(tensor, name=f"{part}.{kind}")
        if (tensor := self.tensors.pop(f"{fused}.lora_a", None)) is not None:
            # Under its one name, so that the parts share one array.
            self.tensors |= {f"{part}.lora_a": tensor for part in parts}

    def skip(self, *patterns: str) -> None:
        """Count as knowingly unused the tensors that match a pattern such as "vision_tower.*"."""
        self.skipped.update(
            name for name in self.left_over if any(fnmatchcase(name, each) for each in patterns)
        )

    def check_all_used(self) -> None:
        """Refuse a model with tensors that were neither taken nor skipped."""
        if names := self.left_over:
            listed = ", ".join(printable(name) for name in names[:3])
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            raise ModelError(
                f"{self.path} has tensors that the {self.architecture} family does not use, so"
                f" its results would be wrong: {listed}{more}"
            )
