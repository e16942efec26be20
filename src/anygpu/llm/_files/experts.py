"""Presents the experts of a transformers checkpoint as GGUF holds them: one stack for each role."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from anygpu.llm._errors import ModelError
from anygpu.llm._files.tensor import Tensor

_EXPERTS = r"model\.layers\.(\d{1,4})\.mlp\.experts\."
_SINGLE = re.compile(_EXPERTS + r"(\d{1,5})\.(gate|up|down)_proj\.weight")
_MERGED = re.compile(_EXPERTS + r"(gate_up|down)_proj")


@dataclass(frozen=True)
class _Stack(Tensor):
    """Equal matrices that lie apart, perhaps in several files."""

    matrices: tuple[Tensor, ...] = ()

    def _read_stored(self, start: int, stop: int, out: NDArray[np.uint8]) -> None:
        rows = self.shape[1]
        for index in range(start // rows, -(-stop // rows)):
            first, last = max(start, index * rows), min(stop, (index + 1) * rows)
            own = first - index * rows, last - index * rows
            self.matrices[index].read_rows(*own, out[first - start : last - start])


def stack_experts(folder: Path, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors, with each layer's experts gathered under their GGUF names."""
    tensors: dict[str, Tensor] = {}
    stacks: defaultdict[str, dict[int, Tensor]] = defaultdict(dict)
    for name, tensor in stored.items():
        if match := _SINGLE.fullmatch(name):
            stacks[f"blk.{match[1]}.ffn_{match[3]}_exps.weight"][int(match[2])] = tensor
        elif (match := _MERGED.fullmatch(name)) and len(tensor.shape) == 3 and tensor.nbytes:
            (experts, rows, columns), roles = tensor.shape, match[2].split("_")
            size = rows // len(roles) * tensor.row_bytes
            matrix = replace(tensor, shape=(rows // len(roles), columns))
            for i, role in enumerate(roles):
                first = tensor.offset + i * size
                stacks[f"blk.{match[1]}.ffn_{role}_exps.weight"] = {
                    expert: replace(matrix, offset=first + expert * rows * tensor.row_bytes)
                    for expert in range(min(experts, 100_000))
                }
        else:
            tensors[name] = tensor
    for name, found in stacks.items():
        matrices = tuple(found[expert] for expert in sorted(found))
        one = matrices[0]
        if max(found) >= len(found) or any(
            (m.shape, m.type) != (one.shape, one.type) for m in matrices
        ):
            raise ModelError(f"{folder}: the experts of {name} are incomplete, or not all alike")
        shape = (len(matrices), *one.shape)
        tensors[name] = _Stack(
            name, shape, one.type, one.row_bytes, one.file, one.offset, 0, matrices
        )
    return tensors
