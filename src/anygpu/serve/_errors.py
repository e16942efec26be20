"""Failures, as statuses and in the shapes that each kind of client reads."""

import json
import logging
import traceback
from typing import Any

from pydantic import ValidationError
from starlette.responses import Response

from anygpu import DeviceError
from anygpu.llm._errors import ContextError, printable

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
_HEADERS = {408: {"connection": "close"}, 429: {"retry-after": "1"}}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param
        self.message = printable(message, 800)

    def body(self, path: str) -> dict[str, Any]:
        for_anthropic = "/v1/messages" in path
        ours = "api_error" if for_anthropic else "server_error"
        usual = "invalid_request_error" if self.status < 500 else ours
        error = {"type": _TYPES.get(self.status, usual), "message": self.message}
        if for_anthropic:
            return {"type": "error", "error": error}
        return {"error": {**error, "param": self.param, "code": self.code}}

    def response(self, path: str) -> Response:
        headers = _HEADERS.get(self.status, {})
        return Response(json.dumps(self.body(path)), self.status, headers, "application/json")


def _is_form(part: str) -> bool:
    """Whether this step of an error's place names a member of a union, and no field."""
    return part == "str" or part.startswith("_") or part[:1].isupper() or "[" in part


def explained(error: BaseException) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ValidationError):
        # Of a union's failures, the deepest is about the form that was meant.
        worst = max(error.errors(include_input=False), key=lambda each: len(each["loc"]))
        place = ".".join(str(part) for part in worst["loc"] if not _is_form(str(part)))
        return ApiError(400, f"{place or 'the body'}: {worst['msg']}", param=place or None)
    if isinstance(error, ContextError):
        return ApiError(400, str(error), "context_length_exceeded")
    if isinstance(error, ValueError | TypeError | OverflowError):
        return ApiError(400, str(error))
    if isinstance(error, DeviceError | MemoryError):
        return ApiError(503, str(error) or "out of memory")
    # The message may quote a prompt, so only the place is logged.
    frames = "".join(traceback.format_tb(error.__traceback__))
    logging.getLogger("anygpu.serve").error("%s in\n%s", type(error).__name__, frames)
    return ApiError(500, f"{type(error).__name__}: {error}")
