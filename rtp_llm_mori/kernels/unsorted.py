"""Routing a token or two with no sort launch: each local slot is a tile of its own, and its pair stays at that slot.

With more tokens, experts that several chose would be read more than once, which costs more than the sort.
"""

# Triton evaluates annotations, so the tuples that its loops build cannot have any.
# mypy: disable-error-code="assignment, var-annotated"

import triton
import triton.language as tl

from rtp_llm_mori.config import MoeConfig
from rtp_llm_mori.kernels.sort import FAULTY, FOREIGN


def suits(rows: int, config: MoeConfig) -> bool:
    """One warp must hold the slots, and two tokens must seldom share an expert."""
    return rows * config.moe_k <= 32 and (rows == 1 or (rows == 2 and 16 * config.moe_k <= config.expert_num))


@triton.jit
def locate(index: tl.tensor, batch: tl.tuple, BLOCKS: tl.constexpr, PARAMS: tl.constexpr) -> tl.tuple:
    """As `tile_scheduler.locate`. It reads an id's low word, so one kernel serves both dtypes; the sum reads all."""
    ids, id_words, count, rows, first = batch
    slot, index = tl.arange(0, PARAMS.warp_size), tl.cast(index, tl.uint32)
    local = tl.load(ids + slot * id_words, slot < rows * PARAMS.top_k, -1, cache_modifier=".cg") - first
    live = tl.minimum(tl.load(count, cache_modifier=".cg"), rows)
    ours = (local >= 0) & (local < PARAMS.experts) & (slot < live * PARAMS.top_k)
    is_this = ours & (tl.cumsum(ours.to(tl.uint32)) == index // BLOCKS + 1)
    found, one = tl.sum(tl.where(is_this, local << 8 | slot, 0)), tl.cast(1, tl.int32)
    return tl.sum(ours.to(tl.int32)) * BLOCKS, [found >> 8, one, found & 255, one, (index % BLOCKS).to(tl.int32)]


@triton.jit
def position_of(found: tl.tensor, slot: tl.tensor, first: tl.tensor, experts: tl.tensor, total: tl.tensor) -> tl.tensor:
    """What the sort would have put in `positions` for a slot with this id."""
    return tl.where((found >= first) & (found < first + experts), slot, tl.where(found >= total, FAULTY, FOREIGN))
