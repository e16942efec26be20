"""What the public functions with NumPy's names accept, beyond what their signatures say.

Inside the library a function takes arrays, and its own keywords. Its public form also takes what
a NumPy program passes: lists, numbers and NumPy arrays, and NumPy's spelling of the options.
"""

from __future__ import annotations

import functools
import importlib
import inspect
from collections.abc import Callable
from inspect import Parameter
from typing import Any

from anygpu._core.array import Array
from anygpu._numpy.dispatch import POSITIONAL, call_as_numpy
from anygpu._ops.operands import HOST_VALUES, arrays_of

_WRITE_THEIR_ARRAY = frozenset({"put_along_axis"})  # which a copy would hide from the caller
_forms: dict[Callable[..., Any], Callable[..., Any]] = {}


def _on_device(
    name: str, arguments: tuple[Any, ...], keywords: dict[str, Any], count: int
) -> tuple[Any, ...]:
    """The first `count` arguments as arrays, beside any that the call has already."""
    leading, rest = arguments[:count], arguments[count:]
    if not all(isinstance(value, (Array, *HOST_VALUES)) for value in leading):
        return arguments  # for the function to refuse in its own words
    others = [value for value in (*rest, *keywords.values()) if isinstance(value, Array)]
    return *arrays_of(name, *leading, *others[:1])[: len(leading)], *rest


def _mark_scalar(function: Callable[..., Any], result: Array, given: tuple[Any, ...]) -> None:
    """What is made or viewed in no dimensions is an array in NumPy. The rest are scalars."""
    converts = function.__name__ == "astype"
    is_scalar = converts or not function.__module__.endswith(".creation")
    for x in given:
        if x is result:
            return
        if type(x) is Array and (converts or x._storage is result._storage):
            is_scalar = is_scalar and x._is_scalar
    result._is_scalar = is_scalar


def _widened(function: Callable[..., Any], package: str) -> Callable[..., Any]:
    name, parameters = function.__name__, inspect.signature(function).parameters.values()
    kinds = {parameter.kind for parameter in parameters}
    places = [parameter for parameter in parameters if parameter.kind in POSITIONAL]
    most = None if Parameter.VAR_POSITIONAL in kinds else len(places)
    names = {p.name for p in parameters if p.kind is not Parameter.POSITIONAL_ONLY}
    are_arrays = [place.annotation in ("Array", Array) for place in places]
    count = 0 if name in _WRITE_THEIR_ARRAY else [*are_arrays, False].index(False)

    @functools.wraps(function)
    def convert(*arguments: Any, **keywords: Any) -> Any:
        return function(*_on_device(name, arguments, keywords, count), **keywords)

    def as_numpy(*arguments: Any, **keywords: Any) -> Any:
        numpys = getattr(importlib.import_module(package.replace("anygpu", "numpy")), name, None)
        if numpys is None:
            return convert(*arguments, **keywords)
        return call_as_numpy(name, convert, numpys, arguments, keywords)

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        chosen = function
        if not names.issuperset(keywords) or (most is not None and len(arguments) > most):
            chosen = as_numpy
        else:
            for value in arguments[:count]:
                if type(value) is not Array:
                    chosen = convert
        result = chosen(*arguments, **keywords)
        for part in result if isinstance(result, tuple) else (result,):
            if type(part) is Array and not part._layout.shape:
                _mark_scalar(function, part, (*arguments, *keywords.values()))
        return result

    return call


def public_form(value: Any, package: str, name: str) -> Any:
    """`value` as `package` offers it, under a name that pickles can rely on."""
    if not inspect.isfunction(value) or "._" not in value.__module__:
        return value  # elementwise functions are public as they are
    if value not in _forms:
        form = _widened(value, package)
        form.__module__, form.__qualname__ = package, name
        _forms.setdefault(value, form)
    return _forms[value]


def publish(namespace: dict[str, Any]) -> None:
    """Give each function in a package's `__all__` its public form."""
    for name in namespace["__all__"]:
        namespace[name] = public_form(namespace[name], namespace["__name__"], name)
