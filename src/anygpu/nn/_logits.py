"""Changes to rows of contiguous float32 logits, in place, before `sample` draws from them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anygpu._core.array import Array, upload
from anygpu._core.kernel import launch
from anygpu._runtime.launcher import Kernel
from anygpu.lang import Buffer, bitcast, f32, global_id, i32, select, u32

EDIT = np.dtype([("token", np.int32), ("divisor", np.float32), ("offset", np.float32)])
_WORKGROUP = 64  # fixed, so that no count of edits compiles another kernel
_LOWEST = float(np.finfo(np.float32).min)  # `sample` never draws it, and no driver mangles it


@Kernel
def _edit(logits: Buffer[f32], edits: Buffer[i32], count: i32) -> None:
    if global_id(0) < count:
        at = 3 * global_id(0)
        place, divisor, offset = edits[at], bitcast(edits[at + 1], f32), bitcast(edits[at + 2], f32)
        logit = logits[place]
        changed = select(logit > 0.0, logit / divisor, logit * divisor) + offset
        logits[place] = select(offset > _LOWEST, changed, _LOWEST)


def edit_logits(logits: Array, edits: Mapping[int, NDArray[Any]]) -> None:
    """Apply to each row named its `EDIT`s, of distinct tokens. An offset of -inf bans a token.

    A negative logit is multiplied by the divisor, so that one above 1 always lowers it.
    """
    joined = np.concatenate([np.zeros(0, EDIT), *edits.values()])
    if joined.size:
        rows = np.repeat(list(edits), [len(row) for row in edits.values()])
        joined["token"] += rows * logits.shape[1]
        joined["offset"] = np.maximum(joined["offset"], _LOWEST)
        words = upload(joined.view(np.int32), logits.device)
        launch(_edit(logits, words, len(joined), threads=len(joined), workgroup=_WORKGROUP))


@Kernel
def _mask(logits: Buffer[f32], masks: Buffer[u32], length: i32, stride: i32) -> None:
    token, start = global_id(0), global_id(1) * stride
    if token < length and masks[start + 1 + token // 32] >> u32(token % 32) & 1 == 0:
        logits[i32(masks[start]) * length + token] = _LOWEST


def mask_logits(logits: Array, masks: Mapping[int, NDArray[np.uint32]]) -> None:
    """In each row named, ban token t unless bit `t % 32` of word `t // 32` is set."""
    if masks:
        length = logits.shape[1]
        table = np.empty((len(masks), 1 + math.ceil(length / 32)), np.uint32)
        table[:, 0], table[:, 1:] = list(masks), list(masks.values())
        arguments = logits, upload(table, logits.device), length, table.shape[1]
        launch(_mask(*arguments, threads=(length, len(masks)), workgroup=_WORKGROUP))
