"""Sharing a large batch out among replicas. layer/replica_choice.py has the method, and the plain twin."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rtp_llm_mori.balancing.replicas import LEVELLING_ROUNDS
from rtp_llm_mori.kernels.runtime.launch import Launch
from rtp_llm_mori.spec.spare_tables import GOLDEN, PLACES, SpareTables
from rtp_llm_mori.utils.intmath import cdiv

BLOCK = 256


@triton.jit
def level_ranks(
    batch: tl.tensor, counts: tl.tensor, shares: tl.tensor, light: tl.tensor,
    home_experts: tl.tensor, experts: tl.tensor, siblings: tl.tensor, damping: tl.tensor, flows: tl.tensor,
    RANKS: tl.constexpr, WIDTH: tl.constexpr, SPARES: tl.constexpr, ROUNDS: tl.constexpr,
    BLOCK_RANKS: tl.constexpr, BLOCK_WIDTH: tl.constexpr, BLOCK_SPARES: tl.constexpr,
) -> None:  # fmt: skip
    rank, position, spare = tl.arange(0, BLOCK_RANKS), tl.arange(0, BLOCK_WIDTH), tl.arange(0, BLOCK_SPARES)
    is_slot, is_spare = (rank[:, None] < RANKS) & (position < WIDTH), spare < SPARES
    expert = tl.load(home_experts + rank[:, None] * WIDTH + position, is_slot, -1)
    pairs = tl.load(batch + expert, expert >= 0, 0)
    tl.atomic_add(counts + expert, pairs, expert >= 0, sem="relaxed")
    base = tl.sum(tl.where(pairs > 0, tl.maximum(pairs.to(tl.float32), light), 0.0), 1)

    offered = tl.load(batch + tl.load(experts + spare, is_spare, 0), is_spare, 0).to(tl.float32)
    among = tl.load(siblings + spare, is_spare, 1).to(tl.float32)
    room = tl.where(offered >= (among + 1) * light, offered / among, 0.0)
    stride = 1 / tl.load(damping + spare, is_spare, 1).to(tl.float32)
    flow = tl.load(flows + spare[:, None] * RANKS + rank, is_spare[:, None] & (rank < RANKS), 0).to(tl.float32)
    taken = room / 2
    for _ in range(ROUNDS):
        load = base + tl.sum(taken[:, None] * flow, 0)
        taken = tl.minimum(tl.maximum(taken - tl.sum(flow * load, 1) * stride, 0.0), room)
    tl.store(shares + spare, tl.where(2 * taken >= light, taken / tl.maximum(room, light), 0.0), is_spare)


@triton.jit(do_not_specialize=["slots"])
def pick_replicas(
    ids: tl.tensor, shares: tl.tensor, first_spare: tl.tensor, spare_count: tl.tensor, spare_slots: tl.tensor,
    slots: tl.tensor, TOP_K: tl.constexpr, GOLDEN: tl.constexpr, PLACES: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    slot = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    home = tl.load(ids + slot, slot < slots, -1)
    among = tl.load(spare_count + home, home >= 0, 0)
    place = ((slot // TOP_K).to(tl.int64) * GOLDEN % PLACES).to(tl.int32) * among
    spare = tl.load(first_spare + home, among > 0, 0) + place // PLACES
    leaves = (place % PLACES).to(tl.float32) < tl.load(shares + spare, among > 0, 0.0) * PLACES
    tl.store(ids + slot, tl.load(spare_slots + spare, leaves), leaves)


class Spread:
    def __init__(self, tables: SpareTables, counts: Tensor, top_k: int) -> None:
        self._tables, self._counts = tables, counts
        sizes = (*tables.home_experts.shape, len(tables.slot))
        blocks = [triton.next_power_of_2(size) for size in sizes]
        warps = min(max(blocks[0] * blocks[2] // 512, 1), 8)  # one warp adds up with no barrier
        self._level = Launch(level_ranks, (*sizes, LEVELLING_ROUNDS, *blocks), num_warps=warps)
        self._pick = Launch(pick_replicas, (top_k, GOLDEN, PLACES, BLOCK), num_warps=4)
        self(tables.slot.new_full((1, top_k), -1), torch.zeros_like(counts), 1.0)  # compiled now, so never in a step

    def __call__(self, ids: Tensor, batch: Tensor, light: float) -> None:
        tables, slots = self._tables, ids.numel()
        shares = torch.empty_like(tables.slot, dtype=torch.float32)
        graph = (tables.home_experts, tables.expert, tables.siblings, tables.damping, tables.flow)
        self._level((1, 1, 1), batch, self._counts, shares, light, *graph)
        self._pick((cdiv(slots, BLOCK), 1, 1), ids, shares, tables.first_spare, tables.spare_count, tables.slot, slots)
