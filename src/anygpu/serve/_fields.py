"""What the requests and replies of several routes have in common."""

import secrets
from collections.abc import Sequence
from functools import cache
from typing import Annotated, Any, TypeVar

from pydantic import AliasChoices, BaseModel, Field, StrictInt, model_validator

from anygpu.llm import Model, Piece, Reply
from anygpu.serve._errors import ApiError
from anygpu.serve._foreign import check_undeclared
from anygpu.serve._job import Json

_LEAST_LOGPROB = -9999.0  # JSON has no minus infinity

_Item = TypeVar("_Item")
# Otherwise pydantic describes every bad item, of which a body can hold a million.
List = Annotated[list[_Item], Field(fail_fast=True)]
Texts = str | List[str] | List[StrictInt] | List[List[StrictInt]]


def also(*names: str, default: Any = None) -> Any:
    """A field that other servers know by other names."""
    return Field(default, validation_alias=AliasChoices(*names))


@cache
def _spellings(kind: type[BaseModel]) -> dict[str, str]:
    """The field that each name sets."""
    found: dict[str, str] = {}
    for name, field in kind.model_fields.items():
        alias = field.validation_alias
        found |= dict.fromkeys(map(str, getattr(alias, "choices", [alias or name])), name)
    return found


class Body(BaseModel):
    """Null means absent. A field that is not declared is refused, logged, or known to be inert."""

    @model_validator(mode="before")
    @classmethod
    def _declared(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        present = {name: value for name, value in given.items() if value is not None}
        spellings, first = _spellings(cls), dict[str, str]()
        for name, value in present.items():
            if name in spellings:
                other = first.setdefault(spellings[name], name)
                # Clients send an old and a new name for the limit, and the newer one counts.
                if present[other] != value and spellings[name] != "max_tokens":
                    raise ApiError(400, f"{other} and {name} disagree", param=name)
            elif "extra" not in cls.model_config:
                check_undeclared(name, value)
        return present


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def listed(texts: Texts, most: int) -> list[Any]:
    """Each a string or a list of ids."""
    several = texts if isinstance(texts, list) and texts and type(texts[0]) is not int else [texts]
    if len(several) > most:
        raise ApiError(400, f"{len(several):,} texts are over the limit of {most:,} a request")
    return list(several)


def usage(replies: Sequence[Reply], each_prompt: int = 1) -> Json:
    """Of so many replies to each prompt, which is counted once."""
    prompt = sum(reply.prompt_tokens for reply in replies[::each_prompt])
    cached = sum(reply.cached_tokens for reply in replies[::each_prompt])
    generated = sum(reply.generated_tokens for reply in replies)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": generated,
        "total_tokens": prompt + generated,
        "prompt_tokens_details": {"cached_tokens": cached},
    }


def score(model: Model, token: int, logprob: float, others: Sequence[tuple[int, float]]) -> Json:
    def entry(token: int, logprob: float) -> Json:
        data = model._needed_tokenizer().token_bytes(token)
        text = data.decode(errors="backslashreplace")
        return {"token": text, "bytes": list(data), "logprob": max(_LEAST_LOGPROB, logprob)}

    return {**entry(token, logprob), "top_logprobs": [entry(*pair) for pair in others]}


def scores(model: Model, piece: Piece) -> list[Json]:
    """The piece's log-probabilities, if it has any. An end token is no part of the reply."""
    ends = piece.finish_reason and piece.token in model._needed_tokenizer().end_ids
    if piece.logprob is None or ends:
        return []
    return [score(model, piece.token, piece.logprob, piece.top_logprobs)]
