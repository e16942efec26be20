"""Arrays in NumPy's files, and as text. NumPy does the reading and the writing."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

import numpy as np

from anygpu._core import dtypes
from anygpu._core.array import Array
from anygpu._ops.map.creation import DeviceLike, asarray

__all__ = [
    "array2string",
    "array_repr",
    "array_str",
    "fromfile",
    "genfromtxt",
    "load",
    "loadtxt",
    "save",
    "savetxt",
    "savez",
    "savez_compressed",
]


def _stored(name: str, value: Any) -> Any:
    if not isinstance(value, Array):
        return value
    if value.dtype == dtypes.bfloat16:
        raise TypeError(f"{name}: NumPy's files have no bfloat16; convert it with `astype`")
    return np.asarray(value)


def _placed(values: Any, device: DeviceLike) -> Any:
    """What no device can hold, such as strings, stays NumPy's."""
    if not isinstance(values, np.ndarray):
        return values
    native = values.dtype.newbyteorder("=")
    if native not in dtypes.ELEMENT:
        return values
    return asarray(values.astype(native, copy=False), device=device)


def save(file: Any, arr: Any, allow_pickle: bool = True) -> None:
    """Write one array to a .npy file."""
    np.save(file, _stored("save", arr), allow_pickle)


def _archive(
    write: Callable[..., None], file: Any, arrays: Iterable[Any], named: dict[str, Any]
) -> None:
    name = write.__name__
    write(
        file, *(_stored(name, x) for x in arrays), **{k: _stored(name, x) for k, x in named.items()}
    )


def savez(file: Any, *args: Any, **kwds: Any) -> None:
    """Write arrays to a .npz file, under their keywords or as arr_0, arr_1, ..."""
    _archive(np.savez, file, args, kwds)


def savez_compressed(file: Any, *args: Any, **kwds: Any) -> None:
    """As `savez`, compressed."""
    _archive(np.savez_compressed, file, args, kwds)


class _Archive(Mapping[str, Any]):
    """An open .npz file. Each array goes to the device when it is asked for."""

    def __init__(self, archive: Any, device: DeviceLike) -> None:
        self._archive, self._device = archive, device
        self.files, self.close = archive.files, archive.close

    def __getitem__(self, name: str) -> Any:
        return _placed(self._archive[name], self._device)

    def __contains__(self, name: object) -> bool:
        return name in self._archive

    def __iter__(self) -> Iterator[str]:
        yield from self.files

    def __len__(self) -> int:
        return len(self.files)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def load(
    file: Any, mmap_mode: Any = None, allow_pickle: bool = False, *, device: DeviceLike = None
) -> Any:
    """The array in a .npy file, or a mapping of those in a .npz file."""
    if mmap_mode not in (None, "r", "c"):
        raise ValueError(
            f"load copies to the device, so mmap_mode {mmap_mode!r} would write nothing"
        )
    found = np.load(file, mmap_mode, allow_pickle)
    return (
        _Archive(found, device)
        if isinstance(found, np.lib.npyio.NpzFile)
        else _placed(found, device)
    )


def fromfile(
    file: Any,
    dtype: Any = float,
    count: int = -1,
    sep: str = "",
    offset: int = 0,
    *,
    device: DeviceLike = None,
) -> Any:
    """The values in a raw file, or with `sep` in a text file."""
    return _placed(np.fromfile(file, dtype, count, sep, offset), device)


def loadtxt(fname: Any, *arguments: Any, device: DeviceLike = None, **options: Any) -> Any:
    """A table in a text file, with NumPy's options."""
    return _placed(np.loadtxt(fname, *arguments, **options), device)


def genfromtxt(fname: Any, *arguments: Any, device: DeviceLike = None, **options: Any) -> Any:
    """A table that may lack values, with NumPy's options."""
    return _placed(np.genfromtxt(fname, *arguments, **options), device)


def savetxt(fname: Any, X: Any, *arguments: Any, **options: Any) -> None:
    """Write a row or a matrix as text, with NumPy's options."""
    np.savetxt(fname, np.asarray(X), *arguments, **options)


def array2string(a: Any, *arguments: Any, **options: Any) -> str:
    """The values as NumPy formats them."""
    return str(np.array2string(np.asarray(a), *arguments, **options))


def array_str(
    a: Any,
    max_line_width: int | None = None,
    precision: int | None = None,
    suppress_small: bool | None = None,
) -> str:
    """`str(a)`, with some print options."""
    return np.array_str(np.asarray(a), max_line_width, precision, suppress_small)


def array_repr(
    arr: Any,
    max_line_width: int | None = None,
    precision: int | None = None,
    suppress_small: bool | None = None,
) -> str:
    """`repr(arr)`, with some print options."""
    with np.printoptions(linewidth=max_line_width, precision=precision, suppress=suppress_small):
        return repr(asarray(arr))
