"""The application: which path leads where."""

import time
from datetime import UTC, datetime

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.routing import Route

from anygpu.llm import Model, ModelError
from anygpu.serve import _chat, _completions, _embeddings, _messages, _responses
from anygpu.serve._errors import ApiError
from anygpu.serve._guard import Access, Guard
from anygpu.serve._service import Endpoint, Service

_ROUTES = {
    "/v1/chat/completions": _chat.answer,
    "/v1/completions": _completions.answer,
    "/v1/responses": _responses.answer,
    "/v1/messages": _messages.answer,
    "/v1/messages/count_tokens": _messages.count_tokens,
    "/v1/embeddings": _embeddings.answer,
}


def create_app(model: Model, access: Access, queue: int) -> FastAPI:
    """Returns once the model is warmed up."""
    if model.tokenizer is None:
        raise ModelError(f"{model.name} has no tokenizer, so it cannot read text")
    model.warm_up()
    service = Service(model, queue)
    app = FastAPI(openapi_url=None)
    app.add_middleware(Guard, access=access)
    for path, route in _ROUTES.items():
        app.router.routes.append(Route(path, Endpoint(service, path, route), methods=["POST"]))

    now = int(time.time())
    card = {"id": model.name, "object": "model", "created": now, "owned_by": "anygpu"}
    card |= {"type": "model", "display_name": model.name, "lifecycle": "active"}  # Anthropic's
    card |= {"created_at": datetime.fromtimestamp(now, UTC).isoformat()}
    card |= {"max_input_tokens": model.context}

    @app.get("/v1/models")
    async def list_models() -> Response:
        page = {"has_more": False, "first_id": model.name, "last_id": model.name}
        return JSONResponse({"object": "list", "data": [card], **page})

    @app.get("/v1/models/{name:path}")
    async def get_model() -> Response:
        return JSONResponse(card)

    @app.get("/health")
    async def health() -> Response:
        if model.device._is_open:
            return JSONResponse({"status": "ok"})
        return JSONResponse({"status": "device lost"}, 503)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        path = request.scope["path"]
        message = f"{error.detail}: {request.method} {path}"
        return ApiError(error.status_code, message).response(path)

    return app
