"""Plans one layer's placement from its load.

Homes are balanced among themselves, with as many on each rank as in order, so small batches run as
they would without spares. The spares then link the ranks in rings, along which any drift can be levelled.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import count

import numpy as np

from rtp_llm_mori.balancing.replicas import Array, slot_ranks

_MOST_OF_A_RANK = 0.5  # an expert with more than this of a rank's fair share is split, if there are spares
_CLOSE_ENOUGH = 1.001


@dataclass(frozen=True)
class Topology:
    expert_num: int
    redundant_expert: int
    ranks_per_node: tuple[int, ...]
    expert_group_num: int = 1

    @property
    def ep_size(self) -> int:
        return sum(self.ranks_per_node)

    @cached_property
    def homes_per_rank(self) -> Array:
        return np.bincount(slot_ranks(self.expert_num, self.ep_size), minlength=self.ep_size)

    @cached_property
    def spares_per_rank(self) -> Array:
        slots = slot_ranks(self.expert_num + self.redundant_expert, self.ep_size)
        return np.bincount(slots, minlength=self.ep_size) - self.homes_per_rank

    @cached_property
    def domains(self) -> list[Array]:
        """The ranks among which an expert may move: a node's where each holds whole groups, or else all."""
        ranks = np.arange(self.ep_size)
        nodes = np.split(ranks, np.cumsum(self.ranks_per_node)[:-1])
        group, odd = divmod(self.expert_num, self.expert_group_num)
        held = np.array([self.homes_per_rank[node].sum() for node in nodes])
        return nodes if not odd and held.all() and not (held % group).any() else [ranks]


def plan(load: Array, topology: Topology) -> Array:
    """The expert in each slot. Without any load, experts stay in order."""
    domains, homes, spares = topology.domains, topology.homes_per_rank, topology.spares_per_rank
    group = len(load) // topology.expert_group_num if len(domains) > 1 else len(load)
    groups_held = np.array([homes[ranks].sum() // group for ranks in domains])
    domain_of = _pack(load.reshape(-1, group).sum(1), groups_held, np.zeros(len(domains))).repeat(group)
    slots = []
    for domain, ranks in enumerate(domains):
        experts = np.flatnonzero(domain_of == domain)
        slots += [experts[held] for held in _plan_domain(load[experts], homes[ranks], spares[ranks])]
    return np.concatenate(slots)


def best_swap(weights: Array, bins: Array, totals: Array, allowed: Array | bool = True) -> list[int] | None:
    """The item of the fullest bin, and the other, whose exchange leaves the fuller of their two bins lowest.

    `allowed` is [the fullest bin's items, all items].
    """
    fullest = totals.argmax()
    mine = np.flatnonzero(bins == fullest)
    moved = weights[mine, None] - weights
    after = np.where(allowed, np.maximum(totals[fullest] - moved, totals[bins] + moved), np.inf)
    if not after.size or after.min() >= totals[fullest] * (1 - 1e-9):
        return None
    row, other = divmod(int(after.argmin()), len(bins))
    return [int(mine[row]), other]


def _plan_domain(load: Array, homes: Array, spares: Array) -> list[list[int]]:
    """Each rank's experts, homes first."""
    copies = np.ones(len(load), dtype=np.int64)
    for _ in range(spares.sum()):
        share = np.where(copies < len(homes), load / copies, 0)
        if share.max() <= _MOST_OF_A_RANK * load.sum() / len(homes):
            break
        copies[share.argmax()] += 1
    share, totals = load / copies, np.zeros(len(homes))
    replicas: list[list[int]] = [[] for _ in homes]
    for expert in sorted(np.repeat(np.arange(len(load)), copies - 1).tolist(), key=lambda expert: -share[expert]):
        free = [rank for rank, held in enumerate(replicas) if len(held) < spares[rank]]
        rank = min(free, key=lambda rank: (expert in replicas[rank], totals[rank]))
        replicas[rank].append(expert)
        totals[rank] += share[expert]
    home_ranks = _pack(share, homes, totals)
    _link_in_rings(load, home_ranks, copies, replicas, spares)
    return [[*np.flatnonzero(home_ranks == rank), *held] for rank, held in enumerate(replicas)]


def _link_in_rings(load: Array, home_ranks: Array, copies: Array, replicas: list[list[int]], spares: Array) -> None:
    """Fill the free spares, each with the busiest expert of a rank further along. Each ring has its own stride."""
    size = len(replicas)
    for ring in count():
        if not (free := [rank for rank in range(size) if len(replicas[rank]) < spares[rank]]):
            return
        for rank in free:
            distance = (home_ranks - rank - 1 - ring % max(size - 1, 1)) % size
            held = home_ranks == rank
            held[replicas[rank]] = True
            expert = int(np.lexsort((copies, -load * (copies == 1), distance, held))[0])
            replicas[rank].append(expert)
            copies[expert] += 1


def _pack(weights: Array, room: Array, totals: Array) -> Array:
    """Each item's bin, filling all `room`: the heaviest first to the emptiest, and then swaps."""
    bins = np.repeat(np.arange(len(room)), room)
    if not weights.any():
        return bins
    totals, left = totals.copy(), room.copy()
    for item in (-weights).argsort(kind="stable"):
        bins[item] = chosen = np.where(left > 0, totals, np.inf).argmin()
        totals[chosen] += weights[item]
        left[chosen] -= 1
    while totals.max() > _CLOSE_ENOUGH * totals.mean() and (pair := best_swap(weights, bins, totals)):
        totals[bins[pair]] += weights[pair[::-1]] - weights[pair]
        bins[pair] = bins[pair[::-1]]
    return bins
