"""The routes."""

import asyncio
import hashlib
import hmac
import time
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Response
from fastapi import Request as HttpRequest
from fastapi.responses import JSONResponse, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from rtp_llm_mori.serve.detokenizer import Detokenizer, StopStrings
from rtp_llm_mori.serve.metrics import Metrics
from rtp_llm_mori.serve.preprocess import ServedModel
from rtp_llm_mori.serve.protocol import ApiError, ChatCompletionRequest, CompletionRequest, parse
from rtp_llm_mori.serve.request_stream import RequestStream
from rtp_llm_mori.serve.request_table import QueueFull, RequestTable, ShuttingDown
from rtp_llm_mori.serve.responses import ResponseBuilder

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def make_app(model: ServedModel, table: RequestTable, api_key: str | None, max_body_bytes: int) -> FastAPI:
    app, metrics = FastAPI(openapi_url=None), Metrics(table)
    card = {"id": model.name, "object": "model", "created": int(time.time()), "owned_by": "rtp-llm-mori"}
    card["max_model_len"] = model.max_model_len

    async def check_key(http: HttpRequest) -> None:
        scheme, _, key = http.headers.get("authorization", "").partition(" ")
        if api_key and not (_same(key.strip(), api_key) and scheme.lower() == "bearer"):
            raise ApiError(
                401, "the API key is wrong or missing; send Authorization: Bearer KEY", code="invalid_api_key"
            )

    async def complete(http: HttpRequest, kind: type[ChatCompletionRequest | CompletionRequest]) -> Response:
        arrival, is_chat = time.monotonic(), kind is ChatCompletionRequest
        body: Any = parse(kind, await _read_body(http, max_body_bytes))
        table.check_capacity()  # before the cost of tokenising
        request = await asyncio.to_thread(model.make_request, body)
        detokenizer = Detokenizer(model.tokenizer, continues_text=not is_chat)
        stream = RequestStream(request, detokenizer, StopStrings(body.stop), table, metrics, arrival)
        stream.start(http.receive)
        response = ResponseBuilder(stream, model.name, is_chat)
        if not body.stream:
            return JSONResponse(await response.whole())
        chunks = response.sse(body.stream_options.include_usage)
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
        return JSONResponse({"object": "list", "data": [card]})

    @guarded.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        model.check_name(name)
        return JSONResponse(card)

    @guarded.get("/metrics")
    async def show_metrics() -> Response:
        return Response(metrics.render(), media_type=CONTENT_TYPE_LATEST)

    @app.get("/health")
    async def health() -> Response:
        return JSONResponse({"status": "stopping"}, 503) if table.closed else JSONResponse({"status": "ok"})

    async def refuse(http: HttpRequest, error: Exception) -> Response:
        api_error = _as_api_error(error)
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
