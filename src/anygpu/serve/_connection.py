"""Connections that end when their client stalls. On its own, uvicorn would wait for ever."""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol


def connection_type(patience: float) -> type[asyncio.Protocol]:
    """A client that sends no request, or reads nothing, is dropped after 1 to 2 `patience`s."""

    class Connection(H11Protocol):
        _awaited: object = None  # from the client, at the last look

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            self._look()

        def connection_lost(self, exc: Exception | None) -> None:
            self._timer.cancel()
            super().connection_lost(exc)

        def resume_writing(self) -> None:
            self._awaited = None
            super().resume_writing()

        def _look(self) -> None:
            awaited: object = None
            if unsent := self.transport.get_write_buffer_size():
                awaited = "reading", unsent
            elif self.cycle is None or self.cycle.response_complete:
                awaited = "a request after", self.cycle
            if awaited is not None and awaited == self._awaited:
                self.transport.abort()  # closing would wait until all is sent
            self._awaited = awaited
            self._timer = self.loop.call_later(patience, self._look)

    return Connection
