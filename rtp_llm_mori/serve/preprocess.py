"""Turning a request body into token ids and sampling parameters."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rtp_llm_mori.hosts.transformers.tokenizer import PromptTooLong, encode_chat, encode_text
from rtp_llm_mori.serve.choice import Choice, Echo
from rtp_llm_mori.serve.messages import Request
from rtp_llm_mori.serve.output_text import OutputText
from rtp_llm_mori.serve.protocol import ApiError, BaseRequest, ChatCompletionRequest, CompletionRequest
from rtp_llm_mori.serve.vocabulary import Vocabulary

_TOO_LONG = "context_length_exceeded"


@dataclass(frozen=True)
class ServedModel:
    names: Sequence[str]
    vocabulary: Vocabulary
    generation_config: Any
    end_tokens: Sequence[int]
    vocab_size: int  # the model's, which may differ from the tokenizer's
    max_model_len: int = 0

    @property
    def name(self) -> str:
        return self.names[0]

    def check_name(self, name: str | None) -> None:
        if name not in (None, *self.names):
            raise ApiError(404, f"the model {name!r} is not served; ask for {self.name!r}", "model", "model_not_found")

    def make_choices(self, body: ChatCompletionRequest | CompletionRequest) -> list[Choice]:
        """One for each prompt. Slow for long ones, so keep it off the event loop."""
        self.check_name(body.model)
        self._check_ids(body.stop_token_ids, "stop_token_ids")
        if body.max_tokens == 0 and not (isinstance(body, CompletionRequest) and body.echo):
            raise ApiError(
                400, "max_tokens is 0; it must be at least 1, except in a completion with echo", "max_tokens"
            )
        if isinstance(body, ChatCompletionRequest):
            return [self._chat_choice(body)]
        return [self._completion_choice(body, index) for index in range(len(body.prompt))]

    def _chat_choice(self, body: ChatCompletionRequest) -> Choice:
        if not self.vocabulary.tokenizer.chat_template:
            raise ApiError(400, f"{self.name} has no chat template; use /v1/completions", "messages")
        opens_turn = (
            not body.continue_final_message if body.add_generation_prompt is None else body.add_generation_prompt
        )
        try:
            prompt = encode_chat(
                self.vocabulary.tokenizer,
                [message.for_template() for message in body.messages],
                self.max_model_len,
                body.template_variables(),
                add_special_tokens=body.add_special_tokens,
                add_generation_prompt=opens_turn,
                continue_final_message=body.continue_final_message,
            )
        except PromptTooLong as error:
            raise ApiError(400, f"messages: {error}", "messages", _TOO_LONG) from None
        except ValueError as error:
            raise ApiError(400, str(error), "messages") from None
        request = self._request(body, prompt, "messages")._replace(
            logprobs=body.top_logprobs if body.logprobs else None
        )
        text = OutputText(
            self.vocabulary,
            body.stop,
            skip_special_tokens=body.skip_special_tokens,
            continues_text=body.continue_final_message,
            splits_reasoning=True,
        )
        return Choice(0, request, text, None)

    def _completion_choice(self, body: CompletionRequest, index: int) -> Choice:
        prompt = given = body.prompt[index]
        if isinstance(given, str):
            try:
                prompt = encode_text(self.vocabulary.tokenizer, given, self.max_model_len, body.add_special_tokens)
            except PromptTooLong as error:
                raise ApiError(400, f"prompt: {error}", "prompt", _TOO_LONG) from None
        request = self._request(body, prompt, "prompt")
        request = request._replace(logprobs=body.logprobs, prompt_logprobs=body.echo and body.logprobs is not None)
        text = OutputText(self.vocabulary, body.stop, skip_special_tokens=body.skip_special_tokens, continues_text=True)
        return Choice(index, request, text, self._echo(body, given, prompt) if body.echo else None)

    def _echo(self, body: CompletionRequest, given: str | list[int], prompt: list[int]) -> Echo:
        """A string comes back as it was given: with the special tokens that it spells, and not those added to it."""
        is_text = isinstance(given, str)
        text = OutputText(self.vocabulary, skip_special_tokens=body.skip_special_tokens and not is_text)
        parts, offsets = [], []
        for count, token in enumerate(prompt, 1):
            offsets.append(text.length)
            special = self.vocabulary.special.get(token)
            is_added = isinstance(given, str) and special and not given.startswith(special, text.length)
            parts.append(text.push(None if is_added else token, count == len(prompt))[1])
        return Echo(given if isinstance(given, str) else "".join(parts), offsets, is_all=body.max_tokens == 0)

    def _request(self, body: BaseRequest, prompt: list[int], param: str) -> Request:
        room = self.max_model_len - len(prompt)
        max_tokens = max(room, 1) if body.max_tokens is None else body.max_tokens
        if room < max_tokens:
            raise ApiError(
                400,
                f"the prompt has {len(prompt)} tokens and the answer needs {max_tokens} more, but the "
                f"context holds {self.max_model_len}; shorten the prompt or lower max_tokens",
                param,
                _TOO_LONG,
            )
        if not prompt:
            raise ApiError(400, "the prompt is empty", param)
        if body.min_tokens > max_tokens:
            raise ApiError(
                400, f"min_tokens is {body.min_tokens}, and the answer has at most {max_tokens}", "min_tokens"
            )
        self._check_ids(prompt, param)
        return Request(
            secrets.token_hex(12),
            prompt,
            max(max_tokens, 1),
            self._setting(body, "temperature", 1),
            self._setting(body, "top_p", 1),
            max(self._setting(body, "top_k", 0), 0),
            secrets.randbits(63) if body.seed is None else body.seed,
            stop_token_ids=[*body.stop_token_ids, *(() if body.ignore_eos else self.end_tokens)],
            min_tokens=body.min_tokens,
            use_prefix_cache=body.cache_salt is None,
        )

    def _check_ids(self, tokens: list[int], param: str) -> None:
        if tokens and not 0 <= min(tokens) <= max(tokens) < self.vocab_size:
            raise ApiError(400, f"token ids must be from 0 to {self.vocab_size - 1}", param)

    def _setting(self, body: BaseRequest, name: str, neutral: int) -> Any:
        """The request's, or else the one that the model's makers recommend."""
        choices = (getattr(body, name), getattr(self.generation_config, name), neutral)
        return next(choice for choice in choices if choice is not None)
