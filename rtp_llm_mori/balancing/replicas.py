"""One layer's experts in their slots, and how a replicated expert's tokens are shared out.

    expert in each slot   0 1 4 | 2 3 0 | 4 5 2      three ranks, six experts, three spares
    home or spare         h h s | h h s | h h s

An expert's home takes all its tokens in a small batch, so that only one rank reads its weights. In a
large one each spare takes as many from the home as levels the ranks.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rtp_llm_mori.spec.placement import Placement

Array = NDArray[Any]

# Up to about this many pairs an expert costs the same, the time to read its weights, on H200 and MI300X alike.
LIGHT_PAIRS = 96
LEVELLING_ROUNDS = 32


def slot_ranks(slots: int, ep_size: int) -> Array:
    placement = Placement(slots, ep_size)
    return np.repeat(np.arange(ep_size), [len(placement.experts_of(rank)) for rank in range(ep_size)])


@dataclass(frozen=True, eq=False)
class Replicas:
    experts: Array  # of each slot, in rank order; every expert has at least one
    ep_size: int

    @cached_property
    def ranks(self) -> Array:
        """Of each slot."""
        return slot_ranks(len(self.experts), self.ep_size)

    @cached_property
    def homes(self) -> Array:
        """Each expert's slot that comes earliest within its rank, so the map alone tells."""
        position = np.arange(len(self.ranks)) - self.ranks.searchsorted(self.ranks)
        order = position.argsort(kind="stable")
        return order[np.unique(self.experts[order], return_index=True)[1]]

    @cached_property
    def spares(self) -> Array:
        """The other slots, by expert."""
        spares = np.flatnonzero(self.homes[self.experts] != np.arange(len(self.experts)))
        return spares[self.experts[spares].argsort(kind="stable")]

    @cached_property
    def spare_counts(self) -> Array:
        """Of each expert."""
        return np.bincount(self.experts) - 1

    @cached_property
    def flow(self) -> Array:
        """[spare, rank]: what a rank gains when the spare takes one pair from its home."""
        ranks = np.arange(self.ep_size)
        home = self.homes[self.experts[self.spares]]
        return (self.ranks[self.spares, None] == ranks).astype(np.int64) - (self.ranks[home, None] == ranks)

    @cached_property
    def damping(self) -> Array:
        """For each spare, how many spares touch its two ranks. All move at once, so each goes only that far."""
        touches = abs(self.flow)
        return np.maximum(touches @ touches.sum(0), 1)

    def slot_load(self, load: Array) -> Array:
        """The pairs that each slot gets of `load`, in batches so large that every expert is heavy."""
        spare_experts, at_home = self.experts[self.spares], load.astype(np.float64)
        room = at_home[spare_experts] / self.spare_counts[spare_experts]
        base, taken = np.bincount(self.ranks[self.homes], at_home, self.ep_size), room / 2
        for _ in range(LEVELLING_ROUNDS if len(room) else 0):
            taken = (taken - self.flow @ (base + taken @ self.flow) / self.damping).clip(0, room)
        pairs = np.zeros(len(self.experts))
        pairs[self.homes], pairs[self.spares] = at_home - np.bincount(spare_experts, taken, len(load)), taken
        return pairs

    def rank_load(self, load: Array) -> Array:
        return np.bincount(self.ranks, self.slot_load(load), self.ep_size)


def imbalance(rank_load: Array) -> Array:
    """The busiest rank over the mean, along the last axis; 1 where there is no load."""
    mean = rank_load.mean(-1)
    return np.divide(rank_load.max(-1), mean, out=np.ones_like(mean), where=mean > 0)
