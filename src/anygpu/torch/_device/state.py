"""What `register` was asked for."""

from __future__ import annotations

from dataclasses import dataclass

from anygpu._runtime.devices import Device
from anygpu.random import Generator

NAME = "anygpu"


@dataclass
class Registration:
    device: Device
    strict: bool
    generator: Generator
    seed: int = 0


registered: list[Registration] = []  # one at most: PyTorch cannot forget a device


def current() -> Registration:
    if not registered:
        raise RuntimeError("PyTorch has no device 'anygpu' yet; call anygpu.torch.register()")
    return registered[0]
