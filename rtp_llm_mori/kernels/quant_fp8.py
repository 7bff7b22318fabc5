"""Quantising activations to FP8."""

# Triton evaluates annotations, so the tuples that its loops build cannot have any.
# mypy: disable-error-code="assignment"

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rtp_llm_mori.formats.fp8 import FP8_BLOCK_SIZE
from rtp_llm_mori.kernels import sort, tile_scheduler
from rtp_llm_mori.kernels.gemm.heuristics import Tile
from rtp_llm_mori.kernels.runtime import pdl
from rtp_llm_mori.kernels.runtime.arch import Target
from rtp_llm_mori.kernels.runtime.interpreter import narrow
from rtp_llm_mori.kernels.runtime.launch import Grid, Launch
from rtp_llm_mori.kernels.runtime.launch_plan import Buffer, LaunchPlan
from rtp_llm_mori.utils.intmath import cdiv

MOST_PROGRAMS = 8192  # in one dimension of a grid; they loop over the rest
AT_A_TIME = 4096  # values that a program quantises


@triton.jit
def magnitude(x: tl.tensor) -> tl.tensor:
    """The bits of |x|. They order like the numbers, and their maximum keeps a NaN."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _quantize(values: tl.tensor, dtype: tl.constexpr) -> tl.tuple:
    """Codes, and for each row the scale that maps its largest value to the largest code."""
    largest: tl.constexpr = 448.0 if dtype == tl.float8e4nv else 240.0
    values = values.to(tl.float32)
    peak = tl.max(magnitude(values), 1).to(tl.float32, bitcast=True)
    scale = tl.maximum(peak * (1 / largest), 2.0**-126, tl.PropagateNan.ALL)
    return narrow(values * (1 / scale)[:, None], dtype), scale


@triton.jit(do_not_specialize=["count", "rows"])
def quantize_rows(
    x: tl.tensor, count: tl.tensor, codes: tl.tensor, scales: tl.tensor, rows: tl.tensor, width: tl.tensor,
    BLOCK: tl.constexpr, BLOCKS: tl.constexpr, RAGGED: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """The live rows, while the sort runs. RAGGED says that a row's last block is short."""
    pdl.release(PDL)
    rows = sort.live_rows(count, rows)[0]
    across = tl.cdiv(width, BLOCK)
    total = rows.to(tl.int64) * across
    for base in range(tl.program_id(0).to(tl.int64) * BLOCKS, total, tl.num_programs(0) * BLOCKS):
        block, column = base + tl.arange(0, BLOCKS), tl.arange(0, BLOCK)[None, :]
        at, wanted = block[:, None] * BLOCK + column, block[:, None] < total
        if RAGGED:
            column += (block % across)[:, None] * BLOCK
            at, wanted = (block // across)[:, None] * width + column, wanted & (column < width)
        quantized, scale = _quantize(tl.load(x + at, wanted, 0, cache_modifier=".cg"), codes.dtype.element_ty)
        tl.store(codes + at, quantized, wanted)
        tl.store(scales + block, scale, block < total)
    pdl.finish(PDL)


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
        quantized, scale = _quantize(tl.load(x + at, wanted[:, None], 0), codes.dtype.element_ty)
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
            quantized, scale = _quantize(values, codes.dtype.element_ty)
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


def _shape(target: Target, width: int, block: int | None) -> tuple[int, int, int, dict[str, Any]]:
    """A block's width, the blocks in a row, the blocks that a program takes at a time, and the launch's options."""
    block = block or max(FP8_BLOCK_SIZE, triton.next_power_of_2(width))
    options = {"num_warps": max(128, min(block // 32, 512)) // target.warp_size, **dict(target.options)}
    return block, cdiv(width, block), max(1, AT_A_TIME // block), options


def _for_rows(target: Target, width: int, block: int | None) -> tuple[Launch, int, Callable[[int], Grid]]:
    """The launch, the scales in a row, and the grid for so many rows."""
    block, across, together, options = _shape(target, width, block)
    launch = Launch(quantize_rows, (block, together, width % block != 0, target.hopper), **options)
    return launch, across, lambda rows: (min(cdiv(rows * across, together), MOST_PROGRAMS), 1, 1)


def add_rows(
    plan: LaunchPlan, target: Target, routes: sort.Routes, x: Buffer, block: int | None, dtype: torch.dtype
) -> tuple[Buffer, Buffer]:
    """Codes and scales of the caller's rows."""
    rows, width = x.shape
    launch, across, grid = _for_rows(target, width, block)
    codes, scales = plan.scratch(rows, width, dtype), plan.scratch(rows, across, torch.float32)
    plan.add(launch, grid(routes.rows), x, routes.count, codes, scales, plan.rows, width)
    return codes, scales


def add_to_pairs(
    plan: LaunchPlan,
    target: Target,
    routes: sort.Routes,
    x: Buffer,
    x_scale: Buffer | None,
    codes: Buffer,
    block: int | None,
) -> Buffer:
    """Fill `codes`, and give their scales."""
    width = x.shape[1]
    block, across, together, options = _shape(target, width, block)
    together = min(together, triton.next_power_of_2(across))
    launch = Launch(quantize_to_pairs, (block, together, routes.top_k, routes.bins, target.hopper), **options)
    grid = (cdiv(across, together), min(routes.rows, MOST_PROGRAMS), 1)
    scales = plan.scratch(routes.slots, across, torch.float32)
    plan.add(launch, grid, x, x_scale, routes.count, routes.buffer, codes, scales, plan.rows, width, codes.pitch)
    return scales


def add_inner(
    plan: LaunchPlan, target: Target, routes: sort.Routes, x: Buffer, dtype: torch.dtype, tile: Tile, handoff: bool
) -> tuple[Buffer, Buffer]:
    """Codes and scales of the rows between the GEMMs, the first of which used `tile`."""
    slots, width = x.shape
    _, across, _, options = _shape(target, width, FP8_BLOCK_SIZE)
    tokens, blocks = min(tile.block_m // 4, 8), 8
    codes, scales = plan.scratch(slots, width, dtype), plan.scratch(slots, across, torch.float32)
    launch = Launch(quantize_inner, (width, tokens, blocks, routes.bins, target.warp_size, target.hopper), **options)
    grid = (routes.tiles(tokens) * cdiv(across, blocks), 1, 1)
    plan.add(launch, grid, x, routes.buffer, codes, scales, int(handoff))
    return codes, scales


def aligned(x: Tensor) -> Tensor:
    """`x`, copied if it starts off a 16-byte boundary: kernels are compiled for aligned rows only."""
    return x.clone() if x.data_ptr() % 16 else x


@cache
def _alone(width: int, block: int | None, *specialised_on: object) -> tuple[Launch, int, Callable[[int], Grid]]:
    return _for_rows(Target(), width, block)


def quantize_fp8(x: Tensor, block: int | None, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Codes [R, H] and float32 scales: one for each `block` columns (a power of two), or with None one a row."""
    rows, width = x.shape
    launch, across, grid = _alone(width, block, dtype, x.dtype, x.device)
    codes, scales = x.new_empty(rows, width, dtype=dtype), x.new_empty(rows, across, dtype=torch.float32)
    if rows:
        launch(grid(rows), aligned(x.contiguous()), None, codes, scales, rows, width)
    return codes, scales
