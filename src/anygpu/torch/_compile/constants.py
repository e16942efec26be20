"""What depends on the weights alone: PyTorch computes it once, and it stays on the device."""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.fx import Node, map_arg

from anygpu._core.array import Array, upload
from anygpu._runtime.devices import Device
from anygpu.torch._aten.tensors import to_device
from anygpu.torch._compile.digests import digest_of

# By content, so that graphs for other shapes share their weights, and so do old and new weights.
_on_devices: weakref.WeakValueDictionary[Hashable, Array] = weakref.WeakValueDictionary()


def _upload_once(values: NDArray[Any], device: Device) -> Array:
    values = np.asarray(values, order="C")
    digest = digest_of([values.reshape(-1).view(np.uint8).data])
    key = device, values.dtype, values.shape, digest
    array = _on_devices.get(key)
    if array is None:
        array = _on_devices[key] = upload(values, device)
    return array


class Constants:
    def __init__(self, given: dict[Node, Any], device: Device) -> None:
        self._given, self._device = given, device
        self._arrays: dict[Node, Array] = {}
        self._uploads: list[Array] = []  # views do not keep them in `_on_devices`

    def on_host(self, node: Node) -> Any:
        """Computed anew, since a copy of every folded weight would double the host's memory."""
        values: dict[Node, Any] = {}
        pending = [node]
        while pending:
            last = pending[-1]
            if last in self._given:
                values[pending.pop()] = self._given[last]
            elif missing := [n for n in last.all_input_nodes if n not in values]:
                pending.append(missing[0])
            else:
                arguments, keywords = map_arg((last.args, last.kwargs), values.__getitem__)
                function: Any = last.target
                values[pending.pop()] = function(*arguments, **keywords)
        return values[node]

    def on_device(self, node: Node) -> Any:
        if node not in self._arrays:
            value = self.on_host(node)
            if not isinstance(value, Tensor):
                return value
            self._arrays[node] = to_device(value, self._device, self._send)
        return self._arrays[node]

    def _send(self, values: NDArray[Any], device: Device) -> Array:
        self._uploads.append(_upload_once(values, device))
        return self._uploads[-1]
