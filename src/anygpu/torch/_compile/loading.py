"""Runs the files of `torch.export`."""

from __future__ import annotations

import os
import warnings
import zipfile
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from anygpu._core.array import Array
from anygpu._runtime.devices import Device
from anygpu.nn._checking import Precision
from anygpu.torch._aten.tensors import to_device
from anygpu.torch._compile.decompositions import decompositions, without_onednn
from anygpu.torch._compile.program import Program
from anygpu.torch._compile.running import Bound
from anygpu.torch._compile.settings import Settings
from anygpu.torch._compile.signature import check_arguments

_MOST_REMEMBERED = 256  # sets of shapes that need no second check


class Exported:
    def __init__(self, exported: ExportedProgram, settings: Settings) -> None:
        signature, stored = exported.graph_signature, exported.state_dict | exported.constants
        specs, self._device = signature.input_specs, settings.device
        self._updated = [
            None if spec.kind is OutputKind.USER_OUTPUT else spec.target
            for spec in signature.output_specs
        ]
        # Each input's name, as the outputs that update it know it.
        names = [spec.target or spec.arg.name for spec in specs]
        own = [i for i, spec in enumerate(specs) if spec.kind is not InputKind.USER_INPUT]
        weights = [i for i in own if names[i] not in self._updated]
        self._buffers = {
            names[i]: to_device(stored[names[i]], self._device) for i in own if i not in weights
        }
        program = Program(exported.graph_module, weights, settings, gives_tensors=False)
        program.report_gaps()
        self._bound = Bound(program, [stored[names[i]] for i in weights])
        self._names = [name for i, name in enumerate(names) if i not in weights]
        self._arguments = program.inputs[len(self._buffers) :]
        self._takes, self._gives = exported.call_spec
        self._ranges = exported.range_constraints
        self._checked: set[Hashable] = set()

    def _flattened(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> list[Any]:
        names = self._takes.child(1).context
        if set(names) == set(keywords):
            flat, structure = pytree.tree_flatten((arguments, {n: keywords[n] for n in names}))
            if structure == self._takes:
                return flat
        positional, named = pytree.tree_unflatten([n.name for n in self._arguments], self._takes)
        raise TypeError(f"the model was exported for arguments {positional} and keywords {named}")

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        flat = self._flattened(arguments, keywords)
        key = tuple((x.shape, x.dtype, x.device) if isinstance(x, Array) else repr(x) for x in flat)
        if key not in self._checked:
            check_arguments(self._arguments, flat, self._ranges, self._device)
            if len(self._checked) < _MOST_REMEMBERED:
                self._checked.add(key)
        inputs = [*self._buffers.values(), *flat]
        results = []
        for name, result in zip(self._updated, self._bound.start(inputs).finish(), strict=True):
            if name is None:
                results.append(result)
            else:
                inputs[self._names.index(name)][...] = result
        return pytree.tree_unflatten(results, self._gives)


def _read(path: Path) -> ExportedProgram:
    with path.open("rb") as file:
        names = zipfile.ZipFile(file).namelist() if zipfile.is_zipfile(file) else []
        if not any(name.endswith("archive_format") for name in names):
            raise ValueError(f"{path} is not a whole file from `torch.export.save`")
        file.seek(0)
        try:
            return torch.export.load(file)
        except (RuntimeError, LookupError, TypeError, ValueError, AssertionError) as error:
            raise ValueError(
                f"PyTorch {torch.__version__} cannot read {path}, which may be damaged or from "
                f"another version: {error}"
            ) from error


def load(
    path: str | os.PathLike[str],
    device: Device | str | None = None,
    *,
    precision: Precision = "exact",
    strict: bool = False,
) -> Callable[..., Any]:
    """The model in a file from `torch.export.save`, as a function that takes and gives arrays.

    The function takes the arguments that the model was exported with, arrays on `device` in the
    place of tensors. `device` defaults to `$ANYGPU_DEVICE`, else the best.
    With `precision="fast"`, products take float16 weights and activations, and sum in float32.
    An operator that we lack runs in PyTorch after a warning; with `strict`, it is an error.
    PyTorch may unpickle parts of the file, so load only files that you trust.
    """
    settings = Settings.of({"device": device, "precision": precision, "strict": strict})
    with warnings.catch_warnings(), without_onednn():
        # PyTorch warns of its own use of a read-only buffer and of its own deprecated classes.
        warnings.filterwarnings("ignore", "The given buffer is not writable|.*LeafSpec")
        return Exported(_read(Path(path)).run_decompositions(decompositions()), settings)
