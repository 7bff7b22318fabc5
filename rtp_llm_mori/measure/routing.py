"""Batches to time, and what their routing really is."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rtp_llm_mori.balancing.files import read_load
from rtp_llm_mori.balancing.sampling import draw_ids
from rtp_llm_mori.config import MoeConfig
from rtp_llm_mori.layer.fake_balance import FakeBalanceExpert
from rtp_llm_mori.measure.reference import Batch, RandomLayer
from rtp_llm_mori.spec.placement import Placement

USUAL_SKEW = 0.3


@dataclass(frozen=True)
class RecordedLoad:
    """One layer of a load file."""

    name: str
    layer: int
    counts: list[float]  # by expert

    def __post_init__(self) -> None:
        if not all(isinstance(count, int | float) and count >= 0 for count in self.counts):
            raise ValueError(f"{self}'s counts must be numbers from 0")

    def __str__(self) -> str:
        return f"load_{self.name}_layer_{self.layer}"

    def require_fit(self, config: MoeConfig) -> None:
        used = np.count_nonzero(self.counts)
        if len(self.counts) != config.expert_num or used < config.moe_k:
            raise ValueError(
                f"layer {self.layer} of --load_file uses {used} of {len(self.counts)} experts, and this layer takes "
                f"{config.moe_k} of {config.expert_num}; record the load on this model"
            )


# A number is the spread of the experts' popularity, in logits. None routes with the fake-balance op.
Routing = float | RecordedLoad | None


def recorded_loads(path: Path, layers: Sequence[int] | None, ep_size: int) -> list[RecordedLoad]:
    """By default the one layer whose busiest rank, with experts in order, is the median of all layers'."""
    load = read_load(path)
    used = np.flatnonzero(load.any(1)).tolist()
    if not used:
        raise ValueError(f"{path} counts no token; record it after some traffic")
    if bad := [layer for layer in layers or () if layer not in used]:
        raise ValueError(
            f"{path} has no load in layer {bad[0]}; its layers with experts are from {used[0]} to {used[-1]}"
        )

    def imbalance(layer: int) -> tuple[float, float]:
        shares = load[layer] / load[layer].sum()
        return max(part.sum() for part in np.array_split(shares, ep_size)), shares.max()

    layers = layers or [sorted(used, key=imbalance)[len(used) // 2]]
    return [RecordedLoad(path.stem, layer, load[layer].tolist()) for layer in layers]


def routed_batch(layer: RandomLayer, tokens: int, ep_size: int, routing: Routing, seed: int = 0) -> Batch:
    """All ranks' tokens, `tokens` for each in rank order. Every rank can make them, and gets the same."""
    config, generator = layer.config, torch.Generator().manual_seed(seed)
    skew = routing if isinstance(routing, int | float) else 0
    popularity = skew * torch.randn(config.expert_num, generator=generator)
    logits = torch.randn(ep_size * tokens, config.expert_num, generator=generator) + popularity
    scores, ids = logits.topk(config.moe_k)
    weights, ids = scores.softmax(1), ids.int()
    if isinstance(routing, RecordedLoad):
        ids = torch.from_numpy(draw_ids(np.array(routing.counts, float), len(ids), config.moe_k, seed)).int()
    elif routing is None:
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
