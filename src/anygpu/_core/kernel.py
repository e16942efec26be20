"""Kernels that users write."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, overload

from anygpu._core.array import Array
from anygpu._core.operator import Operator, apply
from anygpu._runtime.launcher import Command, Extent, Kernel
from anygpu._runtime.storage import Storage

__all__ = ["kernel"]


@dataclass(eq=False)
class Prepared(Operator):
    """An operator that is one kernel call, and takes no part in fusion."""

    command: Command

    def reads(self) -> Iterable[Storage]:
        return [self.command.bindings[i].storage for i in self.command.program.reads]

    def writes(self) -> Iterable[Storage]:
        return [self.command.bindings[i].storage for i in self.command.program.writes]

    def commands(self) -> Iterable[Command]:
        return [self.command]

    def label(self, command: Command) -> None:
        """The kernel's own name and arguments say it all."""


def launch(command: Command) -> None:
    apply(Prepared(command))


@overload
def kernel(function: Callable[..., None], /, *, checked: bool = True) -> Callable[..., None]: ...
@overload
def kernel(*, checked: bool = True) -> Callable[[Callable[..., None]], Callable[..., None]]: ...
def kernel(function: Callable[..., None] | None = None, /, *, checked: bool = True) -> Any:
    """Compile a function written with `anygpu.lang` for whichever device its arrays are on.

    Call the result with contiguous arrays, numbers, and a grid: either `threads=` (rounded up to
    whole workgroups) or `groups=` and `workgroup=`, each of one to three sizes. While `checked`,
    an access out of range is skipped, and the next read from the device raises IndexError.
    """
    if function is None:  # as `@kernel(checked=False)`
        return functools.partial(kernel, checked=checked)
    compiled = Kernel(function, checked)

    @functools.wraps(function)
    def call(
        *arguments: Any,
        threads: Extent | None = None,
        groups: Extent | None = None,
        workgroup: Extent | None = None,
        **keywords: Any,
    ) -> None:
        arguments = compiled.function.positional(arguments, keywords)
        for argument in arguments:
            if isinstance(argument, Array) and not argument._layout.is_dense:
                raise ValueError(
                    f"kernel {function.__name__} takes contiguous arrays; pass `.copy()` of the "
                    f"view with shape {argument.shape}"
                )
        launch(compiled(*arguments, threads=threads, groups=groups, workgroup=workgroup))

    return call
