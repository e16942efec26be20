"""Who may ask: checks of the Host and Origin headers, and of the key."""

import hashlib
import hmac
import ipaddress
from collections.abc import Iterable

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from anygpu.serve._errors import ApiError


class Access:
    def __init__(self, api_key: str | None = None, hosts: Iterable[str] = ()) -> None:
        if api_key is not None and not api_key.strip():
            raise ValueError("the API key is empty")
        self._key = None if api_key is None else _digest(api_key.strip().encode())
        self._hosts = {"localhost", *map(_name, hosts)}

    def check(self, headers: Headers, needs_key: bool) -> None:
        host = headers.get("host", "")
        # A web page can point a name of its own at this machine, but cannot pass for an address.
        if _name(host) not in self._hosts and not _is_address(_name(host)):
            raise ApiError(403, f"the host name {_name(host)!r} is not allowed; see --allow-host")
        if headers.get("origin") not in (None, f"http://{host}", f"https://{host}"):
            raise ApiError(403, "requests from other origins are not allowed")
        if needs_key and self._key is not None:
            given = headers.get("authorization", "").partition(" ")[2], headers.get("x-api-key", "")
            digests = (_digest(key.strip().encode("latin-1")) for key in given)
            if not any(hmac.compare_digest(digest, self._key) for digest in digests):
                raise ApiError(401, "the API key is missing or wrong", "invalid_api_key")


def _digest(key: bytes) -> bytes:
    """Of one length, so that comparing does not give away the key's."""
    return hashlib.sha256(key).digest()


def _name(host: str) -> str:
    return (host[1:].partition("]") if host.startswith("[") else host.partition(":"))[0].lower()


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


class Guard:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http":
            path = scope["path"].removeprefix(scope.get("root_path", ""))
            try:
                self._access.check(Headers(scope=scope), needs_key=path != "/health")
            except ApiError as error:
                app = error.response(path)
        await app(scope, receive, send)
