"""The FP8 quantisers that write one row for each sorted pair."""

# Triton evaluates annotations, so the tuples that its loops build cannot have any.
# mypy: disable-error-code="assignment"

import torch
import triton
import triton.language as tl

from rtp_llm_mori.formats.fp8 import FP8_BLOCK_SIZE
from rtp_llm_mori.kernels import sort, tile_scheduler
from rtp_llm_mori.kernels.gemm.tile import Tile
from rtp_llm_mori.kernels.quant_fp8 import MOST_PROGRAMS, Blocks, quantize_blocks
from rtp_llm_mori.kernels.routes import Routes
from rtp_llm_mori.kernels.runtime import pdl
from rtp_llm_mori.kernels.runtime.arch import Target
from rtp_llm_mori.kernels.runtime.launch import Launch
from rtp_llm_mori.kernels.runtime.launch_plan import Buffer, LaunchPlan
from rtp_llm_mori.utils.intmath import cdiv


@triton.jit(do_not_specialize=["handoff"])
def quantize_inner(
    x: tl.tensor, routes: tl.tensor, codes: tl.tensor, scales: tl.tensor, handoff: tl.tensor,
    WIDTH: tl.constexpr, BLOCK_M: tl.constexpr, BLOCKS: tl.constexpr, BINS: tl.constexpr, WARP_SIZE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """The rows between the GEMMs, in tiles of BLOCK_M by BLOCKS blocks of 128, so that each is of one expert."""
    pdl.release(PDL)
    ACROSS: tl.constexpr = WIDTH // 128
    PARTS: tl.constexpr = (ACROSS + BLOCKS - 1) // BLOCKS
    counts, progress = tile_scheduler.load_counts(routes, BINS, WARP_SIZE), sort.sections(routes, 0, BINS)[1]
    for index in range(tl.program_id(0), tile_scheduler.locate(0, counts, BLOCK_M, PARTS)[0], tl.num_programs(0)):
        expert, pairs, first, rows, part = tile_scheduler.locate(index, counts, BLOCK_M, PARTS)[1]
        if PDL and handoff > 0:
            pdl.wait_for(progress + expert, pairs.to(tl.int64) * WIDTH)
        else:
            pdl.wait(PDL)
        token, across = (
            tl.arange(0, BLOCK_M * BLOCKS) // BLOCKS,
            part * BLOCKS + tl.arange(0, BLOCK_M * BLOCKS) % BLOCKS,
        )
        block, wanted = (first + token).to(tl.int64) * ACROSS + across, (token < rows) & (across < ACROSS)
        at = block[:, None] * 128 + tl.arange(0, 128)[None, :]
        quantized, scale = quantize_blocks(tl.load(x + at, wanted[:, None], 0), codes.dtype.element_ty)
        tl.store(codes + at, quantized, wanted[:, None])
        tl.store(scales + block, scale, wanted)
        if PDL and handoff > 0:
            columns = tl.minimum(ACROSS - part * BLOCKS, BLOCKS) * 128
            pdl.report(progress + expert, tl.minimum(rows, BLOCK_M) * columns)
    pdl.finish(PDL)


@triton.jit(do_not_specialize=["x_scale", "count", "rows"])
def quantize_to_pairs(
    x: tl.tensor, x_scale: tl.tensor, count: tl.tensor, routes: tl.tensor, codes: tl.tensor, scales: tl.tensor,
    rows: tl.tensor, width: tl.tensor, stride: tl.tensor,
    BLOCK: tl.constexpr, BLOCKS: tl.constexpr, TOP_K: tl.constexpr, BINS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Quantise each live row, unless it comes with `x_scale`, and copy it to each of its sorted pairs.

    The sort has already waited for `x`, so a row is ready by the time that its routes are.
    """
    positions = sort.sections(routes, rows * TOP_K, BINS)[3]
    across, block = tl.cdiv(width, BLOCK), tl.program_id(0) * BLOCKS + tl.arange(0, BLOCKS)
    column = block[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    for row in range(tl.program_id(1), sort.live_rows(count, rows)[0], tl.num_programs(1)):
        at = tl.cast(row, tl.int64)
        values = tl.load(x + at * width + column, column < width, 0.0, cache_modifier=".cg")
        if x_scale is None:
            quantized, scale = quantize_blocks(values, codes.dtype.element_ty)
        else:
            quantized, scale = values, tl.load(x_scale + at * across + block, block < across, cache_modifier=".cg")
        pdl.wait(PDL)
        pdl.release(PDL)
        routed = ()
        for slot in tl.static_range(TOP_K):
            routed += (tl.load(positions + row * TOP_K + slot).to(tl.int64),)
        for slot in tl.static_range(TOP_K):
            if routed[slot] >= 0:
                tl.store(codes + routed[slot] * stride + column, quantized, column < width)
                tl.store(scales + routed[slot] * across + block, scale, block < across)
    pdl.wait(PDL)


def add_to_pairs(
    plan: LaunchPlan, target: Target, routes: Routes, x: Buffer, x_scale: Buffer | None, codes: Buffer, blocks: Blocks
) -> Buffer:
    """Fill `codes`, and give their scales."""
    together = min(blocks.per_program(), triton.next_power_of_2(blocks.per_row))
    constants = (blocks.size, together, routes.top_k, routes.bins, target.hopper)
    launch = Launch(quantize_to_pairs, constants, num_warps=blocks.threads // target.warp_size, **dict(target.options))
    grid = (cdiv(blocks.per_row, together), min(routes.rows, MOST_PROGRAMS), 1)
    scales = plan.scratch(routes.slots, blocks.per_row, torch.float32)
    args = (x, x_scale, routes.live_rows, routes.buffer, codes, scales)
    plan.add(launch, grid, *args, plan.rows, blocks.width, codes.pitch)
    return scales


def add_inner(
    plan: LaunchPlan, target: Target, routes: Routes, x: Buffer, dtype: torch.dtype, tile: Tile, handoff: bool
) -> tuple[Buffer, Buffer]:
    """Codes and scales of the rows between the GEMMs, the first of which used `tile`."""
    blocks, tokens, together = Blocks(x.shape[1], FP8_BLOCK_SIZE), min(tile.block_m // 4, 8), 8
    codes, scales = plan.scratch(*x.shape, dtype), plan.scratch(routes.slots, blocks.per_row, torch.float32)
    constants = (blocks.width, tokens, together, routes.bins, target.warp_size, target.hopper)
    launch = Launch(quantize_inner, constants, num_warps=blocks.threads // target.warp_size, **dict(target.options))
    grid = (routes.tiles(tokens) * cdiv(blocks.per_row, together), 1, 1)
    plan.add(launch, grid, x, routes.buffer, codes, scales, int(handoff))
    return codes, scales
