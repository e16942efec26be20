"""How an embedding model turns its tokens' vectors into one for the text."""

from __future__ import annotations

from dataclasses import dataclass

import anygpu as ag
from anygpu import Array, nn
from anygpu.llm._errors import ModelError, printable
from anygpu.llm._families.shared.builder import Builder
from anygpu.llm._files import Settings, layout
from anygpu.llm._files.reading import parse_object, read_text

_IN_GGUF = {1: "mean", 2: "cls", 3: "lasttoken"}
_OLDER_NAMES = {"mean_tokens": "mean", "cls_token": "cls", "max_tokens": "max"}
_MODES = ("mean", "cls", "lasttoken", "max")


@dataclass(frozen=True)
class Pooling:
    """A model that prescribes none gets the plain mean, as in sentence-transformers."""

    mode: str = "mean"
    normalised: bool = False

    @classmethod
    def read(cls, builder: Builder) -> Pooling:
        if not builder.is_gguf:
            return cls._from_modules(builder)
        if "{arch}.pooling_type" not in builder.settings:
            return cls()
        if (number := builder.settings.integer("{arch}.pooling_type")) not in _IN_GGUF:
            raise builder.refusal(f"the pooling type {number}")
        return cls(_IN_GGUF[number], True)  # GGUF does not say; llama.cpp normalises

    @classmethod
    def _from_modules(cls, builder: Builder) -> Pooling:
        folder = builder.checkpoint.path
        if not (path := folder / layout.MODULES).exists():
            return cls()
        modules = parse_object(f'{{"all": {read_text(path)}}}', path)["all"]
        if not isinstance(modules, list) or not all(isinstance(m, dict) for m in modules):
            raise ModelError(f"{path} does not hold a list of modules")
        kinds = [Settings(module, path).text("type").rpartition(".")[2] for module in modules]
        if other := set(kinds) - {"Transformer", "Pooling", "Normalize"}:
            raise ModelError(f"{path}: the module '{printable(min(other))}' is not supported")
        if "Pooling" not in kinds:
            return cls(normalised="Normalize" in kinds)
        settings = Settings.from_json(folder / layout.POOLING)
        flagged = [
            name.removeprefix("pooling_mode_")
            for name, value in settings.values.items()
            if name.startswith("pooling_mode_") and value is True
        ]
        mode = settings.text("pooling_mode", default=" and ".join(flagged))
        if (mode := _OLDER_NAMES.get(mode, mode)) not in _MODES:
            raise ModelError(f"{settings.origin}: the pooling '{printable(mode)}' is not supported")
        return cls(mode, "Normalize" in kinds)

    def __call__(self, x: Array, places: Array, lengths: Array) -> Array:
        """`x` is (texts, tokens, width), and `places` counts the tokens."""
        real = (places < lengths[:, None])[..., None]
        if self.mode == "cls":
            pooled = x[:, 0].copy()
        elif self.mode == "max":
            pooled = ag.where(real, x, -ag.inf).max(axis=1)
        elif self.mode == "mean":
            pooled = ag.where(real, x, 0.0).sum(axis=1) / lengths[:, None].astype(x.dtype)
        else:
            pooled = ag.where((places == lengths[:, None] - 1)[..., None], x, 0.0).sum(axis=1)
        return nn.normalize(pooled, axis=-1) if self.normalised else pooled
