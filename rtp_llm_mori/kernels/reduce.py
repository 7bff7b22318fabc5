"""The weighted sum over each row's slots, in float32 and in slot order."""

# Triton evaluates annotations, so the tuples that its loops build cannot have any.
# mypy: disable-error-code="assignment, var-annotated"

import triton
import triton.language as tl

from rtp_llm_mori.kernels import sort
from rtp_llm_mori.kernels.runtime import pdl
from rtp_llm_mori.kernels.runtime.arch import Target
from rtp_llm_mori.kernels.runtime.interpreter import narrow
from rtp_llm_mori.kernels.runtime.launch import Launch
from rtp_llm_mori.kernels.runtime.launch_plan import Buffer, LaunchPlan
from rtp_llm_mori.utils.intmath import cdiv

MOST_ROWS = 8192  # in a grid; programs loop over the rest
SMALL_BATCH = 2**20  # values, up to which latency matters more than bandwidth


@triton.jit
def _result(results: tl.tensor, position: tl.tensor, column: tl.tensor, stride: tl.tensor) -> tl.tensor:
    pointers = results + position.to(tl.int64) * stride + column
    return tl.load(pointers, column < (position >= 0) * stride, eviction_policy="evict_first")


@triton.jit(do_not_specialize=["weights", "count", "rows"])
def sum_slots(
    results: tl.tensor, weights: tl.tensor, count: tl.tensor, routes: tl.tensor, out: tl.tensor, rows: tl.tensor,
    width: tl.tensor, stride: tl.tensor,
    TOP_K: tl.constexpr, BINS: tl.constexpr, COLUMNS: tl.constexpr, AT_ONCE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """AT_ONCE starts all of a row's loads before it uses the first, at the cost of registers for every slot."""
    pdl.release(PDL)
    positions = sort.sections(routes, rows * TOP_K, BINS)[3]
    live, overflow = sort.live_rows(count, rows)
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    for row in range(tl.program_id(1), live, tl.num_programs(1)):
        routed = ()
        for slot in tl.static_range(TOP_K):
            at = row * TOP_K + slot
            weight = tl.load(weights + at, cache_modifier=".cg").to(tl.float32)
            routed += ((tl.load(positions + at, cache_modifier=".cg"), weight),)
        pdl.wait(PDL)
        loaded = ()
        for slot in tl.static_range(TOP_K * AT_ONCE):
            loaded += (_result(results, routed[slot][0], column, stride),)
        total, faulty = tl.zeros((COLUMNS,), tl.float32), overflow
        for slot in tl.static_range(TOP_K):
            position, weight = routed[slot]
            if position >= 0:
                result = loaded[slot] if AT_ONCE else _result(results, position, column, stride)
                total = tl.fma(weight, result.to(tl.float32), total)
            faulty |= position == sort.FAULTY
        total = tl.where(faulty, float("nan"), total)
        tl.store(out + tl.cast(row, tl.int64) * width + column, narrow(total, out.dtype.element_ty), column < width)
    pdl.wait(PDL)


def add(plan: LaunchPlan, target: Target, routes: sort.Routes, results: Buffer, weights: Buffer, out: Buffer) -> None:
    width = out.shape[1]
    at_once = routes.rows * width <= SMALL_BATCH and routes.top_k <= 16
    columns = 1024 if at_once else min(4096, max(1024, triton.next_power_of_2(width)))
    warps = max(1, columns // (8 if at_once else 32) // target.warp_size)
    constants = (routes.top_k, routes.bins, columns, at_once, target.hopper)
    launch = Launch(sum_slots, constants, num_warps=warps, **dict(target.options))
    grid = (cdiv(width, columns), min(routes.rows, MOST_ROWS), 1)
    plan.add(launch, grid, results, weights, routes.count, routes.buffer, out, plan.rows, width, results.pitch)
