"""What the requests and replies of several routes have in common."""

import secrets
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, Field, StrictInt, model_validator

from anygpu.llm import Model, Piece, Reply
from anygpu.serve._errors import ApiError
from anygpu.serve._job import Json

_LEAST_LOGPROB = -9999.0  # JSON has no minus infinity
_EFFORTS = {"minimal": "low", "xhigh": "high", "max": "high"}

Count = Annotated[int, Field(ge=1)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Texts = str | list[str] | list[StrictInt] | list[list[StrictInt]]


class Body(BaseModel):
    """Null means absent. Unknown fields are ignored, unless that would change the reply."""

    refused: ClassVar[dict[str, object]] = {}  # with the one value that is harmless

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        for name, harmless in cls.refused.items():
            if given.get(name) and given[name] != harmless:
                but = "" if harmless is None else f" other than {harmless}"
                raise ApiError(400, f"{name}{but} is not supported", "unsupported_parameter", name)
        return {name: value for name, value in given.items() if value is not None}


class Generation(Body):
    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[int, float] | None = None

    def sampling(self) -> Json:
        options = {
            name: getattr(self, name) for name in Generation.model_fields if name != "stream"
        }
        # Clients of other servers write -1 for no filter, and for no seed.
        options["top_k"] = 0 if self.top_k == -1 else self.top_k
        options["seed"] = None if self.seed in (None, -1) else options["seed"] % 2**64
        return options


class StreamOptions(Body):
    include_usage: bool = False


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def reasoning(effort: Effort | None) -> bool | str | None:
    return None if effort is None else effort != "none" and _EFFORTS.get(effort, effort)


def output_schema(kind: str, schema: Json | None) -> Json | None:
    if kind == "json_schema" and schema is None:
        raise ApiError(400, "the format json_schema needs a schema")
    return {"json_schema": schema, "json_object": schema or {"type": "object"}}.get(kind)


def listed(texts: Texts, most: int) -> list[Any]:
    """Each a string or a list of ids."""
    several = texts if isinstance(texts, list) and texts and type(texts[0]) is not int else [texts]
    if len(several) > most:
        raise ApiError(400, f"{len(several):,} texts are over the limit of {most:,} a request")
    return list(several)


def usage(replies: Sequence[Reply]) -> Json:
    prompt = sum(reply.prompt_tokens for reply in replies)
    generated = sum(reply.generated_tokens for reply in replies)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": generated,
        "total_tokens": prompt + generated,
        "prompt_tokens_details": {"cached_tokens": sum(reply.cached_tokens for reply in replies)},
    }


def scores(model: Model, piece: Piece) -> list[Json]:
    """The piece's log-probabilities, if it has any. An end token is no part of the reply."""
    tokenizer = model._needed_tokenizer()

    def entry(token: int, logprob: float) -> Json:
        data = tokenizer.token_bytes(token)
        text = data.decode(errors="backslashreplace")
        return {"token": text, "bytes": list(data), "logprob": max(_LEAST_LOGPROB, logprob)}

    if piece.logprob is None or piece.token in tokenizer.end_ids:
        return []
    others = [entry(*pair) for pair in piece.top_logprobs]
    return [{**entry(piece.token, piece.logprob), "top_logprobs": others}]
