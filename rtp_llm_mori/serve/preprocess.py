"""Turning a request body into token ids and sampling parameters."""

import secrets
from dataclasses import dataclass
from typing import Any

from rtp_llm_mori.hosts.transformers.tokenizer import encode_chat
from rtp_llm_mori.serve.messages import Request
from rtp_llm_mori.serve.protocol import ApiError, BaseRequest, ChatCompletionRequest, CompletionRequest


@dataclass(frozen=True)
class ServedModel:
    name: str
    tokenizer: Any
    generation_config: Any
    vocab_size: int
    max_model_len: int  # the most tokens in a prompt and its answer together

    def check_name(self, name: str | None) -> None:
        if name not in (None, self.name):
            raise ApiError(404, f"the model {name!r} is not served; ask for {self.name!r}", "model", "model_not_found")

    def make_request(self, body: ChatCompletionRequest | CompletionRequest) -> Request:
        """Slow for a long prompt, so keep it off the event loop."""
        self.check_name(body.model)
        param, prompt = "messages" if isinstance(body, ChatCompletionRequest) else "prompt", self._encode(body)
        room = self.max_model_len - len(prompt)
        if room < (body.max_tokens or 1):
            raise ApiError(
                400,
                f"the prompt has {len(prompt)} tokens and the answer needs {body.max_tokens or 1} more, but the "
                f"context holds {self.max_model_len}; shorten the prompt or lower max_tokens",
                param,
                "context_length_exceeded",
            )
        if not prompt:
            raise ApiError(400, "the prompt is empty", param)
        if not 0 <= min(prompt) <= max(prompt) < self.vocab_size:
            raise ApiError(400, f"token ids must be from 0 to {self.vocab_size - 1}", param)
        return Request(
            secrets.token_hex(12),
            prompt,
            body.max_tokens or room,
            self._setting(body, "temperature", 1),
            self._setting(body, "top_p", 1),
            max(self._setting(body, "top_k", 0), 0),
            secrets.randbits(63) if body.seed is None else body.seed,
            body.ignore_eos,
        )

    def _encode(self, body: ChatCompletionRequest | CompletionRequest) -> list[int]:
        if isinstance(body, CompletionRequest):
            return self.tokenizer.encode(body.prompt) if isinstance(body.prompt, str) else body.prompt
        if not self.tokenizer.chat_template:
            raise ApiError(400, f"{self.name} has no chat template; use /v1/completions", "messages")
        try:
            return encode_chat(self.tokenizer, [message.for_template() for message in body.messages])
        except ValueError as error:
            raise ApiError(400, str(error), "messages") from None

    def _setting(self, body: BaseRequest, name: str, neutral: int) -> Any:
        """The request's, or else the one that the model's makers recommend."""
        choices = (getattr(body, name), getattr(self.generation_config, name), neutral)
        return next(choice for choice in choices if choice is not None)
