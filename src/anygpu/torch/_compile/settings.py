"""The options of both ways in."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from anygpu._runtime.devices import Device
from anygpu._runtime.discovery import get_device
from anygpu.nn._checking import is_fast


class Settings(NamedTuple):
    device: Device
    fast: bool
    strict: bool
    frozen: bool

    @staticmethod
    def of(options: Mapping[str, Any]) -> Settings:
        defaults: dict[str, Any] = {
            "device": None,
            "precision": "exact",
            "strict": False,
            "frozen": False,
        }
        if unknown := [name for name in options if name not in defaults]:
            raise ValueError(f"anygpu's options are {', '.join(defaults)}, not {unknown[0]!r}")
        device, precision, strict, frozen = (defaults | {**options}).values()
        for name, switch in (("strict", strict), ("frozen", frozen)):
            if not isinstance(switch, bool):
                raise TypeError(f"anygpu: {name} is True or False, not {switch!r}")
        return Settings(get_device(device), is_fast("anygpu", precision), strict, frozen)
