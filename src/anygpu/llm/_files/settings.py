"""Typed access to GGUF metadata and to JSON configuration."""

import math
import reprlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar, cast

from anygpu.llm._errors import ModelError
from anygpu.llm._files.reading import parse_object, read_text

T = TypeVar("T")


class Settings:
    """A file's settings.

    A getter takes one or more keys and uses the first that is present, so one call serves both
    formats: `settings.size("{arch}.block_count", "num_hidden_layers")`. `{arch}` stands for a
    GGUF file's architecture, a dot reaches into a nested JSON object, and JSON's null counts as
    absent. A missing or mistyped value is a `ModelError` that names the key. Pass `default` only
    where the format itself defines what absence means.
    """

    def __init__(self, values: Mapping[str, Any], origin: object) -> None:
        self.values = values
        self.origin = str(origin)

    @classmethod
    def from_json(cls, path: Path, *, optional: bool = False) -> "Settings":
        if optional and not path.exists():
            return cls({}, path)
        return cls(parse_object(read_text(path), path), path)

    def __contains__(self, key: str) -> bool:
        return self.get(key) is not None

    def get(self, *keys: str) -> Any:
        """The unchecked value, or None. Arrays are lists."""
        for key in map(self._expand, keys):
            value = self.values.get(key)
            if value is None:
                value = self.values
                for part in key.split("."):
                    value = value.get(part) if isinstance(value, Mapping) else None
            if value is not None:
                return value
        return None

    def integer(self, *keys: str, default: int | None = None) -> int:
        return self._checked(keys, default, "an integer", lambda value: type(value) is int)

    def size(self, *keys: str, default: int | None = None) -> int:
        """An integer that is safe to divide by."""
        return self._checked(keys, default, "a positive integer", _is_size)

    def number(self, *keys: str, default: float | None = None) -> float:
        return float(self._checked(keys, default, "a finite number", _is_finite))

    def positive(self, *keys: str, default: float | None = None) -> float:
        return float(
            self._checked(keys, default, "positive", lambda value: _is_finite(value) and value > 0)
        )

    def entry(self, index: int, *keys: str) -> Any:
        """The unchecked item of a list that has one for each layer."""
        kind = f"a list that reaches layer {index}"
        items: list[Any] = self._checked(
            keys, None, kind, lambda value: isinstance(value, list) and index < len(value)
        )
        return items[index]

    def flag(self, *keys: str, default: bool | None = None) -> bool:
        return self._checked(keys, default, "true or false", lambda value: type(value) is bool)

    def text(self, *keys: str, default: str | None = None) -> str:
        return self._checked(keys, default, "a string", lambda value: type(value) is str)

    def integers(self, *keys: str, default: list[int] | None = None) -> list[int]:
        """A list of integers; a lone integer counts as a list of one."""
        if type(value := self.get(*keys)) is int:
            return [value]
        return self._checked(keys, default, "a list of integers", _list_of(int))

    def numbers(self, *keys: str, default: list[float] | None = None) -> list[float]:
        return self._checked(keys, default, "a list of numbers", _list_of(int, float))

    def texts(self, *keys: str, default: list[str] | None = None) -> list[str]:
        return self._checked(keys, default, "a list of strings", _list_of(str))

    def _expand(self, key: str) -> str:
        architecture = self.values.get("general.architecture")
        return key.replace("{arch}", architecture) if isinstance(architecture, str) else key

    def _checked(
        self, keys: tuple[str, ...], default: T | None, kind: str, fits: Callable[[Any], bool]
    ) -> T:
        for key in keys:
            if (value := self.get(key)) is not None:
                if not fits(value):
                    found = reprlib.repr(value)
                    raise ModelError(
                        f"{self.origin}: {self._expand(key)} must be {kind}, not {found}"
                    )
                return cast(T, value)
        if default is None:
            names = [name for name in map(self._expand, keys) if "{arch}" not in name]
            raise ModelError(f"{self.origin} lacks the setting {' or '.join(names or keys)}")
        return default


def _is_size(value: Any) -> bool:
    return type(value) is int and 0 < value < 1 << 63


def _is_finite(value: Any) -> bool:
    if type(value) is int:
        return value.bit_length() < 1024
    return type(value) is float and math.isfinite(value)


def _list_of(*kinds: type) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and set(map(type, value)) <= set(kinds)
