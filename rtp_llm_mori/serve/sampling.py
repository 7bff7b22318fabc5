"""Choosing each request's next token by its own settings, whatever else is in the batch."""

import random
from collections.abc import Sequence

import torch
from torch import Tensor

from rtp_llm_mori.hosts.transformers.generate import MIN_TEMPERATURE
from rtp_llm_mori.serve.messages import Logprobs, Request

NO_TOKEN = -1
_LOWEST_LOGPROB = -9999.0  # JSON has no infinity
_ROWS_AT_ONCE = 64


def sample_tokens(logits: Tensor, requests: Sequence[Request], positions: Sequence[int]) -> Tensor:
    """One token for each row of `logits`, or `NO_TOKEN` where the model gave NaN or infinity."""
    logits = _ban_early_stops(logits, requests, positions)
    best, tokens = logits.max(1)
    if rows := [row for row, request in enumerate(requests) if request.temperature >= MIN_TEMPERATURE]:
        sampled = [requests[row] for row in rows]
        scores = logits[rows] / logits.new_tensor([[request.temperature] for request in sampled])
        _truncate(scores, sampled)
        tokens[rows] = (scores + _gumbel_noise(scores, sampled, [positions[row] for row in rows])).argmax(1)
    return tokens.where(best.isfinite(), NO_TOKEN)


def token_logprobs(logits: Tensor, tokens: Sequence[int], top: int) -> list[Logprobs]:
    """For each row, its token and the `top` likeliest, by the model's own distribution. NaN stays NaN."""
    found: list[Logprobs] = []
    for start in range(0, len(tokens), _ROWS_AT_ONCE):
        scores = logits[start : start + _ROWS_AT_ONCE].float().log_softmax(1).clamp(min=_LOWEST_LOGPROB)
        chosen = torch.tensor(tokens[start : start + _ROWS_AT_ONCE], device=logits.device)
        ids = torch.cat([chosen[:, None], scores.topk(min(top, scores.shape[1])).indices], 1)
        found += [
            list(zip(*row, strict=True)) for row in zip(ids.tolist(), scores.gather(1, ids).tolist(), strict=True)
        ]
    return found


def _ban_early_stops(logits: Tensor, requests: Sequence[Request], positions: Sequence[int]) -> Tensor:
    banned = [
        (row, token)
        for row, (request, position) in enumerate(zip(requests, positions, strict=True))
        if position - len(request.prompt) < request.min_tokens
        for token in request.stop_token_ids
    ]
    if not banned:
        return logits
    # Added, so that a NaN there still shows.
    where = torch.tensor(banned, device=logits.device).unbind(1)
    return logits.index_put(where, logits.new_tensor(-torch.inf), accumulate=True)


def _truncate(scores: Tensor, requests: Sequence[Request]) -> None:
    """Top-k and then top-p, in place. Only the rows that ask for them pay for the sort."""
    if not (rows := [row for row, request in enumerate(requests) if request.top_k or request.top_p < 1]):
        return
    vocabulary = scores.shape[1]
    widths = [min(requests[row].top_k or vocabulary, vocabulary) for row in rows]
    ranked = scores[rows].topk(max(widths)).values
    kept = torch.arange(max(widths), device=scores.device) < torch.tensor(widths, device=scores.device)[:, None]
    shares = ranked.where(kept, -torch.inf).softmax(1)
    kept &= shares.cumsum(1) - shares <= scores.new_tensor([[requests[row].top_p] for row in rows])
    lowest = ranked.where(kept, torch.inf).amin(1, keepdim=True)
    scores[rows] = scores[rows].where(scores[rows] >= lowest, -torch.inf)


def _gumbel_noise(scores: Tensor, requests: Sequence[Request], positions: Sequence[int]) -> Tensor:
    """The largest of score + noise is a draw from the softmax, and rounding changes it only in a near tie.

    A row's noise depends on its seed and position alone, so neither neighbours nor an eviction disturb it.
    """
    uniform, generator = torch.empty_like(scores), torch.Generator(scores.device)
    for row, request, position in zip(uniform, requests, positions, strict=True):
        row.uniform_(generator=generator.manual_seed(random.Random(f"{request.seed}/{position}").getrandbits(63)))
    return uniform.log_().neg_().log_().neg_()
