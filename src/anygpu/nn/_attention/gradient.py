"""The gradient of attention. As in flash attention, it computes the scores again, in blocks."""

from __future__ import annotations

import functools
import math
from typing import Any

from anygpu._autodiff.primitive import primitive
from anygpu._autodiff.transformations import vjp
from anygpu._core import dtypes
from anygpu._core.array import Array
from anygpu._numpy.joining import concat
from anygpu._ops.map.creation import zeros
from anygpu.nn._attention import dense, plain
from anygpu.nn._attention.options import check_mask
from anygpu.nn._plain import has_float64
from anygpu.quant._packed_array import PackedArray

_MOST_SCORES = 1 << 24  # at once
_FEWEST_QUERIES = 128  # in a block, so that its products still fill their tiles


def _in_blocks(
    gradient: Array,
    q: Array,
    k: Array | PackedArray,
    v: Array | PackedArray,
    mask: Array | None,
    **options: Any,
) -> tuple[Array, Array, Array]:
    """Of `q`, `k` and `v`. The options are those of `plain.weights`."""
    dtype = dtypes.float64 if has_float64(q, k, v, mask) else dtypes.float32
    q, keys, values = (
        (x.dequantize() if isinstance(x, PackedArray) else x).astype(dtype, copy=False)
        for x in (q, k, v)
    )
    count, length, offset = q.shape[-2], keys.shape[-2], options.pop("offset")
    block = max(_FEWEST_QUERIES, _MOST_SCORES // (math.prod(q.shape[:-2]) * length))
    of_keys, of_values = (zeros(x.shape, x.dtype, device=x.device) for x in (keys, values))
    of_queries = []
    for start in range(0, count, block):
        stop, window = min(start + block, count), options["window"]
        # Only the keys that some query of the block can see.
        last = offset + stop if options["causal"] else offset + stop + window if window else length
        first = 0 if window is None else min(max(0, offset + start - window), length - 1)
        rows = (..., slice(start, stop), slice(None))
        seen = (..., slice(first, max(first + 1, last)), slice(None))
        own_mask = None if mask is None else mask[rows][..., seen[1]]

        def attend(
            q: Array, k: Array, v: Array, at: int = offset + start - first, mask: Any = own_mask
        ) -> Array:
            return plain.by_groups(plain.weights(q, k, mask, offset=at, **options), v)

        of_q, of_k, of_v = vjp(attend, q[rows], keys[seen], values[seen])[1](gradient[rows])
        of_queries.append(of_q)
        of_keys[seen] += of_k
        of_values[seen] += of_v
    return concat(of_queries, -2), of_keys, of_values


def _gradients(
    gradient: Array,
    _: Array,
    q: Array,
    k: Any,
    v: Any,
    mask: Array | None,
    is_tiled: bool,
    *rest: Any,
) -> list[Any]:
    names = "causal", "window", "offset", "scale", "softcap", "alibi", "sinks"
    options = dict(zip(names, rest, strict=False))
    if not q.size or not k.shape[-2]:
        return [None] * (5 + len(names))

    def checked(mask: Array | None) -> Array | None:
        return check_mask("attention", mask, (*q.shape[:-1], k.shape[-2]), is_tiled)

    def of_option(name: str, value: Any) -> Array:
        """Seldom wanted, so it may hold all the scores."""

        def attend(value: Array) -> Array:
            own = {"mask": mask, **options, name: value}
            return plain.attention(q, k, v, checked(own.pop("mask")), **own)

        found: Array = vjp(attend, value)[1](gradient)[0]
        return found

    main = functools.cache(lambda: _in_blocks(gradient, q, k, v, checked(mask), **options))
    return [
        *(lambda at=at: main()[at] for at in range(3)),
        lambda: of_option("mask", mask),
        *[None] * len(names),
        lambda: of_option("sinks", options["sinks"]),
    ]


attention = primitive(_gradients)(dense.attention)
