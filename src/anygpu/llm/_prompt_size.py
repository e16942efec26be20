"""Refusing a text that is far too long before it is tokenized, which takes 400 times its size."""

from anygpu.llm._errors import ContextError
from anygpu.llm._text import Tokenizer

# For each token of the context: the characters that are tokenized unchecked, and at all.
_UNCHECKED, MOST_CHARACTERS_A_TOKEN = 4, 32
_SLICE = 1 << 14  # characters
_SLACK = 16  # tokens that a cut in the text may add
_LEAST_LIMIT = 1 << 16


def characters(value: object) -> int:
    """In all the strings of nested lists and dicts, and one for each other value."""
    total, waiting, seen = 0, [value], set()
    while waiting:
        value = waiting.pop()
        total += len(value) if isinstance(value, str) else 1
        if isinstance(value, dict | list | tuple) and id(value) not in seen:  # it may hold itself
            seen.add(id(value))
            waiting += [*value, *value.values()] if isinstance(value, dict) else value
    return total


def most_characters(context: int) -> int:
    return max(MOST_CHARACTERS_A_TOKEN * context, _LEAST_LIMIT)


def check_characters(count: int, context: int, what: str = "the prompt") -> None:
    if count > (most := most_characters(context)):
        raise ContextError(
            f"{what} has {count:,} characters, but the context holds {context:,} tokens, for"
            f" which the limit is {most:,} characters; shorten it"
        )


def check_size(tokenizer: Tokenizer, text: str, context: int, what: str = "the prompt") -> None:
    """Raises if the text cannot fit. Whether one fits that passes, only its tokens can tell."""
    check_characters(len(text), context, what)
    if len(text) <= max(_UNCHECKED * context, _SLICE):
        return
    least = 0
    for start in range(0, len(text), _SLICE):
        least += len(tokenizer.encode(text[start : start + _SLICE], parse_special=True)) - _SLACK
        if least > context:
            raise ContextError(
                f"{what} has over {least:,} tokens, but the context holds {context:,}; shorten it"
            )
