"""Digests of the weights' bytes. By default every call takes them, so they must be quick."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
import xxhash
from torch import Tensor

_LEAST_SHARE = 4 << 20  # fewer bytes are not worth waking a thread


def bytes_of(tensor: Tensor) -> memoryview:
    """A window on its memory, from its first element to its last."""
    reach = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    start, size = tensor.storage_offset() * tensor.itemsize, (reach + 1) * tensor.itemsize
    memory = (
        torch.empty(0, dtype=torch.uint8, device="cpu").set_(tensor.untyped_storage()).numpy().data
    )
    return memory[start : start + size * (tensor.numel() > 0)]


def digest_of(pieces: Iterable[memoryview]) -> bytes:
    state = xxhash.xxh3_128()
    for piece in pieces:
        state.update(piece)  # which lets other threads run
    return state.digest()


@functools.cache
def _workers(process: int) -> ThreadPoolExecutor:
    """One pool for each process, since threads do not survive a fork."""
    return ThreadPoolExecutor(thread_name_prefix="anygpu-digest")


def _shared_out(pieces: Sequence[memoryview], count: int) -> list[list[memoryview]]:
    """The same bytes, in at most `count` shares of one size."""
    size = max(_LEAST_SHARE, sum(map(len, pieces)) // count + 1)
    shares: list[list[memoryview]] = [[]]
    free = size
    for piece in pieces:
        while len(piece) > free:
            shares[-1].append(piece[:free])
            shares.append([])
            piece, free = piece[free:], size
        shares[-1].append(piece)
        free -= len(piece)
    return shares


class Contents:
    """What some tensors hold now. They must stay where they are."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._shares = _shared_out(list(map(bytes_of, tensors)), torch.get_num_threads())
        self._digests = self._current()

    def _current(self) -> list[bytes]:
        own, *others = self._shares
        pending = [_workers(os.getpid()).submit(digest_of, share) for share in others]
        return [digest_of(own), *(future.result() for future in pending)]

    def are_unchanged(self) -> bool:
        return self._current() == self._digests
