"""Sorting (row, slot) pairs by local expert, without atomics, so that the order is always the same.

With local experts 4 and 5, the ids [[5, 9], [4, 5]] give

    counts     [1, 2, 0, ...]      pairs of each local expert, BINS of them
    progress   [0, 0, 0, ...]      int64: the values that later kernels have stored for each expert
    sources    [1, 0, 1]           the row of each sorted pair
    positions  [1, FOREIGN, 0, 2]  where each slot of each live row went

The four lie in one int32 tensor, the routes. Program (e, s) lists expert e's pairs in segment s of
the ids. If there are several segments, a launch before it counts the pairs in each.

Over many ranks most rows have one local pair, whose result needs no sum. If asked, the sort lists each pair's
`shortcut` as two words: its row if it is such a pair or else -1, and its weight.
"""

# Triton evaluates annotations, so the tuples that its loops build cannot have any.
# mypy: disable-error-code="assignment"

from typing import NamedTuple

import triton
import triton.language as tl

from rtp_llm_mori.kernels.quant_fp8 import Blocks, quantize_share
from rtp_llm_mori.kernels.routes import Routes
from rtp_llm_mori.kernels.runtime import pdl
from rtp_llm_mori.kernels.runtime.arch import Target
from rtp_llm_mori.kernels.runtime.launch import Launch
from rtp_llm_mori.kernels.runtime.launch_plan import Buffer, LaunchPlan
from rtp_llm_mori.spec.error_flags import ErrorFlag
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


@triton.jit
def _add_shortcuts(
    shortcuts: tl.tensor, routing: tl.tuple, slot: tl.tensor, wanted: tl.tensor, TOP_K: tl.constexpr
) -> None:
    ids, weights, first, experts = routing
    row, pairs = slot // TOP_K, tl.zeros(slot.shape, tl.int32)
    for other in tl.static_range(TOP_K):
        found = tl.load(ids + row * TOP_K + other, wanted, -1)
        pairs += ((found >= first) & (found < first + experts)).to(tl.int32)
    tl.store(shortcuts, tl.where(pairs == 1, row, -1), wanted)
    tl.store(shortcuts + 1, tl.load(weights + slot, wanted).to(tl.float32).to(tl.int32, bitcast=True), wanted)


@triton.jit(
    do_not_specialize=[
        "ids", "count", "flags", "weights", "rows", "first", "experts", "expert_num", "load", "real_rows", "counted"
    ]
)  # fmt: skip
def sort_pairs(
    ids: tl.tensor, count: tl.tensor, routes: tl.tensor, rows: tl.tensor, first: tl.tensor, experts: tl.tensor,
    expert_num: tl.tensor, flags: tl.tensor, weights: tl.tensor, shortcuts: tl.tensor,
    load: tl.tensor, real_rows: tl.tensor, counted: tl.tensor, x: tl.tensor, codes: tl.tensor, scales: tl.tensor,
    TOP_K: tl.constexpr, BINS: tl.constexpr, THREADS: tl.constexpr, ITEMS: tl.constexpr, PDL: tl.constexpr,
    SEGMENTED: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    """Given `x`, further programs quantise it meanwhile, which saves a launch."""
    pdl.wait(PDL)
    # A GEMM that started during a short sort would crowd the SMs that are free first.
    pdl.release(PDL and ITEMS > 2)
    expert, segment, slots = tl.program_id(0), tl.program_id(1), rows * TOP_K
    counts, progress, sources, positions, table = sections(routes, slots, BINS)
    live, overflow = live_rows(count, rows)
    if x is not None and expert > experts:
        program = (expert - experts - 1) * tl.num_programs(1) + segment
        programs = (tl.num_programs(0) - experts - 1) * tl.num_programs(1)
        quantize_share((x, codes, scales), rows, live, program, programs, WIDTH, BLOCK, BLOCKS)
        return
    live *= TOP_K
    real = 0 if load is None else tl.minimum(tl.load(real_rows), rows) * TOP_K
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
        mine, lower, used = hits, hits, hits
        for item in tl.static_range(ITEMS):
            hit = (found[item] == first + expert).to(tl.int32)
            hits |= hit << item
            mine += hit
            used += hit & (lane + item * THREADS < real)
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
            if shortcuts is not None:
                _add_shortcuts(
                    shortcuts + 2 * (position + turn), (ids, weights, first, experts), slot, hits != 0, TOP_K
                )
            hits ^= lowest
        if load is not None:
            tl.atomic_add(load + expert, tl.sum(used).to(tl.int64), expert < counted, sem="relaxed")


class Quantize(NamedTuple):
    x: Buffer
    codes: Buffer
    scales: Buffer
    blocks: Blocks


def add(plan: LaunchPlan, target: Target, routes: Routes, quantize: Quantize | None = None) -> None:
    """Fill the routes' buffer and any shortcuts, and quantise the live rows if asked."""
    (threads, items), options = _segment(routes.slots), dict(target.options)
    segments, placement = cdiv(routes.slots, threads * items), routes.placement
    args = (routes.ids, routes.live_rows, routes.buffer, plan.rows, placement.local.start, routes.experts)
    constants = (routes.top_k, routes.bins, threads, items, target.hopper)
    if segments > 1:
        launch = Launch(count_segments, constants, num_warps=1024 // target.warp_size, **options)
        plan.add(launch, (segments, 1, 1), *args)
    programs, tensors, shape = routes.experts + 1, (None, None, None), (0, 0, 0)
    if quantize:
        *tensors, blocks = quantize
        shape = (*blocks, blocks.per_program(threads * (8 if routes.slots <= 256 else 32)))
        programs += cdiv(blocks.programs(routes.rows, shape[2]), segments)
    launch = Launch(sort_pairs, (*constants, segments > 1, *shape), num_warps=threads // target.warp_size, **options)
    shortcuts = (routes.shortcuts and routes.weights, routes.shortcuts)
    extras = (placement.expert_num, routes.flags, *shortcuts, *routes.counter, *tensors)
    plan.add(launch, (programs, segments, 1), *args, *extras)


def buffer_words(slots: int, bins: int) -> int:
    threads, items = _segment(slots)
    return bins * (3 + cdiv(slots, threads * items)) + 2 * slots


def _segment(slots: int) -> tuple[int, int]:
    return next((size for size in SEGMENTS if slots <= size[0] * size[1]), LONG_SEGMENT)
