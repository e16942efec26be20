"""`anygpu check --report`: all that we need to know of a GPU that we do not have."""

from __future__ import annotations

import json
import re
import tempfile
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from anygpu._errors import DeviceError, KernelError
from anygpu.cli._kernels import described, model_workloads
from anygpu.cli._terminal import note

if TYPE_CHECKING:
    from anygpu._runtime.devices import Device

# The folders of a path in a message, which may hold a user's name. Tracebacks quote theirs.
_FOLDERS = re.compile(
    r"""(?<=["'])(?:[A-Za-z]:)?[/\\][^"'\n]*[/\\]|(?<![\w)])(?:[A-Za-z]:)?[/\\]\S*[/\\]"""
)


def _statistics(device: Device) -> list[dict[str, Any]]:
    from anygpu import llm
    from anygpu._checks.workloads import array_workloads
    from anygpu._runtime.dry_run import dry_twin
    from anygpu.llm._synthetic import SHAPES, write_model

    twin, driver = dry_twin(device)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        shape = replace(SHAPES["llama-3.2-1b"], vocabulary=4096)
        path = write_model(Path(folder, "model.gguf"), shape, layers=1)
        model = llm.load(path, twin, context=2048, progress=False)
        return described(driver, [*model_workloads(model), *array_workloads(twin)])


def _benchmark(device: Device) -> list[dict[str, Any]]:
    from anygpu._checks.benchmark import benchmark

    return benchmark(device)


def _attempt(part: Callable[[Device], Any], device: Device) -> Any:
    """A driver that fails is what a report is for."""
    try:
        return part(device)
    except (DeviceError, KernelError, MemoryError) as error:
        return {"error": str(error)}


def _without_folders(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_folders(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_without_folders, value))
    return _FOLDERS.sub("", value) if isinstance(value, str) else value


def write_report(file: Path, device: Device, checked: dict[str, Any]) -> None:
    note("compiling a model's kernels, and timing a few operators")
    report = checked | {
        "capabilities": asdict(device.capabilities),
        "kernels": _attempt(_statistics, device),
        "benchmark": _attempt(_benchmark, device),
    }
    text = json.dumps(_without_folders(report), indent=2, default=lambda x: sorted(map(str, x)))
    file.write_text(text + "\n", encoding="utf-8")
    note(f"wrote {file}")
