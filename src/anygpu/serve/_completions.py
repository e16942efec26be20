"""/v1/completions"""

import itertools
import time
from collections.abc import Iterator
from typing import NamedTuple

from anygpu.llm import Model, Piece
from anygpu.llm._scoring import score_prompt
from anygpu.serve import _fields as fields
from anygpu.serve._errors import ApiError
from anygpu.serve._fields import also
from anygpu.serve._generation import MOST_REPLIES, Generation, Replies, varied
from anygpu.serve._job import Job, Json, Result

MOST_ECHOED_SCORES = 1 << 18  # each takes hundreds of bytes until it is sent
_DEFAULT_LENGTH = 16
# What comes before the prompt, before the suffix, and before the text that goes between them.
_INFILL_MARKERS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),
    tuple(f"<\uff5cfim\u2581{name}\uff5c>" for name in ("begin", "hole", "end")),
)


class _Request(Generation):
    prompt: fields.Texts
    suffix: str = ""
    echo: bool = False
    n: Replies = also("n", "n_cmpl", default=1)
    logprobs: int | None = also("logprobs", "n_probs")
    add_special_tokens: bool = True
    include_stop_str_in_output: bool = False


class _Part(NamedTuple):
    """Some of a choice's text, with the scores of its tokens and where each of those starts."""

    text: str
    scores: list[Json]
    offsets: list[int]
    finish_reason: str | None = None


def answer(job: Job, body: object) -> Result:
    request, model = _Request.model_validate(body), job.model
    options = job.settings(**request.options(), logprobs=request.logprobs)
    if request.max_tokens is None:
        options["max_tokens"] = max(_DEFAULT_LENGTH, request.min_tokens or 0)
    given = fields.listed(request.prompt, MOST_REPLIES)
    if (count := len(given) * request.n) > MOST_REPLIES:
        message = f"n makes {count:,} replies, over the limit of {MOST_REPLIES} a request"
        raise ApiError(400, message, param="n")
    if request.suffix:
        if request.echo:
            raise ApiError(400, "suffix cannot be combined with echo", param="suffix")
        given = [_to_fill_in(model, prompt, request.suffix) for prompt in given]
    prompts = [model._prompt_ids(prompt, request.add_special_tokens) for prompt in given]
    model._room_after(max(prompts, key=len))
    if request.echo and request.logprobs is not None:
        scores = sum(map(len, prompts)) * request.n * (request.logprobs + 1)
        if scores > MOST_ECHOED_SCORES:
            message = f"echo would give {scores:,} scores, over the limit of {MOST_ECHOED_SCORES:,}"
            raise ApiError(400, message, param="echo")
    replies = (
        model.generate(prompt, **varied(options, index))
        for prompt in prompts
        for index in range(request.n)
    )
    first = next(replies)  # so that a stream's errors come before it starts
    pieces = job.read_together(itertools.chain([first], replies))
    parts = _parts(job, request, given, prompts, pieces)
    head: Json = {"id": fields.new_id("cmpl-"), "object": "text_completion"}
    head |= {"created": int(time.time()), "model": job.model_name}
    if request.stream:
        return _chunks(job, request, head, parts)
    gathered: list[list[_Part]] = [[] for _ in range(count)]
    for index, part in parts:
        gathered[index].append(part)
    choices = [_choice(request, index, each) for index, each in enumerate(gathered)]
    return {**head, "choices": choices, "usage": fields.usage(job.replies, request.n)}


def _to_fill_in(model: Model, prompt: object, suffix: str) -> str:
    if not isinstance(prompt, str):
        raise ApiError(400, "suffix needs a prompt that is a text", param="suffix")
    tokenizer = model._needed_tokenizer()

    def is_token(text: str) -> bool:
        return text.encode() in map(tokenizer.token_bytes, tokenizer.encode(text, False, True))

    for before, between, after in _INFILL_MARKERS:
        if all(map(is_token, (before, between, after))):
            return before + prompt + between + suffix + after
    if is_token("[SUFFIX]") and is_token("[PREFIX]"):  # Codestral has the suffix first
        return f"[SUFFIX]{suffix}[PREFIX]{prompt}"
    message = f"suffix needs a model with tokens for filling in the middle; {model.name} has none"
    raise ApiError(400, message, param="suffix")


def _echoed(job: Job, given: object, ids: list[int], alternatives: int | None) -> _Part:
    model, tokenizer = job.model, job.model._needed_tokenizer()
    # Only a token that was given is shown in the text, and not one that the tokenizer added.
    added = 0
    if isinstance(given, str):
        added = not given.startswith(tokenizer.decode(ids[:1])) and ids[0] == tokenizer.bos_id
    stream = tokenizer.stream(skip_special=False, continues=False)
    texts = ["" if at < added else stream.push(token) for at, token in enumerate(ids)]
    text = given if isinstance(given, str) else "".join(texts) + stream.finish()
    if alternatives is None:
        return _Part(text, [], [])
    scores = [{**fields.score(model, ids[0], 0, ()), "logprob": None}]
    for choices in score_prompt(model._requests, ids, alternatives):
        job.check_client()
        scores += [fields.score(model, c.token, c.logprob or 0, c.alternatives) for c in choices]
    return _Part(text, scores, [*itertools.accumulate(map(len, texts[:-1]), initial=0)])


def _parts(
    job: Job,
    request: _Request,
    given: list[object],
    prompts: list[list[int]],
    pieces: Iterator[tuple[int, Piece]],
) -> Iterator[tuple[int, _Part]]:
    lengths = [0] * (len(prompts) * request.n)
    for number, ids in enumerate(prompts if request.echo else ()):
        echo = _echoed(job, given[number], ids, request.logprobs)
        for index in range(number * request.n, (number + 1) * request.n):
            lengths[index] = len(echo.text)
            yield index, echo
    for index, piece in pieces:
        scores, text = fields.scores(job.model, piece), piece.text
        # Evaluation harnesses take the last score off an echo, even if that is an end token's.
        if request.echo and piece.logprob is not None and not scores:
            scores = [fields.score(job.model, piece.token, piece.logprob, piece.top_logprobs)]
        if piece.finish_reason and request.include_stop_str_in_output:
            text += job.replies[index].stop_string or ""
        yield index, _Part(text, scores, [lengths[index]] * len(scores), piece.finish_reason)
        lengths[index] += len(text)


def _likeliest(score: Json) -> Json | None:
    if score["logprob"] is None:  # nothing comes before a prompt's first token
        return None
    # Two tokens may have one spelling, and then the likelier counts.
    entries = sorted((*score["top_logprobs"], score), key=lambda each: -each["logprob"])
    found: Json = {}
    for each in entries:
        found.setdefault(each["token"], each["logprob"])
    return found


def _choice(request: _Request, index: int, parts: list[_Part]) -> Json:
    logprobs = None
    if request.logprobs is not None:
        scores = [score for part in parts for score in part.scores]
        logprobs = {
            "tokens": [score["token"] for score in scores],
            "token_logprobs": [score["logprob"] for score in scores],
            "top_logprobs": [*map(_likeliest, scores)],
            "text_offset": [offset for part in parts for offset in part.offsets],
        }
    text, reason = "".join(part.text for part in parts), parts[-1].finish_reason
    return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": reason}


def _chunks(
    job: Job, request: _Request, head: Json, parts: Iterator[tuple[int, _Part]]
) -> Iterator[Json | str]:
    with_usage = request.stream_options.include_usage
    head = {**head, "usage": None} if with_usage else head
    for index, part in parts:
        yield {**head, "choices": [_choice(request, index, [part])]}
    if with_usage:
        yield {**head, "choices": [], "usage": fields.usage(job.replies, request.n)}
    yield "[DONE]"
