"""Quantising activations to FP8."""

# Triton evaluates annotations, so the tuples that its loops build cannot have any.
# mypy: disable-error-code="assignment"

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from rtp_llm_mori.kernels import overlap, sort
from rtp_llm_mori.kernels.launch import Launch
from rtp_llm_mori.kernels.numerics import narrow
from rtp_llm_mori.kernels.target import Target
from rtp_llm_mori.rows import Rows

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


@triton.jit(do_not_specialize=["rows"])
def quantize_rows(
    x: tl.tensor, counts: tl.tensor, codes: tl.tensor, scales: tl.tensor, rows: tl.tensor, width: tl.tensor,
    BLOCK: tl.constexpr, BLOCKS: tl.constexpr, RAGGED: tl.constexpr, BINS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """All rows, or as many as the sort's `counts` add up to. RAGGED says that a row's last block is short."""
    overlap.release(OVERLAP)
    if counts is not None:
        rows = tl.sum(tl.load(counts + tl.arange(0, BINS), cache_modifier=".cg"))
    overlap.wait(OVERLAP)
    across = tl.cdiv(width, BLOCK)
    total = rows.to(tl.int64) * across
    for base in range(tl.program_id(0).to(tl.int64) * BLOCKS, total, tl.num_programs(0) * BLOCKS):
        block, column = base + tl.arange(0, BLOCKS), tl.arange(0, BLOCK)[None, :]
        at, wanted = block[:, None] * BLOCK + column, block[:, None] < total
        if RAGGED:
            column += (block % across)[:, None] * BLOCK
            at, wanted = (block // across)[:, None] * width + column, wanted & (column < width)
        quantized, scale = _quantize(tl.load(x + at, wanted, 0), codes.dtype.element_ty)
        tl.store(codes + at, quantized, wanted)
        tl.store(scales + block, scale, block < total)


@triton.jit(do_not_specialize=["x_scale", "count", "rows"])
def quantize_to_pairs(
    x: tl.tensor, x_scale: tl.tensor, count: tl.tensor, routes: tl.tensor, codes: tl.tensor, scales: tl.tensor,
    rows: tl.tensor, width: tl.tensor, stride: tl.tensor,
    BLOCK: tl.constexpr, BLOCKS: tl.constexpr, TOP_K: tl.constexpr, BINS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Quantise each live row, unless it comes with `x_scale`, and copy it to each of its sorted pairs.

    The sort has already waited for `x`, so a row is ready by the time that its routes are.
    """
    positions = sort.sections(routes, rows * TOP_K, BINS)[2]
    across, block = tl.cdiv(width, BLOCK), tl.program_id(0) * BLOCKS + tl.arange(0, BLOCKS)
    column = block[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    for row in range(tl.program_id(1), sort.live_rows(count, rows)[0], tl.num_programs(1)):
        at = tl.cast(row, tl.int64)
        values = tl.load(x + at * width + column, column < width, 0.0, cache_modifier=".cg")
        if x_scale is None:
            quantized, scale = _quantize(values, codes.dtype.element_ty)
        else:
            quantized, scale = values, tl.load(x_scale + at * across + block, block < across, cache_modifier=".cg")
        overlap.wait(OVERLAP)
        overlap.release(OVERLAP)
        routed = ()
        for slot in tl.static_range(TOP_K):
            routed += (tl.load(positions + row * TOP_K + slot).to(tl.int64),)
        for slot in tl.static_range(TOP_K):
            if routed[slot] >= 0:
                tl.store(codes + routed[slot] * stride + column, quantized, column < stride)
                tl.store(scales + routed[slot] * across + block, scale, block < across)
    overlap.wait(OVERLAP)


class Quantizer:
    """Quantises 16-byte aligned rows of one width and dtype: in blocks, a power of two wide, or with None whole."""

    def __init__(self, target: Target, width: int, block: int | None, dtype: torch.dtype, bins: int = 1) -> None:
        self._target, self._width, self._dtype, self._bins = target, width, dtype, bins
        self._stride = -(-width // 128) * 128  # of sorted pairs, which are padded with zeros for the GEMM
        self._block = block = block or max(128, triton.next_power_of_2(width))
        self._across = -(-width // block)
        self._together = max(1, AT_A_TIME // block)
        self._options = {"num_warps": max(128, min(block // 32, 512)) // target.lanes, **dict(target.options)}
        constants = (block, self._together, width % block != 0, bins, target.hopper)
        self._in_place = Launch(quantize_rows, constants, **self._options)
        self._to_pairs: dict[tuple[bool, bool], Launch] = {}

    def __call__(self, x: Tensor, counts: Tensor | None, expected_rows: int) -> tuple[Tensor, Tensor]:
        codes, scales = self._empty(x, x.shape[0], self._width)
        if programs := min(-(-expected_rows * self._across // self._together), MOST_PROGRAMS):
            self._in_place((programs, 1, 1), x, counts, codes, scales, x.shape[0], self._width)
        return codes, scales

    def to_pairs(self, x: Tensor, rows: Rows, routes: Tensor, expected_rows: int) -> tuple[Tensor, Tensor]:
        count, top_k = rows.ids.shape
        together = min(self._together, 1 << (self._across - 1).bit_length())
        if (key := (rows.scale is None, rows.count is None)) not in self._to_pairs:
            constants = (self._block, together, top_k, self._bins, self._target.hopper)
            self._to_pairs[key] = Launch(quantize_to_pairs, constants, **self._options)
        codes, scales = self._empty(x, count * top_k, self._stride)
        grid = (-(-self._across // together), min(expected_rows, MOST_PROGRAMS), 1)
        self._to_pairs[key](grid, x, rows.scale, rows.count, routes, codes, scales, count, self._width, self._stride)
        return codes, scales

    def _empty(self, like: Tensor, rows: int, width: int) -> tuple[Tensor, Tensor]:
        codes = like.new_empty(rows, width, dtype=self._dtype)
        return codes, like.new_empty(rows, self._across, dtype=torch.float32)


def aligned(x: Tensor) -> Tensor:
    """`x`, copied if it starts off a 16-byte boundary: kernels are compiled for aligned rows only."""
    return x.clone() if x.data_ptr() % 16 else x


@cache
def _quantizer(width: int, block: int | None, dtype: torch.dtype, source: torch.dtype, on: torch.device) -> Quantizer:
    return Quantizer(Target(), width, block, dtype)


def quantize_fp8(x: Tensor, block: int | None, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Codes [R, H] and float32 scales: one for each `block` columns (a power of two), or with None one a row."""
    return _quantizer(x.shape[1], block, dtype, x.dtype, x.device)(aligned(x.contiguous()), None, x.shape[0])
