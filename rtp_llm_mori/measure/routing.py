"""Batches to time, and what their routing really is."""

from typing import NamedTuple

import torch
from torch import Tensor

from rtp_llm_mori.layer.fake_balance import FakeBalanceExpert
from rtp_llm_mori.measure.reference import Batch, RandomLayer
from rtp_llm_mori.spec.placement import Placement

USUAL_SKEW = 0.3


def routed_batch(layer: RandomLayer, tokens: int, ep_size: int, skew: float | None, seed: int = 0) -> Batch:
    """All ranks' tokens, `tokens` for each in rank order. Every rank can make them, and gets the same.

    `skew` is the spread of the experts' popularity, in logits. None routes with the fake-balance op.
    """
    config, generator = layer.config, torch.Generator().manual_seed(seed)
    popularity = (skew or 0) * torch.randn(config.expert_num, generator=generator)
    logits = torch.randn(ep_size * tokens, config.expert_num, generator=generator) + popularity
    scores, ids = logits.topk(config.moe_k)
    weights, ids = scores.softmax(1), ids.int()
    if skew is None:
        for rank, routes in enumerate(zip(ids.split(tokens), weights.split(tokens), strict=True)):
            FakeBalanceExpert(config.expert_num, config.moe_k, rank, ep_size, ep_size)(*routes)
    noise = torch.Generator(layer.device).manual_seed(seed)
    x = torch.randn(len(ids), config.hidden_size, generator=noise, device=layer.device, dtype=layer.dtype)
    return x, weights.to(layer.device), ids.to(layer.device)


class RankLoad(NamedTuple):
    """What a batch gives one rank to do."""

    rows: int  # tokens with an expert here
    pairs: int  # of a token and an expert here
    experts: int  # that have any token
    busiest: int  # tokens of the expert with most

    @classmethod
    def of(cls, ids: Tensor, placement: Placement) -> "RankLoad":
        here = (ids >= placement.local.start) & (ids < placement.local.stop)
        loads = ids[here].unique(return_counts=True)[1].tolist()
        return cls(int(here.any(1).sum()), sum(loads), len(loads), max(loads, default=0))
