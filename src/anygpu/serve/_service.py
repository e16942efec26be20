"""Between the event loop and the models: a bounded number of requests, each on a thread.

The loop only moves bytes, so health checks never wait for a model.
"""

import asyncio
import json
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from anygpu.serve._errors import ApiError, explained
from anygpu.serve._guard import CLIENT
from anygpu.serve._job import Job, Json, Result
from anygpu.serve._metrics import Metrics
from anygpu.serve._models import Models
from anygpu.serve._reading import parsed, read_body

_LONGEST_SILENCE = 10.0  # seconds; proxies drop streams that are quiet for long
_MOST_UNSENT = 256  # events; then the reply rests until its client has caught up
_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]

Route = Callable[[Job, object], Result]
Output = Response | str | None  # a whole response, an event, or the end


class Service:
    def __init__(self, models: Models, queue: int, client_timeout: float) -> None:
        self.models, self.client_timeout = models, client_timeout
        self.capacity = max(entry.sequences for entry in models.entries) + queue
        self.in_flight = 0
        self.threads = ThreadPoolExecutor(self.capacity, "anygpu-request")
        self.metrics = Metrics(models.loaded, lambda: self.in_flight)


class _Outputs:
    """From a request's thread to the event loop."""

    def __init__(self, job: Job) -> None:
        self._job, self._loop = job, asyncio.get_running_loop()
        self._queue: asyncio.Queue[Output] = asyncio.Queue()
        self._room = threading.Semaphore(_MOST_UNSENT)

    def put(self, output: Output) -> None:
        while not (self._job.cancelled or self._room.acquire(timeout=0.25)):
            pass
        with suppress(RuntimeError):  # the loop is closed
            self._loop.call_soon_threadsafe(self._queue.put_nowait, output)

    async def get(self) -> list[Output]:
        """All that is there, which is one at least."""
        outputs = [await self._queue.get()]
        outputs += (self._queue.get_nowait() for _ in range(self._queue.qsize()))
        self._room.release(len(outputs))
        return outputs


class Endpoint:
    """A route as an ASGI application."""

    def __init__(self, service: Service, path: str, route: Route) -> None:
        self._service, self._path, self._route = service, path, route

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, status = self._service, 499
        try:
            if service.in_flight >= service.capacity:
                raise ApiError(429, f"the server is full, with {service.capacity} requests")
            service.in_flight += 1  # before the upload, since that takes memory too
            try:
                body = await read_body(Request(scope, receive), service.client_timeout)
                status = await self._answer(body, scope, receive, send)
            finally:
                service.in_flight -= 1
        except ApiError as error:
            status = error.status
            await error.response(self._path)(scope, receive, send)
        except ClientDisconnect:
            pass
        finally:
            service.metrics.requests.labels(self._path, status).inc()

    async def _answer(self, body: bytes, scope: Scope, receive: Receive, send: Send) -> int:
        job = Job(scope[CLIENT], self._service.metrics)
        loop, outputs = asyncio.get_running_loop(), _Outputs(job)

        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            job.cancel()

        work = loop.run_in_executor(self._service.threads, self._work, job, body, outputs.put)
        watcher = asyncio.create_task(watch())
        try:
            first = await outputs.get()
            if isinstance(first[0], Response):
                await first[0](scope, receive, send)
            else:
                await _stream(first, outputs, send)
            return await work
        finally:
            watcher.cancel()
            job.cancel()

    def _work(self, job: Job, body: bytes, emit: Callable[[Output], None]) -> int:
        models = self._service.models
        try:
            request = parsed(body)
            entry = models.find(request.get("model") if isinstance(request, dict) else None)
            with models.using(entry, job.check_client):
                assert entry.model is not None
                job.model, job.model_name = entry.model, entry.name
                try:
                    return self._run(job, request, emit)
                finally:
                    job.finish()
        except BaseException as raised:
            emit((error := explained(raised)).response(self._path))
            return error.status
        finally:
            emit(None)

    def _run(self, job: Job, request: object, emit: Callable[[Output], None]) -> int:
        streaming = False
        try:
            result = self._route(job, request)
            if isinstance(result, dict):
                emit(Response(json.dumps(result), media_type="application/json"))
                return 200
            for event in result:
                emit(_event(event))
                streaming = True
            return 200
        except BaseException as raised:  # a panic in a library is no Exception
            error = explained(raised)
            event = job.failure_event(error) if job.failure_event else error.body(self._path)
            emit(_event(event) if streaming else error.response(self._path))
            return error.status


def _event(event: Json | str) -> str:
    if isinstance(event, str):
        return f"data: {event}\n\n"
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n"


async def _stream(ready: list[Output], outputs: _Outputs, send: Send) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    while True:
        text, more = "".join(each for each in ready if isinstance(each, str)), ready[-1] is not None
        await send({"type": "http.response.body", "body": text.encode(), "more_body": more})
        if not more:
            return
        # A write that fails is only noticed in the loop's next turn, and more of them are logged.
        await asyncio.sleep(0)
        try:
            async with asyncio.timeout(_LONGEST_SILENCE):
                ready = await outputs.get()
        except TimeoutError:
            ready = [": waiting\n\n"]
