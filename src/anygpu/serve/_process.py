"""The server as a process of its own: its socket and its signals."""

import ipaddress
import signal
import socket
import sys
from collections.abc import Callable

import uvicorn
from starlette.types import ASGIApp

from anygpu.serve._connection import connection_type

_LONGEST_SHUTDOWN = 300  # seconds


def bound(host: str, port: int) -> socket.socket:
    """A socket that does not listen yet."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    try:
        if sys.platform != "win32":  # where this would let two servers share the port
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise OSError(f"cannot listen on {host} port {port}: {error.strerror}") from None
    return listener


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def configured(app: ASGIApp, client_timeout: float) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        http=connection_type(client_timeout),
        log_level="warning",
        access_log=False,
        ws="none",
        lifespan="off",
        proxy_headers=False,
        timeout_graceful_shutdown=_LONGEST_SHUTDOWN,
    )
    return uvicorn.Server(config)


def run(server: uvicorn.Server, listener: socket.socket, announce: Callable[[str], None]) -> None:
    """Returns after SIGTERM, once the running replies have finished."""
    # After shutting down, uvicorn repeats the signal to the handler that it found.
    signal.signal(signal.SIGTERM, server.handle_exit)
    listener.listen()
    host, port = listener.getsockname()[:2]
    announce(f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}")
    server.run([listener])
