"""Answering a batch of prompts with the host's `generate`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList

from rtp_llm_mori.hosts.transformers.tokenizer import encode_chat

MIN_TEMPERATURE = 1e-5  # a lower temperature is greedy, since dividing by it could overflow
BAD_LOGITS = "the model gave NaN or infinite logits; try another --dtype"


def encode_prompts(model: Any, tokenizer: Any, texts: Sequence[str], new_tokens: int) -> list[list[int]]:
    """Through the chat template, if there is one. Each must leave room for its answer."""
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None) or math.inf
    prompts = []
    for number, text in enumerate(texts, 1):
        chat = [{"role": "user", "content": text}]
        prompts.append(encode_chat(tokenizer, chat) if tokenizer.chat_template else tokenizer.encode(text))
        if len(prompts[-1]) + new_tokens > context:
            raise ValueError(
                f"prompt {number} has {len(prompts[-1])} tokens and --max_new_tokens is {new_tokens}; "
                f"together they must fit the model's context of {context}"
            )
    return prompts


def end_tokens(model: Any) -> list[int]:
    ends = model.generation_config.eos_token_id
    return [ends] if isinstance(ends, int) else list(ends or ())


def generate_batch(
    model: Any, tokenizer: Any, prompts: Sequence[list[int]], new_tokens: int, temperature: float
) -> list[list[int]]:
    """Each prompt's new tokens, as far as its first end of text. Every rank calls this, with or without prompts."""
    ends = end_tokens(model)
    pad = ends[0] if ends else 0
    width = max(map(len, prompts), default=0)
    ids = torch.tensor([[-1] * (width - len(prompt)) + prompt for prompt in prompts], device=model.device)
    sampling = (
        {"do_sample": True, "temperature": temperature} if temperature >= MIN_TEMPERATURE else {"do_sample": False}
    )
    output = model.generate(
        ids.where(ids >= 0, pad),
        attention_mask=(ids >= 0).long(),
        max_new_tokens=new_tokens,
        pad_token_id=pad,
        logits_processor=LogitsProcessorList([_refuse_bad_logits]),
        tokenizer=tokenizer,  # for the model's own stop strings
        # One row of tokens for each prompt, whatever the model's generation_config.json says.
        num_beams=1,
        num_return_sequences=1,
        return_dict_in_generate=False,
        **sampling,
    )
    answers = [row[width:] for row in output.tolist()]
    return [row[: next((at + 1 for at, token in enumerate(row) if token in ends), None)] for row in answers]


def _refuse_bad_logits(input_ids: Tensor, scores: Tensor) -> Tensor:
    """Greedy decoding would make a token of them and go on."""
    if not scores.amax(1).isfinite().all():
        raise ValueError(BAD_LOGITS)
    return scores
