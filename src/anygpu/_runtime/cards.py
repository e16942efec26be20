"""Tells whether two devices are one card, which several drivers may each offer."""

from __future__ import annotations

import re

from anygpu._runtime.backend import Kind
from anygpu._runtime.devices import Device

# Drivers agree on no number for a card, and spell its name differently, but all name its make.
_MAKES = {
    "NVIDIA": re.compile(r"nvidia|geforce|quadro|tesla", re.I),
    "AMD": re.compile(r"\bamd\b|radeon|\bgfx\d", re.I),
    "Intel": re.compile(r"intel", re.I),
}


def _make(device: Device) -> str | None:
    name = device.adapter.description
    return next((make for make, pattern in _MAKES.items() if pattern.search(name)), None)


def _driver(device: Device) -> tuple[str, str]:
    return re.split(r"[:+]", device.name)[0], device.adapter.driver


def may_share_memory(a: Device, b: Device) -> bool:
    """False only if two devices surely have memory of their own."""
    are_discrete = [device.adapter.kind is Kind.DISCRETE for device in (a, b)]
    if a.adapter is b.adapter or not any(are_discrete):  # all others use the host's
        return True
    if not all(are_discrete) or _driver(a) == _driver(b):  # a driver lists each card once
        return False
    return _make(a) == _make(b) or None in (_make(a), _make(b))
