"""Checks the shapes of several arguments against one another, by naming their axes."""

from __future__ import annotations

from anygpu._core.array import Array
from anygpu._runtime.launcher import device_of
from anygpu.nn._checking import check_floats


def match_shapes(name: str, **arguments: tuple[Array, str]) -> dict[str, int]:
    """The extent of each named axis, for float arrays of one device with axes such as "B T 1"."""
    extents = {"1": 1}
    for role, (array, axes) in arguments.items():
        if array is None:
            raise TypeError(f"{name}: {role} must be an anygpu array, not None")
        check_floats(name, **{role: array})
        names = axes.split()
        wanted = ", ".join(f"{a}={extents[a]}" if a in extents and a != "1" else a for a in names)
        if len(names) != array.ndim or any(
            extents.setdefault(axis, n) != n for axis, n in zip(names, array.shape, strict=True)
        ):
            raise ValueError(f"{name}: {role} has shape {array.shape}, not ({wanted})")
    device_of(name, [array._storage for array, _ in arguments.values()])
    return extents
