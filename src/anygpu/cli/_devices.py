"""`anygpu devices`: what there is to run on, and why anything is missing."""

import json
from typing import Any

from anygpu._core import dtypes
from anygpu._errors import DeviceError
from anygpu._runtime import discovery
from anygpu._runtime.devices import Device
from anygpu._runtime.pool import size_text
from anygpu.cli import _options as options
from anygpu.cli._terminal import show


def devices(as_json: options.AsJson = False) -> None:
    """List the devices, best first. Each has its memory, emulated dtypes and fast paths."""
    found = [_describe(device) for device in discovery.devices()]
    skipped = discovery.skipped_backends()
    if as_json:
        show(json.dumps({"devices": found, "skipped": skipped}, indent=2) + "\n")
        return
    for entry in found:
        show("{name}: {description} ({kind}; {driver})\n".format(**entry))
        if "error" in entry:
            show(f"  cannot be opened: {entry['error']}\n")
            continue
        show(f"  memory      {size_text(entry['memory_bytes'])}\n")
        show(f"  emulated    {' '.join(entry['emulated_dtypes']) or 'no dtype'}\n")
        show(f"  fast paths  {', '.join(entry['fast_paths']) or 'none'}\n")
    for backend, reason in skipped.items():
        show(f"{backend} is skipped: {reason}\n")


def _describe(device: Device) -> dict[str, Any]:
    adapter = device.adapter
    entry: dict[str, Any] = {
        "name": device.name,
        "description": adapter.description,
        "kind": adapter.kind.name.lower(),
        "driver": adapter.driver,
    }
    try:
        capabilities = device.capabilities
    except (DeviceError, MemoryError) as error:
        return entry | {"error": str(error)}
    target = capabilities.target
    paths = {
        f"{capabilities.compute_units} threads": capabilities.simd_registers,
        f"subgroups of {target.subgroup_size}": target.subgroup_size,
        "int8 dot products": target.int8_dot,
        f"{'x'.join(map(str, target.matrix or ()))} matrix tiles": target.matrix,
    }
    return entry | {
        "memory_bytes": capabilities.memory_bytes,
        "dtypes": [dtype.name for dtype in dtypes.ELEMENT],
        "emulated_dtypes": [
            *(["int64", "uint64"] if not target.int64 else []),
            *(["float64", "complex128"] if not target.float64 else []),
        ],
        "fast_paths": [name for name, present in paths.items() if present],
    }
