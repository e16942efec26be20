"""A request's body, within limits on its size, its time and what parsing it would take."""

import asyncio
import codecs

from pydantic_core import from_json
from starlette.requests import Request

from anygpu.serve._errors import ApiError

LARGEST_BODY = 8 << 20
MOST_VALUES = 1 << 19
MOST_OBJECTS = 1 << 16  # strings, arrays and objects, each of which takes far more than a number
_SLOWEST_UPLOAD = 64 << 10  # bytes a second, after the first `patience` seconds


async def read_body(request: Request, patience: float) -> bytes:
    body, claimed = bytearray(), int(request.headers.get("content-length", 0))
    now = asyncio.get_running_loop().time
    started = now()
    try:
        async with asyncio.timeout(patience) as timeout:
            if claimed <= LARGEST_BODY:
                async for chunk in request.stream():
                    body += chunk
                    if len(body) > LARGEST_BODY:
                        break
                    due = min(now(), started + len(body) / _SLOWEST_UPLOAD)
                    timeout.reschedule(due + patience)
    except TimeoutError:
        raise ApiError(408, "the body did not arrive in time") from None
    if max(claimed, len(body)) > LARGEST_BODY:
        raise ApiError(413, f"the body is over the limit of {LARGEST_BODY >> 20} MiB")
    return bytes(body)


def _check_counts(body: bytes) -> None:
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    objects, values = unescaped.count(b'"') // 2, 0
    if objects <= MOST_OBJECTS:
        outside_strings = b"".join(unescaped.split(b'"')[::2])
        objects += outside_strings.count(b"[") + outside_strings.count(b"{")
        values = outside_strings.count(b",") + 1
    if objects > MOST_OBJECTS:
        what = f"{MOST_OBJECTS:,} strings, arrays and objects"
        raise ApiError(413, f"the body is over the limit of {what}")
    if values > MOST_VALUES:
        raise ApiError(413, f"the body is over the limit of {MOST_VALUES:,} values")


def parsed(body: bytes) -> object:
    _check_counts(body)
    try:
        return from_json(
            body.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False, cache_strings=False
        )
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON in UTF-8: {error}") from None
