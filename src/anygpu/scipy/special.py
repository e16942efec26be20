"""All of `anygpu.special`, and SciPy's functions that work along an axis."""

import math
from typing import Any

import anygpu as ag
from anygpu import Array
from anygpu import special as _special
from anygpu._ops.operands import beside
from anygpu.scipy._arguments import as_floats
from anygpu.scipy._arguments import lacking as _lacking
from anygpu.special import *  # noqa: F403

__all__ = [*_special.__all__, "log_softmax", "logsumexp", "softmax"]


def _centred(x: Any, axis: Any) -> tuple[Array, Array]:
    values = as_floats(x)
    top = ag.stop_gradient(values.real.max(axis=axis, keepdims=True))
    top = ag.where(ag.isfinite(top), top, 0)
    return values - top, top


def softmax(x: Any, axis: Any = None) -> Array:
    """`exp(x)`, scaled to sum to 1."""
    powers = ag.exp(_centred(x, axis)[0])
    return powers / powers.sum(axis=axis, keepdims=True)


def log_softmax(x: Any, axis: Any = None) -> Array:
    """The logarithm of `softmax`, without its underflow."""
    centred, _ = _centred(x, axis)
    return centred - ag.log(ag.exp(centred).sum(axis=axis, keepdims=True))


def logsumexp(
    a: Any, axis: Any = None, b: Any = None, keepdims: bool = False, return_sign: bool = False
) -> Any:
    """`log(sum(b * exp(a)))`, without overflow."""
    values = as_floats(a)
    if b is not None:
        b = beside("logsumexp", values, b)
        values = ag.where(b == 0, -math.inf, values)
    centred, top = _centred(values, axis)
    total = (ag.exp(centred) if b is None else ag.exp(centred) * b).sum(
        axis=axis, keepdims=keepdims
    )
    result = ag.log(abs(total) if return_sign else total) + top.reshape(total.shape)
    return (result, ag.sign(total)) if return_sign else result


__getattr__ = _lacking(__name__)
