"""Answering a batch of prompts with the host's `generate`."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList

from rtp_llm_mori.hosts.transformers.positions import longrope_threshold, max_positions
from rtp_llm_mori.hosts.transformers.tokenizer import (
    encode_chat,
    encode_text,
    end_tokens,
    load_tokenizer,
    reasoning_markers,
    special_tokens,
)

MIN_TEMPERATURE = 1e-5  # a lower temperature is greedy, since dividing by it could overflow
BAD_LOGITS = "the model gave NaN or infinite logits; try another --dtype"


class Generation:
    """A command's prompts. It needs no weights until `run`, so it refuses bad input before they are read."""

    def __init__(self, model: Any, texts: Sequence[str], new_tokens: int, temperature: float) -> None:
        self._model, self._new_tokens, self._temperature = model, new_tokens, temperature
        self._tokenizer = tokenizer = load_tokenizer(model)
        self._ends = end_tokens(model, tokenizer)
        self._hidden = special_tokens(tokenizer).keys() - reasoning_markers(tokenizer)
        self._hidden |= tokenizer.added_tokens_decoder.keys() & self._ends
        self.prompts: list[list[int]] = []
        for number, text in enumerate(texts, 1):
            try:
                self.prompts.append(self._encode(text))
            except ValueError as error:
                raise ValueError(f"prompt {number}: {error}") from None

    @property
    def can_batch(self) -> bool:
        """Whether each prompt's answer would be the same beside the others."""
        threshold, settings = longrope_threshold(self._model), self._model.generation_config
        counts_padding = settings.min_length or settings.no_repeat_ngram_size
        return not (counts_padding or (threshold and max(map(len, self.prompts)) + self._new_tokens > threshold))

    def run(self, prompts: Sequence[list[int]]) -> list[list[int] | None]:
        """Each prompt's new tokens, or None where the model gave NaN. Every rank calls this, even with no prompts."""
        model, width, guard = self._model, max(map(len, prompts), default=0), _LogitsGuard()
        # Masked padding still spreads its NaN and draws a repetition penalty, so it is a token of the prompt's own.
        ids = [prompt[:1] * (width - len(prompt)) + prompt for prompt in prompts]
        mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
        is_sampled = self._temperature >= MIN_TEMPERATURE
        output = model.generate(
            torch.tensor(ids, device=model.device),
            attention_mask=torch.tensor(mask, device=model.device),
            max_new_tokens=self._new_tokens,
            eos_token_id=self._ends or None,
            pad_token_id=self._ends[0] if self._ends else 0,
            logits_processor=LogitsProcessorList([guard]),
            tokenizer=self._tokenizer,  # for the model's own stop strings
            # One row of tokens for each prompt, whatever the model's generation_config.json says.
            num_beams=1,
            num_return_sequences=1,
            return_dict_in_generate=False,
            do_sample=is_sampled,
            **({"temperature": self._temperature} if is_sampled else {}),
        )
        answers = [self._until_end(row[width:]) for row in output.tolist()]
        return [tokens if guard.is_finite(row, len(tokens)) else None for row, tokens in enumerate(answers)]

    def decode(self, tokens: list[int]) -> str:
        shown = [token for token in tokens if token not in self._hidden]
        return self._tokenizer.decode(shown)

    def _encode(self, text: str) -> list[int]:
        tokenizer, context = self._tokenizer, max_positions(self._model) or sys.maxsize
        if tokenizer.chat_template:
            prompt = encode_chat(tokenizer, [{"role": "user", "content": text}], context)
        else:
            prompt = encode_text(tokenizer, text, context)
        if len(prompt) + self._new_tokens > context:
            raise ValueError(
                f"it has {len(prompt)} tokens and --max_new_tokens is {self._new_tokens}; "
                f"together they must fit the model's context of {context}"
            )
        if not prompt or max(prompt) >= self._model.config.get_text_config().vocab_size:
            raise ValueError("the tokenizer gives it no tokens, or one that the model lacks; use the model's own")
        return prompt

    def _until_end(self, tokens: list[int]) -> list[int]:
        return tokens[: next((at + 1 for at, token in enumerate(tokens) if token in self._ends), None)]


class _LogitsGuard:
    """Notes rows of NaN, of which greedy decoding would make a token, and at which sampling would fail the batch."""

    def __init__(self) -> None:
        self._steps: list[list[bool]] = []

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        finite = scores.amax(1).isfinite()
        self._steps.append(finite.tolist())
        return scores.where(finite[:, None], 0)

    def is_finite(self, row: int, steps: int) -> bool:
        return all(step[row] for step in self._steps[:steps])
