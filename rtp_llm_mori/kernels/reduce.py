"""The weighted sum over each row's slots, in float32 and in slot order."""

# Triton evaluates annotations, so the tuples that its loops build cannot have any.
# mypy: disable-error-code="assignment, var-annotated"

import triton
import triton.language as tl

from rtp_llm_mori.kernels import sort, unsorted
from rtp_llm_mori.kernels.routes import Routes
from rtp_llm_mori.kernels.runtime import pdl
from rtp_llm_mori.kernels.runtime.arch import Target
from rtp_llm_mori.kernels.runtime.interpreter import narrow
from rtp_llm_mori.kernels.runtime.launch import Launch
from rtp_llm_mori.kernels.runtime.launch_plan import Buffer, LaunchPlan
from rtp_llm_mori.utils.intmath import cdiv

MOST_PROGRAMS = 8192  # they loop over the other rows, since a card starts only about one a nanosecond
SMALL_BATCH = 2**20  # values, up to which latency matters more than bandwidth


@triton.jit
def _result(results: tl.tensor, position: tl.tensor, column: tl.tensor, stride: tl.tensor) -> tl.tensor:
    pointers = results + position.to(tl.int64) * stride + column
    return tl.load(pointers, column < (position >= 0) * stride, eviction_policy="evict_first")


@triton.jit
def _weighted_sum(
    results: tl.tensor, routed: tl.tuple, column: tl.tensor, stride: tl.tensor, AT_ONCE: tl.constexpr
) -> tl.tensor:
    loaded = ()
    for slot in tl.static_range(len(routed) * AT_ONCE):
        loaded += (_result(results, routed[slot][0], column, stride),)
    total = tl.zeros(column.shape, tl.float32)
    for slot in tl.static_range(len(routed)):
        position, weight = routed[slot]
        if AT_ONCE:  # a branch would let AMD's compiler sink each load into it
            total = tl.where(position >= 0, tl.fma(weight, loaded[slot].to(tl.float32), total), total)
        elif position >= 0:
            total = tl.fma(weight, _result(results, position, column, stride).to(tl.float32), total)
    return total


@triton.jit(
    do_not_specialize=[
        "weights", "count", "rows", "shortcuts", "ids", "flags", "first", "experts", "expert_num",
        "load", "real_rows", "counted",
    ]
)  # fmt: skip
def sum_slots(
    results: tl.tensor, weights: tl.tensor, count: tl.tensor, routes: tl.tensor, out: tl.tensor, rows: tl.tensor,
    width: tl.tensor, stride: tl.tensor, shortcuts: tl.tensor,
    ids: tl.tensor, flags: tl.tensor, first: tl.tensor, experts: tl.tensor, expert_num: tl.tensor,
    load: tl.tensor, real_rows: tl.tensor, counted: tl.tensor,
    TOP_K: tl.constexpr, BINS: tl.constexpr, COLUMNS: tl.constexpr, AT_ONCE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """AT_ONCE starts all of a row's loads before it uses the first, at the cost of registers for every slot.

    Without `routes` there was no sort, and this reports errors and counts pairs in its place.
    """
    # With no sort, the next launch may be a GEMM, whose programs would crowd the SMs that are free first.
    pdl.release(PDL and routes is not None)
    live, overflow = sort.live_rows(count, rows)
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    for row in range(tl.program_id(1), live, tl.num_programs(1)):
        source = ids if routes is None else sort.sections(routes, rows * TOP_K, BINS)[3]
        loaded, routed, faulty, pairs = (), (), overflow, 0
        for slot in tl.static_range(TOP_K):
            at = row * TOP_K + slot
            loaded += ((tl.load(source + at, cache_modifier=".cg"), tl.load(weights + at, cache_modifier=".cg")),)
        is_real = load is not None and (tl.program_id(0) == 0) & (row < tl.load(real_rows, cache_modifier=".cg"))
        for slot in tl.static_range(TOP_K):
            found, weight = loaded[slot]
            position = found
            if routes is None:
                position = unsorted.position_of(found, row * TOP_K + slot, first, experts, expert_num)
            if load is not None:
                tl.atomic_add(
                    load + (found - first), 1, is_real & (position >= 0) & (found - first < counted), "relaxed"
                )
            routed += ((position, weight.to(tl.float32)),)
            faulty |= position == sort.FAULTY
            pairs += (position >= 0).to(tl.int32)
        if routes is None:
            tl.store(flags + tl.where(overflow, sort.OVERFLOW, sort.BAD_ID), 1, faulty)
        pdl.wait(PDL)
        pdl.release(PDL and routes is None)
        if faulty | (pairs != 1) | (shortcuts == 0):
            total = tl.where(faulty, float("nan"), _weighted_sum(results, routed, column, stride, AT_ONCE))
            tl.store(out + tl.cast(row, tl.int64) * width + column, narrow(total, out.dtype.element_ty), column < width)
    pdl.wait(PDL)


def add(plan: LaunchPlan, target: Target, routes: Routes, results: Buffer, out: Buffer) -> None:
    width = out.shape[1]
    values = routes.rows * width
    at_once = values <= SMALL_BATCH and routes.top_k <= 16
    columns = target.warp_size * (32 if not at_once else 8 if values > SMALL_BATCH // 8 else 4)
    constants = (routes.top_k, routes.bins, columns, at_once, target.hopper)
    launch, across = Launch(sum_slots, constants, num_warps=1, **dict(target.options)), cdiv(width, columns)
    grid = (across, min(routes.rows, cdiv(MOST_PROGRAMS, across)), 1)
    args = (results, routes.weights, routes.live_rows, routes.buffer, out, plan.rows, width, results.pitch)
    placement = routes.placement
    routing = (routes.ids, routes.flags, placement.local.start, routes.experts, placement.expert_num, *routes.counter)
    plan.add(launch, grid, *args, int(bool(routes.shortcuts)), *([None] * len(routing) if routes.buffer else routing))
