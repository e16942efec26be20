"""A loaded model, as its users see it."""

from __future__ import annotations

import operator
from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from anygpu import Array, Device
from anygpu.llm._engine.engine import Engine
from anygpu.llm._engine.requests import Requests
from anygpu.llm._errors import ModelError
from anygpu.llm._files import Checkpoint
from anygpu.llm._text import Tokenizer
from anygpu.nn._sampling import sampling_settings


@dataclass(frozen=True, slots=True)
class Piece:
    """One generated token, and the text that it completes, which may be empty.

    Only the last piece has a `finish_reason`: "stop" if it is an end token, which has no text,
    or "length" if `max_tokens` or the context ran out.
    """

    token: int
    text: str
    finish_reason: Literal["stop", "length"] | None = None


class Model:
    """A language model on a device; see `load`. Threads may share one, and take turns."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        engine: Engine,
        context: int,
        tokenizer: Future[Tokenizer | None],
    ) -> None:
        self._checkpoint = checkpoint
        self._requests = Requests(engine)
        self._context = context
        self._tokenizer = tokenizer  # if it is unsupported, that matters only to those who use it

    def __repr__(self) -> str:
        return f"<Model {self.name} on {self.device}, context {self.context}>"

    @property
    def name(self) -> str:
        return self._checkpoint.name

    @property
    def device(self) -> Device:
        return self._requests.engine.device

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its reply may have together."""
        return self._context

    @property
    def vocabulary_size(self) -> int:
        return self._requests.engine.network.vocabulary

    @property
    def tokenizer(self) -> Tokenizer | None:
        """The model's own; None if its files hold none."""
        return self._tokenizer.result()

    def logits(self, ids: ArrayLike) -> Array:
        """Float32 of shape (len(ids), vocabulary_size), computed from an empty context."""
        return self._requests.logits(self._checked(ids))

    def generate(
        self,
        prompt: str | ArrayLike,
        max_tokens: int | None = 64,
        temperature: float = 0.0,
        *,
        top_k: int = 0,
        top_p: float = 1.0,
        min_p: float = 0.0,
        seed: int | None = None,
    ) -> Generator[Piece, None, None]:
        """Continue a text or a list of token ids, a piece at a time.

        With `max_tokens=None`, only an end token or a full context stops it. Temperature 0 takes
        the likeliest token. Otherwise the logits are divided by it, then `top_k`, `top_p` and
        `min_p` filter in that order; their defaults turn them off. Without a `seed`, each call
        draws afresh.
        """
        settings = sampling_settings(temperature, top_k, top_p, min_p, seed)
        if isinstance(prompt, str):
            prompt = self._needed_tokenizer().encode(prompt, add_special=True)
        return self._start(prompt, max_tokens, settings, continues=True)

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        max_tokens: int | None = 64,
        temperature: float = 0.0,
        *,
        top_k: int = 0,
        top_p: float = 1.0,
        min_p: float = 0.0,
        seed: int | None = None,
    ) -> Generator[Piece, None, None]:
        """As `generate`, for the reply to messages like `{"role": "user", "content": "Hi"}`.

        The start of a conversation that is still in the cache is not computed again.
        """
        settings = sampling_settings(temperature, top_k, top_p, min_p, seed)
        ids = self._needed_tokenizer().encode_chat(messages)
        return self._start(ids, max_tokens, settings, continues=False)

    def _needed_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise ModelError(f"{self._checkpoint.path} has no tokenizer, so it cannot read text")
        return self.tokenizer

    def _checked(self, ids: ArrayLike) -> list[int]:
        values = np.asarray(ids)
        if not values.size:
            raise ModelError("the prompt is empty")
        if values.ndim != 1 or values.dtype.kind not in "iu":
            raise TypeError(
                f"token ids are a flat list of integers, not {values.dtype} of shape {values.shape}"
            )
        if len(values) > self.context:
            trained = self._requests.engine.network.trained_context
            raise ModelError(
                f"the prompt has {len(values):,} tokens, but the context holds {self.context:,};"
                " shorten it" + (", or set a longer context" if len(values) <= trained else "")
            )
        if (outside := values[(values < 0) | (values >= self.vocabulary_size)]).size:
            raise ModelError(
                f"token {outside[0]} is outside the vocabulary of {self.vocabulary_size:,}"
            )
        checked: list[int] = values.tolist()
        return checked

    def _start(
        self, ids: ArrayLike, max_tokens: int | None, settings: NDArray[np.int32], continues: bool
    ) -> Generator[Piece, None, None]:
        """Not itself a generator, so that bad arguments raise at the call."""
        prompt = self._checked(ids)
        count = self.context - len(prompt)
        if not count:
            raise ModelError(
                f"the prompt fills the context of {self.context:,} tokens, leaving none for a reply"
            )
        if max_tokens is not None:
            if operator.index(max_tokens) < 0:
                raise ValueError(f"max_tokens must be 0 or more, not {max_tokens}")
            count = min(count, max_tokens)
        return self._pieces(self._requests.tokens(prompt, count, settings), count, continues)

    def _pieces(
        self, tokens: Generator[int, None, None], count: int, continues: bool
    ) -> Generator[Piece, None, None]:
        tokenizer = self.tokenizer
        end_ids = self._checkpoint.end_ids if tokenizer is None else tokenizer.end_ids
        stream = None if tokenizer is None else tokenizer.stream(continues=continues)
        last = None
        with closing(tokens):
            for number, token in enumerate(tokens, 1):
                ends = token in end_ids
                text = stream.push(token) if stream and not ends else ""
                if ends or number == count:
                    text += stream.finish() if stream else ""
                    last = Piece(token, text, "stop" if ends else "length")
                    break
                yield Piece(token, text)
        if last:  # the cache is free for the next request by the time that this is seen
            yield last
