"""Keeps gradients in range: clipping, and loss scaling for float16."""

from __future__ import annotations

import functools
import operator
from typing import Any, TypeVar, cast

from anygpu._core import dtypes, pytree
from anygpu._core.array import Array
from anygpu._numpy.elementary import sqrt
from anygpu._numpy.numeric import clip, isfinite
from anygpu._ops.map.arithmetic import minimum, where
from anygpu._ops.map.creation import DeviceLike, full, zeros
from anygpu.optim._optimizers import Optimizer

T = TypeVar("T")


def _widened(x: Array) -> Array:
    return x.astype(dtypes.widened(x.dtype), copy=False)


def _leaves(gradients: Any) -> list[Array]:
    leaves = pytree.tree_leaves(gradients)
    if not leaves or not all(isinstance(leaf, Array) for leaf in leaves):
        raise TypeError("gradients are a pytree of one anygpu array or more")
    return leaves


def clip_grad_norm(gradients: T, max_norm: float) -> tuple[T, Array]:
    """The gradients, scaled to a joint Euclidean norm of at most `max_norm`; and the old norm."""
    norm = sqrt(
        functools.reduce(operator.add, [(_widened(g) ** 2).sum() for g in _leaves(gradients)])
    )
    factor = minimum(max_norm / (norm + 1e-6), 1.0)
    return pytree.tree_map(lambda g: (g * factor).astype(g.dtype, copy=False), gradients), norm


def clip_grad_value(gradients: T, clip_value: float) -> T:
    """The gradients, with each value held within `-clip_value` and `clip_value`."""
    return cast(T, pytree.tree_map(lambda g: clip(g, -clip_value, clip_value), gradients))


class GradScaler:
    """Multiplies a loss so that float16 gradients do not vanish, by as much as does not overflow.

    It decides on the device, so a whole training step can be one `jit` function.
    """

    state: dict[str, Array]
    """The "scale", and the steps since it last changed. To resume, assign to each in place."""

    def __init__(
        self,
        init_scale: float = 65536.0,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        *,
        device: DeviceLike = None,
    ) -> None:
        if not (init_scale > 0 and growth_factor > 1 > backoff_factor > 0 and growth_interval > 0):
            raise ValueError(
                "GradScaler needs growth_factor > 1 > backoff_factor > 0, and a positive scale "
                "and interval"
            )
        self._factors, self._interval = (growth_factor, backoff_factor), growth_interval
        self._scale = full((), init_scale, dtypes.float32, device=device)
        self._streak = zeros((), dtypes.int32, device=device)
        self.state = {"scale": self._scale, "growth_tracker": self._streak}

    def scale(self, loss: Array) -> Array:
        """The loss to differentiate."""
        return _widened(loss) * self._scale

    def step(self, optimizer: Optimizer, gradients: Any, max_norm: float | None = None) -> Array:
        """Unscale the gradients of a scaled loss, clip them if asked, step, and adjust the scale.

        If any is not finite the step is skipped. Gives whether it was taken.
        """
        gradients = pytree.tree_map(lambda g: _widened(g) / self._scale, gradients)
        finite: Array = functools.reduce(
            operator.and_, [isfinite(g).all() for g in _leaves(gradients)]
        )
        if max_norm is not None:
            gradients, _ = clip_grad_norm(gradients, max_norm)
        optimizer.step(gradients, skip=~finite)
        streak, (grown, shrunk) = self._streak + 1, (self._scale * by for by in self._factors)
        grows = streak >= self._interval
        self._scale[...] = where(finite, where(grows & isfinite(grown), grown, self._scale), shrunk)
        self._streak[...] = where(finite & ~grows, streak, 0)
        return finite
