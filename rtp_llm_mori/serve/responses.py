"""A response in OpenAI's shapes: whole, or as server-sent events."""

import json
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

from rtp_llm_mori.serve.choice import Delta, ScoredToken
from rtp_llm_mori.serve.protocol import ApiError, StreamOptions
from rtp_llm_mori.serve.request_stream import RequestStream
from rtp_llm_mori.serve.vocabulary import Vocabulary

Json = dict[str, Any]


class _Response(ABC):
    id_prefix: str
    whole_kind: str
    chunk_kind: str
    opening: Sequence[Json] = ()  # the choices of a stream's first chunks

    def __init__(self, stream: RequestStream, model: str, vocabulary: Vocabulary) -> None:
        self._stream, self._vocabulary = stream, vocabulary
        self._prompt_tokens = sum(len(choice.request.prompt) for choice in stream.choices)
        name = f"{self.id_prefix}-{stream.choices[0].request.id}"
        self._head = {"id": name, "created": int(time.time()), "model": model}

    async def whole(self) -> Json:
        deltas: list[list[Delta]] = [[] for _ in self._stream.choices]
        async for delta in self._stream.deltas():
            deltas[delta.choice].append(delta)
        choices = [self._choice(each, is_whole=True) for each in deltas if each]  # none, if the client has left
        usage = self._usage(sum(delta.num_tokens for each in deltas for delta in each))
        return self._head | {"object": self.whole_kind, "choices": choices, "usage": usage}

    async def sse(self, options: StreamOptions, on_error: Callable[[ApiError], None]) -> AsyncIterator[str]:
        head, generated = self._head | {"object": self.chunk_kind}, 0

        def chunk(*choices: Json) -> str:
            usage = self._usage(generated) if options.continuous_usage_stats or not choices else None
            return _sse(head | {"choices": choices} | ({"usage": usage} if options.include_usage else {}))

        for choice in self.opening:
            yield chunk(choice)
        try:
            async for delta in self._stream.deltas():
                generated += delta.num_tokens
                if delta.text or delta.reasoning or delta.tokens or delta.finish_reason:
                    yield chunk(self._choice([delta], is_whole=False))
        except ApiError as failure:
            on_error(failure)
            yield _sse(failure.body)
            return
        if options.include_usage:
            yield chunk()
        yield "data: [DONE]\n\n"

    def _choice(self, deltas: Sequence[Delta], is_whole: bool) -> Json:
        last, tokens = deltas[-1], [token for delta in deltas for token in delta.tokens or ()]
        reasoning, text = "".join(delta.reasoning for delta in deltas), "".join(delta.text for delta in deltas)
        return {
            "index": last.choice,
            **self._content(reasoning, text, is_whole),
            "logprobs": None if last.tokens is None else self._logprobs(tokens),
            "finish_reason": last.finish_reason,
        }

    def _usage(self, generated: int) -> Json:
        prompt = self._prompt_tokens
        return {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated}

    @abstractmethod
    def _content(self, reasoning: str, text: str, is_whole: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, tokens: Sequence[ScoredToken]) -> Json: ...


class CompletionResponse(_Response):
    id_prefix, whole_kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def _content(self, reasoning: str, text: str, is_whole: bool) -> Json:
        return {"text": text}

    def _logprobs(self, tokens: Sequence[ScoredToken]) -> Json:
        return {
            "tokens": [self._vocabulary.token_text(token.id) for token in tokens],
            "token_logprobs": [token.logprobs[0][1] if token.logprobs else None for token in tokens],
            "top_logprobs": [self._by_text(token) if token.logprobs else None for token in tokens],
            "text_offset": [token.offset for token in tokens],
        }

    def _by_text(self, token: ScoredToken) -> dict[str, float]:
        """Of two tokens with one text the likelier stays, since clients look here for the greedy choice."""
        top: dict[str, float] = {}
        for other, logprob in (*token.logprobs[1:], token.logprobs[0]):
            top.setdefault(self._vocabulary.token_text(other), logprob)
        return top


class ChatResponse(_Response):
    id_prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"
    opening = ({"index": 0, "delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None},)

    def _content(self, reasoning: str, text: str, is_whole: bool) -> Json:
        message = {"content": text}
        if reasoning:
            message |= {"reasoning": reasoning, "reasoning_content": reasoning}  # vLLM's name, and SGLang's
        return {"message": {"role": "assistant"} | message} if is_whole else {"delta": message}

    def _logprobs(self, tokens: Sequence[ScoredToken]) -> Json:
        rows = ([self._entry(*pair) for pair in token.logprobs] for token in tokens)
        return {"content": [chosen | {"top_logprobs": top} for chosen, *top in rows]}

    def _entry(self, token: int, logprob: float) -> Json:
        text, data = self._vocabulary.token_text(token), self._vocabulary.token_bytes(token)
        return {"token": text, "logprob": logprob, "bytes": list(data)}


def _sse(data: Json) -> str:
    return f"data: {json.dumps(data)}\n\n"
