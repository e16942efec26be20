"""/tokenize and /detokenize, in the forms of both llama-server and vLLM."""

from pydantic import StrictInt

from anygpu.llm._engine.pictures import plain_ids
from anygpu.serve import _chat
from anygpu.serve._errors import ApiError
from anygpu.serve._fields import Body, List, also
from anygpu.serve._job import Job, Json

LONGEST_TEXT = 1 << 18  # characters or tokens; tokenizing takes 400 times the memory


class _Text(Body):
    content: str | None = None  # llama-server's, which adds no BOS unless told to
    prompt: str | None = None  # vLLM's, which does
    add_special: bool | None = also("add_special", "add_special_tokens")
    parse_special: bool = True
    with_pieces: bool = False
    return_token_strs: bool = False


class _Tokens(Body):
    tokens: List[StrictInt]


def _check_length(length: int, unit: str) -> None:
    if length > LONGEST_TEXT:
        raise ApiError(400, f"{length:,} {unit} are over the limit of {LONGEST_TEXT:,}")


def tokenize(job: Job, body: object) -> Json:
    model, tokenizer = job.model, job.model._needed_tokenizer()
    if isinstance(body, dict) and "messages" in body:
        request = _Text.model_validate({key: body.pop(key, None) for key in _Text.model_fields})
        chat = _chat.Request.model_validate(body)
        options = job.settings(**chat.options(), **chat.toolbox().options(chat.tool_choice))
        ids = plain_ids(model.chat(chat.conversation(), **options)._request.tokens)
    else:
        request = _Text.model_validate(body)
        if (text := request.prompt if request.content is None else request.content) is None:
            raise ApiError(400, "give a content, a prompt or messages", param="content")
        _check_length(len(text), "characters")
        adds = request.content is None if request.add_special is None else request.add_special
        ids = tokenizer.encode(text, adds, request.parse_special)
    result: Json = {"tokens": ids, "count": len(ids), "max_model_len": model.context}
    if request.with_pieces:
        result["tokens"] = [{"id": t, "piece": _piece(tokenizer.token_bytes(t))} for t in ids]
    if request.return_token_strs:
        spelt = map(tokenizer.token_bytes, ids)
        result["token_strs"] = [data.decode(errors="backslashreplace") for data in spelt]
    return result


def _piece(data: bytes) -> str | list[int]:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return list(data)


def detokenize(job: Job, body: object) -> Json:
    tokens = _Tokens.model_validate(body).tokens
    _check_length(len(tokens), "tokens")
    return dict.fromkeys(("content", "prompt"), job.model._needed_tokenizer().decode(tokens))
