"""An answer in OpenAI's shapes: whole, or as server-sent events."""

import json
import time
from collections.abc import AsyncIterator
from typing import Any

from rtp_llm_mori.serve.protocol import Refusal
from rtp_llm_mori.serve.request_stream import Answer


class Reply:
    def __init__(self, answer: Answer, model: str, is_chat: bool) -> None:
        self._answer, self._is_chat = answer, is_chat
        prefix = "chatcmpl" if is_chat else "cmpl"
        self._head = {"id": f"{prefix}-{answer.order.id}", "created": int(time.time()), "model": model}

    async def whole(self) -> dict[str, Any]:
        text = "".join([piece async for piece in self._answer.pieces()])
        content = {"message": {"role": "assistant", "content": text}} if self._is_chat else {"text": text}
        kind = "chat.completion" if self._is_chat else "text_completion"
        return self._head | {"object": kind, "choices": [_choice(content, self._answer.outcome)]} | self._usage()

    async def events(self, include_usage: bool) -> AsyncIterator[str]:
        head = self._head | {"object": "chat.completion.chunk" if self._is_chat else "text_completion"}
        if include_usage:
            head["usage"] = None

        def chunk(text: str, finish: str | None = None, **role: str) -> str:
            content = {"delta": role | {"content": text}} if self._is_chat else {"text": text}
            return _event(head | {"choices": [_choice(content, finish)]})

        if self._is_chat:
            yield chunk("", role="assistant")
        try:
            async for piece in self._answer.pieces():
                yield chunk(piece)
        except Refusal as failure:
            yield _event(failure.body)
            return
        yield chunk("", self._answer.outcome)
        if include_usage:
            yield _event(head | {"choices": []} | self._usage())
        yield "data: [DONE]\n\n"

    def _usage(self) -> dict[str, Any]:
        prompt, answer = len(self._answer.order.prompt), self._answer.tokens
        return {"usage": {"prompt_tokens": prompt, "completion_tokens": answer, "total_tokens": prompt + answer}}


def _choice(content: dict[str, Any], finish: str | None) -> dict[str, Any]:
    return {"index": 0, **content, "logprobs": None, "finish_reason": finish}


def _event(data: dict[str, Any]) -> str:
    return f"data: {json.dumps(data)}\n\n"
