"""Decompositions. Vectors are fixed only up to a phase, so products of them are compared."""

from collections.abc import Callable
from typing import Any

import numpy as np

import anygpu as ag
from anygpu import linalg
from anygpu._checks.case import Case, Draw, Tier

Shape = tuple[int, ...]


def _adjoint(x: Any) -> Any:
    return (ag.conj(x) if isinstance(x, ag.Array) else x.conj()).mT


def _general(d: Draw, shape: Shape, dtype: str) -> Any:
    real, imaginary = d.random.standard_normal((2, *shape))
    return (real + 1j * imaginary if dtype[0] == "c" else real).astype(dtype)


def _positive(d: Draw, shape: Shape, dtype: str) -> Any:
    root = _general(d, shape, dtype)
    return (root @ _adjoint(root) / shape[-1] + np.eye(shape[-1])).astype(dtype)


def _conditioned(d: Draw, shape: Shape, dtype: str) -> Any:
    """Far from singular, and yet in need of pivoting."""
    turn = np.linalg.qr(_general(d, shape, dtype))[0]
    return (turn * d.uniform(0.5, 2, shape[-1])).astype(dtype)


def _qr(space: Any, a: Any) -> tuple[Any, ...]:
    q, r = space.qr(a)
    return q @ r, _adjoint(q) @ q, abs(r)


def _eigh(space: Any, a: Any) -> tuple[Any, ...]:
    values, vectors = space.eigh(a)
    return values, vectors * values[..., None, :] @ _adjoint(vectors), _adjoint(vectors) @ vectors


def _svd(space: Any, a: Any) -> tuple[Any, ...]:
    u, values, vh = space.svd(a, full_matrices=False)
    return values, u * values[..., None, :] @ vh, _adjoint(u) @ u, vh @ _adjoint(vh)


_OPERATORS: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "cholesky": (_positive, lambda space, a: space.cholesky(a)),
    "inv": (_conditioned, lambda space, a: space.inv(a)),
    "solve": (_conditioned, lambda space, a: space.solve(a, a[..., :1, :].mT)),
    "slogdet": (_positive, lambda space, a: space.slogdet(a)),
    "qr": (_general, _qr),
    "eigh": (_positive, _eigh),
    "svd": (_general, _svd),
}


def _case(name: str, shape: Shape, dtype: str, tier: Tier = Tier.FULL) -> Case:
    draw, call = _OPERATORS[name]
    return Case(
        name,
        f"{np.dtype(dtype)}, {' by '.join(map(str, shape))}",
        lambda d: [draw(d, shape, dtype)],
        lambda a: call(linalg, a),
        lambda a: call(np.linalg, a.astype(np.promote_types(a.dtype, "f8"))),
        limit=(50 * float(np.finfo(dtype).eps)) ** 2,
        tier=tier,
    )


CASES = [
    # Blocked sizes take many variants of matmul, which software drivers are slow to compile.
    *(_case(name, (2, 7, 7), "f4", Tier.DEFAULT) for name in _OPERATORS),
    *(
        _case(name, shape, dtype)
        for name in _OPERATORS
        for shape, dtype in (
            ((301, 3, 3), "f4"),
            ((5, 29, 29), "f4"),
            ((2, 71, 71), "f4"),
            ((300, 300), "f4"),
            ((2, 71, 71), "f8"),
            ((9, 7, 7), "c8"),
            ((2, 71, 71), "c16"),
        )
    ),
    *(_case(name, shape, "f4") for name in ("qr", "svd") for shape in ((2500, 40), (2, 7, 71))),
]
