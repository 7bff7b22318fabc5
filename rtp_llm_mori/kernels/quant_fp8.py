"""Quantising rows to FP8."""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rtp_llm_mori.formats.fp8 import FP8_BLOCK_SIZE
from rtp_llm_mori.kernels.runtime.interpreter import narrow
from rtp_llm_mori.kernels.runtime.launch import Launch
from rtp_llm_mori.utils.intmath import cdiv

MOST_PROGRAMS = 8192  # in one dimension of a grid; they loop over the rest
AT_A_TIME = 4096  # values that a program quantises


@triton.jit
def magnitude(x: tl.tensor) -> tl.tensor:
    """The bits of |x|. They order like the numbers, and their maximum keeps a NaN."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def quantize_blocks(values: tl.tensor, dtype: tl.constexpr) -> tl.tuple:
    """Codes, and for each row the scale that maps its largest value to the largest code."""
    largest: tl.constexpr = 448.0 if dtype == tl.float8e4nv else 240.0
    values = values.to(tl.float32)
    peak = tl.max(magnitude(values), 1).to(tl.float32, bitcast=True)
    scale = tl.maximum(peak * (1 / largest), 2.0**-126, tl.PropagateNan.ALL)
    return narrow(values * (1 / scale)[:, None], dtype), scale


@triton.jit
def _quantize_run(
    tensors: tl.tuple, base: tl.tensor, total: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr
) -> None:
    x, codes, scales = tensors
    block, column = base + tl.arange(0, BLOCKS), tl.arange(0, BLOCK)[None, :]
    at, wanted = block[:, None] * BLOCK + column, block[:, None] < total
    if WIDTH % BLOCK:
        ACROSS: tl.constexpr = WIDTH // BLOCK + 1
        column += (block % ACROSS)[:, None] * BLOCK
        at, wanted = (block // ACROSS)[:, None] * WIDTH + column, wanted & (column < WIDTH)
    quantized, scale = quantize_blocks(tl.load(x + at, wanted, 0), codes.dtype.element_ty)
    tl.store(codes + at, quantized, wanted)
    tl.store(scales + block, scale, block < total)


@triton.jit
def quantize_share(
    tensors: tl.tuple, rows: tl.tensor, live: tl.tensor, program: tl.tensor, programs: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    """One program's share of the live rows. Its first blocks may be stale, so that it need not wait for `live`."""
    ACROSS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    start, total = program.to(tl.int64) * BLOCKS, live.to(tl.int64) * ACROSS
    _quantize_run(tensors, start, rows.to(tl.int64) * ACROSS, WIDTH, BLOCK, BLOCKS)
    for base in range(start + programs * BLOCKS, total, programs * BLOCKS):
        _quantize_run(tensors, base, total, WIDTH, BLOCK, BLOCKS)


@triton.jit(do_not_specialize=["rows"])
def quantize_rows(
    x: tl.tensor, codes: tl.tensor, scales: tl.tensor, rows: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    quantize_share((x, codes, scales), rows, rows, tl.program_id(0), tl.num_programs(0), WIDTH, BLOCK, BLOCKS)


class Blocks(NamedTuple):
    """How rows are cut into runs of values that share a scale."""

    width: int
    size: int

    @classmethod
    def of(cls, width: int, size: int | None) -> "Blocks":
        """Without a size, a row is one block."""
        return cls(width, size or max(FP8_BLOCK_SIZE, triton.next_power_of_2(width)))

    @property
    def per_row(self) -> int:
        return cdiv(self.width, self.size)

    @property
    def threads(self) -> int:
        return max(128, min(self.size // 32, 512))

    def per_program(self, values: int = AT_A_TIME) -> int:
        return max(1, values // self.size)

    def programs(self, rows: int, per_program: int) -> int:
        return min(cdiv(rows * self.per_row, per_program), MOST_PROGRAMS)


def aligned(x: Tensor) -> Tensor:
    """`x`, copied if it starts off a 16-byte boundary: kernels are compiled for aligned rows only."""
    return x.clone() if x.data_ptr() % 16 else x


@cache
def _launch(blocks: Blocks, *specialised_on: object) -> Launch:
    return Launch(quantize_rows, (*blocks, blocks.per_program()), num_warps=blocks.threads // 32)


def quantize_fp8(x: Tensor, block: int | None, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Codes [R, H] and float32 scales: one for each `block` columns (a power of two), or with None one a row."""
    rows, blocks = x.shape[0], Blocks.of(x.shape[1], block)
    codes, scales = x.new_empty(x.shape, dtype=dtype), x.new_empty(rows, blocks.per_row, dtype=torch.float32)
    if rows:
        grid = (blocks.programs(rows, blocks.per_program()), 1, 1)
        _launch(blocks, dtype, x.dtype, x.device)(grid, aligned(x.contiguous()), codes, scales, rows)
    return codes, scales
