"""Tokens to MXFP4 or FP8 and back, each in one launch. `formats` has the same in plain torch."""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rtp_llm_mori.formats.fp8 import FP8_BLOCK_SIZE
from rtp_llm_mori.formats.mxfp4 import MX_BLOCK_SIZE
from rtp_llm_mori.kernels.quant_fp8 import aligned, magnitude, quantize_fp8
from rtp_llm_mori.kernels.runtime.interpreter import narrow
from rtp_llm_mori.kernels.runtime.launch import Launch
from rtp_llm_mori.utils.intmath import cdiv

__all__ = ["expand", "quantize_fp8", "quantize_mxfp4"]

TILE = 2048  # values for each program


@triton.jit
def _e2m1(x: tl.tensor) -> tl.tensor:
    """The nearest code. A tie goes to the even one, which is why the comparisons alternate."""
    size = tl.abs(x)
    code = (size > 0.25).to(tl.int32) + (size >= 0.75) + (size > 1.25) + (size >= 1.75)
    code = code + (size > 2.5) + (size >= 3.5) + (size > 5.0)
    return code | x.to(tl.int32, bitcast=True) >> 28 & 8


@triton.jit(do_not_specialize=["blocks"])
def pack_blocks(x: tl.tensor, codes: tl.tensor, scales: tl.tensor, blocks: tl.tensor, TILE: tl.constexpr) -> None:
    block = tl.program_id(0).to(tl.int64) * (TILE // 32) + tl.arange(0, TILE // 32)
    inside = (block < blocks)[:, None]
    values = tl.load(x + block[:, None] * 32 + tl.arange(0, 32)[None, :], inside, 0).to(tl.float32)
    peak = tl.max(magnitude(values), 1)
    # 6 is 1.5 * 2^2, so a significand above 1.5 needs the next scale up.
    scale = tl.maximum((peak >> 23) - 2 + (peak & 0x7FFFFF > 0x400000), 0)
    inverse = (254 - scale << 23).to(tl.float32, bitcast=True)
    low, high = tl.split(_e2m1(values * inverse[:, None]).reshape(TILE // 32, 16, 2))
    tl.store(codes + block[:, None] * 16 + tl.arange(0, 16)[None, :], (low | high << 4).to(tl.uint8), inside)
    tl.store(scales + block, tl.where(peak >> 23 == 255, 255, scale).to(tl.uint8), block < blocks)


@triton.jit(do_not_specialize_on_alignment=["scales", "count"])
def expand_rows(
    codes: tl.tensor, scales: tl.tensor, count: tl.tensor, out: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)
    live = tl.num_programs(0) if count is None else tl.load(count)
    width = tl.where(row < live, WIDTH, 0)
    inside = column < width
    scale = tl.load(scales + row * ((WIDTH + BLOCK - 1) // BLOCK) + column // BLOCK, inside)
    if codes.dtype.element_ty == tl.uint8:
        pair = tl.program_id(1) * (TILE // 2) + tl.arange(0, TILE // 2)
        packed = tl.load(codes + row * (WIDTH // 2) + pair, pair < width // 2).to(tl.int32)
        code = tl.interleave(packed & 15, packed >> 4)
        size = tl.where(code & 6 == 0, (code & 1) * 0x3F000000, (code & 7) + 252 << 22)
        values = (size | code >> 3 << 31).to(tl.float32, bitcast=True)
        bits = tl.where(scale == 255, 0x7FC00000, tl.maximum(scale.to(tl.int32) << 23, 0x400000))
        scale = bits.to(tl.float32, bitcast=True)
    else:
        values = tl.load(codes + row * WIDTH + column, inside).to(tl.float32)
    tl.store(out + row * WIDTH + column, narrow(values * scale, out.dtype.element_ty), inside)


@cache
def _launch(kernel: Any, constants: tuple[int, ...], *specialised_on: object) -> Launch:
    return Launch(kernel, constants, num_warps=4)


def quantize_mxfp4(x: Tensor) -> tuple[Tensor, Tensor]:
    """Contiguous [R, H] to codes [R, H / 2] and scales [R, H / 32], each the smallest that clips nothing."""
    rows, width = x.shape
    codes, scales = (x.new_empty(rows, width // share, dtype=torch.uint8) for share in (2, MX_BLOCK_SIZE))
    if rows:
        launch = _launch(pack_blocks, (TILE,), x.dtype, x.device)
        launch((cdiv(rows * width, TILE), 1, 1), aligned(x), codes, scales, scales.numel())
    return codes, scales


def expand(codes: Tensor, scales: Tensor, count: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The first `count` of at least one row, in `dtype`. The others are left unwritten."""
    rows, width = codes.shape
    block = width if scales.shape[1] == 1 else FP8_BLOCK_SIZE
    if codes.dtype == torch.uint8:
        width, block = 2 * width, MX_BLOCK_SIZE
    out = codes.new_empty(rows, width, dtype=dtype)
    launch = _launch(expand_rows, (width, block, TILE), codes.dtype, dtype, count is None, codes.device)
    launch((rows, cdiv(width, TILE), 1), aligned(codes), scales, count, out)
    return out
