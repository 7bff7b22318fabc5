"""A response in OpenAI's shapes: whole, or as server-sent events."""

import json
import time
from collections.abc import AsyncIterator
from typing import Any

from rtp_llm_mori.serve.protocol import ApiError
from rtp_llm_mori.serve.request_stream import RequestStream


class ResponseBuilder:
    def __init__(self, stream: RequestStream, model: str, is_chat: bool) -> None:
        self._stream, self._is_chat = stream, is_chat
        prefix = "chatcmpl" if is_chat else "cmpl"
        self._head = {"id": f"{prefix}-{stream.request.id}", "created": int(time.time()), "model": model}

    async def whole(self) -> dict[str, Any]:
        text = "".join([delta async for delta in self._stream.deltas()])
        content = {"message": {"role": "assistant", "content": text}} if self._is_chat else {"text": text}
        kind = "chat.completion" if self._is_chat else "text_completion"
        return self._head | {"object": kind, "choices": [_choice(content, self._stream.outcome)]} | self._usage()

    async def sse(self, include_usage: bool) -> AsyncIterator[str]:
        head = self._head | {"object": "chat.completion.chunk" if self._is_chat else "text_completion"}
        if include_usage:
            head["usage"] = None

        def chunk(text: str, finish: str | None = None, **role: str) -> str:
            content = {"delta": role | {"content": text}} if self._is_chat else {"text": text}
            return _sse(head | {"choices": [_choice(content, finish)]})

        if self._is_chat:
            yield chunk("", role="assistant")
        try:
            async for delta in self._stream.deltas():
                yield chunk(delta)
        except ApiError as failure:
            yield _sse(failure.body)
            return
        yield chunk("", self._stream.outcome)
        if include_usage:
            yield _sse(head | {"choices": []} | self._usage())
        yield "data: [DONE]\n\n"

    def _usage(self) -> dict[str, Any]:
        prompt, output = len(self._stream.request.prompt), self._stream.num_tokens
        return {"usage": {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}}


def _choice(content: dict[str, Any], finish: str | None) -> dict[str, Any]:
    return {"index": 0, **content, "logprobs": None, "finish_reason": finish}


def _sse(data: dict[str, Any]) -> str:
    return f"data: {json.dumps(data)}\n\n"
