"""The routes."""

import asyncio
import hashlib
import hmac
import time
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from rtp_llm_mori.serve.detokenizer import Detokenizer, StopStrings
from rtp_llm_mori.serve.metrics import Metrics
from rtp_llm_mori.serve.preprocess import ServedModel
from rtp_llm_mori.serve.protocol import ChatBody, CompletionBody, Refusal, parse
from rtp_llm_mori.serve.request_stream import Answer
from rtp_llm_mori.serve.request_table import Closed, Desk, Full
from rtp_llm_mori.serve.responses import Reply

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def make_app(model: ServedModel, desk: Desk, api_key: str | None, max_body_bytes: int) -> FastAPI:
    app, metrics = FastAPI(openapi_url=None), Metrics(desk)
    card = {"id": model.name, "object": "model", "created": int(time.time()), "owned_by": "rtp-llm-mori"}
    card["max_model_len"] = model.context

    async def check_key(request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if api_key and not (_same(key.strip(), api_key) and scheme.lower() == "bearer"):
            raise Refusal(
                401, "the API key is wrong or missing; send Authorization: Bearer KEY", code="invalid_api_key"
            )

    async def complete(request: Request, kind: type[ChatBody | CompletionBody]) -> Response:
        arrival, is_chat = time.monotonic(), kind is ChatBody
        body: Any = parse(kind, await _read_body(request, max_body_bytes))
        desk.check_room()  # before the cost of tokenising
        order = await asyncio.to_thread(model.order, body)
        detokenizer = Detokenizer(model.tokenizer, continues_text=not is_chat)
        answer = Answer(order, detokenizer, StopStrings(body.stop), desk, metrics, arrival)
        answer.start(request.receive)
        reply = Reply(answer, model.name, is_chat)
        if not body.stream:
            return JSONResponse(await reply.whole())
        events = reply.events(body.stream_options.include_usage)
        return StreamingResponse(events, headers={"Cache-Control": "no-cache"}, media_type="text/event-stream")

    guarded = APIRouter(dependencies=[Depends(check_key)])

    @guarded.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await complete(request, ChatBody)

    @guarded.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await complete(request, CompletionBody)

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
        return JSONResponse({"status": "stopping"}, 503) if desk.closed else JSONResponse({"status": "ok"})

    async def refuse(request: Request, error: Exception) -> Response:
        refusal = _as_refusal(error)
        metrics.refusals.labels(refusal.status).inc()
        return JSONResponse(refusal.body, refusal.status, _HEADERS.get(refusal.status))

    app.include_router(guarded)
    for kind in (Refusal, Full, Closed, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, refuse)
    return app


def _same(given: str, key: str) -> bool:
    """In constant time, and by digest so that the key's length does not show either."""
    return hmac.compare_digest(hashlib.sha256(given.encode()).digest(), hashlib.sha256(key.encode()).digest())


async def _read_body(request: Request, limit: int) -> bytes:
    body, chunks = bytearray(), request.stream()
    size = int(request.headers.get("content-length", 0))
    while max(size, len(body)) <= limit:
        if (chunk := await anext(chunks, None)) is None:
            return bytes(body)
        body += chunk
    raise Refusal(413, f"the body is larger than {limit} bytes; shorten it, or raise --max_body_bytes")


def _as_refusal(error: Exception) -> Refusal:
    match error:
        case Refusal():
            return error
        case Full():
            return Refusal(429, str(error), code="queue_full")
        case Closed():
            return Refusal(503, str(error))
        case HTTPException():
            return Refusal(error.status_code, error.detail)
        case ClientDisconnect():
            return Refusal(400, "the body was cut short")
    return Refusal(500, "the server failed on this request; its log has the cause")
