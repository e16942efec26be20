"""The array: a typed, strided view of device memory."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable, Hashable, Iterator
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from anygpu._core import dtypes
from anygpu._core.dtypes import DType
from anygpu._core.host_numbers import FORMATS, load_number, number_storer
from anygpu._core.layout import Layout, Shape, as_shape, resolve_shape
from anygpu._core.operator import current_tapes, current_trace, is_tracing, new_storage
from anygpu._errors import DeviceError
from anygpu._runtime.devices import Device
from anygpu._runtime.discovery import get_device
from anygpu._runtime.storage import Storage
from anygpu.lang._arguments import Binding

API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")
_PYTHON_REALS = frozenset({bool, int, float, np.float64})
_INTEGERS = frozenset({int})
_BASIC_INDICES = frozenset({int, slice, type(None), type(...)})
_NO_AXES = Layout((), ())


# Operators are built on the array, so the package tells its methods where to find them.
function_finders: list[Callable[[str], Any]] = []


@functools.cache
def function_named(name: str) -> Callable[..., Any]:
    found: Callable[..., Any] = function_finders[0](name)
    return found


class CallSite:
    """A ufunc's inline cache. Its `stub` repeats the last call that the launch cache knew.

    That takes the operands and `out`, and gives NotImplemented unless they are like that call's.
    """

    __slots__ = ("stub",)

    def __init__(self) -> None:
        self.stub: Callable[..., Any] = lambda *values: NotImplemented


def _is_basic(key: Any) -> bool:
    if type(key) is tuple:
        return _BASIC_INDICES.issuperset(map(type, key))
    return type(key) in _BASIC_INDICES


def names_one_element(key: Any, found: Array) -> bool:
    """Whether NumPy gives a scalar for this index, which later writes to the array leave alone."""
    return (
        type(found) is Array
        and not found._layout.shape
        and not any(item is ... for item in (key if type(key) is tuple else (key,)))
    )


def scalar_if_lone(result: Array) -> Array:
    """Marks a new array of no dimensions as one that NumPy would give as a scalar."""
    if type(result) is Array and not result._layout.shape:
        result._is_scalar = True
    return result


def _binary(name: str, reflected: bool = False) -> Callable[[Array, Any], Array]:
    site = CallSite()  # the function's own, once that is loaded

    def method(self: Array, other: Any, /) -> Any:
        nonlocal site
        result = site.stub(other, self, None) if reflected else site.stub(self, other, None)
        if result is not NotImplemented or not isinstance(other, _OPERANDS):
            return result
        function = function_named(name)
        site = getattr(function, "_site", site)
        return function(other, self) if reflected else function(self, other)

    return method


def _arithmetic(name: str) -> tuple[Callable[[Array, Any], Array], ...]:
    def in_place(self: Array, other: Any, /) -> Array:
        if self._is_scalar:
            return cast(Array, function_named(name)(self, other))
        function_named(name)(self, other, out=self)
        return self

    return _binary(name), _binary(name, True), in_place


def _unary(name: str) -> Callable[[Array], Array]:
    def method(self: Array, /) -> Any:
        return function_named(name)(self)

    return method


def _method(name: str) -> Callable[..., Array]:
    def method(self: Array, /, *arguments: Any, **keywords: Any) -> Any:
        return function_named(name)(self, *arguments, **keywords)

    method.__name__ = name
    method.__doc__ = f"As `anygpu.{method.__name__}`."
    return method


class Array:
    """An n-dimensional array on a device. Make one with `asarray`; read it with `numpy.asarray`."""

    __slots__ = ("__weakref__", "_elements", "_is_scalar", "_layout", "_storage", "dtype")

    dtype: DType
    """The type of its elements."""
    _elements: Any  # set by `_find_elements`, for the few arrays that need it

    def __init__(self, storage: Any, dtype: Any = None, layout: Layout | None = None) -> None:
        if layout is None:  # NumPy's `ndarray(shape, dtype)`
            made = function_named("empty")(storage, dtype)
            storage, dtype, layout = made._storage, made.dtype, cast(Layout, made._layout)
        self._storage: Storage = storage
        self._layout = layout
        self.dtype = dtype
        # NumPy's scalars are values: after `old = total`, `total += 1` leaves `old` alone.
        self._is_scalar = False

    @property
    def shape(self) -> Shape:
        """The extent of each axis."""
        return self._layout.shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._layout.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self._layout.shape)

    @property
    def itemsize(self) -> int:
        """The bytes of one element."""
        return self.dtype.itemsize

    @property
    def strides(self) -> Shape:
        """In bytes, as in NumPy."""
        return tuple(stride * self.dtype.itemsize for stride in self._layout.strides)

    @property
    def nbytes(self) -> int:
        """The bytes of all its elements."""
        return self.size * self.dtype.itemsize

    @property
    def device(self) -> Device:
        """Where it lives."""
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
        return cast(Array, function_named("real")(self))

    @real.setter
    def real(self, values: Any) -> None:
        self.real[...] = values

    @property
    def imag(self) -> Array:
        """A view of the imaginary parts; zeros if the array is real."""
        return cast(Array, function_named("imag")(self))

    @imag.setter
    def imag(self, values: Any) -> None:
        if not dtypes.is_complex(self.dtype):
            raise TypeError(f"an array of {self.dtype} has no imaginary parts to set")
        self.imag[...] = values

    @property
    def flat(self) -> Any:
        """Its elements in one dimension, to index, assign to or iterate over."""
        return function_named("Flat")(self)

    @flat.setter
    def flat(self, values: Any) -> None:
        self.flat[:] = values

    @property
    def flags(self) -> Any:
        """Whether it is `c_contiguous`, `f_contiguous` and `writeable`."""
        return function_named("flags_of")(self)

    def _filled(self, value: complex) -> Array:
        return cast(Array, function_named("full_like")(self, value))

    def _view(self, layout: Layout) -> Array:
        return Array(self._storage, self.dtype, layout)

    def _binding(self) -> Binding:
        low, high = self._layout.bounds
        size = self.dtype.itemsize
        return Binding(self._storage, low * size, (high - low) * size, dtypes.ELEMENT[self.dtype])

    def _find_elements(self) -> Any:
        """A memoryview of its elements if they are in the host's memory, and else None."""
        storage, (shape, strides, offset), found = self._storage, self._layout, None
        host, size = storage.device._host, self.dtype.itemsize
        if host is not None and self.dtype.char in FORMATS and 0 not in shape:
            steps = [stride * size for stride in strides]
            view = np.ndarray(shape, self.dtype, host.view(storage.span), offset * size, steps)
            found = view.data
        self._elements = found
        return found

    def _identity(self) -> Hashable:
        return self._storage, self.dtype, self._layout

    def _constant(self) -> Array:
        """For reads that lose no gradient, such as to print it or to branch on it."""
        return cast(Array, function_named("stop_gradient")(self)) if current_tapes() else self

    def _read_later(self) -> Callable[[], NDArray[Any]]:
        """Queue a copy to the host. Calling the result waits for that, but not for later work."""
        if is_tracing():
            raise RuntimeError(
                "an array's values cannot be read while `jit` traces; "
                "return the array, or choose with `where`"
            )
        if any(tape.is_active(self._storage) for tape in current_tapes()) and dtypes.is_inexact(
            self.dtype
        ):
            raise TypeError(
                "a gradient cannot follow values to the host; read `stop_gradient(x)`, or return "
                "`x` with has_aux"
            )
        source = self if self._layout.is_dense else self.copy()
        _, offset, size, _ = source._binding()
        wait = self.device._download(source._storage, offset, size)
        return lambda: wait().view(self.dtype).reshape(self.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        values = self._read_later()() if copy is not False else function_named("host_view")(self)
        if values is None:
            raise ValueError(f"an array on {self.device} reaches NumPy only as a copy")
        return np.asarray(values, dtype, copy=False if copy is False else None)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any:
        if api_version not in (None, *API_VERSIONS):
            raise ValueError(
                f"the Array API's versions are {', '.join(API_VERSIONS)}, not {api_version!r}"
            )
        return sys.modules["anygpu"]

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        operands = inputs[::2] if method == "at" else inputs  # between them is any index
        if not all(isinstance(value, _OPERANDS) for value in operands):
            return NotImplemented
        return function_named("call_ufunc")(self, ufunc, method, inputs, keywords)

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        if not all(issubclass(kind, Array | np.ndarray) for kind in types):
            return NotImplemented
        return function_named("call_function")(self, function, arguments, keywords)

    def __dlpack__(
        self,
        /,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        return function_named("exported")(self, stream, max_version, dl_device, copy)

    def __dlpack_device__(self, /) -> tuple[int, int]:
        return cast(tuple[int, int], function_named("dlpack_device")(self))

    def __copy__(self) -> Array:
        return self.copy()

    def __deepcopy__(self, memo: Any) -> Array:
        return self.copy()

    def __repr__(self) -> str:
        return str(function_named("as_text")(self, labelled=True))

    def __str__(self) -> str:
        return str(function_named("as_text")(self, labelled=False))

    def __format__(self, specification: str) -> str:
        return format(self._constant().item() if specification else str(self), specification)

    def item(self, *index: Any) -> Any:
        """One element as a Python number: the only one, or that at a flat or a full index."""
        if index:
            key = index[0] if len(index) == 1 else index
            return (self if isinstance(key, tuple) else self.reshape(-1))[key].item()
        if self._layout.shape and self.size != 1:
            raise ValueError(f"an array of shape {self.shape} is not one number")
        storage = self._storage
        is_eager, device = current_trace() is None and not current_tapes(), storage.device
        is_plain = is_eager and device._host is not None and self.dtype.char in FORMATS
        if is_plain and device._errors.is_quiet(storage):
            with device._lock:  # another thread's launch may be writing it
                return load_number(storage, self.dtype.char, self._layout.offset)
        return self._read_later()().item()

    def tolist(self) -> Any:
        """The values as nested Python lists."""
        return np.asarray(self).tolist()

    def tobytes(self) -> bytes:
        """The elements' bytes, in row-major order."""
        return np.asarray(self).tobytes()

    def tofile(self, file: Any, /, sep: str = "", format: str = "%s") -> None:
        """Write the elements in row-major order, as bytes or with `sep` as text."""
        np.asarray(self).tofile(file, sep, format)

    def __bool__(self, /) -> bool:
        return bool(self._constant().item())

    def __int__(self, /) -> int:
        return int(self._constant().item())

    def __float__(self, /) -> float:
        return float(self.item())

    def __complex__(self, /) -> complex:
        return complex(self.item())

    def __round__(self, digits: int | None = None, /) -> Any:
        return round(self.item(), digits)

    def __index__(self, /) -> int:
        if self.shape or self.dtype.kind not in "iu":
            raise TypeError(f"an array of {self.dtype} and shape {self.shape} is not one integer")
        return int(self.item())

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("an array of no dimensions has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Array]:
        return (self[i] for i in range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return bool((self == value).any())

    def _element(self, key: int | tuple[int, ...]) -> Array | None:
        """A copy made without a launch; None unless it is in host memory, and the key in range."""
        source = self._storage
        try:
            elements = self._elements
        except AttributeError:
            elements = self._find_elements()
        if elements is None:
            return None
        try:
            with source.device._lock:
                storage = number_storer(source.device, self.dtype.char)(elements[key])
                storage.doubts = source.doubts
        except IndexError:
            return None
        found = Array(storage, self.dtype, _NO_AXES)
        found._is_scalar = True
        return found

    def __getitem__(self, key: Any, /) -> Array:
        is_integers = type(key) is tuple and _INTEGERS.issuperset(map(type, key))
        if (
            (is_integers or type(key) is int)
            and (len(key) if is_integers else 1) == len(self._layout.shape)
            and current_trace() is None
            and not current_tapes()
            and (element := self._element(key)) is not None
        ):
            return element
        if _is_basic(key):
            view = Array(self._storage, self.dtype, self._layout.indexed(key))
            if view._layout.shape or not names_one_element(key, view):
                return view
            return scalar_if_lone(view.copy())
        found: Array = function_named("get_item")(self, key)
        return scalar_if_lone(found) if names_one_element(key, found) else found

    def __setitem__(self, key: Any, value: Any, /) -> None:
        # In host memory, one number is simply stored. What is refused here goes the usual way.
        if (
            (type(key) is int or (type(key) is tuple and _INTEGERS.issuperset(map(type, key))))
            and (type(value) is float or type(value) in _PYTHON_REALS)
            and current_trace() is None
            and not current_tapes()
        ):
            try:
                try:
                    self._elements[key] = value
                except AttributeError:
                    self._find_elements()[key] = value
                return
            except (TypeError, ValueError, IndexError, NotImplementedError):
                pass
        if key is Ellipsis:
            function_named("assign")(self._view(self._layout), value)
        elif _is_basic(key):
            function_named("assign")(self._view(self._layout.indexed(key)), value)
        else:
            function_named("set_item")(self, key, value)

    def reshape(self, *shape: Any, **options: Any) -> Array:
        """The same elements in another shape: a view where strides allow, else a copy."""
        wanted = resolve_shape(as_shape(shape[0] if len(shape) == 1 else shape), self.shape)
        if options:
            return cast(Array, function_named("reshape")(self, wanted, **options))
        layout = self._layout.reshaped(wanted)
        return self.copy().reshape(wanted) if layout is None else self._view(layout)

    def transpose(self, *axes: Any) -> Array:
        """A view with the axes in another order; by default, reversed."""
        order = axes[0] if len(axes) == 1 and not isinstance(axes[0], int) else axes or None
        return cast(Array, function_named("transpose")(self, order))

    def flatten(self, order: str = "C") -> Array:
        """A copy in one dimension."""
        row = self.reshape(-1) if order == "C" else self.ravel(order)
        return row.copy() if row._storage is self._storage else row

    def view(self, dtype: Any = None) -> Array:
        """The same bytes as another dtype. If its size differs, so does the last axis."""
        wanted = self.dtype if dtype is None else dtypes.as_dtype(dtype)
        return cast(Array, function_named("reinterpreted")(self, wanted))

    def astype(self, dtype: Any, *, copy: bool = True) -> Array:
        """The values converted to another dtype."""
        return cast(Array, function_named("astype")(self, dtype, copy=copy))

    def copy(self, order: str = "C") -> Array:
        """The same values in new, contiguous memory."""
        if order != "C":
            return cast(Array, function_named("copy")(self, order=order))
        result: Array = function_named("converted")(self, self.dtype)
        result._is_scalar = self._is_scalar
        return result

    def fill(self, value: Any) -> None:
        """Set every element."""
        self[...] = value

    def sort(self, axis: int = -1) -> None:
        """Sort in place."""
        self[...] = function_named("sort")(self, axis=axis)

    def partition(self, kth: Any, axis: int = -1) -> None:
        """As `anygpu.partition`, in place."""
        self[...] = function_named("partition")(self, kth, axis)

    def compress(self, condition: Any, axis: int | None = None) -> Array:
        """As `anygpu.compress`."""
        return cast(Array, function_named("compress")(condition, self, axis))

    def to_device(self, device: Device | str, /, *, stream: Any = None) -> Array:
        """The same values on another device."""
        if stream is not None:
            raise ValueError("to_device: there are no streams, so stream must be None")
        return cast(Array, function_named("asarray")(self, device=device))

    sum, prod, mean = _method("sum"), _method("prod"), _method("mean")
    var, std = _method("var"), _method("std")
    max, min = _method("max"), _method("min")
    any, all = _method("any"), _method("all")
    argmax, argmin, argsort = _method("argmax"), _method("argmin"), _method("argsort")
    cumsum, cumprod = _method("cumsum"), _method("cumprod")
    take, repeat, searchsorted = _method("take"), _method("repeat"), _method("searchsorted")
    ravel, squeeze, swapaxes = _method("ravel"), _method("squeeze"), _method("swapaxes")
    dot, diagonal, trace = _method("dot"), _method("diagonal"), _method("trace")
    clip, round = _method("clip"), _method("round")
    argpartition, choose, put = _method("argpartition"), _method("choose"), _method("put")
    conj = conjugate = _method("conj")
    nonzero: Callable[..., Any] = _method("nonzero")

    __neg__, __pos__, __abs__ = _unary("negative"), _unary("positive"), _unary("abs")
    __invert__ = _unary("bitwise_invert")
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
    __lshift__, __rlshift__, __ilshift__ = _arithmetic("bitwise_left_shift")
    __rshift__, __rrshift__, __irshift__ = _arithmetic("bitwise_right_shift")
    __matmul__, __rmatmul__ = _binary("matmul"), _binary("matmul", True)
    __lt__, __le__ = _binary("less"), _binary("less_equal")
    __gt__, __ge__ = _binary("greater"), _binary("greater_equal")
    __eq__ = _binary("equal")  # type: ignore[assignment]
    __ne__ = _binary("not_equal")  # type: ignore[assignment]
    __hash__ = None  # type: ignore[assignment]

    def __divmod__(self, other: Any, /) -> tuple[Array, Array]:
        return self // other, self % other

    def __rdivmod__(self, other: Any, /) -> tuple[Array, Array]:
        return self.__rfloordiv__(other), self.__rmod__(other)

    def __imatmul__(self, other: Any, /) -> Array:
        product = self @ other
        if product.shape != self.shape or not np.can_cast(product.dtype, self.dtype, "same_kind"):
            raise ValueError(
                f"@=: {product.dtype} of shape {product.shape} does not fit in "
                f"{self.dtype} of shape {self.shape}"
            )
        self[...] = product
        return self


_OPERANDS = (Array, int, float, complex, np.generic, np.ndarray, list, tuple)


def check_arrays(name: str, *arrays: object) -> None:
    for array in arrays:
        if not isinstance(array, Array):
            raise TypeError(f"{name} takes anygpu arrays, not {type(array).__name__}")


def saved_device(name: str) -> Device:
    """The device that a pickle names; the default one, if it was written on another machine."""
    try:
        return get_device(name)
    except DeviceError:
        return get_device()


def allocate(shape: Shape, dtype: DType, device: Device) -> Array:
    """An uninitialised, contiguous array."""
    storage = new_storage(device, math.prod(shape) * dtype.itemsize)
    return Array(storage, dtype, Layout.dense(shape))


def upload(values: NDArray[Any], device: Device) -> Array:
    """Host values on a device, at once: inside a trace, the result is a captured constant."""
    storage = Storage(device, values.nbytes)
    device._upload(storage.span, np.ascontiguousarray(values).reshape(-1).view(np.uint8))
    return Array(storage, values.dtype, Layout.dense(values.shape))
