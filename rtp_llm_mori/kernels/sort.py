"""Sorting (row, slot) pairs by local expert, without atomics, so that the order is always the same.

With local experts 4 and 5, the ids [[5, 9], [4, 5]] give

    counts     [1, 2, 0, ...]      pairs of each local expert, BINS of them
    progress   [0, 0, 0, ...]      int64: the values that later kernels have stored for each expert
    sources    [1, 0, 1]           the row of each sorted pair
    positions  [1, FOREIGN, 0, 2]  where each slot of each live row went

The four lie in one int32 tensor, the routes. Program (e, s) lists expert e's pairs in segment s of
the ids. If there are several segments, a launch before it counts the pairs in each.
"""

# Triton evaluates annotations, so the tuples that its loops build cannot have any.
# mypy: disable-error-code="assignment"

from math import isqrt
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rtp_llm_mori.kernels.runtime import pdl
from rtp_llm_mori.kernels.runtime.arch import Target
from rtp_llm_mori.kernels.runtime.launch import Launch
from rtp_llm_mori.kernels.runtime.launch_plan import Buffer, LaunchPlan
from rtp_llm_mori.spec.error_flags import ErrorFlag
from rtp_llm_mori.spec.placement import Placement
from rtp_llm_mori.utils.intmath import cdiv

FOREIGN = tl.constexpr(-1)
FAULTY = tl.constexpr(-2)
BAD_ID = tl.constexpr(ErrorFlag.BAD_ID.value)
OVERFLOW = tl.constexpr(ErrorFlag.OVERFLOW.value)

# Threads, and ids for each. The first that holds all ids is used, or else several long segments.
SEGMENTS = ((128, 1), (128, 2), (128, 8), (256, 8), (512, 16), (512, 32))
LONG_SEGMENT = (128, 32)


@triton.jit
def sections(routes: tl.tensor, slots: tl.tensor, BINS: tl.constexpr) -> tl.tuple:
    """Counts, progress, sources, positions, and each segment's counts."""
    progress, sources = (routes + BINS).to(tl.pointer_type(tl.int64)), routes + 3 * BINS
    return routes, progress, sources, sources + slots, sources + slots + slots


@triton.jit
def live_rows(count: tl.tensor, rows: tl.tensor) -> tl.tuple:
    """How many rows are live, and whether the count claims more than there are."""
    claimed = rows if count is None else tl.load(count, cache_modifier=".cg")
    return tl.minimum(claimed, rows), claimed > rows


@triton.jit
def _load_ids(ids: tl.tensor, slot: tl.tensor, slots: tl.tensor, live: tl.tensor) -> tl.tensor:
    found = tl.load(ids + slot, slot < slots, -1)  # not masked by `live`, so that it need not wait for the count
    return tl.where(slot < live, found, -1)


@triton.jit(do_not_specialize=["ids", "count", "rows", "first", "experts"])
def count_segments(
    ids: tl.tensor, count: tl.tensor, routes: tl.tensor, rows: tl.tensor, first: tl.tensor, experts: tl.tensor,
    TOP_K: tl.constexpr, BINS: tl.constexpr, THREADS: tl.constexpr, ITEMS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl.wait(PDL)
    pdl.release(PDL)
    segment, slots = tl.program_id(0), rows * TOP_K
    base, live = segment * (THREADS * ITEMS), live_rows(count, rows)[0] * TOP_K
    if base < live:
        found = _load_ids(ids, base + tl.arange(0, THREADS * ITEMS), slots, live)
        ours = (found >= first) & (found < first + experts)
        pairs = tl.histogram(tl.where(ours, found - first, 0).to(tl.int32), BINS, mask=ours)
        tl.store(sections(routes, slots, BINS)[4] + segment * BINS + tl.arange(0, BINS), pairs)


@triton.jit
def _from_table(
    table: tl.tensor, expert: tl.tensor, segment: tl.tensor, size: tl.tensor, BINS: tl.constexpr
) -> tl.tuple:
    """The pairs that sort before this expert's in this segment, and this expert's in all segments."""
    before, ours = tl.zeros((1024,), tl.int32), tl.zeros((1024,), tl.int32)
    for base in range(0, size, 1024):
        at = base + tl.arange(0, 1024)
        pairs, other = tl.load(table + at, at < size, 0), at % BINS
        before += tl.where((other < expert) | (other == expert) & (at // BINS < segment), pairs, 0)
        ours += tl.where(other == expert, pairs, 0)
    return tl.sum(before), tl.sum(ours)


@triton.jit(do_not_specialize=["ids", "count", "flags", "rows", "first", "experts", "expert_num"])
def sort_pairs(
    ids: tl.tensor, count: tl.tensor, routes: tl.tensor, rows: tl.tensor, first: tl.tensor, experts: tl.tensor,
    expert_num: tl.tensor, flags: tl.tensor,
    TOP_K: tl.constexpr, BINS: tl.constexpr, THREADS: tl.constexpr, ITEMS: tl.constexpr, PDL: tl.constexpr,
    SEGMENTED: tl.constexpr,
) -> None:  # fmt: skip
    pdl.wait(PDL)
    pdl.release(PDL)
    expert, segment, slots = tl.program_id(0), tl.program_id(1), rows * TOP_K
    counts, progress, sources, positions, table = sections(routes, slots, BINS)
    live, overflow = live_rows(count, rows)
    live *= TOP_K
    if SEGMENTED and (segment > 0) & (segment * (THREADS * ITEMS) >= live):
        return
    lane = segment * (THREADS * ITEMS) + tl.arange(0, THREADS)
    found = ()
    for item in tl.static_range(ITEMS):
        found += (_load_ids(ids, lane + item * THREADS, slots, live),)
    hits = tl.zeros((THREADS,), tl.int32)
    if expert == experts:  # one program more than there are experts sees to the other slots
        for item in tl.static_range(ITEMS):
            slot, bad = lane + item * THREADS, found[item] >= expert_num
            foreign = (found[item] < first) | (found[item] >= first + experts)
            tl.store(positions + slot, tl.where(bad, FAULTY, FOREIGN), foreign & (slot < live))
            hits |= bad.to(tl.int32)
        tl.store(counts + tl.arange(0, BINS), 0, tl.arange(0, BINS) >= experts)
        if PDL:
            tl.store(progress + tl.arange(0, BINS), 0)
        tl.store(flags + BAD_ID, 1, tl.max(hits) > 0)
        tl.store(flags + OVERFLOW, 1, overflow)
    else:
        # Each thread keeps a bit for each of its items, so that only one running sum crosses threads.
        mine, lower = hits, hits
        for item in tl.static_range(ITEMS):
            hit = (found[item] == first + expert).to(tl.int32)
            hits |= hit << item
            mine += hit
            lower += ((found[item] >= first) & (found[item] < first + expert)).to(tl.int32)
        if SEGMENTED:
            start, total = _from_table(table, expert, segment, tl.cdiv(live, THREADS * ITEMS) * BINS, BINS)
        else:
            both = tl.sum(mine << 16 | lower)
            start, total = both & 0xFFFF, both >> 16
        tl.store(counts + expert, total, segment == 0)
        position = start + tl.cumsum(mine) - mine
        for turn in range(tl.max(mine) if ITEMS > 1 else 1):
            lowest = hits & -hits
            exponent = (lowest.to(tl.float32).to(tl.int32, bitcast=True) >> 23 & 0xFF) - 127
            slot = lane + exponent * THREADS
            tl.store(sources + position + turn, slot // TOP_K, hits != 0)
            tl.store(positions + slot, position + turn, hits != 0)
            hits ^= lowest


class Routes(NamedTuple):
    """The sort's result, and what later launches need to know of it."""

    buffer: Buffer
    count: Buffer | None  # of live rows
    top_k: int
    slots: int  # the most pairs that there can be
    experts: int
    bins: int
    pairs: int  # about how many are live and local
    rows: int  # and how many rows

    def tiles(self, tokens: int) -> int:
        """How many tiles of this many tokens are likely at most. A few pairs may well be a standard deviation more."""
        return min(self.pairs + isqrt(self.pairs) + 1, self.experts + self.pairs // tokens, self.slots)


def add(
    plan: LaunchPlan, target: Target, placement: Placement, ids: Buffer, count: Buffer | None, pairs: int, flags: Tensor
) -> Routes:
    """Sort [R, K] global ids."""
    (rows, top_k), experts = ids.shape, len(placement.local)
    slots, bins = rows * top_k, max(target.warp_size, triton.next_power_of_2(experts))
    threads, items = next((size for size in SEGMENTS if slots <= size[0] * size[1]), LONG_SEGMENT)
    segments, options = cdiv(slots, threads * items), dict(target.options)
    routes = plan.scratch(1, bins * (3 + segments) + 2 * slots, torch.int32)
    args = (ids, count, routes, plan.rows, placement.local.start, experts)
    constants = (top_k, bins, threads, items, target.hopper)
    if segments > 1:
        launch = Launch(count_segments, constants, num_warps=1024 // target.warp_size, **options)
        plan.add(launch, (segments, 1, 1), *args)
    launch = Launch(sort_pairs, (*constants, segments > 1), num_warps=threads // target.warp_size, **options)
    plan.add(launch, (experts + 1, segments, 1), *args, placement.expert_num, flags)
    pairs = max(1, min(pairs, slots))
    return Routes(routes, count, top_k, slots, experts, bins, pairs, min(rows, pairs))
