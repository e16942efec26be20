"""/v1/completions"""

import time
from collections.abc import Iterator
from itertools import accumulate
from typing import ClassVar

from anygpu.llm import Piece, Reply
from anygpu.serve import _fields as fields
from anygpu.serve._job import Job, Json, Result

MOST_PROMPTS = 64


class _Request(fields.Generation):
    refused: ClassVar[dict[str, object]] = {"n": 1, "best_of": 1, "echo": None, "suffix": None}
    prompt: fields.Texts
    max_tokens: fields.Count = 16
    stop: str | list[str] | None = None
    logprobs: int | None = None
    stream_options: fields.StreamOptions = fields.StreamOptions()


def answer(job: Job, body: object) -> Result:
    request = _Request.model_validate(body)
    options = job.settings(
        **request.sampling(),
        max_tokens=request.max_tokens,
        stop=request.stop or None,
        logprobs=request.logprobs,
    )
    prompts = fields.listed(request.prompt, MOST_PROMPTS)
    replies = [job.model.generate(prompt, **options) for prompt in prompts]
    head: Json = {"id": fields.new_id("cmpl-"), "object": "text_completion"}
    head |= {"created": int(time.time()), "model": job.model.name}
    if request.stream:
        return _chunks(job, head, replies, request.stream_options.include_usage)
    choices = [_choice(job, at, list(job.read(reply)), 0) for at, reply in enumerate(replies)]
    return {**head, "choices": choices, "usage": fields.usage(replies)}


def _choice(job: Job, index: int, pieces: list[Piece], offset: int) -> Json:
    logprobs = None
    if pieces[0].logprob is not None:
        scores = [entry for piece in pieces for entry in fields.scores(job.model, piece)]
        offsets = accumulate((len(piece.text) for piece in pieces), initial=offset)
        logprobs = {
            "tokens": [entry["token"] for entry in scores],
            "token_logprobs": [entry["logprob"] for entry in scores],
            "top_logprobs": [
                {each["token"]: each["logprob"] for each in (*entry["top_logprobs"], entry)}
                for entry in scores
            ],
            "text_offset": list(offsets)[: len(scores)],
        }
    text, reason = "".join(piece.text for piece in pieces), pieces[-1].finish_reason
    return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": reason}


def _chunks(job: Job, head: Json, replies: list[Reply], with_usage: bool) -> Iterator[Json | str]:
    head = {**head, "usage": None} if with_usage else head
    for index, reply in enumerate(replies):
        offset = 0
        for piece in job.read(reply):
            yield {**head, "choices": [_choice(job, index, [piece], offset)]}
            offset += len(piece.text)
    if with_usage:
        yield {**head, "choices": [], "usage": fields.usage(replies)}
    yield "[DONE]"
