"""The constraints that a reply's options make. Each wraps another, or none."""

from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anygpu.llm._chat.syntax import Thinking
from anygpu.llm._engine.choosing import Constraint, checked_mask
from anygpu.llm._text import Tokenizer

Mask = NDArray[np.uint32]
_MOST_BREAKS = 2  # tokens, between the reasoning and the answer


def _mask_of(tokens: Iterable[int], size: int) -> Mask:
    words = np.zeros((size + 31) // 32, np.uint32)
    for token in tokens:
        if token < size:
            words[token // 32] |= np.uint32(1 << token % 32)
    return words


def _spelt(tokenizer: Tokenizer, text: str) -> list[int]:
    return tokenizer.encode(text, parse_special=True) if text else []


class _Watch:
    """Tells when tokens have spelt a marker."""

    def __init__(self, tokenizer: Tokenizer, marker: str) -> None:
        self._tokenizer, self._marker, self._tail = tokenizer, marker.encode(), b""

    def sees(self, token: int) -> bool:
        self._tail = self._tail[-len(self._marker) :] + self._tokenizer.token_bytes(token)
        return self._marker in self._tail


class Guided:
    """Leaves any reasoning free, and holds what follows to a grammar.

    `hidden` are tokens that the grammar takes for text, but that this reply would not show.
    """

    def __init__(
        self,
        matcher: Constraint,
        tokenizer: Tokenizer,
        hidden: Iterable[int] = (),
        thinking: Thinking | None = None,
        reasons: bool = False,
    ) -> None:
        self._matcher, self._tokenizer, self._size = matcher, tokenizer, len(tokenizer)
        self._shown = ~_mask_of(hidden, self._size)
        thinking = thinking or Thinking("", "")
        self._closing = _Watch(tokenizer, thinking.closing)
        self._answer_opening = _spelt(tokenizer, thinking.answer_opening)
        opening = [] if reasons else _spelt(tokenizer, thinking.opening)
        # Where an answer needs a header, the reasoning comes first. Elsewhere it is on offer.
        self._forced, self._offered = (opening, []) if self._answer_opening else ([], opening)
        self._reasons = reasons or bool(self._forced)
        self._breaks = {token for text in ("\n", "\n\n") for token in self._tokens_of(text)}
        self._breaks_left = 0

    def _tokens_of(self, text: str) -> list[int]:
        tokenizer = self._tokenizer
        return [t for t in tokenizer.encode(text) if not tokenizer.token_bytes(t).strip(b"\n")]

    def _grammar_allows(self) -> Mask:
        allowed: Any = self._matcher.allowed()
        mask: Mask = allowed[: len(self._shown)] & self._shown
        return mask

    def allowed(self) -> Mask:
        if self._forced:
            return _mask_of(self._forced[:1], self._size)
        if self._reasons:
            everything = checked_mask(~_mask_of((), self._size), self._size)
            return everything & ~_mask_of(self._tokenizer.end_ids, self._size)
        offered = [*self._offered[:1], *(self._breaks if self._breaks_left else ())]
        return self._grammar_allows() | _mask_of(offered, self._size)

    def accept(self, token: int) -> None:
        offered, self._offered = self._offered, []
        if self._forced:
            self._forced = self._forced[1:]
        elif self._reasons:
            if self._closing.sees(token):
                self._reasons, self._forced = False, self._answer_opening
                self._breaks_left = 0 if self._forced else _MOST_BREAKS
        elif self._breaks_left and token in self._breaks:
            self._breaks_left -= 1
        elif offered[:1] == [token] and (len(offered) == 1 or self._is_no_text(token)):
            self._reasons, self._forced = True, offered[1:]
        else:
            self._breaks_left = 0
            self._matcher.accept(token)

    def _is_no_text(self, token: int) -> bool:
        """The first of several tokens of a marker, such as "<", may also begin the answer."""
        return not self._grammar_allows()[token // 32] >> token % 32 & 1


class ReasoningBudget:
    """Closes the reasoning for the model, once that has had so many tokens."""

    def __init__(
        self,
        inner: Constraint | None,
        tokenizer: Tokenizer,
        thinking: Thinking,
        reasons: bool,
        budget: int,
    ) -> None:
        self._inner, self._size = inner, len(tokenizer)
        self._opening = None if reasons else _Watch(tokenizer, thinking.opening)
        self._closing = _Watch(tokenizer, thinking.closing)
        self._ending = _spelt(tokenizer, thinking.closing)
        self._left: int | None = budget  # None once the reasoning is over

    def allowed(self) -> NDArray[Any] | None:
        if self._left == 0 and self._opening is None:
            return _mask_of(self._ending[:1], self._size)
        return None if self._inner is None else self._inner.allowed()

    def accept(self, token: int) -> None:
        if self._inner is not None:
            self._inner.accept(token)
        if self._opening is not None:
            self._opening = None if self._opening.sees(token) else self._opening
        elif self._left is not None:
            if self._closing.sees(token) or (not self._left and len(self._ending) == 1):
                self._left = None
            elif self._left:
                self._left -= 1
            else:
                del self._ending[0]


class Postponed:
    """Bans the tokens that end a reply for its first `count`, unless nothing else may come."""

    def __init__(
        self, inner: Constraint | None, end_ids: Collection[int], count: int, vocabulary: int
    ) -> None:
        self._inner, self._count, self._vocabulary = inner, count, vocabulary
        self._others = ~_mask_of(end_ids, vocabulary)

    def allowed(self) -> NDArray[Any] | None:
        allowed = None if self._inner is None else self._inner.allowed()
        if self._count <= 0:
            return allowed
        if allowed is None:
            return self._others
        narrower: Mask = checked_mask(allowed, self._vocabulary) & self._others
        return narrower if narrower.any() else allowed

    def accept(self, token: int) -> None:
        self._count -= 1
        if self._inner is not None:
            self._inner.accept(token)
