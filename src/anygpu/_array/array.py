"""The array: a typed, strided view of device memory."""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anygpu._array import dtypes
from anygpu._array.dtypes import DType
from anygpu._array.layout import Layout, Shape, as_shape, resolve_shape
from anygpu._graph.operator import is_tracing, new_storage
from anygpu._runtime.device import Device
from anygpu._runtime.storage import Storage
from anygpu.lang._arguments import Binding


@functools.cache
def _function(path: str) -> Callable[..., Array]:
    """Operators are built on the array, so its methods find them late: by a public name, or by a
    module beside this one and a name in it."""
    module, _, name = path.rpartition(".")
    owner = importlib.import_module(f"anygpu._array.{module}" if module else "anygpu")
    found: Callable[..., Array] = getattr(owner, name)
    return found


def _operand_fits(other: object) -> bool:
    return isinstance(other, Array | int | float | complex | np.generic | np.ndarray | list | tuple)


def _binary(path: str, reflected: bool = False) -> Callable[[Array, Any], Array]:
    def method(self: Array, other: Any) -> Any:
        if not _operand_fits(other):
            return NotImplemented
        return _function(path)(other, self) if reflected else _function(path)(self, other)

    return method


def _arithmetic(name: str) -> tuple[Callable[[Array, Any], Array], ...]:
    def in_place(self: Array, other: Any) -> Array:
        _function(f"arithmetic.{name}")(self, other, out=self)
        return self

    return _binary(f"arithmetic.{name}"), _binary(f"arithmetic.{name}", True), in_place


def _method(path: str) -> Callable[..., Array]:
    def method(self: Array, /, *arguments: Any, **keywords: Any) -> Any:
        return _function(path)(self, *arguments, **keywords)

    method.__name__ = path.rpartition(".")[2]
    method.__doc__ = f"As `anygpu.{method.__name__}`."
    return method


class Array:
    """An n-dimensional array on a device. Make one with `asarray`; read it with `numpy.asarray`."""

    __slots__ = ("_layout", "_storage", "dtype")
    __array_ufunc__ = None  # NumPy must not copy it to the host unasked

    def __init__(self, storage: Storage, dtype: DType, layout: Layout) -> None:
        self._storage = storage
        self._layout = layout
        self.dtype = dtype

    @property
    def shape(self) -> Shape:
        return self._layout.shape

    @property
    def ndim(self) -> int:
        return len(self._layout.shape)

    @property
    def size(self) -> int:
        return math.prod(self._layout.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def device(self) -> Device:
        return self._storage.device

    @property
    def T(self) -> Array:
        """A view with the axes reversed."""
        return self._view(self._layout.permuted(range(self.ndim)[::-1]))

    @property
    def mT(self) -> Array:
        """A view with the last two axes exchanged."""
        if self.ndim < 2:
            raise ValueError(f"mT needs two dimensions or more, not shape {self.shape}")
        return self._view(self._layout.permuted([*range(self.ndim - 2), -1, -2]))

    @property
    def real(self) -> Array:
        """A view of the real parts."""
        return _function("real")(self)

    @real.setter
    def real(self, values: Any) -> None:
        self.real[...] = values

    @property
    def imag(self) -> Array:
        """A view of the imaginary parts; zeros if the array is real."""
        return _function("imag")(self)

    @imag.setter
    def imag(self, values: Any) -> None:
        if not dtypes.is_complex(self.dtype):
            raise TypeError(f"an array of {self.dtype} has no imaginary parts to set")
        self.imag[...] = values

    def _filled(self, value: complex) -> Array:
        return _function("full")(self.shape, value, dtype=self.dtype, device=self.device)

    def _view(self, layout: Layout) -> Array:
        return Array(self._storage, self.dtype, layout)

    def _binding(self) -> Binding:
        low, high = self._layout.bounds
        size = self.dtype.itemsize
        return Binding(self._storage, low * size, (high - low) * size, dtypes.ELEMENT[self.dtype])

    def _identity(self) -> Hashable:
        return self._storage, self.dtype, self._layout

    def _read_later(self) -> Callable[[], NDArray[Any]]:
        """Queue a copy to the host. Calling the result waits for that, but not for later work."""
        if is_tracing():
            raise RuntimeError(
                "an array's values cannot be read while `jit` traces; "
                "return the array, or choose with `where`"
            )
        source = self if self._layout.is_dense else self.copy()
        _, offset, size, _ = source._binding()
        wait = self.device.download(source._storage, offset, size)
        return lambda: wait().view(self.dtype).reshape(self.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError(f"an array on {self.device} reaches NumPy only as a copy")
        values = self._read_later()()
        return values if dtype is None else values.astype(dtype, copy=False)

    def __repr__(self) -> str:
        if self._storage.placeholder or is_tracing():
            return f"<traced Array of shape {self.shape}, {self.dtype}>"
        text = np.array2string(np.asarray(self), separator=", ", prefix="Array(")
        return f"Array({text}, dtype={self.dtype}, device='{self.device}')"

    def item(self) -> Any:
        """The only element, as a Python number."""
        if self.size != 1:
            raise ValueError(f"an array of shape {self.shape} is not one number")
        return np.asarray(self).item()

    def tolist(self) -> Any:
        """The values as nested Python lists."""
        return np.asarray(self).tolist()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("an array of no dimensions has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Array]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, key: Any) -> Array:
        if isinstance(key, Array | list | np.ndarray):
            return _function("indexing.take")(self, key, axis=0)
        return self._view(self._layout.indexed(key))

    def __setitem__(self, key: Any, values: Any) -> None:
        if isinstance(key, Array | list | np.ndarray):
            _function("indexing.set_rows")(self, key, values)
        else:
            _function("creation.assign")(self if key is ... else self[key], values)

    def reshape(self, *shape: Any) -> Array:
        """The same elements in another shape: a view where strides allow, else a copy."""
        wanted = resolve_shape(as_shape(shape[0] if len(shape) == 1 else shape), self.shape)
        layout = self._layout.reshaped(wanted)
        return self.copy().reshape(wanted) if layout is None else self._view(layout)

    def astype(self, dtype: Any, *, copy: bool = True) -> Array:
        """The values converted to another dtype."""
        return _function("creation.astype")(self, dtype, copy=copy)

    def copy(self) -> Array:
        """The same values in new, contiguous memory."""
        return self.astype(self.dtype)

    def to_device(self, device: Device | str, /) -> Array:
        """The same values on another device."""
        return _function("creation.asarray")(self, device=device)

    sum, prod = _method("sum"), _method("prod")
    mean = _method("mean")
    max, min = _method("max"), _method("min")
    any, all = _method("any"), _method("all")
    argmax, argmin = _method("argmax"), _method("argmin")

    conj = conjugate = _method("conj")

    __neg__, __abs__ = _method("arithmetic.negative"), _method("arithmetic.abs")
    __invert__ = _method("arithmetic.bitwise_invert")
    __add__, __radd__, __iadd__ = _arithmetic("add")
    __sub__, __rsub__, __isub__ = _arithmetic("subtract")
    __mul__, __rmul__, __imul__ = _arithmetic("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _arithmetic("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _arithmetic("floor_divide")
    __mod__, __rmod__, __imod__ = _arithmetic("remainder")
    __pow__, __rpow__, __ipow__ = _arithmetic("pow")
    __and__, __rand__, __iand__ = _arithmetic("bitwise_and")
    __or__, __ror__, __ior__ = _arithmetic("bitwise_or")
    __xor__, __rxor__, __ixor__ = _arithmetic("bitwise_xor")
    __matmul__, __rmatmul__ = _binary("matmul"), _binary("matmul", True)
    __lt__, __le__ = _binary("arithmetic.less"), _binary("arithmetic.less_equal")
    __gt__, __ge__ = _binary("arithmetic.greater"), _binary("arithmetic.greater_equal")
    __eq__ = _binary("arithmetic.equal")  # type: ignore[assignment]
    __ne__ = _binary("arithmetic.not_equal")  # type: ignore[assignment]
    __hash__ = None  # type: ignore[assignment]


def allocate(shape: Shape, dtype: DType, device: Device) -> Array:
    """An uninitialised, contiguous array."""
    storage = new_storage(device, math.prod(shape) * dtype.itemsize)
    return Array(storage, dtype, Layout.dense(shape))


def upload(values: NDArray[Any], device: Device) -> Array:
    """Host values on a device, at once: inside a trace, the result is a captured constant."""
    storage = Storage(device, values.nbytes)
    device.upload(storage.span, np.ascontiguousarray(values).reshape(-1).view(np.uint8))
    return Array(storage, values.dtype, Layout.dense(values.shape))
