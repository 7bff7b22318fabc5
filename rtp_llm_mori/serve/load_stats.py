"""The experts' load, as /metrics shows it."""

import time

import torch

from rtp_llm_mori import FusedMoeFactory
from rtp_llm_mori.balancing.replicas import imbalance

_HALF_LIFE_S = 30


class LoadStats:
    """Every rank builds and updates one, together. Tensors are replaced, never edited, so any thread may read them."""

    def __init__(self, factory: FusedMoeFactory) -> None:
        self._factory, self._updated = factory, time.monotonic()
        self.layers = sorted({layer.number for layer in factory.layers})
        self.by_expert = factory.expert_load()  # [layer, expert]
        self.by_rank = self._recent = factory.rank_load(self.by_expert)  # [layer, rank]

    def update(self) -> None:
        load, now = self._factory.expert_load(), time.monotonic()
        if torch.equal(load, self.by_expert):
            return
        new = self._factory.rank_load(load - self.by_expert)  # as they come, since experts may move
        self._recent = self._recent * 0.5 ** ((now - self._updated) / _HALF_LIFE_S) + new
        self.by_expert, self.by_rank, self._updated = load, self.by_rank + new, now

    def imbalance(self) -> list[float]:
        """For each layer, the busiest rank's recent load over the mean. It is 1 before there is any."""
        return imbalance(self._recent.numpy()).tolist()
