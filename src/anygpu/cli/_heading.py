"""The line that tells which model runs where."""

from __future__ import annotations

from typing import TYPE_CHECKING

from anygpu.cli._terminal import note

if TYPE_CHECKING:
    from anygpu.llm import Model


def announce(model: Model, *, with_context: bool = False) -> None:
    line = f"{model.name} on {model.device} ({model.device.adapter.description})"
    note(f"{line}, context {model.context:,}" if with_context else line)
