"""The routes."""

import asyncio
import hashlib
import hmac
import logging
import time
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Response
from fastapi import Request as HttpRequest
from fastapi.responses import JSONResponse, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from rtp_llm_mori.serve.load_stats import LoadStats
from rtp_llm_mori.serve.metrics import Metrics
from rtp_llm_mori.serve.preprocess import ServedModel
from rtp_llm_mori.serve.protocol import ApiError, ChatCompletionRequest, CompletionRequest, parse
from rtp_llm_mori.serve.request_stream import RequestStream
from rtp_llm_mori.serve.request_table import QueueFull, RequestTable, ShuttingDown
from rtp_llm_mori.serve.responses import ChatResponse, CompletionResponse

_log = logging.getLogger(__name__)
_LOGGED_CHARACTERS = 300
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def make_app(
    model: ServedModel, table: RequestTable, load: LoadStats, api_key: str | None, max_body_bytes: int
) -> FastAPI:
    app, metrics = FastAPI(openapi_url=None), Metrics(table, load)
    card = {"object": "model", "created": int(time.time()), "owned_by": "rtp-llm-mori"}
    card["max_model_len"] = model.max_model_len

    def log_error(http: HttpRequest, error: ApiError) -> None:
        line = f"{error.status} for {http.method} {http.scope['path']}: {error}"[:_LOGGED_CHARACTERS]
        _log.warning("".join(it if it.isprintable() else ascii(it)[1:-1] for it in line))  # clients wrote some of it

    async def check_key(http: HttpRequest) -> None:
        scheme, _, key = http.headers.get("authorization", "").partition(" ")
        if api_key and not (_same(key.strip(), api_key) and scheme.lower() == "bearer"):
            raise ApiError(
                401, "the API key is wrong or missing; send Authorization: Bearer KEY", code="invalid_api_key"
            )

    async def complete(http: HttpRequest, kind: type[ChatCompletionRequest | CompletionRequest]) -> Response:
        arrival = time.monotonic()
        body: Any = parse(kind, await _read_body(http, max_body_bytes))
        count = len(body.prompt) if kind is CompletionRequest else 1
        if count > table.max_requests:
            raise ApiError(
                400, f"{count} prompts are more than --max_requests; send up to {table.max_requests}", "prompt"
            )
        table.check_capacity(count)  # before the cost of tokenising
        choices = await asyncio.to_thread(model.make_choices, body)
        stream = RequestStream(choices, table, metrics, arrival)
        stream.start(http.receive)
        shape = CompletionResponse if kind is CompletionRequest else ChatResponse
        response = shape(stream, body.model or model.name, model.vocabulary)
        if not body.stream:
            return JSONResponse(await response.whole())
        chunks = response.sse(body.stream_options, on_error=lambda error: log_error(http, error))
        return StreamingResponse(chunks, headers={"Cache-Control": "no-cache"}, media_type="text/event-stream")

    guarded = APIRouter(dependencies=[Depends(check_key)])

    @guarded.post("/v1/chat/completions")
    async def chat_completions(http: HttpRequest) -> Response:
        return await complete(http, ChatCompletionRequest)

    @guarded.post("/v1/completions")
    async def completions(http: HttpRequest) -> Response:
        return await complete(http, CompletionRequest)

    @guarded.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [{"id": name} | card for name in model.names]})

    @guarded.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        model.check_name(name)
        return JSONResponse({"id": name} | card)

    @guarded.get("/metrics")
    async def show_metrics() -> Response:
        return Response(metrics.render(), media_type=CONTENT_TYPE_LATEST)

    @app.get("/health")
    async def health() -> Response:
        return JSONResponse({"status": "stopping"}, 503) if table.closed else JSONResponse({"status": "ok"})

    async def refuse(http: HttpRequest, error: Exception) -> Response:
        api_error = _as_api_error(error)
        log_error(http, api_error)
        metrics.refusals.labels(api_error.status).inc()
        return JSONResponse(api_error.body, api_error.status, _HEADERS.get(api_error.status))

    app.include_router(guarded)
    for kind in (ApiError, QueueFull, ShuttingDown, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, refuse)
    return app


def _same(given: str, key: str) -> bool:
    """In constant time, and by digest so that the key's length does not show either."""
    return hmac.compare_digest(hashlib.sha256(given.encode()).digest(), hashlib.sha256(key.encode()).digest())


async def _read_body(http: HttpRequest, limit: int) -> bytes:
    body, chunks = bytearray(), http.stream()
    size = int(http.headers.get("content-length", 0))
    while max(size, len(body)) <= limit:
        if (chunk := await anext(chunks, None)) is None:
            return bytes(body)
        body += chunk
    raise ApiError(413, f"the body is larger than {limit} bytes; shorten it, or raise --max_body_bytes")


def _as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case QueueFull():
            return ApiError(429, str(error), code="queue_full")
        case ShuttingDown():
            return ApiError(503, str(error))
        case HTTPException():
            return ApiError(error.status_code, error.detail)
        case ClientDisconnect():
            return ApiError(400, "the body was cut short")
    return ApiError(500, "the server failed on this request; its log has the cause")
