"""How weights lie in memory once they are repacked for the GEMM.

A matrix [L, N, K] is cut along K into panels and stored as [L, K / panel, N, panel], so a tile of any
height is one contiguous run for each panel. Gate and up rows alternate in runs of eight, which puts
a gate and its up value in the same thread's registers.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rtp_llm_mori.formats import FP8_CHANNEL, MXFP4, Format
from rtp_llm_mori.formats.fp8 import FP8_BLOCK_SIZE, FP8_DTYPES, Fp8
from rtp_llm_mori.formats.mxfp4 import MX_BLOCK_SIZE
from rtp_llm_mori.kernels.runtime.arch import Decode
from rtp_llm_mori.utils.intmath import round_up

RUN = 8  # gate rows, then as many up rows
TALLEST_TILE = 256  # rows of slack after the last panel, so that weight loads need no mask


class Sizes(NamedTuple):
    """A layer's sizes, padded."""

    panel: int
    inputs: int  # H, as the gate/up matrix reads it
    inner: int  # I
    outputs: int  # H, as the down matrix writes it

    @classmethod
    def of(cls, format: Format, decode: Decode, hidden: int, intermediate: int) -> "Sizes":
        wide = isinstance(format, Fp8) or (format == MXFP4 and decode is Decode.FP8)
        panel = FP8_BLOCK_SIZE if wide else 64
        return cls(panel, round_up(hidden, panel), round_up(intermediate, panel), round_up(hidden, 2 * RUN))


class PackedMatrix(NamedTuple):
    values: Tensor  # [L * panels * N + TALLEST_TILE, a panel's elements]
    block_scale: Tensor | None  # MXFP4: laid out like the values; FP8: [L, N / 256, panels, 2]
    row_scale: Tensor | None  # [L, N] float32
    bias: Tensor | None  # [L, N] float32


def pack(
    values: Tensor, scale: Tensor | None, bias: Tensor | None, format: Format, decode: Decode, sizes: Sizes, gated: bool
) -> PackedMatrix:
    """Repack the gate/up matrix or the down matrix, as checkpoints store them."""
    arrange = partial(_arrange_rows, gated=gated, rows=2 * sizes.inner if gated else sizes.outputs)
    bias = None if bias is None else arrange(bias.float()).clone()
    if scale is not None and format == MXFP4:
        return PackedMatrix(*_pack_mxfp4(values, scale, arrange, decode, sizes.panel), bias)
    bits = values.view(torch.uint8) if values.dtype in FP8_DTYPES else values
    packed = _stack(lambda expert: _panels(arrange(expert), sizes.panel), bits).view(values.dtype)
    if scale is None:
        return PackedMatrix(packed, None, None, bias)
    if format == FP8_CHANNEL:
        return PackedMatrix(packed, None, arrange(scale[..., 0]).clone(), bias)
    # Every 256 repacked rows have two scales: for gate and up, or for the first and second 128.
    if gated:
        return PackedMatrix(packed, torch.stack(scale.chunk(2, 1), -1), None, bias)
    scale = _pad(scale, 1, round_up(scale.shape[1], 2))
    return PackedMatrix(packed, torch.stack([scale[:, ::2], scale[:, 1::2]], -1), None, bias)


def _pad(part: Tensor, dim: int, size: int) -> Tensor:
    missing = size - part.shape[dim]
    return F.pad(part, (0, 0) * (part.ndim - 1 - dim) + (0, missing)) if missing else part


def _arrange_rows(part: Tensor, gated: bool, rows: int) -> Tensor:
    """[L, n, ...] to [L, rows, ...]."""
    if not gated:
        return _pad(part, 1, rows)
    runs = _pad(part.unflatten(1, (2, -1)), 2, rows // 2).unflatten(2, (-1, RUN))
    return runs.transpose(1, 2).flatten(1, 3)


def _panels(part: Tensor, panel: int) -> Tensor:
    """[1, N, k] to [panels * N, panel]."""
    return _pad(part, 2, round_up(part.shape[2], panel)).unflatten(2, (-1, panel)).transpose(1, 2).reshape(-1, panel)


def _stack(repack: Callable[[Tensor], Tensor], experts: Tensor) -> Tensor:
    """Repack an expert at a time, so that loading needs little memory beyond the result."""
    sample = repack(experts.new_zeros(1, *experts.shape[1:]))
    rows, width = sample.shape
    stacked = sample.new_zeros(len(experts) * rows + TALLEST_TILE, width)
    for index in range(len(experts)):
        stacked[index * rows : (index + 1) * rows] = repack(experts[index : index + 1])
    return stacked


def _pack_mxfp4(
    values: Tensor, scale: Tensor, arrange: Callable[[Tensor], Tensor], decode: Decode, panel: int
) -> tuple[Tensor, Tensor, Tensor | None]:
    # A decoded code is far smaller than its value, and its scale makes up for that. A row whose largest
    # scale would then overflow gives up a power of two, which the epilogue puts back.
    lift, ceiling = {Decode.BF16: (126, 128), Decode.FP8: (0, 247), Decode.NATIVE: (0, 252)}[decode]
    excess = (scale.amax(2, keepdim=True).short() - ceiling).clamp(min=-1)
    # Triton's `dot_scaled` may read the scale byte 0 as zero, so there a row that has one takes a power of two.
    excess = excess.where((scale.amin(2, keepdim=True) == 0) & (decode is Decode.NATIVE), excess.clamp(min=0))
    shifted = (scale.short() + lift - excess).clamp(min=0).byte()

    def words(expert: Tensor) -> Tensor:
        packed = _panels(arrange(expert), panel // 2)
        if decode is Decode.NATIVE:
            return packed
        codes = torch.stack([packed & 15, packed >> 4], -1).int()
        return (_bf16_words if decode is Decode.BF16 else _fp8_words)(codes).reshape(len(packed), -1)

    def scales(expert: Tensor) -> Tensor:
        packed = _panels(arrange(expert), panel // MX_BLOCK_SIZE)
        return _bf16_scales(packed) if decode is Decode.BF16 else packed

    row_scale = arrange((excess[..., 0].int() + 127 << 23).view(torch.float32)) if excess.any() else None
    return _stack(words, values), _stack(scales, shifted), row_scale


def _bf16_words(codes: Tensor) -> Tensor:
    """Panels of 64 codes as `mxfp4.through_bf16` reads them."""
    # Sixteen rows are (half, row) and a panel is (group, code, lane, half word).
    codes = codes.reshape(-1, 2, 8, 2, 4, 4, 2).permute(4, 6, 0, 2, 5, 1, 3)
    placed = (codes[:3] & 8) << 12 | (codes[:3] & 7) << 6
    sign, high, middle, low = (codes[3] >> bit & 1 for bit in (3, 2, 1, 0))
    spare = sign << 14 | (high ^ low) << 13 | low << 11 | middle << 10  # decoding adds `low` to the bit of `high`
    halves = placed[0] | placed[1] >> 3 | placed[2] >> 6 | spare
    return halves[0] | halves[1] << 16


def _bf16_scales(scales: Tensor) -> Tensor:
    """A word for rows r and r + 8, turned so that two of its four bytes lie where bfloat16 has its exponent."""
    words = scales.reshape(-1, 2, 8, 2).transpose(1, 2).reshape(-1, 4).view(torch.int32)
    return (words << 7 | words >> 25 & 127).view(torch.uint8).reshape(-1, 2)


def _fp8_words(codes: Tensor) -> Tensor:
    """Panels of 128 codes as `mxfp4.through_fp8` reads them."""
    codes = codes.where(codes != 8, 0)  # minus zero would read as FNUZ's NaN
    # Sixteen rows, and a panel is (group, lane, code, byte).
    first, second = codes.reshape(-1, 16, 4, 4, 2, 4).permute(4, 0, 3, 1, 2, 5)
    packed = (first & 8) << 4 | (first & 7) << 2 | (second & 8) << 2 | (second & 4) << 4 | second & 3
    return packed.byte().contiguous().view(torch.int32)
