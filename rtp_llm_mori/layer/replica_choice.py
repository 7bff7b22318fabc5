"""Shares a large batch out among replicas, from the batch's own counts, so that it needs no exchange.

Each rank levels the load that it sends, and so the sum is level too. A spare may take up to its part of a
heavy expert's pairs. In each round it takes more or fewer, by how much busier the home's rank is than its own.
"""

import numpy as np
import torch
from torch import Tensor

from rtp_llm_mori.balancing.replicas import LEVELLING_ROUNDS, Array, Replicas
from rtp_llm_mori.spec.spare_tables import GOLDEN, PLACES, SpareTables


def spare_tables(replicas: Replicas, slot_ids: Array, device: torch.device) -> SpareTables:
    """`slot_ids` is what routers call each slot."""
    homes, ranks, experts = replicas.homes, replicas.ranks, replicas.experts[replicas.spares]
    home_experts = np.full((replicas.ep_size, np.bincount(ranks).max()), -1)
    home_experts[ranks[homes], homes - ranks.searchsorted(ranks[homes])] = np.arange(len(homes))
    first_spare, spare_count = np.zeros((2, len(ranks) + replicas.ep_size))  # with room for a shared expert's slots
    first_spare[slot_ids[homes]] = experts.searchsorted(np.arange(len(homes)))
    spare_count[slot_ids[homes]] = replicas.spare_counts
    of_spares = (slot_ids[replicas.spares], experts, replicas.spare_counts[experts], replicas.damping, replicas.flow)
    tables = (home_experts, first_spare, spare_count, *of_spares)
    return SpareTables(*(torch.tensor(table, dtype=torch.int32, device=device) for table in tables))


class PlainSpread:
    def __init__(self, tables: SpareTables, counts: Tensor, top_k: int) -> None:
        self._tables, self._counts = tables, counts

    def __call__(self, ids: Tensor, batch: Tensor, light: float) -> None:
        """Send some of `ids`, which are homes, to spares, and add `batch`, their experts' pairs, to the counts.

        An expert with under `light` of this rank's pairs costs as much as one with that many.
        """
        self._counts += batch
        tables, shares = self._tables, self._shares(batch.float(), light)
        home = ids.clamp(min=0)
        among = tables.spare_count[home] * (ids >= 0)
        place = torch.arange(len(ids), device=ids.device)[:, None] * GOLDEN % PLACES * among
        spare = (tables.first_spare[home] + place // PLACES) * (among > 0)
        ids.copy_(tables.slot[spare].where((among > 0) & (place % PLACES < shares[spare] * PLACES), ids))

    def _shares(self, batch: Tensor, light: float) -> Tensor:
        """How much each spare takes of the most that it may."""
        tables, flow = self._tables, self._tables.flow.float()
        pairs = batch[tables.home_experts] * (tables.home_experts >= 0)
        base = pairs.clamp(min=light).where(pairs > 0, 0).sum(1)
        offered = batch[tables.expert]
        room = (offered / tables.siblings).where(offered >= (tables.siblings + 1) * light, 0)
        taken = room / 2
        for _ in range(LEVELLING_ROUNDS):
            load = base + (taken[:, None] * flow).sum(0)
            taken = (taken - (flow * load).sum(1) / tables.damping).clamp(min=0).minimum(room)
        return (taken / room.clamp(min=light)).where(2 * taken >= light, 0)
