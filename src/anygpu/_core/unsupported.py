"""The error for a name that NumPy has and we lack."""

import importlib

_ON_THE_HOST = "use that, and give it arrays as `numpy.asarray(x)`"


def unsupported(package: str, name: str, advice: str = _ON_THE_HOST) -> AttributeError:
    """For the `__getattr__` of a package that mirrors one of NumPy's."""
    message = f"module {package!r} has no attribute {name!r}"
    numpys = package.replace("anygpu", "numpy")
    if name in importlib.import_module(numpys).__all__ and not name.startswith("_"):
        message += f", though {numpys} has; {advice}"
    return AttributeError(message)
