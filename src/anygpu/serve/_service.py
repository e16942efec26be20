"""Between the event loop and the model: a bounded number of requests, each on a thread.

The loop only moves bytes, so health checks never wait for the model.
"""

import asyncio
import codecs
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from pydantic_core import from_json
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from anygpu.llm import Model
from anygpu.serve._errors import ApiError, explained
from anygpu.serve._job import Job, Json, Result
from anygpu.serve._metrics import Metrics

LARGEST_BODY = 8 << 20
_LONGEST_SILENCE = 10.0  # seconds; proxies drop streams that are quiet for long
_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]

Route = Callable[[Job, object], Result]
Output = Response | str | None  # a whole response, an event, or the end


class Service:
    def __init__(self, model: Model, queue: int) -> None:
        self.model = model
        running = 1 if model._shared is None else model._shared.engine.kv_budget.sequences
        self.capacity = running + queue
        self.in_flight = 0
        self.threads = ThreadPoolExecutor(self.capacity, "anygpu-request")
        self.metrics = Metrics(model, lambda: self.in_flight)


class Endpoint:
    """A route as an ASGI application."""

    def __init__(self, service: Service, path: str, route: Route) -> None:
        self._service, self._path, self._route = service, path, route

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, status = self._service, 499
        try:
            body = await _body(Request(scope, receive))
            if service.in_flight >= service.capacity:
                raise ApiError(429, f"the server is full, with {service.capacity} requests")
            service.in_flight += 1
            try:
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
        loop, job = asyncio.get_running_loop(), Job(self._service.model, self._service.metrics)
        outputs: asyncio.Queue[Output] = asyncio.Queue()

        def emit(output: Output) -> None:
            with suppress(RuntimeError):  # the loop is closed
                loop.call_soon_threadsafe(outputs.put_nowait, output)

        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            job.cancel()

        work = loop.run_in_executor(self._service.threads, self._work, job, body, emit)
        watcher = asyncio.create_task(watch())
        try:
            if isinstance(first := await outputs.get(), Response):
                await first(scope, receive, send)
            else:
                await _stream(first, outputs, send)
            return await work
        finally:
            watcher.cancel()
            job.cancel()

    def _work(self, job: Job, body: bytes, emit: Callable[[Output], None]) -> int:
        streaming = False
        try:
            result = self._route(job, _parsed(body))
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
        finally:
            emit(None)
            job.finish()


async def _body(request: Request) -> bytes:
    body, claimed = bytearray(), int(request.headers.get("content-length", 0))
    if claimed <= LARGEST_BODY:
        async for chunk in request.stream():
            body += chunk
            if len(body) > LARGEST_BODY:
                break
    if max(claimed, len(body)) > LARGEST_BODY:
        raise ApiError(413, f"the body is over the limit of {LARGEST_BODY >> 20} MiB")
    return bytes(body)


def _parsed(body: bytes) -> object:
    try:
        return from_json(
            body.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False, cache_strings=False
        )
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON in UTF-8: {error}") from None


def _event(event: Json | str) -> str:
    if isinstance(event, str):
        return f"data: {event}\n\n"
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n"


async def _stream(output: Output, outputs: asyncio.Queue[Output], send: Send) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    while isinstance(output, str):
        await send({"type": "http.response.body", "body": output.encode(), "more_body": True})
        try:
            async with asyncio.timeout(_LONGEST_SILENCE):
                output = await outputs.get()
        except TimeoutError:
            output = ": waiting\n\n"
    await send({"type": "http.response.body"})
