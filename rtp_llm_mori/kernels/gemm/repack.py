"""How weights lie in memory once they are repacked for the GEMM.

A matrix [L, N, K] is cut along K into panels and stored as [L, K / panel, N, panel], so a tile of any
height is one contiguous run for each panel. Gate and up rows alternate in runs of eight, which puts
a gate and its up value in the same thread's registers.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rtp_llm_mori.formats import MXFP4, Format
from rtp_llm_mori.formats.fp8 import FP8_BLOCK_SIZE, Fp8
from rtp_llm_mori.kernels.runtime.arch import Decode
from rtp_llm_mori.spec.layer_spec import LayerSpec
from rtp_llm_mori.utils.intmath import round_up

RUN = 8  # gate rows, then as many up rows
TALLEST_TILE = 256  # rows of slack after the last panel, so that weight loads need no mask


def decode_of(format: Format, decode: Decode) -> Decode | None:
    """How a format is decoded on a card that decodes MXFP4 so. No matrix instruction reads the other 4-bit ones."""
    if not format.packed:
        return None
    return Decode.FP8 if decode is Decode.NATIVE and format != MXFP4 else decode


class Sizes(NamedTuple):
    """A layer's sizes, padded."""

    panel: int
    inputs: int  # H, as the gate/up matrix reads it
    inner: int  # I
    outputs: int  # H, as the down matrix writes it

    @classmethod
    def of(cls, format: Format, decode: Decode, hidden: int, intermediate: int) -> "Sizes":
        wide = isinstance(format, Fp8) or decode_of(format, decode) in (Decode.FP8, Decode.NATIVE)
        panel = FP8_BLOCK_SIZE if wide else 64
        return cls(panel, round_up(hidden, panel), round_up(intermediate, panel), round_up(hidden, 2 * RUN))


def inner_dtype(case: LayerSpec) -> torch.dtype:
    """Of the values between the GEMMs. FP8 codes have a scale, so what they are made from must not overflow."""
    return torch.bfloat16 if isinstance(case.format, Fp8) else case.dtype


def result_dtype(case: LayerSpec) -> torch.dtype:
    """Of one expert's result, which may pass float16's range until it is weighted and summed."""
    return torch.float32 if case.dtype == torch.float16 else case.dtype


Arrange = Callable[[Tensor], Tensor]  # `arrange_rows` for one matrix


class PackedMatrix(NamedTuple):
    values: Tensor  # [L * panels * N + TALLEST_TILE, a panel's elements]
    block_scale: Tensor | None  # 4-bit formats: laid out like the values; FP8: [L, N / 256, panels, 2]
    row_scale: Tensor | None  # [L, N] float32
    bias: Tensor | None  # [L, N] float32


def pad(part: Tensor, dim: int, size: int) -> Tensor:
    missing = size - part.shape[dim]
    return F.pad(part, (0, 0) * (part.ndim - 1 - dim) + (0, missing)) if missing else part


def arrange_rows(part: Tensor, gated: bool, rows: int) -> Tensor:
    """[L, n, ...] to [L, rows, ...]."""
    if not gated:
        return pad(part, 1, rows)
    runs = pad(part.unflatten(1, (2, -1)), 2, rows // 2).unflatten(2, (-1, RUN))
    return runs.transpose(1, 2).flatten(1, 3)


def to_panels(part: Tensor, panel: int) -> Tensor:
    """[1, N, k] to [panels * N, panel]."""
    return pad(part, 2, round_up(part.shape[2], panel)).unflatten(2, (-1, panel)).transpose(1, 2).reshape(-1, panel)


def by_expert(repack: Callable[..., Tensor], *parts: Tensor) -> Tensor:
    """Repack an expert at a time, so that loading needs little memory beyond the result."""
    sample, experts = repack(*(part.new_zeros(1, *part.shape[1:]) for part in parts)), len(parts[0])
    rows, width = sample.shape
    stacked = sample.new_zeros(experts * rows + TALLEST_TILE, width)
    for index in range(experts):
        stacked[index * rows : (index + 1) * rows] = repack(*(part[index : index + 1] for part in parts))
    return stacked
